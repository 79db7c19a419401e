"""Steps beside other streams, threads and graphs on a GPU."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moegraph
from processes import passes_alone

pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)

TORCHS_STREAMS = 32


@pytest.fixture(autouse=True)
def _current(device):
    with torch.cuda.device(device):
        yield


def ones(*shape):
    return torch.ones(*shape, device="cuda")


def while_recording(other):
    """Captures a step, and has another thread call `other` in the middle of the recording."""
    runs, futures, index = [], [], torch.cuda.current_device()

    def fn(x):
        if runs:
            futures.append(thread.submit(other))
            done = threading.Event()
            futures[0].add_done_callback(lambda _: done.set())
            done.wait(timeout=1)  # `other` may rightly wait for the recording to end
        runs.append(None)
        return x + 1

    step = moegraph.graphed(fn)
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(index,)) as thread:
        step(ones(1))
    return step, futures[0].result()


def test_the_warm_up_breaks_and_replays_run_on_the_callers_stream():
    seen, caller = [], torch.cuda.Stream()
    note = moegraph.eager(lambda: seen.append(torch.cuda.current_stream()))
    step = moegraph.graphed(lambda x: (x + 1, note(), x + 2))
    with torch.cuda.stream(caller):
        with torch.inference_mode():
            step(ones(1))
        assert step(ones(1))[2].item() == 3
        assert torch.cuda.current_stream() == caller
    assert seen == [caller, caller]
    assert gc.isenabled()


def test_empty_graphs_are_not_replayed():
    step = moegraph.graphed(lambda x: x)
    assert [step(ones(1)).item(), step(ones(1) * 2).item()] == [1, 2]
    assert step.stats()["segments"] == 0


def test_a_call_on_another_stream_waits_for_the_last():
    total = ones(1) * 0
    # Each result depends on all calls before it.
    step = moegraph.graphed(lambda x: total.mul_(10).add_(x) + 0)
    inputs = [ones(1) * n for n in range(1, 5)]
    streams = [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    results = []
    for stream, x in zip(streams, inputs, strict=True):
        with torch.cuda.stream(stream):
            results.append(step(x))
    torch.cuda.synchronize()
    assert [each.item() for each in results] == [1, 12, 123, 1234]


def test_another_threads_work_is_never_recorded():
    streams, count = [torch.cuda.Stream() for _ in range(TORCHS_STREAMS)], ones(TORCHS_STREAMS)
    torch.cuda.synchronize()

    def count_on_each():
        for at, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                count[at].add_(1)

    step, _ = while_recording(count_on_each)
    torch.cuda.synchronize()
    step(ones(1))
    assert count.tolist() == [2] * TORCHS_STREAMS


def test_more_pools_than_torch_has_streams_capture_side_by_side():
    steps = [moegraph.graphed(torch.neg) for _ in range(TORCHS_STREAMS)]
    for step in steps:
        step(ones(1))
    _, results = while_recording(lambda: [step(ones(2)).tolist() for step in steps])
    assert results == [[-1, -1]] * TORCHS_STREAMS


@pytest.mark.parametrize("rows", [1, 2, 3], ids=["replay", "warm-up", "eager"])
def test_a_random_step_runs_beside_a_recording(rows):
    step = moegraph.graphed(torch.rand_like, (1, 2))
    step(ones(1))
    torch.manual_seed(1)
    _, drawn = while_recording(lambda: step(ones(rows)))
    torch.manual_seed(1)
    assert torch.equal(drawn, torch.rand_like(ones(rows)))


def test_random_steps_on_two_streams_draw_what_they_would_on_one():
    steps, x = [moegraph.graphed(torch.rand_like) for _ in range(2)], ones(4)
    for step in steps:
        step(x)
    torch.cuda.synchronize()
    torch.manual_seed(1)
    drawn = []
    for step in steps:
        with torch.cuda.stream(torch.cuda.Stream()):
            drawn.append(step(x))
    torch.cuda.synchronize()
    torch.manual_seed(1)
    assert [each.tolist() for each in drawn] == [torch.rand_like(x).tolist() for _ in steps]


@pytest.mark.parametrize("call", ["first", "replay", "eager", "capture"])
def test_a_step_within_the_callers_graph_is_refused_and_leaves_it_whole(call):
    step, graph = moegraph.graphed(torch.neg, (1,)), torch.cuda.CUDAGraph()
    x = ones(2 if call == "eager" else 1)
    if call == "replay":
        step(x)
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        with pytest.raises(moegraph.CaptureError, match="captured into another graph"):
            step.capture(x) if call == "capture" else step(x)
        y = x + 1
    graph.replay()
    assert (y[0].item(), step(x)[0].item()) == (2, -1)


@pytest.mark.parametrize("recorder", ["step", "caller"])
def test_a_step_is_dropped_during_another_recording(recorder):
    others, x = [moegraph.graphed(torch.neg)], ones(1)
    others[0](x)

    def fn(x):
        if torch.cuda.is_current_stream_capturing():
            others.clear()
        return x + 1

    if recorder == "step":
        step = moegraph.graphed(fn)
        step(x)
        y = step(x)
    else:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            y = fn(x)
        graph.replay()
    assert (others, y.item()) == ([], 2)


def test_a_failed_recording_stops_the_capture():
    def fn(x):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("only now")
        return x

    caller = torch.cuda.current_stream()
    with pytest.raises(moegraph.CaptureError, match=r"(?s)only now.*raise RuntimeError"):
        moegraph.graphed(fn)(ones(1))
    assert torch.cuda.current_stream() == caller
    assert gc.isenabled()
    torch.cuda.synchronize()  # raises while any stream of the device is capturing


def invalidates_a_capture(device):
    x, pool = torch.ones(2, device=device), moegraph.Pool()
    earlier = moegraph.graphed(lambda x: x + 1, pool=pool)
    earlier(x)
    wait = torch._C._CudaStreamBase.synchronize  # beneath what the rules can see

    def fn(x):
        large = x.new_ones(1 << 24)
        wait(torch.cuda.current_stream(device))
        return x + large[0]

    with pytest.raises(moegraph.CaptureError):
        moegraph.graphed(fn, pool=pool)(x)
    torch.rand(1, device=device)
    step = moegraph.graphed(torch.neg, pool=pool)
    assert step(x).tolist() == step(x).tolist() == [-1, -1]
    assert earlier(x).tolist() == [2, 2]
    earlier.reset()
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved(device) < 1 << 24


def test_torch_stays_usable_after_cuda_has_invalidated_a_capture(device):
    passes_alone(invalidates_a_capture, device)


def runs_a_step(device):
    step = moegraph.graphed(lambda x: moegraph.gate(x @ x.new_ones(4, 4), 2).weights)
    x = torch.ones(3, 4, device=device)
    assert step(x).tolist() == step(x).tolist()
    step.reset()
    has_context = [torch._C._cuda_hasPrimaryContext(n) for n in range(torch.cuda.device_count())]
    assert has_context == [n == device.index for n in range(len(has_context))]


def test_only_the_steps_own_device_gets_a_context(device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    passes_alone(runs_a_step, device)


def test_an_allocator_without_graph_pools_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    with pytest.raises(moegraph.CaptureError, match="allocator is cudaMallocAsync"):
        moegraph.graphed(torch.neg)(ones(1))
