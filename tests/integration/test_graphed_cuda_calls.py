"""The CUDA backend's calls to torch.cuda, against a stand-in that needs no GPU (bar the last test).

This shows their order and the graphs' lifetimes, and nothing of what a GPU does with them.
"""

import contextlib
import gc
import itertools
import subprocess
import sys
import warnings
import weakref

import pytest
import torch

import moegraph
from moegraph.capture import pool
from moegraph.capture.cuda_backend import CudaBackend


class StandIn:
    def __init__(self):
        self.log, self.pools, self.graphs = [], [], weakref.WeakSet()
        self.capturing = self.empty = self.invalidated = False
        self.caller, self.side = Stream(self, "caller"), Stream(self, "side")
        self.current = self.caller

    def memory_snapshot(self, pool):
        """Every segment takes another 1,000 bytes."""
        return [{"total_size": 1000}] * self.pools.count(pool)

    @contextlib.contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous


class Stream:
    def __init__(self, cuda, name):
        self.cuda, self.name = cuda, name

    def wait_stream(self, other):
        self.cuda.log.append(f"{self.name} waits for {other.name}")


class Graph:
    def __init__(self, cuda):
        self.cuda = cuda
        cuda.graphs.add(self)

    def capture_begin(self, pool, capture_error_mode):
        assert capture_error_mode == "thread_local"
        assert not (self.cuda.capturing or gc.isenabled() or torch.is_inference_mode_enabled())
        self.cuda.capturing = True
        self.cuda.pools.append(pool)
        self.cuda.log.append(f"begin on {self.cuda.current.name}")

    def capture_end(self):
        self.cuda.capturing = False
        self.cuda.log.append(f"end on {self.cuda.current.name}")
        if self.cuda.invalidated:
            self.cuda.invalidated = False
            raise RuntimeError("operation failed due to a previous error during capture")
        if self.cuda.empty:
            warnings.warn("The CUDA Graph is empty.", stacklevel=1)

    def replay(self):
        self.cuda.log.append(f"replay on {self.cuda.current.name}")


@pytest.fixture
def cuda(monkeypatch):
    cuda = StandIn()
    monkeypatch.setitem(pool._BACKENDS, "cpu", CudaBackend)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: cuda.side)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: cuda.current)
    monkeypatch.setattr(torch.cuda, "stream", cuda.stream)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: cuda.log.append("empty cache"))
    monkeypatch.setattr(
        torch._C,
        "_cuda_endAllocateToPool",
        lambda _, pool: cuda.log.append(f"leave pool {pool}"),
        raising=False,
    )
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: Graph(cuda))
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", itertools.count().__next__)
    monkeypatch.setattr(torch.cuda, "memory_snapshot", cuda.memory_snapshot)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    # A real pool keeps the memory that a graph's tensors address.
    unclaimed, mapped = CudaBackend._unclaimed, []
    monkeypatch.setattr(
        CudaBackend, "_unclaimed", lambda self, s: (mapped.append(s), unclaimed(self, s))[1]
    )
    return cuda


def test_captures_on_a_side_stream_and_replays_on_the_callers(cuda):
    note = moegraph.eager(lambda: cuda.log.append(f"break on {cuda.current.name}"))
    step = moegraph.graphed(lambda x: (x + 1, note(), x + 2))
    with torch.inference_mode():
        step(torch.ones(1))
    step(torch.ones(1))
    assert cuda.log == [
        *("side waits for caller", "break on side", "empty cache"),
        *("begin on side", "end on side") * 2,
        "caller waits for side",
        *("replay on caller", "break on caller", "replay on caller"),
    ]
    assert gc.isenabled()


def test_empty_graphs_are_not_replayed(cuda):
    cuda.empty = True
    step = moegraph.graphed(lambda x: x)
    assert [step(torch.ones(1)).item(), step(torch.zeros(1)).item()] == [1, 0]
    assert "replay on caller" not in cuda.log


def test_graphs_of_one_stream_retire_together_with_their_pools(cuda):
    shared = moegraph.Pool()
    steps = [moegraph.graphed(torch.neg, pool=each) for each in (shared, shared, None)]
    for step in steps:
        step(torch.ones(1))
    for step in steps:
        assert len(cuda.graphs) == 3
        step.reset()
    assert len(cuda.graphs) == 0
    steps[0](torch.ones(1))
    assert cuda.pools == [0, 0, 1, 2]


def test_a_failed_recording_stops_the_capture(cuda):
    def fn(x):
        if cuda.capturing:
            raise RuntimeError("operation not permitted when stream is capturing")
        return x

    with pytest.raises(moegraph.CaptureError, match=r"(?s)not permitted.*raise RuntimeError"):
        moegraph.graphed(fn)(torch.ones(1))
    assert not cuda.capturing
    assert cuda.current is cuda.caller
    assert gc.isenabled()


def test_a_call_on_another_stream_waits_for_the_last(cuda):
    step = moegraph.graphed(torch.neg)
    step(torch.ones(1))
    cuda.log.clear()
    with cuda.stream(Stream(cuda, "other")):
        step(torch.ones(1))
        step(torch.ones(1))
    assert cuda.log == ["other waits for caller", "replay on other", "replay on other"]


def test_an_invalidated_capture_leaves_its_pool_and_ends_another(cuda):
    step = moegraph.graphed(torch.neg)
    cuda.invalidated = True
    with pytest.raises(RuntimeError, match="previous error"):
        step(torch.ones(1))
    assert cuda.log[-4:] == [
        "leave pool 0",
        "begin on side",
        "end on side",
        "caller waits for side",
    ]
    assert step(torch.ones(1)).item() == -1
    assert cuda.pools[-1] != 0


def test_graphs_released_during_a_recording_outlast_it(cuda, monkeypatch):
    other, alive = moegraph.graphed(torch.neg), []
    other(torch.ones(1))
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: Stream(cuda, "another"))

    def fn(x):
        if cuda.capturing:
            other.reset()
            alive.append(len(cuda.graphs))

    step = moegraph.graphed(fn)
    step(torch.ones(1))
    assert (alive, len(cuda.graphs)) == ([2], 1)


def test_a_pool_past_the_budget_goes_with_all_its_graphs(cuda):
    step = moegraph.graphed(torch.neg, (1, 2), memory_budget=1500)
    step(torch.ones(1))
    assert step.stats()["bytes"] == 1004
    with pytest.warns(RuntimeWarning, match="would hold 2012 bytes"):
        assert step(torch.ones(2)).tolist() == [-1, -1]
    assert len(cuda.graphs) == 0
    for rows in (1, 2):
        step(torch.ones(rows))
    assert (cuda.pools, step.stats()["bytes"]) == ([0, 0, 1], 1004)


def test_a_borrowed_result_keeps_the_graphs_that_keep_its_memory_mapped(cuda):
    step = moegraph.graphed(torch.neg, borrow=True)
    step(torch.ones(1))
    borrowed = step(torch.ones(1))
    step.reset()
    gc.collect()
    assert len(cuda.graphs) == 1
    del borrowed
    assert len(cuda.graphs) == 0


def test_an_allocator_without_graph_pools_is_refused(cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    with pytest.raises(moegraph.CaptureError, match="allocator is cudaMallocAsync"):
        moegraph.graphed(torch.neg)(torch.ones(1))
    assert cuda.log == []


SYNCHRONISES_THEN_GOES_ON = """
import pytest, torch, moegraph

x, pool = torch.ones(2, device="cuda"), moegraph.Pool()
wait = torch._C._CudaStreamBase.synchronize  # beneath what the rules can see
with pytest.raises(moegraph.CaptureError):
    moegraph.graphed(lambda x: (x + 1, wait(torch.cuda.current_stream())), pool=pool)(x)
torch.rand(1, device="cuda")
step = moegraph.graphed(torch.neg, pool=pool)
assert step(x).tolist() == step(x).tolist() == [-1, -1]
"""


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_torch_stays_usable_after_a_real_invalidated_capture(device):
    # In a process of its own, since a failure would take every later test with it.
    subprocess.run([sys.executable, "-c", SYNCHRONISES_THEN_GOES_ON], check=True)
