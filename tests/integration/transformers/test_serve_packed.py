"""`moegraph serve` on a quantised checkpoint."""

import openai
import pytest
import torch
from transformers.cli.serving import model_manager

from moegraph.engines.transformers.serve.loader import Loader
from moegraph.tools.bench.quantised import write_quantised
from moegraph.tools.bench.servers import Server, as_tokens, as_words, save_with_words
from quantised_models import dequantised, plain_model
from serving_reference import prompt
from tiny_models import greedy


@pytest.fixture
def folder(tmp_path):
    save_with_words(plain_model("granite"), tmp_path / "source")
    write_quantised(tmp_path / "source", "int4", tmp_path / "int4")
    return tmp_path / "int4"


def test_the_server_loads_packed(folder, monkeypatch):
    for name in ("CBGenerateRunner", "GenerateRunner"):  # The loader replaces them for good.
        monkeypatch.setattr(model_manager, name, getattr(model_manager, name))
    loader = Loader(model_manager.ModelLoader(device="cpu", dtype="bfloat16"))
    model, _ = loader.load_model_and_processor(str(folder))
    block = model.model.layers[0].block_sparse_moe
    assert (block.experts.down_proj.dtype, block.router.weight.dtype) == (
        torch.int32,
        torch.bfloat16,
    )


@pytest.mark.exhaustive
def test_its_answer_is_that_of_the_dequantised_model(folder, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    tokens = prompt(9, seed=0)
    with Server(folder, ["--device=cpu", "--cb-max-batch-tokens=32"], flag=True) as server:
        url = "http://{}:{}/v1".format(*server.address())
        with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
            messages = [{"role": "user", "content": as_words(tokens)}]
            reply = client.chat.completions.create(
                model=server.model, messages=messages, max_tokens=8, temperature=0
            )
    expected = greedy(dequantised(folder), {"input_ids": torch.tensor([tokens])})
    assert as_tokens(reply.choices[0].message.content) == expected[0, len(tokens) :].tolist()
