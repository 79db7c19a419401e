"""The faults that engines meet with graphs: each is impossible, or an error that is survived."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moegraph


def refused(cause):
    return pytest.raises(moegraph.CaptureError, match=rf"(?s)test_graphed_serving.py.*{cause}")


def expect_usable(device, pool):
    x = torch.rand(3, device=device)
    step = moegraph.graphed(lambda x: x + torch.rand_like(x).ceil(), pool=pool)
    assert all(torch.equal(step(x), x + 1) for _ in range(2))


def test_a_small_batch_sees_nothing_of_the_large_one_before_it(device):
    live = moegraph.eager(lambda x: x[: moegraph.live_count()] * 2)
    step = moegraph.graphed(lambda x: (x.sum(), live(x).sum()), (4, 8))
    step.capture(torch.ones(1, device=device), progress=False)
    for rows in (8, 5, 1, 4, 3):
        assert [y.item() for y in step(torch.ones(rows, device=device))] == [rows, 2 * rows]


def test_buckets_replay_in_any_order_over_one_pool_with_values_living_across_breaks(device):
    kept = []

    @moegraph.eager
    def fresh(x):
        kept.append(x.roll(1, 1))  # so that no address comes twice
        return kept[-1], x[:, :3]

    def deep(x):
        first, narrow = fresh(x.sin())
        for _ in range(3):
            x = x.cos() + fresh(x * 2)[0] * fresh(x + first)[0]
        return x + first, narrow

    def shallow(x):
        return (x.exp() - fresh(x.t().contiguous().t())[0],)

    pool = moegraph.Pool()
    steps = {fn: moegraph.graphed(fn, (1, 2, 4), pool=pool) for fn in (shallow, deep)}
    for rows in itertools.chain((2, 4, 1), *itertools.permutations((1, 2, 4, 100))):
        for fn, step in steps.items():
            x = torch.randn(rows, 16, device=device)
            torch.testing.assert_close(step(x), fn(x), rtol=0, atol=0)
    assert [step.stats()["captures"] for step in steps.values()] == [3, 3]


def test_what_a_break_keeps_lasts_until_a_later_break_of_the_call(device):
    sent = []
    send, receive = moegraph.eager(lambda x: sent.append(x[:])), moegraph.eager(lambda: sent.pop())

    def fn(x):
        send(x + 1)
        return (x * 5 + 2) * (x * 7) + receive()

    step = moegraph.graphed(fn, (2,))
    for _ in range(3):
        x = torch.randn(2, device=device)
        assert torch.equal(step(x), fn(x))


def test_a_break_may_let_go_of_one_argument_and_keep_another(device):
    box = []
    swap, take = moegraph.eager(lambda *xs: box.__init__(xs[-1:])), moegraph.eager(box.pop)

    def fn(x):
        first = x + 1
        swap(first)
        swap(first, x + 2)
        return (x * 5 + 2) * (x * 7) + take()

    step = moegraph.graphed(fn, (2,))
    assert all(torch.equal(step(x), fn(x)) for x in torch.randn(3, 2, device=device))


@pytest.mark.parametrize("keep", [torch.Tensor.contiguous, torch.squeeze, torch.detach])
def test_a_break_that_keeps_nothing_ahead_of_time_cannot_hand_on_reused_memory(device, keep):
    sent = []
    send = moegraph.eager(lambda x: sent.append(keep(x)) if moegraph.live_count() != 0 else None)
    receive = moegraph.eager(lambda x: sent.pop() if sent else x)

    def fn(x):
        send(x + 1)
        return (x * 5 + 2) * (x * 7) + receive(x)

    step, batches = moegraph.graphed(fn, (2,)), torch.randn(3, 2, device=device)
    step.capture(batches[0], progress=False)
    step(batches[0, :0])
    with refused(r"keeps a tensor.*send\(x \+ 1\)"):
        step(batches[0])
    assert all(torch.equal(step(x), fn(x)) for x in batches)


def test_returned_views_and_garbage_are_not_kept_arguments(device):
    @moegraph.eager
    def view(x):
        if moegraph.live_count():
            cycle = [x]
            cycle.append(cycle)
        return x[: moegraph.live_count()]

    step, x = moegraph.graphed(lambda x: view(view(x + 1) * 2), (2,)), torch.ones(1, device=device)
    step.capture(x, progress=False)
    assert [step(x).item(), step(x * 2).item()] == [4, 6]


def test_a_borrowed_result_of_a_break_can_be_the_next_argument(device):
    step = moegraph.graphed(moegraph.eager(lambda x: x.flip(1) + 1), (2, 4), borrow=True)
    x = torch.arange(8.0, device=device).view(4, 2)
    step.capture(x, progress=False)
    y = step(step(step(step(x))[:1]))
    step.reset()
    assert y.tolist() == [[4, 5]]


def test_a_module_that_is_called_through_a_method_is_watched_too(device):
    layer = torch.nn.Linear(4, 4, device=device)
    step, x = moegraph.graphed(lambda x: layer.forward(x), (2,)), torch.randn(2, 4, device=device)
    step(x)
    old, layer.weight = layer.weight, torch.nn.Parameter(layer.weight + 1)
    assert torch.equal(step(x), layer(x))
    assert not torch.equal(old, layer.weight)


def test_a_new_bucket_does_not_join_stale_ones(device):
    weight = torch.ones(1, device=device)
    step = moegraph.graphed(lambda x: x * weight, (1, 2))
    step(weight.clone())
    weight.data = weight + 1
    step.capture(weight, progress=False)
    assert (step.stats()["graphs"], step.stats()["invalidations"]) == (2, 1)


RESHAPES = {
    "grow": lambda x: x.resize_(1 << 20),
    "shrink": lambda x: x.resize_(1),
    "set": lambda x: x.set_(x.clone()),
    "data": lambda x: setattr(x, "data", x + 1),
    "unsqueeze": lambda x: x.unsqueeze_(0),
}


@pytest.mark.parametrize("place", ["step", "break", "replayed break"])
@pytest.mark.parametrize("how", RESHAPES)
def test_a_static_buffer_cannot_be_reshaped_or_moved(device, how, place):
    misbehaves = False

    def touch(x):
        if misbehaves:
            RESHAPES[how](x)

    def fn(x):
        (touch if place == "step" else moegraph.eager(touch))(x)
        return x + 1

    step, x = moegraph.graphed(fn, (2, 4)), torch.ones(4, device=device)
    step(x)
    if place == "replayed break":
        step(x[:2])
    misbehaves = True
    with refused("changes the shape or storage"):
        step(x[:2])
    misbehaves = False
    assert [step(x * 2).tolist(), step(x[:2]).tolist()] == [[3] * 4, [2] * 2]


def raises(streams, x):
    raise KeyError("while recording")


def synchronises(streams, x):
    streams.synchronize()


def awaits_an_event(streams, x):
    event = streams.Event()
    event.record()
    event.synchronize()


def never_forks(streams, x):
    with streams.stream(streams.Stream()):
        x.neg()


def never_joins(streams, x):
    side = streams.Stream()
    side.wait_stream(streams.current_stream())
    with streams.stream(side):
        x.neg()
    return side


def joins_after_a_break(streams, x):
    side = never_joins(streams, x)
    moegraph.eager(torch.neg)(x)
    streams.current_stream().wait_stream(side)


def joins_too_early(streams, x):
    side = never_joins(streams, x)
    streams.current_stream().wait_stream(side)
    with streams.stream(side):
        x.neg()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (raises, "KeyError.*raise KeyError"),
        (synchronises, r"waits for the device.*streams.synchronize\(\)"),
        (awaits_an_event, r"waits for the device.*event.synchronize\(\)"),
        (never_forks, "has not waited.*x.neg"),
        (never_joins, "not joined.*x.neg"),
        (joins_after_a_break, "not joined.*x.neg"),
        (joins_too_early, "not joined.*x.neg"),
    ],
)
def test_a_fault_while_recording_is_named_and_survived(device, fault, cause):
    streams, pool, runs = torch.get_device_module(device), moegraph.Pool(), itertools.count()
    wait = streams.Stream.wait_stream

    def fn(x):
        y = x + 1
        if next(runs) or fault is not raises:
            fault(streams, y)

    with refused(cause):
        moegraph.graphed(fn, pool=pool)(torch.ones(2, device=device))
    assert streams.Stream.wait_stream is wait
    expect_usable(device, pool)


def test_joined_streams_and_waits_in_a_break_or_on_first_use_are_fine(device):
    streams, tuned = torch.get_device_module(device), []
    first, second = streams.Stream(), streams.Stream()

    def fn(x):
        if not tuned:
            tuned.append(streams.synchronize())
        main = streams.current_stream()
        first.wait_event(main.record_event())
        with streams.stream(first):
            y, done = x + 1, streams.Event()
            done.record()
        with streams.stream(second):
            done.wait()
            z = y * 2
        main.wait_stream(second)
        moegraph.eager(streams.synchronize)()
        return y + z

    step = moegraph.graphed(fn)
    assert [step(torch.full((1,), n, device=device)).item() for n in (0, 1)] == [3, 6]


@pytest.mark.parametrize("by_reset", [False, True])
def test_a_graph_may_be_released_while_another_is_recorded(device, by_reset):
    x, others, runs = torch.ones(2, device=device), [moegraph.graphed(torch.neg)], []
    others[0](x)

    def fn(x):
        y = x + 1
        if runs:
            others[0].reset() if by_reset else others.clear()
        runs.append(None)
        return y * 2

    step = moegraph.graphed(fn)
    assert [step(x).tolist(), step(x * 2).tolist()] == [[4, 4], [6, 6]]
    assert all(other.stats()["graphs"] == 0 and other(x).tolist() == [-1, -1] for other in others)


def test_steps_on_several_threads_capture_and_replay_side_by_side(device):
    all_warming_up = threading.Barrier(3, timeout=60)

    def serve(n):
        @moegraph.eager
        def meet(x):
            all_warming_up.wait()
            return x + moegraph.live_count()

        step = moegraph.graphed(lambda x: meet(x * n) + 1, (2, 4))
        return [step(torch.ones(rows, device=device)).sum().item() for rows in (1, 3, 2, 4)]

    with ThreadPoolExecutor(3) as threads:
        sums = list(threads.map(serve, range(3)))
    assert sums == [[rows * (n + rows + 1) for rows in (1, 3, 2, 4)] for n in range(3)]


@pytest.mark.parametrize("inner", ["__call__", "capture", "reset"])
def test_a_step_that_enters_itself_from_a_break_is_refused(device, inner):
    reenters = False

    @moegraph.eager
    def again(x):
        if reenters:
            getattr(step, inner)(*[x] * (inner != "reset"))
        return x

    step, x = moegraph.graphed(lambda x: again(x + 1)), torch.ones(1, device=device)
    for _ in ("capture", "replay"):
        reenters = True
        with refused("within itself"):
            step(x)
        reenters = False
        assert step(x).item() == 2
