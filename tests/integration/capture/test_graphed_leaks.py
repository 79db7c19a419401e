"""A step leaves nothing behind: no memory, no instance, and no mode after Ctrl-C."""

import copy
import gc
import itertools
import pickle
import subprocess
import sys
import weakref

import pytest
import torch

import moegraph
from test_graphed_operating import heap_in_use


def test_replays_of_our_operations_do_not_grow_the_heap():
    x = torch.randn(3, 8)
    step = moegraph.graphed(
        lambda x: (moegraph.route(x, 2, 1), moegraph.sample(x, seeds=1, positions=0))
    )

    def heap_after(calls):
        for _ in range(calls):
            step(x)
        gc.collect()
        return heap_in_use()

    before = heap_after(500)
    assert heap_after(5000) - before < 40_000  # the smallest leak would be 32 bytes a call


def test_buckets_first_used_in_ascending_order_take_linear_memory(device):
    width = 1 << 17 if device.type == "cuda" else 256  # past the sizes that torch packs together
    ahead, on_use = (moegraph.graphed(torch.neg, range(1, 61)) for _ in range(2))
    x = torch.empty(60, width, device=device)
    ahead.capture(x[:1], progress=False) if device.type == "cpu" else ahead(x)
    for rows in range(1, 61, 1 if device.type == "cpu" else 2):
        on_use(x[:rows])
    assert on_use.stats()["bytes"] <= 4 * ahead.stats()["bytes"]


class Engine:
    def __init__(self, factor):
        self.factor = factor

    @moegraph.eager
    def attend(self, x):
        return x * self.factor

    @moegraph.graphed(pad_values={"x": 1})
    def step(self, x):
        return self.attend(x + 1)


def test_a_graphed_method_goes_with_its_instance(device):
    engines = [Engine(1), Engine(2)]
    x = torch.ones(3, device=device)
    engines[1].step.capture(x, progress=False)
    assert [each.step(x)[0].item() for each in engines * 2] == [2, 4, 2, 4]
    assert [each.step.stats()["replays"] for each in (*engines, Engine)] == [1, 2, 3]
    alive = list(map(weakref.ref, engines))
    engines.clear()
    gc.collect()
    assert [each() for each in alive] == [None, None]


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_the_instance_has_its_own_step(duplicate):
    engine, x = Engine(1), torch.ones(1)
    engine.step(x)
    other = duplicate(engine)
    other.factor = 2
    assert [other.step(x).item(), engine.step(x).item()] == [4, 2]


def thread_state():
    return (
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        torch._C._is_torch_function_enabled(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_cache_enabled(),
        moegraph.live_rows(),
        torch.cpu.synchronize,
    )


@pytest.mark.parametrize(("calls_before", "stride"), [(0, 23), (1, 1)], ids=["capture", "replay"])
def test_ctrl_c_anywhere_leaves_the_thread_and_the_step_usable(monkeypatch, calls_before, stride):
    """Python delivers a signal as a function begins, or as a built-in one returns."""
    monkeypatch.setattr(sys, "unraisablehook", id)  # Python drops one that strikes a finalizer
    negate, x, before = moegraph.eager(torch.neg), torch.ones(3, 2), thread_state()
    for moment in itertools.count(0, stride):
        step, events = moegraph.graphed(lambda x: negate(x.view(len(x), 2)) * 2), itertools.count()
        for _ in range(calls_before):
            step(x)

        def interrupt(frame, event, _, events=events, moment=moment):
            if event in ("call", "c_return") and next(events) == moment:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            step(x)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert thread_state() == before, moment
        assert torch.equal(step(x), -2 * x), moment
        if next(events) <= moment:
            break
    assert moment > 20


def test_a_script_that_still_holds_a_step_exits_quietly():
    script = (
        "import torch, moegraph\n"
        "step = moegraph.graphed(lambda x: moegraph.eager(torch.neg)(x) + 1)\n"
        "step(torch.ones(3))\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stderr == ""
