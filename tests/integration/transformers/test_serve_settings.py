"""A request's settings, from its body to what the batching loop gets."""

import json
from types import SimpleNamespace

import pytest
import torch
from transformers.cli.serving.chat_completion import ChatCompletionHandler

from moegraph.engines.transformers.serve import settings
from serving_reference import needs_the_server
from tiny_models import VOCABULARY, build

pytestmark = needs_the_server


def read(model, **body):
    from moegraph.engines.transformers.serve import server  # Only where the server fits.

    handler = ChatCompletionHandler(None, SimpleNamespace(_compile=False))
    server._extend(handler)
    config = handler._build_generation_config(body, model.generation_config, use_cb=True)
    return settings.read(model, config, [3, 4])


def test_a_request_s_generation_config_is_completed_from_the_model_s():
    model = build("qwen3", "cpu")
    vars(model.generation_config).update(eos_token_id=7, do_sample=True, top_k=5, top_p=0.5)
    requested = json.dumps({"min_new_tokens": 2, "top_p": 0.25})
    chosen = read(model, generation_config=requested, max_tokens=4)
    assert (chosen.top_k, chosen.fractions.top_p) == (5, 0.25)
    logits = chosen.processors(torch.tensor([[3, 4]]), torch.zeros(1, VOCABULARY))
    assert logits[0].isinf().nonzero().tolist() == [[7]]


def test_a_stop_string_that_cannot_be_encoded_is_refused():
    with pytest.raises(ValueError, match=r"stop is .* valid Unicode"):
        read(build("qwen3", "cpu"), stop=json.loads(r'"\ud83d"'))
