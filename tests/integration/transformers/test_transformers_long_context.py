"""Attention to the static cache reads the tokens that it holds, and not its empty slots."""

import pytest
import torch
from torch.nn import functional

import moegraph
from moegraph.engines.transformers.attention import one_token, static
from tiny_models import build, greedy, prompts

pytestmark = pytest.mark.filterwarnings("error:moegraph cannot serve")


def ragged_attention(q, k, v, cum_q, cum_k, max_q, max_k, *_, scale=None, seqused_k=None):
    """What `_flash_attention_forward` computes for one query a sequence."""
    assert (max_q, cum_q.tolist(), len(cum_k)) == (1, [*range(len(q) + 1)], len(q) + 1)
    assert q.shape[1] > k.shape[1], "else it does not share the keys among blocks"
    outputs = []
    for query, start, count in zip(q, cum_k.tolist(), seqused_k.tolist(), strict=False):
        assert 0 < count <= max_k
        keys, values = (each[start : start + count, 0] for each in (k, v))
        outputs.append(functional.scaled_dot_product_attention(query, keys, values, scale=scale))
    return torch.stack(outputs), *(q.new_empty(0) for _ in range(4))


@pytest.fixture
def flashes(device, monkeypatch):
    """Lists the steps' uses of flash attention, by the slots of each. A CPU gets its formula."""
    slots, find_runs = [], one_token._find_runs

    def noting(mask, heads):
        slots.append(mask.shape[3])
        return find_runs(mask, heads)

    monkeypatch.setattr(one_token, "_find_runs", noting)
    monkeypatch.setattr(one_token, "LEAST_FLASH_SLOTS", 4)
    monkeypatch.setattr(static, "flash_agrees", lambda *_: True)  # or it would be listed too
    monkeypatch.setattr(static, "SHORTEST_SPAN", 8)
    if device.type == "cpu":
        monkeypatch.setattr(static, "may_flash", lambda *_: True)
        monkeypatch.setattr(one_token, "_suits_flash", lambda *_: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", ragged_attention, "CPU")
        yield slots


def assert_logits_as_stock(model, batch, new_tokens):
    """Has the stock model score our tokens, since a near tie may go either way."""
    handle = moegraph.enable(model)
    result = greedy(model, batch, new_tokens, output_logits=True, return_dict_in_generate=True)
    stats = handle._runner.decode.stats()
    assert stats["segments"] == 2 * stats["graphs"], "the only break keeps the logits"
    handle.disable()
    mask = functional.pad(batch["attention_mask"], (0, new_tokens - 1), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        stock = model(result.sequences[:, :-1], attention_mask=mask, position_ids=positions)
    tolerance = 1e-4 if model.dtype == torch.float32 else 5e-2
    expected = stock.logits[:, -new_tokens:].float()
    torch.testing.assert_close(torch.stack(result.logits, 1), expected, atol=tolerance, rtol=0)


def flash_model(device, **options):
    # With every expert picked, rounding cannot change the routing.
    model = build("mixtral", device, num_local_experts=2, num_hidden_layers=1, **options)
    return model.half() if device.type == "cuda" else model


@pytest.mark.parametrize(
    ("lengths", "options", "slots"),
    [
        ((6, 2, 4), {}, {8, 16}),
        ((9,), {"num_key_value_heads": 4}, {16}),
        # The window wraps around, and still holds padding until the span of 16.
        ((6, 3), {"sliding_window": 5}, {5}),
        ((9, 2), {"sliding_window": 5}, set()),
    ],
    ids=["padded", "ungrouped", "window", "padding in the window"],
)
def test_flash_attention_gets_each_request_s_own_tokens(device, flashes, lengths, options, slots):
    assert_logits_as_stock(flash_model(device, **options), prompts(device, *lengths), 6)
    assert set(flashes) == slots


def test_a_gap_in_a_prompt_keeps_the_mask_and_a_later_call_does_not(device, flashes):
    model, whole = flash_model(device), prompts(device, 4, 4)
    with_gap = whole | {"attention_mask": whole["attention_mask"].clone()}
    with_gap["attention_mask"][1, 2] = 0
    assert_logits_as_stock(model, with_gap, 3)
    assert not flashes
    moegraph.enable(model)
    greedy(model, with_gap, 3)
    greedy(model, whole, 3)
    assert set(flashes) == {8}


@pytest.mark.parametrize("fault", [None, "ignores the lengths", "raises"])
def test_a_flash_kernel_is_tried_before_it_is_trusted(device, flashes, monkeypatch, fault):
    flash = one_token.Visible._flash

    def faulty(visible, query, keys, values, scale):
        if fault == "raises":
            raise RuntimeError("unknown keyword")
        if fault:
            return functional.scaled_dot_product_attention(query, keys, values, scale=scale)
        return flash(visible, query, keys, values, scale)

    monkeypatch.setattr(one_token.Visible, "_flash", faulty)
    monkeypatch.setattr(static, "flash_agrees", one_token.flash_agrees.__wrapped__)
    assert_logits_as_stock(flash_model(device), prompts(device, 4, 2), 3)
    assert (8 in flashes) == (fault is None)


def test_one_cpu_graph_reads_further_as_the_context_grows(monkeypatch):
    load = static.StaticKVCache.load

    def load_and_poison(cache, *arguments):
        load(cache, *arguments)
        for keys, values in cache._layers:  # A step that read past its own token would meet these.
            keys[:, :, 29:] = values[:, :, 29:] = torch.nan

    monkeypatch.setattr(static.StaticKVCache, "load", load_and_poison)
    model = build("granite", "cpu", num_hidden_layers=1)
    assert_logits_as_stock(model, prompts("cpu", 29, 5, 17), 6)
