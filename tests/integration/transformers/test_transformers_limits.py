"""A part whose shape is past one of moegraph's limits stays transformers' own."""

import pytest
import torch

import moegraph
from moegraph.engines.transformers import runner
from moegraph.engines.transformers.sampling import MAX_VOCABULARY
from tiny_models import build, greedy, prompts

pytestmark = pytest.mark.filterwarnings("error:moegraph cannot serve")

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "moe_intermediate_size": 4}


@pytest.mark.parametrize(
    ("sizes", "cause", "inactive"),
    [
        ({"num_experts": 4097}, "4097 experts", ["gate", "alignment"]),
        ({"num_experts": 66, "num_experts_per_tok": 65}, "picks 65", ["gate", "alignment"]),
        ({"num_experts_per_tok": 0}, "picks 0", ["gate", "alignment"]),
        ({"vocab_size": MAX_VOCABULARY + 1}, "1048577 tokens", ["sampler"]),
    ],
)
def test_the_rest_of_the_model_replays(device, sizes, cause, inactive):
    model = build("qwen3", device, experts_implementation="batched_mm", **SMALL | sizes)
    batch = prompts(device, 3, 2, 3)
    expected = greedy(model, batch, 4)
    with pytest.warns(match="keeps its") as caught:
        handle = moegraph.enable(model)
    assert cause in str(caught[-1].message)
    assert torch.equal(greedy(model, batch, 4), expected)
    assert [name for name, part in handle.parts().items() if not part.active] == inactive
    assert handle.stats()["replays"] == 2


@pytest.mark.filterwarnings("ignore:moegraph.*keeps its sampler")
def test_past_the_vocabulary_s_limit_rows_still_follow_their_seeds_and_settings(device):
    with pytest.raises(ValueError, match=str(MAX_VOCABULARY)):
        moegraph.sample(torch.zeros(1, MAX_VOCABULARY + 1, device=device))
    model = build("qwen3", device, vocab_size=MAX_VOCABULARY + 1, **SMALL)
    tokens = prompts(device, 2)["input_ids"]
    moegraph.enable(model)

    def draw(seeds, top_k):
        batch, options = tokens.repeat(len(seeds), 1), {"seeds": seeds, "top_k": top_k}
        return model.generate(batch, max_new_tokens=2, do_sample=True, **options).tolist()

    first, second = draw([1, 2], 20)
    assert first != second == draw([2], 20)[0]
    assert draw([2], 1) == greedy(model, {"input_ids": tokens}, 2).tolist()


def test_one_module_in_float64_is_enough_to_stay_stock(device):
    model, batch = build("qwen3", device), prompts(device, 3)
    model.model.norm.double()
    model.lm_head.double()
    expected = greedy(model, batch, 2)
    moegraph.enable(model)
    with pytest.warns(match="weights of torch.float64"):
        assert torch.equal(greedy(model, batch, 2), expected)


def test_settings_too_large_for_the_sampler_s_types(device):
    model, batch = build("qwen3", device), prompts(device, 3)
    expected = greedy(model, batch, 2)
    moegraph.enable(model)
    for options in ({"top_k": 2**70, "temperature": 1e-6}, {"top_k": 1, "temperature": 1e60}):
        tokens = model.generate(**batch, max_new_tokens=2, do_sample=True, **options)
        assert torch.equal(tokens, expected)


def test_a_step_that_gets_no_graph_decodes_on_the_preallocated_cache(device, monkeypatch):
    monkeypatch.setattr(runner, "_MAX_GRAPHS", 0)
    model, batch = build("qwen3", device), prompts(device, 3, 2, 3)
    expected = greedy(model, batch, 3)
    handle = moegraph.enable(model)
    assert torch.equal(greedy(model, batch, 3), expected)
    assert handle.stats()["eager_runs"] == 2


def test_more_requests_than_the_largest_bucket(device):
    model, batch = build("qwen3", device), prompts(device, 3, 2, 3)
    options = {"logits_processor": [lambda ids, x: -x]}
    expected = greedy(model, batch, 3), greedy(model, batch, 3, **options)
    moegraph.enable(model, buckets=(2,))
    actual = greedy(model, batch, 3), greedy(model, batch, 3, **options)
    torch.testing.assert_close(actual, expected)
