"""Padded rows reach no result and no state, and cost a row-wise step nothing."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import moegraph

ROWS = (5, 7, 8, 3, 6, 5, 1, 2, 8)  # the first call is padded, to as many rows as there are columns
same = moegraph.eager(lambda x: x)


def ramp(x, length=16):
    return torch.arange(length, dtype=x.dtype, device=x.device)


def by_heads(x):
    rows, width = x.shape
    heads = x.view(rows, 2, 2, width // 4)
    return functional.scaled_dot_product_attention(heads, heads, heads).reshape(rows, -1)


def flattened(x):
    tokens = x.reshape(-1, 2).softmax(-1)
    return tokens.view(len(x), -1)


def filled_in(x):
    out = torch.zeros(x.shape[0], 10, device=x.device)
    out[:, 1:9] = x
    return out


def experts(x):
    gating, alignment = moegraph.route(x, 2, 4)
    return moegraph.combine(moegraph.dispatch(x, alignment).tanh(), alignment, gating.weights)


ROW_WISE = {
    "norm": lambda x: x * x.pow(2).mean(-1, keepdim=True).rsqrt().nan_to_num(),
    "layer norm": lambda x: functional.layer_norm(x, x.shape[-1:]),
    "product": lambda x: (ramp(x, 24).view(3, 8) @ x.T).T,
    "einsum": lambda x: torch.einsum("bi,bj->bij", x, x).flatten(1),
    "halves": lambda x: torch.cat([-x[:, 4:], x[:, :4], x[:, 8:]], -1),
    "stack": lambda x: torch.stack(x.chunk(2, 1)).sum(0),
    "twice": lambda x: torch.cat([x, -x]).exp().view(2, -1, 8)[1],
    "top-k": lambda x: torch.zeros_like(x).scatter(1, *x.topk(2)[::-1]).cumsum(1),
    "lookup": lambda x: ramp(x)[x.argmax(-1)] + functional.one_hot(x.argmin(-1), 8).sum(1),
    "own pick": lambda x: x[torch.arange(len(x), device=x.device), x.argmax(-1)],
    "positions": lambda x: x + ramp(x)[: len(x), None] + torch.ones(len(x), 1, device=x.device),
    "convolution": lambda x: functional.conv1d(x[:, None], ramp(x, 3).view(1, 1, 3)),
    "width": lambda x: x / x.shape[-1] ** 0.5 * 8,
    "heads": by_heads,
    "flattened": flattened,
    "filled in": filled_in,
    "experts": experts,
    "sample": lambda x: moegraph.sample(x, seeds=1, positions=0).tokens,
    "numbers in a break": moegraph.eager(lambda x: x.view(len(x), -1).topk(8).values * 0.5 / 4),
    "break": lambda x: moegraph.eager(by_heads)(x * 2) + 1,
}
MIXING = {
    "mean": lambda x: x.mean(),
    "centred": lambda x: x - x.mean(0),
    "maximum": lambda x: x - (x - 9).amax(0),
    "softmax": lambda x: x.softmax(0),
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(1, 0),
    "sort": lambda x: x.sort(0).values,
    "last row": lambda x: x + x[-1],
    "differences": lambda x: torch.cat([x[:1], x[1:] - x[:-1]]),
    "attention": lambda x: (x @ x.T).softmax(-1) @ x,
    "fused attention": lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3)[
        0, 0
    ],
    "columns": lambda x: x @ x.T,
    "renorm": lambda x: torch.renorm(x + 1, 2, 1, 1.0),
    "whole": lambda x: moegraph.whole(x * 2),
    "counts": lambda x: moegraph.whole(ramp(x).index_add(0, x.argmax(1), x[:, 0] + 1)),
    "batch norm": lambda x: functional.batch_norm(
        x[..., None].repeat(1, 1, 2), None, None, training=True
    ),
}
BY_COUNT = {
    "len": lambda x: x / len(x),
    "numel": lambda x: x * x.numel(),
    "ones": lambda x: x + torch.ones(x.shape[0], device=x.device).sum(),
    "linspace": lambda x: x + torch.linspace(0, 1, x.size(0), device=x.device)[:, None],
    "suffix": lambda x: x + ramp(x)[-len(x) :, None],
    "branch": lambda x: x * 2 if len(x) > 5 else x + 0,
    "one count": lambda x: x * 2 if len(x) == 6 else x * 3,
    "constant": lambda x: (x + 1, len(x)),
    "expanded": lambda x: x + ramp(x, 8).expand_as(x).sum(0),
    "cached": lambda x: x * table(len(x), x.device),
}


@functools.cache
def table(count, device):
    return torch.full((), count, device=device)


def compare(fn, device, rows=ROWS):
    step = moegraph.graphed(fn)
    for count in rows:
        x = torch.randn(count, 8, device=device)
        torch.testing.assert_close(step(x), fn(x))
    return step.stats()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ROW_WISE)
def test_a_row_wise_step_takes_one_graph_a_bucket(device, mode, name):
    with mode():
        stats = compare(ROW_WISE[name], device)
    assert (list(stats["buckets"]), stats["captures"], stats["eager_runs"]) == ([1, 2, 4, 8], 4, 0)


@pytest.mark.parametrize("rows", [ROWS, ROWS[::-1]], ids=["padded first", "full first"])
@pytest.mark.parametrize("name", MIXING | BY_COUNT)
def test_a_step_that_mixes_rows_replays_graphs_of_its_exact_rows(device, name, rows):
    table.cache_clear()
    stats = compare((MIXING | BY_COUNT)[name], device, rows)
    assert (stats["captures"], stats["replays"], stats["padded_rows"]) == (7, 2, 0)


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize("place", ["after", "within"])
def test_rows_may_be_mixed_once_a_break_has_run(device, name, place):
    runs, mix = [], MIXING[name]
    note = moegraph.eager(lambda x: (runs.append(None), mix(x) if place == "within" else x)[1])
    stats = compare(lambda x: note(x) if place == "within" else mix(note(x)), device, (5, 5, 5, 7))
    assert (len(runs), stats["replays"]) == (2 * 4, 1)


def by_length(x):
    return x / len(x)


def by_fewer(x):
    rows, _ = x.shape
    return x / (rows - 1)


def by_request(x):
    return torch.stack([x[row] + row for row in range(len(x))])


@pytest.mark.parametrize("fn", [by_length, by_fewer, by_request])
@pytest.mark.parametrize("first", [lambda x: x, same], ids=["first", "second"])
def test_a_break_that_computes_with_its_count_gets_the_live_rows(device, first, fn):
    compare(lambda x: moegraph.eager(fn)(first(x)), device, (5, 5, 8, 7))


def test_a_cache_that_a_break_extends_or_advances_gets_no_padded_rows(device):
    cache, lengths = [torch.empty(0, 8, device=device)], torch.zeros(4, device=device)

    @moegraph.eager
    def extend(x):
        cache[0] = torch.cat([cache[0], x])

    @moegraph.eager
    def advance(x):
        lengths[: len(x)] += 1

    for step in moegraph.graphed(extend), moegraph.graphed(advance):
        for x in torch.ones(3, 3, 8, device=device):
            step(x)
    assert (len(cache[0]), lengths.tolist()) == (9, [3, 3, 3, 0])


def test_a_cache_that_is_filled_at_another_row_count_gets_its_values(device):
    numbers = functools.cache(lambda count: torch.arange(1, count + 1, device=device))
    moegraph.graphed(lambda x: x * numbers(len(x))[:, None])(torch.ones(7, 8, device=device))
    assert numbers.cache_info().currsize > 2  # beside the call's rows and the bucket's
    for count in range(1, 9):
        assert numbers(count).tolist() == list(range(1, count + 1))


def test_a_lazy_module_is_set_up_once_by_a_step_that_mixes_rows(device):
    layer = nn.LazyLinear(8, device=device)
    with torch.no_grad():
        compare(lambda x: layer(x).softmax(0), device, (3, 3, 3))
    assert layer.in_features == 8


def test_starting_over_does_not_repeat_a_lazy_set_up(device):
    layer = nn.Linear(8, 8, device=device)
    merged, layer.delta = layer.weight + 1, 1
    total = functools.cache(lambda: torch.zeros(8, device=device))

    def fn(x):
        if hasattr(layer, "delta"):
            layer.weight.data = layer.weight.data + layer.delta
            del layer.delta
        total().add_((x + 1).sum(0))

    moegraph.graphed(fn)(torch.ones(3, 8, device=device))
    assert torch.equal(layer.weight, merged)
    assert total().tolist() == [6] * 8


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: same(x) / len(x),
        moegraph.eager(lambda x: by_length(x)),
        lambda x: moegraph.eager(lambda x, count: x / count)(x, len(x)),
        lambda x: moegraph.eager(lambda x, count: x / count)(x, count=len(x)),
        lambda x: moegraph.eager(lambda x, counts: x / counts[0])(x, [len(x)]),
        lambda x: moegraph.eager(lambda x, counts: x / counts["x"])(x, {"x": len(x)}),
    ],
    ids=["after a break", "in a helper of a break", "by position", "by name", "list", "dict"],
)
def test_a_first_call_that_can_neither_be_mended_nor_start_over_is_refused(device, fn):
    step, x = moegraph.graphed(fn), torch.randn(3, 8, device=device)
    with pytest.raises(moegraph.CaptureError, match=r"test_graphed_padding.py.*exact rows"):
        step(x)
    for _ in range(2):
        torch.testing.assert_close(step(x), fn(x))


WRITES = {
    "slots": lambda cache, x, slots: cache.__setitem__(slots, x),
    "constant": lambda cache, x, slots: cache.index_fill_(0, slots, 7),
    "add": lambda cache, x, slots: cache.index_add_(0, slots, x + 1),
    "prefix": lambda cache, x, slots: cache[: len(x)].copy_(x + 2),
    "out": lambda cache, x, slots: torch.cos(x, out=cache[: len(x)]),
    "cleared": lambda cache, x, slots: cache[: len(x)].zero_(),
    "average": lambda cache, x, slots: cache[0].lerp_(x.mean(0), 0.5),
    "statistics": lambda cache, x, slots: functional.batch_norm(x, *cache[:2], training=True),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("before", ["nothing", "capture", "a break"])
def test_padded_rows_never_reach_state(device, name, before):
    if before == "a break" and name in ("prefix", "out", "cleared"):
        before = "a full call"

    def make():
        cache, calls = torch.ones(9, 8, device=device), torch.zeros((), device=device)

        def fn(x, slots):
            calls.add_(1)
            WRITES[name](cache, same(x) if before == "a break" else x, slots)

        return fn, cache, calls

    (fn, *expected), (wrapped, *state) = make(), make()
    step = moegraph.graphed(wrapped, (4, 8))
    for at, rows in enumerate((4, 3, 7) if before == "a full call" else (3, 3, 7, 4)):
        arguments = torch.randn(rows, 8, device=device), torch.arange(1, rows + 1, device=device)
        if before == "capture" and not at:
            with pytest.warns(RuntimeWarning, match="nothing is captured ahead of time"):
                step.capture(*arguments, progress=False)
        step(*arguments), fn(*arguments)
        torch.testing.assert_close(state, expected)


def test_a_large_cache_is_not_copied_to_start_over(device):
    cache = torch.ones(1 << 21, 8, device=device)
    step = moegraph.graphed(lambda x, slots: cache.__setitem__(slots, x))
    step(torch.zeros(3, 8, device=device), torch.tensor([1, 2, 3], device=device))
    assert cache[:5, 0].tolist() == [1, 0, 0, 0, 1]


def test_our_operations_take_the_live_count_by_default(device):
    history, expected = (moegraph.History.zeros(8, 8, device=device) for _ in range(2))

    def fn(x, limit, history=history):
        moegraph.remember(history, x.argmax(1))
        flat = moegraph.route(x.view(-1, 4), 2, 1)[1]
        limited = (
            moegraph.route(x, 2, 1, num_valid=limit)[1],
            moegraph.route(x, 2, 1, num_valid=6)[1],
        )
        return [
            moegraph.whole(each.counts) for each in (moegraph.route(x, 2, 1)[1], flat, *limited)
        ]

    step = moegraph.graphed(fn, (8,))
    for rows in (3, 7, 1, 8):
        arguments = torch.randn(rows, 8, device=device), torch.tensor(5, device=device).int()
        torch.testing.assert_close(step(*arguments), fn(*arguments, expected))
        torch.testing.assert_close(history, expected)
    assert step.stats()["captures"] == 1


def test_state_with_as_many_rows_as_the_bucket_gets_no_count(device):
    logits = torch.randn(4, 8, device=device)
    step = moegraph.graphed(lambda x: moegraph.route(logits, 2, 1)[1].counts.sum())
    assert [step(logits[:3]).item() for _ in range(2)] == [8, 8]


def test_our_operations_in_a_break_count_no_padded_rows(device):
    count = moegraph.eager(lambda x: moegraph.route(x, 2, 1)[1].counts.sum())
    step = moegraph.graphed(lambda x: count(x))
    assert [step(torch.randn(n, 8, device=device)).item() for n in (3, 3, 3, 4)] == [6, 6, 6, 8]


def test_a_step_within_a_break_is_not_given_padded_rows_to_mix(device):
    inner = moegraph.eager(moegraph.graphed(MIXING["centred"]))
    step = moegraph.graphed(lambda x: inner(x + 1))
    for x in torch.randn(3, 3, 8, device=device):
        torch.testing.assert_close(step(x), x - x.mean(0))


def test_a_step_in_charge_gets_its_padded_rows_however_late_it_says_so(device):
    def divided(total):
        return total / moegraph.live_rows()[0]

    step = moegraph.graphed(lambda x: divided(x.sum()), (4,))
    assert [step(torch.ones(rows, device=device)).item() for rows in (3, 2, 4)] == [1, 1, 1]
    assert (step.stats()["captures"], step.stats()["padded_rows"]) == (1, 3)


def test_an_error_that_only_padding_causes_is_not_the_callers(device):
    table = torch.arange(3, device=device)
    step = moegraph.graphed(lambda x: x + table[: len(x)], (4,))
    assert step(table).tolist() == [0, 2, 4]


def test_an_error_of_the_function_costs_it_no_padding(device):
    divisors = [0]
    step, x = moegraph.graphed(lambda x: x * (1 / divisors[0]), (4,)), torch.ones(3, device=device)
    with pytest.raises(ZeroDivisionError):
        step(x)
    divisors[0] = 1
    assert step(x).tolist() == [1] * 3
    assert list(step.stats()["buckets"]) == [4]


def test_no_rows_are_no_padded_rows(device):
    step = moegraph.graphed(lambda x: (x + 1).sum())
    assert [step(torch.ones(rows, device=device)).item() for rows in (1, 0, 0)] == [2, 0, 0]


@pytest.mark.parametrize("max_graphs", [0, 8])
def test_a_forced_bucket_is_refused_if_its_padding_would_leak(device, max_graphs):
    cache = torch.ones(4, device=device)
    step = moegraph.graphed(lambda x: cache.add_(x.mean()).sum(), max_graphs=max_graphs)
    for _ in range(2):
        with pytest.raises(moegraph.CaptureError, match="padded to a given bucket"):
            step.in_bucket(4, torch.ones(3, device=device))
    assert cache.tolist() == [1] * 4


def test_a_module_with_attention_over_its_batch_is_told_from_one_without(device):
    x = torch.randn(4, 2, 8, device=device)
    for batch_first, graphs in [(True, 1), (False, 2)]:
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first, device=device).eval()
        step = moegraph.graphed(layer)
        with torch.no_grad():
            for rows in (3, 4):
                torch.testing.assert_close(step(x[:rows]), layer(x[:rows]))
        assert step.stats()["graphs"] == graphs
