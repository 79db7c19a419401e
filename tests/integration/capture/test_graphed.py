"""Buckets, padding, arguments and results of a graphed step."""

import gc
import threading
import weakref
from collections import OrderedDict, namedtuple

import pytest
import torch

import moegraph

Pair = namedtuple("Pair", "left right")


def counts(step):
    stats = step.stats()
    return stats["captures"], stats["replays"], stats["eager_runs"]


def padded(x, rows):
    return torch.cat([x, x.new_zeros((rows - len(x), *x.shape[1:]))])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gives_the_live_rows_of_the_padded_call_bit_for_bit(device, dtype):
    model = torch.nn.Sequential(
        torch.nn.Linear(16, 64), torch.nn.SiLU(), torch.nn.LayerNorm(64), torch.nn.Linear(64, 8)
    ).to(device, dtype)
    step = moegraph.graphed(model, buckets=(1, 4, 8))
    for rows, bucket in [(3, 4), (4, 4), (2, 4), (1, 1), (7, 8), (5, 8), (1, 1), (9, 9)]:
        x = torch.randn(rows, 16, device=device, dtype=dtype)
        y = step(x)
        assert torch.equal(y, model(padded(x, bucket))[:rows])
        assert not y.requires_grad
    assert counts(step) == (3, 4, 1)
    assert step.stats()["padded_rows"] == 1 + 2 + 1 + 3


def test_python_does_not_run_on_replay(device):
    runs = []

    @moegraph.graphed(buckets=(4,))
    def step(x):
        runs.append(len(x))
        return x + 1

    for _ in range(5):
        step(torch.ones(3, device=device))
    assert runs == [4, 4]


def test_effects_happen_once_in_every_call(device):
    total = torch.zeros((), device=device)
    step = moegraph.graphed(lambda x: total.add_(x.sum()).clone(), buckets=(2, 4))
    sums = [step(torch.ones(rows, device=device)).item() for rows in (1, 2, 3, 5, 3)]
    assert sums == [1, 3, 6, 11, 14]


def test_padding_is_reset_on_every_call(device):
    cache = torch.zeros(6, device=device)

    def store(values, *, slots):
        cache.index_add_(0, slots, values + 1)
        values.fill_(100)

    step = moegraph.graphed(store, buckets=(4,), pad_values={"slots": 5})
    step(torch.ones(4, device=device), slots=torch.arange(4, device=device))
    step(torch.ones(1, device=device), slots=torch.tensor([4], device=device))
    assert cache.tolist() == [2, 2, 2, 2, 2, 3]


def test_pad_values_find_positional_arguments(device):
    step = moegraph.graphed(lambda a, b: a.sum() + b.sum(), (4,), pad_values={"b": -10})
    x = torch.ones(3, device=device)
    assert [step(x, x).item(), step(x, x).item(), step(x, b=x).item()] == [-4, -4, -4]


def test_containers_whole_tensors_and_constants(device):
    def fn(pair, options):
        y = options["table"][pair.left] * options["scale"] + pair.right[0]
        return OrderedDict(y=[y, None], column=moegraph.whole(y[:1].expand(7)), top=y.max(0)), "tag"

    step = moegraph.graphed(fn, buckets=(4,))
    for _ in range(3):
        table = torch.rand(10, device=device)
        ids, offset = torch.randint(10, (4,), device=device), torch.rand(4, device=device)
        arguments = (
            Pair(ids, [offset]),
            {"table": moegraph.whole(table), "scale": torch.rand((), device=device)},
        )
        result, tag = step(*arguments)
        assert tag == "tag"
        assert isinstance(result, OrderedDict)
        torch.testing.assert_close(result, fn(*arguments)[0], rtol=0, atol=0)
    assert counts(step) == (1, 2, 0)


@pytest.mark.parametrize("rows", [3, 6])
def test_writes_to_arguments_are_copied_back(device, rows):
    def fn(x, table, untouched):
        x[:, 0] += untouched
        table.mul_(2)

    step = moegraph.graphed(fn, buckets=(4,))
    x, table = torch.zeros(2, rows, device=device), torch.ones(9, device=device)
    for _ in range(3):
        step(x.t(), moegraph.whole(table), torch.ones(1, device=device).expand(rows))
    assert x.tolist() == [[3] * rows, [0] * rows]
    assert table.tolist() == [8] * 9


def test_other_arguments_dtypes_and_trailing_shapes_select_the_graph(device):
    step = moegraph.graphed(lambda x, factor: x * factor, buckets=(2,))
    ints = torch.ones(2, 3, dtype=torch.int32, device=device)
    calls = [(ints, 1), (ints, 1.0), (ints, 0.0), (ints, -0.0), (ints[:, :2], 1), (ints.long(), 1)]
    for x, factor in calls * 2:
        y = step(x, factor)
        torch.testing.assert_close(y, x * factor)
        assert torch.equal(y.signbit(), (x * factor).signbit())
    assert counts(step) == (6, 6, 0)


@pytest.mark.filterwarnings("ignore:.*max_graphs is 2")
def test_an_argument_that_always_changes_costs_bounded_memory(device):
    class Token:
        pass

    step = moegraph.graphed(lambda x, token: x + 1, buckets=(2,), max_graphs=2)
    alive = weakref.WeakSet()
    for _ in range(20):
        alive.add(token := Token())
        assert step(torch.ones(1, device=device), token).tolist() == [2]
    del token
    assert counts(step) == (2, 0, 18)
    assert len(alive) == 2


def test_results_are_kept_unless_borrowed(device):
    x = torch.ones(2, device=device)
    for borrow, expected in [(False, 2), (True, 4)]:
        step = moegraph.graphed(lambda x: x * 2, buckets=(2,), borrow=borrow)
        step(x)
        first = step(x)
        step(x * 2)
        assert first.tolist() == [expected] * 2


def test_a_proxy_of_a_tensor_is_refused():
    x = torch.zeros(3, 2)
    with pytest.raises(TypeError, match=r"ProxyType.*; expected torch\.Tensor"):
        moegraph.graphed(torch.neg)(weakref.proxy(x))


def test_a_borrowed_result_can_be_sent_to_another_process():
    step = moegraph.graphed(lambda x: (x, x * 2), buckets=(2,), borrow=True)
    for value in range(4):
        results = step(torch.full((2,), float(value)))
        assert [each.share_memory_().tolist() for each in results] == [[value] * 2, [2 * value] * 2]


def test_live_rows_and_forced_buckets(device):
    step = moegraph.graphed(lambda x: x + moegraph.live_rows() + 100 * len(x), buckets=(2, 4))
    x = torch.zeros(5, device=device)
    assert step(x[:1]).tolist() == [201]
    assert step(x[:2]).tolist() == [202] * 2
    assert step.in_bucket(4, x[:1]).tolist() == [401]
    assert step(x).tolist() == [505] * 5
    assert moegraph.live_rows() is None
    with pytest.raises(ValueError, match="bucket"):
        step.in_bucket(2, x[:3])


def test_steps_that_share_a_pool_do_not_disturb_each_other(device):
    pool = moegraph.Pool()
    functions = [lambda x: (x + 1).sin() * (x - 1), lambda x: (x * 3).cos() + x.exp()]
    steps = [moegraph.graphed(fn, buckets=(2, 8), pool=pool) for fn in functions]
    for turn, rows in enumerate([8, 2, 8, 2, 2, 8]):
        x = torch.randn(rows, 32, device=device)
        results = [step(x) for step in steps]
        assert all(torch.equal(y, fn(x)) for y, fn in zip(results, functions, strict=True))
        if turn == 3:
            steps[0].reset()
    assert [counts(step) for step in steps] == [(4, 2, 0), (2, 4, 0)]


def test_a_step_within_a_segment_runs_inline(device):
    inner = moegraph.graphed(lambda x: x * 2)
    outer = moegraph.graphed(lambda x: inner(x) + 1)
    assert [outer(torch.full((3,), n, device=device))[0].item() for n in (1, 2)] == [3, 5]
    assert counts(inner) == (0, 0, 0)


def test_a_method_can_be_a_step(device):
    class Scaler:
        factor = 3

        @moegraph.graphed
        def scale(self, x):
            return x * self.factor

    assert Scaler().scale(torch.ones(1, device=device)).tolist() == [3]


def test_autocast_selects_the_graph(device):
    layer = torch.nn.Linear(8, 8, device=device)
    step = moegraph.graphed(layer, buckets=(2,))
    for enabled in (True, False, True, False):
        x = torch.randn(2, 8, device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=enabled):
            torch.testing.assert_close(step(x), layer(x), rtol=0, atol=0)
    assert counts(step) == (2, 2, 0)


def test_threads_take_turns(device):
    step = moegraph.graphed(lambda x: (x + 1) * 2, buckets=(4,))
    seen = {}

    def work(n):
        seen[n] = {step(torch.full((3,), n, device=device)).sum().item() for _ in range(50)}

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == {n: {6 * (n + 1)} for n in range(4)}
    assert counts(step) == (1, 199, 0)


def test_a_step_in_a_reference_cycle_is_collected(device):
    class Engine:
        def __init__(self):
            self.step = moegraph.graphed(lambda x: moegraph.eager(self.attend)(x + 1))

        def attend(self, x):
            return x

    engine = Engine()
    engine.step(torch.ones(1, device=device))
    reference = weakref.ref(engine)
    del engine
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"buckets": ()}, ValueError, "bucket"),
        ({"buckets": (0, 2)}, ValueError, "bucket"),
        ({"max_graphs": -1}, ValueError, "max_graphs"),
        ({"pad_values": {"y": 1}}, ValueError, r"'y'.*\['x'\]"),
        ({"pad_values": {"x": "1"}}, TypeError, "expected a number"),
        ({"pool": "shared"}, TypeError, "expected a Pool"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        moegraph.graphed(lambda x: x, **options)


def test_bad_arguments_are_refused(device):
    step = moegraph.graphed(lambda a, b: a)
    x = torch.ones(3, device=device)
    with pytest.raises(ValueError, match="rows"):
        step(x, x[:2])
    with pytest.raises(TypeError, match="type set"):
        step(x, {1})
    assert torch.equal(step(x, x), x)
