"""The lifetime of a GPU step's memory: its pool, its static buffers and cuBLAS's workspace."""

import gc
import sys
import weakref

import pytest
import torch

import moegraph
from processes import passes_alone

pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def reserved(device):
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


def free_all_workspaces():
    """As torch.compile's mode "reduce-overhead" does whenever it warms up or records."""
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


def on_a_side_stream(fn, device):
    side = torch.cuda.Stream(device)

    def forked(x):
        main = torch.cuda.current_stream(device)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            y = fn(x)
        main.wait_stream(side)
        return y + 0

    return forked


def uses_400_pools(device):
    step, x = moegraph.graphed(torch.neg), torch.ones(1, device=device)
    for _ in range(400):
        assert step(x).item() == -1
        step.reset()


def test_a_process_outlives_any_number_of_pools(device):
    passes_alone(uses_400_pools, device)


def test_a_capture_drops_no_reference_to_true(device):
    """Python 3.11 aborts once they are used up, which takes some thousands of captures."""
    step, x = moegraph.graphed(torch.neg), torch.ones(1, device=device)
    counts = []
    for _ in range(6):
        step(x)
        step.reset()
        gc.collect()
        counts.append(sys.getrefcount(True))
    assert counts[-1] >= counts[2]


@pytest.mark.parametrize("end", ["reset", "drop", "invalidation"])
def test_a_replay_in_flight_keeps_its_buffers(device, end):
    memory, x = torch.ones(2, device=device), torch.ones(4, device=device)
    scale = memory[0]
    first, second = torch.cuda.Stream(device), torch.cuda.Stream(device)
    step = moegraph.graphed(lambda x: -x * scale)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(first):
        step(x)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(second):
        y = step(x)
        if end == "invalidation":
            scale.data = memory[1]
            step(x)
    if end == "reset":
        step.reset()
    elif end == "drop":
        del step
    with torch.cuda.stream(first):
        others = [torch.zeros(4, device=device) for _ in range(8)]
    torch.cuda.synchronize(device)
    assert y.tolist() == [-1] * 4
    assert not torch.cat(others).any()


def resets_with_expandable_segments(device):
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    step, x = moegraph.graphed(lambda x: -x * 2), torch.ones(1, device=device)
    step(x)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        y = step(x)
    step.reset()
    torch.cuda.empty_cache()
    torch.cuda.synchronize(device)
    assert y.item() == -2


def test_a_replay_in_flight_keeps_its_expandable_segment(device):
    passes_alone(resets_with_expandable_segments, device)


def test_a_pool_goes_whatever_other_pools_live(device):
    x, others = torch.ones(1, 1, device=device), [moegraph.graphed(torch.neg) for _ in range(32)]
    for other in others:
        other(x)
    before = reserved(device)
    step = moegraph.graphed(lambda x: (x.expand(-1, 1 << 24) * 2).sum(1))
    step(x)
    assert reserved(device) >= before + (64 << 20)
    step.reset()
    assert reserved(device) == before


def test_a_shared_pool_lasts_until_its_last_step_is_reset(device):
    pool, x = moegraph.Pool(), torch.ones(1, device=device)
    before = reserved(device)
    steps = [moegraph.graphed(torch.neg, pool=pool) for _ in range(2)]
    for step in steps:
        step(x)
    steps[0].reset()
    assert reserved(device) > before
    assert [step(x).item() for step in steps * 2] == [-1] * 4
    for step in steps:
        step.reset()
    assert reserved(device) == before


def test_a_steps_graphs_go_with_it_though_its_pool_is_shared(device, monkeypatch):
    pool, x, graphs = moegraph.Pool(), torch.ones(1, device=device), weakref.WeakSet()
    stays, step = (moegraph.graphed(torch.neg, pool=pool) for _ in range(2))
    stays(x)

    class Counted(torch.cuda.CUDAGraph):
        def capture_end(self):
            graphs.add(self)
            super().capture_end()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Counted)
    step(x)
    assert len(graphs) == 1
    step.reset()
    assert len(graphs) == 0


def test_a_borrowed_result_keeps_its_memory_mapped(device):
    step, x = moegraph.graphed(torch.neg, borrow=True), torch.ones(1, device=device)
    before = reserved(device)
    step(x)
    borrowed = step(x)
    step.reset()
    assert reserved(device) > before
    assert borrowed.item() == -1
    del borrowed
    assert reserved(device) == before


@pytest.mark.parametrize("forks", [False, True], ids=["main", "side"])
def test_a_replay_outlives_torchs_workspaces(device, forks):
    weights, x = torch.ones(8, 8, device=device), torch.ones(1, 8, device=device)
    fn = on_a_side_stream(lambda x: x @ weights, device) if forks else lambda x: x @ weights
    step = moegraph.graphed(fn)
    step(x)
    free_all_workspaces()
    others = [torch.zeros(1 << 20, device=device) for _ in range(16)]
    assert step(x).tolist() == [[8] * 8]
    assert not any(each.any() for each in others)


@pytest.mark.parametrize("forks", [False, True], ids=["main", "side"])
def test_the_workspace_is_counted_and_freed(device, forks):
    weights, x = torch.ones(8, 8, device=device), torch.ones(1, 8, device=device)
    fn = on_a_side_stream(lambda x: x @ weights, device) if forks else lambda x: x @ weights
    fn(x)
    step = moegraph.graphed(fn)
    before = reserved(device)
    step(x)
    held = reserved(device) - before
    assert held >= 8 << 20  # the smallest workspace of any GPU
    assert held - (4 << 20) <= step.stats()["bytes"] <= held + 1024
    step.reset()
    assert reserved(device) == before


def test_the_callers_own_graph_keeps_its_workspace(device):
    weights, x = torch.ones(8, 8, device=device), torch.ones(1, 8, device=device)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        x @ weights  # so its workspace lies outside its graph's pool
    with torch.cuda.graph(graph, stream=stream):
        y = x @ weights
    for _ in range(33):
        moegraph.graphed(lambda x: x @ weights)(x)
    reserved(device)
    graph.replay()
    assert y.tolist() == [[8] * 8]
