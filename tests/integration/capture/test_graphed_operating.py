"""Running a step in a server: capture ahead of time, limits, memory and statistics."""

import ctypes
import gc
import sys
import warnings
import weakref

import pytest
import torch

import moegraph

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

passed_on = moegraph.eager(lambda x: x + 1)


def layers(count):
    def fn(x):
        for _ in range(count):
            x = x + passed_on(x * 2)
        return x

    return fn


def bytes_for(fn, buckets, example):
    step = moegraph.graphed(fn, buckets)
    step.capture(example, progress=False)
    return step.stats()["bytes"]


def test_capture_ahead_of_time_goes_largest_first_with_no_live_rows(device, capsys):
    cache, seen = torch.zeros(4, device=device), []
    note = moegraph.eager(lambda x: seen.append((len(x), moegraph.live_count())))

    def store(x, steps, *, slots):
        note(x)
        steps += 1
        cache[slots] = x + 1

    step = moegraph.graphed(store, (1, 2, 4), pad_values={"slots": 3})
    x, slots = torch.ones(3, device=device), torch.arange(3, device=device)
    steps = torch.zeros((), device=device)
    step.capture(x, steps, slots=slots)
    assert seen == [(4, 0), (2, 0), (1, 0)]
    assert (cache.tolist(), steps.item()) == ([0, 0, 0, 1], 0)
    assert "Capturing store: 100%" in capsys.readouterr().err

    step.capture(x, steps, slots=slots, progress=False)
    assert (len(seen), capsys.readouterr().err) == (3, "")
    for rows in (1, 2, 3):
        step(x[:rows], steps, slots=slots[:rows])
    assert (cache.tolist(), steps.item()) == ([2, 2, 2, 1], 3)
    assert (step.stats()["captures"], step.stats()["replays"]) == (3, 3)


def test_a_capture_ahead_of_time_that_fails_keeps_what_it_has(device):
    step = moegraph.graphed(lambda x: x + (x.item() if len(x) == 1 else 1), (1, 2))
    x = torch.ones(2, device=device)
    with pytest.raises(moegraph.CaptureError, match=r"test_graphed_operating.py.*on the host"):
        step.capture(x, progress=False)
    assert step(x).tolist() == [2, 2]
    assert step.stats()["replays"] == 1


def test_stats_tell_of_each_bucket_and_of_why_calls_ran_eagerly(device):
    step = moegraph.graphed(layers(2), (2, 4, 8))
    for rows in (4, 3, 4, 1, 9):
        step(torch.ones(rows, 64, device=device))
    stats = step.stats()
    assert {
        rows: (each["hits"], each["captures"], each["graphs"], each["segments"])
        for rows, each in stats["buckets"].items()
    } == {2: (0, 1, 1, 3), 4: (2, 1, 1, 3)}
    assert all(each["capture_seconds"] > 0 for each in stats["buckets"].values())
    assert stats["bytes"] == sum(each["bytes"] for each in stats["buckets"].values())
    assert stats["buckets"][4]["bytes"] >= 2 * 4 * 64 * 4
    assert {why: n for why, n in stats["eager_reasons"].items() if n} == {"too_many_rows": 1}


def test_more_layers_and_smaller_buckets_take_no_more_memory(device):
    x = torch.ones(1, 256, device=device)
    assert bytes_for(layers(12), (2, 4, 8), x) == bytes_for(layers(2), (8,), x)


@pytest.mark.parametrize("order", [(64, 1, 2), (1, 2, 64)])
def test_a_bucket_past_the_memory_budget_runs_eagerly_and_says_so(device, order):
    width = 1 << 16 if device.type == "cuda" else 16  # a GPU's pool grows by up to 20 MiB at once
    fn, x = layers(2), torch.randn(64, width, device=device)
    budget = bytes_for(fn, (64,), x) - 1
    step = moegraph.graphed(fn, (1, 2, 64), memory_budget=budget)
    with pytest.warns(RuntimeWarning, match=f"bucket of 64 rows.*memory_budget is {budget}") as got:
        for rows in order * 3:
            assert torch.equal(step(x[:rows]), fn(x[:rows]))
            assert step.stats()["bytes"] <= budget
    stats = step.stats()
    assert (len(got), got[0].filename) == (1, __file__)
    assert (stats["graphs"], list(stats["buckets"])) == (2, [1, 2])
    assert stats["eager_runs"] == stats["eager_reasons"]["memory_budget"] == 3


def test_a_bucket_past_the_budget_leaves_a_shared_pool_as_it_was():
    pool, x = moegraph.Pool(), torch.ones(64, 256)
    other = moegraph.graphed(layers(1), (1,), pool=pool)
    other(x[:1])
    backend, _ = pool._backend(x.device)
    before = backend.pool_bytes()
    with pytest.warns(RuntimeWarning, match="memory_budget"):
        moegraph.graphed(layers(2), (64,), pool=pool, memory_budget=1000)(x)
    assert backend.pool_bytes() == before > 0
    assert torch.equal(other(x[:1]), layers(1)(x[:1]))


def test_reset_gives_the_memory_back(device):
    storages = []
    note = moegraph.eager(lambda *xs: storages.extend(weakref.ref(x.untyped_storage()) for x in xs))
    pool = moegraph.Pool()
    step = moegraph.graphed(lambda x: (note(x, x + 1), x * 2), (4,), pool=pool)
    step.capture(torch.ones(4, 64, device=device), progress=False)
    storages.clear()
    step(torch.ones(4, 64, device=device))
    backend, _ = pool._backend(device)
    assert backend.pool_bytes() > 0
    assert [each() is None for each in storages] == [False, False]
    step.reset()
    assert backend.pool_bytes() == step.stats()["bytes"] == 0
    assert [each() is None for each in storages] == [True, True]


def test_debug_runs_the_function_every_time_on_the_same_padded_buffers(device):
    seen = []
    live = moegraph.eager(lambda x: x[: moegraph.live_count()] + 1)

    def fn(x, write):
        seen.append((x.data_ptr(), x.tolist(), live(x).tolist()))
        return x.add_(1) if write else x + 1

    step = moegraph.graphed(fn, (4,), pad_values={"x": -1}, debug=True)
    x = torch.ones(3, device=device)
    assert [step(x, True).tolist(), step(x[:1].expand(2), False).tolist()] == [[2] * 3, [3] * 2]
    assert x.tolist() == [2] * 3
    address = seen[0][0]
    assert seen == [(address, [1, 1, 1, -1], [2, 2, 2, 0]), (address, [2, 2, -1, -1], [3, 3, 0, 0])]
    stats = step.stats()
    assert (stats["captures"], stats["graphs"], stats["eager_reasons"]["debug"]) == (0, 0, 2)


@pytest.mark.parametrize(
    ("arguments", "blame"),
    [
        (lambda x, n: ((x, x[:, :n]), {}), r"shape of `mask` keeps changing \(now float32 \[1, 4"),
        (lambda x, n: ((x,), {"mask": [x, moegraph.whole(x[0, :n])]}), r"shape of `mask\[1\]`"),
        (lambda x, n: ((x, n % 2), {"scale": n / 2}), r"`scale` keeps changing \(now 2.0\)"),
        (lambda x, n: ((x, {"a": 0, "b": n}), {}), r"`mask\['b'\]` keeps changing"),
        (lambda x, n: ((x, [x] * n), {}), r"`mask` keeps changing \(now 'a list of 4'\)"),
        (lambda x, n: ((x.expand(n, 8), None), {}), "raise it, or use fewer buckets"),
    ],
    ids=["shape", "whole shape", "number", "entry", "length", "buckets"],
)
def test_one_warning_names_what_keeps_changing(device, arguments, blame):
    step = moegraph.graphed(lambda x, mask, scale=1: x + 1, range(1, 9), max_graphs=3)
    with pytest.warns(RuntimeWarning, match=f"max_graphs is 3.*{blame}") as caught:
        for n in range(1, 9):
            args, kwargs = arguments(torch.ones(1, 8, device=device), n)
            assert torch.equal(step(*args, **kwargs), args[0] + 1)
    assert (len(caught), caught[0].filename) == (1, __file__)
    assert (step.stats()["graphs"], step.stats()["eager_reasons"]["max_graphs"]) == (3, 5)


def test_a_warning_made_an_error_leaves_the_step_usable(device):
    step, x = moegraph.graphed(torch.add, max_graphs=1), torch.ones(1, device=device)
    step(x, 1)
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match=r"args\[1\]"):
        step(x, 2)
    assert [step(x, 2).item(), step(x, 1).item()] == [3, 2]


@pytest.mark.parametrize(("budget", "error"), [(-1, ValueError), (0.5, TypeError)])
def test_a_bad_memory_budget_is_refused(budget, error):
    with pytest.raises(error, match=f"memory_budget is {budget}"):
        moegraph.graphed(torch.neg, memory_budget=budget)


def test_100_000_replays_over_mixed_buckets_show_no_growth_in_memory(device):
    same = moegraph.eager(lambda x: x)
    step = moegraph.graphed(lambda x: same(x).neg(), (1, 2, 4, 8))
    batches = [torch.ones(rows, 64, device=device) for rows in (8, 1, 5, 2, 3)]

    def held_after(replays):
        for _ in range(replays // len(batches)):
            for x in batches:
                step(x)
        gc.collect()
        on_gpu = torch.cuda.memory_allocated() if device.type == "cuda" else 0
        return sys.getallocatedblocks(), heap_in_use() + on_gpu

    blocks, heap = held_after(1000)
    later_blocks, later_heap = held_after(100_000)
    # The smallest leak would take a block, or 32 bytes, in each replay of some bucket.
    assert later_blocks - blocks < 2000
    assert later_heap - heap < 200_000
    assert step.stats()["replays"] == 101_000 - 4


def heap_in_use():
    """The bytes that malloc has handed out."""

    class Info(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_size_t * 10),)

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Info
    fields = mallinfo2().fields
    return fields[4] + fields[7]  # hblkhd and uordblks
