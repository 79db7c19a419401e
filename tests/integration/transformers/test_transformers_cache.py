"""Decoding as one graph, on the preallocated cache."""

import pytest
import torch
from transformers import DynamicCache, NoRepeatNGramLogitsProcessor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.mixtral import modeling_mixtral

import moegraph
from moegraph.engines.transformers.attention import static
from tiny_models import as_if_released, build, graph_calls, greedy, prompts

pytestmark = pytest.mark.filterwarnings("error:moegraph cannot serve")


@pytest.fixture(autouse=True)
def _short_spans(monkeypatch):
    monkeypatch.setattr(static, "SHORTEST_SPAN", 8)


def decoding_segments(handle):
    stats = handle._runner.decode.stats()
    return stats["graphs"], stats["segments"]


def assert_same_result(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    layers = zip(actual.past_key_values.layers, expected.past_key_values.layers, strict=True)
    for ours, theirs in layers:
        assert ours.get_seq_length() == theirs.get_seq_length()
        torch.testing.assert_close(ours.keys, theirs.keys, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(ours.values, theirs.values, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("window", [None, 3, 12])
def test_the_span_grows_and_the_cache_comes_back_as_stock_leaves_it(device, window):
    model, batch = build("mixtral", device, sliding_window=window), prompts(device, 6, 2, 4)
    expected = greedy(model, batch, 14, return_dict_in_generate=True)
    handle = moegraph.enable(model)
    for _ in range(2):
        assert_same_result(greedy(model, batch, 14, return_dict_in_generate=True), expected)
        assert decoding_segments(handle) == (3, 3), "spans of 8, 16 and 32, each without a break"
        assert graph_calls(handle)["captures"] == 5


def test_past_the_limit_decoding_goes_on_with_breaks(device, monkeypatch):
    # Two layers of keys and values for 2 rows, 2 heads, 8 tokens and 8 numbers of 4 bytes.
    monkeypatch.setattr(static, "BYTES_LIMIT", 2 * 2 * 2 * 2 * 8 * 8 * 4)
    model, batch = build("qwen3", device), prompts(device, 6, 2)
    expected = greedy(model, batch, return_dict_in_generate=True)
    handle = moegraph.enable(model)
    assert_same_result(greedy(model, batch, return_dict_in_generate=True), expected)
    assert decoding_segments(handle) == (2, 1 + 3)


def test_a_call_within_a_call_leaves_the_outer_cache_alone(device):
    model, outer, inner = build("qwen3", device), prompts(device, 3), prompts(device, 4)
    expected, inner_results = [greedy(model, each, 4).tolist() for each in (outer, inner)], []

    def generate_meanwhile(input_ids, scores):
        inner_results.append(greedy(model, inner, 4).tolist())
        return torch.zeros(1, dtype=torch.bool, device=device)

    moegraph.enable(model)
    assert greedy(model, outer, 4, stopping_criteria=[generate_meanwhile]).tolist() == expected[0]
    assert inner_results == [expected[1]] * 4


def test_one_call_s_nan_does_not_reach_the_next(device):
    model, batch = build("qwen3", device), prompts(device, 2, 2)
    batch["input_ids"][:] = 5
    expected = greedy(model, batch, 3)
    model.model.embed_tokens.weight.data[1] = torch.nan
    handle = moegraph.enable(model)
    greedy(model, {"input_ids": torch.ones(2, 5, dtype=torch.int64, device=device)}, 3)
    assert handle.stats()["empty_rows"] == 6
    assert torch.equal(greedy(model, batch, 3), expected)


def test_a_call_that_raises_gives_the_caller_s_cache_back(device, monkeypatch):
    def fail_late(self, input_ids, logits):
        if input_ids.shape[1] == 7:
            raise KeyError("from the processor")
        return logits

    monkeypatch.setattr(NoRepeatNGramLogitsProcessor, "__call__", fail_late)
    as_if_released(monkeypatch, __name__)  # so that it raises within a step on a slab
    model, batch = build("qwen3", device), prompts(device, 4)
    cache = model(batch["input_ids"][:, :2]).past_key_values
    moegraph.enable(model)
    with pytest.raises(KeyError):
        greedy(model, batch, past_key_values=cache, no_repeat_ngram_size=2)
    assert [layer.get_seq_length() for layer in cache.layers] == [6, 6]


def test_the_caller_s_code_sees_the_caller_s_cache_grow(device):
    model, cache = build("qwen3", device), DynamicCache()

    def is_full(input_ids, scores):
        return torch.tensor([cache.get_seq_length() >= 6], device=device)

    moegraph.enable(model)
    tokens = greedy(model, prompts(device, 4), past_key_values=cache, stopping_criteria=[is_full])
    assert tokens.shape == (1, 7)


@pytest.mark.parametrize("name", ["sdpa", "eager"])
def test_a_user_s_attention_under_a_stock_name_runs_in_every_step(device, monkeypatch, name):
    lengths, own = [], modeling_mixtral.eager_attention_forward
    own = ALL_ATTENTION_FUNCTIONS.get_interface(name, own)

    def noting(module, query, key, *args, **kwargs):
        lengths.append(key.shape[2])
        return own(module, query, key, *args, **kwargs)

    if name == "sdpa":
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, name, noting)
    else:
        monkeypatch.setattr(modeling_mixtral, "eager_attention_forward", noting)
    model = build("mixtral", device)
    model.set_attn_implementation(name)
    moegraph.enable(model)
    greedy(model, prompts(device, 3), 4)
    assert lengths == [3, 3, 4, 4, 5, 5, 6, 6]


def test_without_memory_for_a_slab_decoding_goes_on_with_breaks(device, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(static.StaticKVCaches, "_reserve", exhausted)
    model, batch = build("qwen3", device), prompts(device, 6, 2)
    expected = greedy(model, batch, 3, return_dict_in_generate=True)
    handle = moegraph.enable(model)
    assert_same_result(greedy(model, batch, 3, return_dict_in_generate=True), expected)
    assert decoding_segments(handle) == (1, 3)


def test_growing_batches_hold_less_than_twice_the_largest_slab(device):
    model, buckets = build("qwen3", device), range(1, 9)
    caches = static.StaticKVCaches(buckets)
    cache = model(prompts(device, 3)["input_ids"]).past_key_values
    found = [caches.find(cache, [None, None], torch.ones(rows, 3))._memory for rows in buckets]
    held = {each.data_ptr(): each.untyped_storage().nbytes() for each in found}
    assert sum(held.values()) < 2 * found[-1].nbytes
