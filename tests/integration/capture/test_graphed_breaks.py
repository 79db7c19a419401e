"""Functions that run for real between a step's graphs."""

import itertools

import pytest
import torch

import moegraph

MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


def test_a_break_runs_once_in_every_call_on_that_calls_values(device):
    log = []

    @moegraph.eager
    def observe(x, log):
        log.append((x.tolist(), moegraph.live_count(), moegraph.live_rows().item()))
        return x * len(log)

    step = moegraph.graphed(lambda x: observe(x + 1, log) + 1, buckets=(2,))
    results = [step(torch.full((rows,), rows, device=device)).tolist() for rows in (1, 2, 0, 3)]
    assert results == [[3], [7, 7], [], [17] * 3]
    assert log == [([2, 1], 1, 1), ([3, 3], 2, 2), ([1, 1], 0, 0), ([4] * 3, 3, 3)]
    assert moegraph.live_count() is None


def test_live_rows_from_a_break_are_padded_with_zeros(device):
    @moegraph.eager
    def live(x):
        return {"x": x[: moegraph.live_count()], "sizes": moegraph.whole(x.new_ones(7)), "n": 2}

    def fn(x):
        result = live(x + 1)
        return result["x"].sum() * result["n"] + result["sizes"].sum()

    step = moegraph.graphed(fn, buckets=(4,))
    assert [step(torch.ones(rows, device=device)).item() for rows in (4, 1, 3)] == [23, 11, 19]


def test_intermediates_outlast_breaks_and_other_buckets(device):
    shift = moegraph.eager(lambda x: x.roll(1, 1))

    def fn(x):
        for _ in range(3):
            x = x.sin() + shift(x * 2) * shift(x.cos())
        return x

    step = moegraph.graphed(fn, buckets=(1, 2, 4))
    for rows in (4, 1, 2, 1, 4, 2):
        x = torch.randn(rows, 16, device=device)
        assert torch.equal(step(x), fn(x))


@pytest.mark.parametrize(("capture_mode", "replay_mode"), list(itertools.product(MODES, MODES)))
def test_a_break_writes_in_place_in_any_mode(device, capture_mode, replay_mode):
    @moegraph.eager
    def bump(column, intermediate):
        column += 1
        intermediate += 10

    def fn(x):
        y = x * 2
        bump(x[:, 0], y)
        return y + x

    step = moegraph.graphed(fn, buckets=(4,))
    for mode in (capture_mode, replay_mode):
        with mode():
            x = torch.ones(1, 2, device=device)
            assert step(x).tolist() == [[14, 13]]
            assert x.tolist() == [[2, 1]]
    assert step.stats()["replays"] == 1


def test_adjacent_breaks_leave_no_empty_segments(device):
    inner = moegraph.eager(lambda x: x + 1)
    outer = moegraph.eager(lambda x: inner(x) * 2)
    step = moegraph.graphed(lambda x: outer(outer(x) + 1).view(-1), buckets=(1,))
    assert [step(torch.full((1,), n, device=device)).item() for n in (0, 1)] == [8, 12]
    assert step.stats()["segments"] == 1


def test_a_break_may_call_a_step_of_another_pool_only(device):
    pool = moegraph.Pool()
    inner = moegraph.graphed(lambda x: x * 2, pool=pool)
    x = torch.ones(2, device=device)

    def fn(x):
        return moegraph.eager(inner)(x + 1) + 1

    outer = moegraph.graphed(fn)
    assert [outer(x).tolist(), outer(x + 1).tolist()] == [[5, 5], [7, 7]]
    assert inner.stats()["replays"] == 1
    with pytest.raises(moegraph.CaptureError):
        moegraph.graphed(fn, pool=pool)(x)


@pytest.mark.parametrize(
    "result",
    [
        lambda x, n: (x, n),
        lambda x, n: [x] * n,
        lambda x, n: x[:, :n],
        lambda x, n: x[: 5 - n],
        lambda x, n: x.double() if n > 1 else x,
    ],
    ids=["value", "count", "shape", "rows", "dtype"],
)
def test_a_break_whose_result_changes_form_is_refused(device, result):
    n = 1
    changing = moegraph.eager(lambda x: result(x, n))
    step = moegraph.graphed(lambda x: (changing(x), x + 1)[1], buckets=(4,))
    x = torch.ones(2, 3, device=device)
    step(x)
    n = 2
    with pytest.raises(moegraph.CaptureError, match=r"(?s)test_graphed_breaks.py.*changing\(x\)"):
        step(x)
    n = 1
    assert torch.equal(step(x), x + 1)


def test_an_error_in_a_break_passes_through(device):
    @moegraph.eager
    def positive(x):
        if (x < 0).any():
            raise KeyError("negative")
        return x

    step = moegraph.graphed(lambda x: positive(x * 2) + 1, buckets=(1,))
    x = torch.ones(1, device=device)
    for _ in ("capture", "replay"):
        with pytest.raises(KeyError, match="negative"):
            step(-x)
        assert moegraph.live_rows() is None
        assert step(x).item() == 3
