"""A step follows every change to what its segments read, and never freezes a Python value."""

import contextlib
import contextvars
import dataclasses
import functools
import gc
import itertools
import random
import sys
import time
import types
import warnings
import weakref
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import moegraph

SCALE = 2.0
TABLE = {"scale": 2.0}


def times_scale(x):
    return x * SCALE


def with_default(x, factor=2):
    return x * factor


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2.0


class Settings:
    shared = 2.0

    def __init__(self):
        self.raw = 2.0

    @property
    def scale(self):
        return self.raw + 1

    def apply(self, x):
        return x * 2


# Each gives a function, and an edit that changes its result.


def a_global(device, patch):
    return times_scale, lambda: patch.setitem(globals(), "SCALE", 3.0)


def a_global_function(device, patch):
    return lambda x: times_scale(x), lambda: patch.setitem(globals(), "times_scale", torch.neg)


def an_entry_of_a_global(device, patch):
    return lambda x: x * TABLE["scale"], lambda: patch.setitem(TABLE, "scale", 3.0)


def a_function_of_torch(device, patch):
    return nn.SiLU(), lambda: patch.setattr(nn.functional, "silu", lambda x, inplace: -x)


def a_default(device, patch):
    return lambda x: with_default(x), lambda: patch.setattr(with_default, "__defaults__", (3,))


def a_cell(device, patch):
    active, other = torch.randn(2, 8, 8, device=device)

    def edit():
        nonlocal active
        active = other

    return lambda x: x @ active, edit


def a_slot(device, patch):
    settings = Slotted()
    return lambda x: x * settings.scale, lambda: setattr(settings, "scale", 3.0)


def what_a_property_reads(device, patch):
    settings = Settings()
    return lambda x: x * settings.scale, lambda: setattr(settings, "raw", 3.0)


def an_attribute_of_a_class(device, patch):
    settings = Settings()
    return lambda x: x * settings.shared, lambda: patch.setattr(Settings, "shared", 3.0)


def an_overridden_method(device, patch):
    settings = Settings()
    return lambda x: settings.apply(x), lambda: setattr(settings, "apply", torch.neg)


def an_attribute_that_was_absent(device, patch):
    settings = Settings()
    return lambda x: x * getattr(settings, "gain", 1), lambda: setattr(settings, "gain", 3)


def an_attribute_of_a_result(device, patch):
    settings = Settings()
    find = functools.cache(lambda: settings)
    return lambda x: x * find().raw, lambda: setattr(settings, "raw", 3.0)


def a_key_that_was_absent(device, patch):
    options = {}
    return lambda x: -x if "flip" in options else x + 0, lambda: options.update(flip=None)


def keywords(device, patch):
    options = {"min": 0.0}
    return lambda x: x.clamp(**options), lambda: options.update(max=0.1)


def the_keywords_of_a_partial(device, patch):
    fn = functools.partial(torch.clamp, min=0.0)
    return fn, lambda: fn.keywords.update(min=0.5)


def a_list_of_functions(device, patch):
    stages = [torch.sin]
    return lambda x: functools.reduce(lambda y, f: f(y), stages, x), lambda: stages.append(
        torch.neg
    )


def a_list_that_torch_reads(device, patch):
    nested = {"terms": [torch.ones(8, device=device)]}
    return (
        lambda x: x + torch.stack(nested["terms"]).sum(0),
        lambda: nested["terms"].append(nested["terms"][0]),
    )


def an_index(device, patch):
    table, place = torch.randn(2, 8, device=device), types.SimpleNamespace(at=0)
    return lambda x: x + table[place.at], lambda: setattr(place, "at", 1)


def an_attribute_of_a_choice(device, patch):
    first, second = Settings(), Settings()
    return lambda x: x * (first, second)[1].raw, lambda: setattr(second, "raw", 3.0)


def a_note_that_a_weight_lacked(device, patch):
    weight = torch.ones(8, device=device)
    return lambda x: x * getattr(weight, "gain", 1), lambda: setattr(weight, "gain", 3)


def a_flag_of_a_weight(device, patch):
    weight = torch.ones(8, device=device)
    return lambda x: x + weight if weight.requires_grad else x - weight, weight.requires_grad_


def an_import(device, patch):
    def fn(x):
        from math import tau

        return x * tau

    return fn, lambda: patch.setattr("math.tau", 3.0)


def a_dict_with_attributes(device, patch):
    options = type("Options", (dict,), {"__getattr__": dict.get})(scale=2)
    return lambda x: x * options.scale, lambda: options.update(scale=3)


def an_attribute_of_a_type(device, patch):
    settings = Settings()
    return lambda x: x * type(settings).shared, lambda: patch.setattr(Settings, "shared", 3.0)


def what_a_proxy_stands_for(device, patch):
    settings = Settings()
    proxy = weakref.proxy(settings)
    return lambda x: x * proxy.raw, lambda: setattr(settings, "raw", 3.0)


def a_view_of_a_dict(device, patch):
    scales = TABLE.values()
    return lambda x: x * sum(scales), lambda: patch.setitem(TABLE, "scale", 3.0)


def a_cleared_cache(device, patch):
    scales = [3, 2]
    scale = functools.cache(lambda: scales.pop())
    return lambda x: x * scale(), scale.cache_clear


def a_container_of_tensors_for_a_break(device, patch):
    options = {"shift": torch.ones(8, device=device), "scale": 2}
    apply = moegraph.eager(lambda x, given: x * given["scale"] + given["shift"][0])
    return lambda x: apply(x, options), lambda: options.update(scale=3)


def a_queue(device, patch):
    queue = deque([1.0])
    return lambda x: x * sum(queue), lambda: queue.append(2.0)


def an_array(device, patch):
    scales = np.ones(2)
    return lambda x: x * float(scales[1]), lambda: scales.fill(3)


def a_context_variable(device, patch):
    scale = contextvars.ContextVar("scale", default=2.0)
    return lambda x: x * scale.get(), lambda: scale.set(3.0)


def a_note_on_a_weight(device, patch):
    weight = torch.ones(8, device=device)
    weight.gain = 2
    return lambda x: x * weight * weight.gain, lambda: setattr(weight, "gain", 3)


def the_mode_of_a_module(device, patch):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(1.0)).to(device)
    return model, model.eval


def a_number_in_a_module(device, patch):
    model = nn.Sequential(nn.LayerNorm(8)).to(device)
    return model, lambda: setattr(model[0], "eps", 1.0)


def a_hook(device, patch):
    model = nn.Sequential(nn.Tanh())
    return model, lambda: model[0].register_forward_pre_hook(lambda _, args: (-args[0],))


def a_removed_hook(device, patch):
    model = nn.Tanh()
    return model, model.register_forward_hook(lambda *call: -call[2]).remove


def the_order_of_children(device, patch):
    model = nn.Sequential(nn.ReLU(), nn.Linear(8, 8)).to(device)
    return model, lambda: model.append(model.pop(0))


def the_class_of_a_module(device, patch):
    model = nn.Sequential(nn.Tanh())
    return model, lambda: setattr(model[0], "__class__", nn.Sigmoid)


def a_parametrization(device, patch):
    model = nn.Linear(8, 8, device=device)
    return model, lambda: nn.utils.parametrize.register_parametrization(model, "weight", nn.Tanh())


def weights_that_an_optimizer_keeps(device, patch):
    model, other = (nn.Linear(8, 8, device=device) for _ in range(2))
    model.optimizer = torch.optim.SGD(model.parameters())
    return model, lambda: model.load_state_dict(other.state_dict(), assign=True)


def what_a_later_segment_reads(device, patch):
    settings, same = Settings(), moegraph.eager(lambda x: x)
    return lambda x: same(x + 1) * settings.raw, lambda: setattr(settings, "raw", 3.0)


def what_a_break_is_given(device, patch):
    settings, times = Settings(), moegraph.eager(torch.mul)
    return lambda x: times(x, settings.raw), lambda: setattr(settings, "raw", 3.0)


def the_function_of_a_break(device, patch):
    hooks = {"after": moegraph.eager(torch.neg)}
    return lambda x: hooks["after"](x), lambda: hooks.update(after=moegraph.eager(torch.abs))


CASES = [
    value
    for value in list(globals().values())
    if getattr(getattr(value, "__code__", None), "co_varnames", ())[:2] == ("device", "patch")
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_a_change_captures_again(device, monkeypatch, case):
    fn, edit = case(device, monkeypatch)
    step, x = moegraph.graphed(fn), torch.randn(3, 8, device=device)
    step(x)
    before = step(x)
    edit()
    with torch.no_grad():
        expected = fn(x)
    assert not torch.equal(before, expected)
    for _ in range(2):
        torch.testing.assert_close(step(x), expected)
    assert (step.stats()["captures"], step.stats()["replays"]) == (2, 2)


@torch.library.custom_op("moegraph_tests::times_scale", mutates_args=())
def custom_times_scale(x: torch.Tensor) -> torch.Tensor:
    return x * SCALE


def test_a_graph_with_a_custom_operator_outlives_a_garbage_collection(device):
    step = moegraph.graphed(lambda x: torch.ops.moegraph_tests.times_scale(x) + 1)
    for _ in range(2):
        step(torch.ones(1, 4, device=device))
        gc.collect()
    assert (step.stats()["captures"], step.stats()["replays"]) == (1, 1)


def test_what_a_custom_operator_reads_is_not_frozen(device, monkeypatch):
    step, x = moegraph.graphed(lambda x: custom_times_scale(x)), torch.ones(3, device=device)
    assert [step(x)[0].item() for _ in range(2)] == [2, 2]
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert step(x)[0].item() == 3


@torch.library.custom_op("moegraph_tests::empty_queue", mutates_args=["queue"])
def empty_queue(queue: torch.Tensor) -> None:
    queue.zero_()


def test_a_custom_operator_may_be_named_like_a_factory(device):
    queue = torch.ones(3, device=device)
    step = moegraph.graphed(lambda x: empty_queue(queue))
    for _ in range(2):
        queue.fill_(1)
        step(torch.ones(2, device=device))
        assert not queue.any()


def test_an_optional_attribute_that_is_deleted_captures_again(device):
    state, x = types.SimpleNamespace(bias=1), torch.ones(1, device=device)
    step = moegraph.graphed(lambda x: x + 1 if getattr(state, "bias", None) is not None else -x)
    assert step(x).item() == 2
    del state.bias
    assert step(x).item() == -1


def test_a_hook_on_all_modules_captures_again(device):
    step, x = moegraph.graphed(nn.Tanh()), torch.ones(1, device=device)
    step(x)
    with nn.modules.module.register_module_forward_hook(lambda *call: -call[2]):
        assert step(x) < 0
    assert step(x) > 0


@contextlib.contextmanager
def precision(level):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(level)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize(
    ("switch", "value"), [(precision, "high"), (sdpa_kernel, SDPBackend.MATH)], ids=["TF32", "SDPA"]
)
def test_a_switch_of_torch_s_kernels_captures_again(device, switch, value):
    step, x = moegraph.graphed(nn.Linear(8, 8, device=device)), torch.ones(2, 8, device=device)
    step(x)
    with switch(value):
        step(x), step(x)
    assert (step.stats()["captures"], step.stats()["replays"]) == (2, 1)


def test_an_object_argument_is_watched_within(device):
    class Batch:
        positions = torch.zeros(1, device=device)

    step, batch = moegraph.graphed(lambda x, batch: x + batch.positions), Batch()
    for n in range(3):
        batch.positions = Batch.positions + n
        assert step(Batch.positions, batch).item() == n


def test_what_no_segment_reads_may_change_freely(device):
    state = types.SimpleNamespace(scale=2.0, clock=0, log=[], cache=[1], options={"a": 1, "b": 0})
    note = moegraph.eager(lambda x, cache: x + state.clock + len(cache))

    def fn(x):
        state.log.append("segment")
        if not state.log:
            return None
        return note(x * state.scale, state.cache) * state.options["a"]

    step = moegraph.graphed(fn)
    for n in range(5):
        state.clock, state.scale, state.options["b"] = n, float("2"), n
        state.cache.append(n)
        assert step(torch.ones(1, device=device)).item() == 2 + n + len(state.cache)
    assert step.stats()["captures"] == 1


def test_what_a_step_sets_before_it_reads_it_is_no_state(device):
    scratch, entries = types.SimpleNamespace(calls=0), {}

    def fn(x):
        scratch.calls += 1
        scratch.shape = x.shape
        entries["flat"] = x.flatten() + 1
        return entries.pop("flat").view(scratch.shape)

    step = moegraph.graphed(fn)
    for rows in (2, 4) * 3:
        step(torch.ones(rows, 3, device=device))
    assert (step.stats()["captures"], step.stats()["replays"]) == (2, 4)


def test_a_table_for_each_bucket_does_not_outdate_the_others(device):
    by_key, by_default = {}, {}

    def fn(x):
        moegraph.live_rows()
        if (len(x), x.device) not in by_key:
            by_key[len(x), x.device] = torch.ones_like(x)
        return x + by_key[len(x), x.device] * by_default.setdefault(x.shape[0], 2)

    step = moegraph.graphed(fn, (1, 2, 4))
    step.capture(torch.ones(1, device=device), progress=False)
    assert [step(torch.ones(rows, device=device))[0].item() for rows in (4, 2, 1)] == [3] * 3
    assert (step.stats()["captures"], step.stats()["invalidations"]) == (3, 0)


def test_the_guard_does_not_keep_replaced_weights_alive(device):
    model = nn.Sequential(nn.Linear(8, 8, device=device))
    step = moegraph.graphed(model)
    step(torch.ones(1, 8, device=device))
    old = weakref.ref(model[0])
    model[0] = nn.Tanh()
    assert old() is None


def test_a_break_that_changes_what_the_next_segment_reads_is_refused(device):
    state = types.SimpleNamespace(n=0)
    advance = moegraph.eager(lambda: setattr(state, "n", state.n + 1))
    step, x = moegraph.graphed(lambda x: (advance(), x * state.n)[1]), torch.ones(1, device=device)
    assert step(x).item() == 1
    with pytest.raises(moegraph.CaptureError, match=r"a break replaced `state.n`"):
        step(x)


def test_state_that_keeps_changing_runs_eagerly_until_it_holds(device):
    state, x = types.SimpleNamespace(), torch.zeros(1, device=device)
    step = moegraph.graphed(lambda x: x + state.offset)
    with pytest.warns(RuntimeWarning, match=r"`state.offset`.*keeps changing") as caught:
        for state.offset in range(50):
            assert step(x).item() == state.offset
    stats = step.stats()
    assert (len(caught), caught[0].filename) == (1, __file__)
    assert (stats["captures"], stats["eager_reasons"]["changing_state"]) == (6, 44)
    assert {step(x).item() for _ in range(10)} == {49}
    assert step.stats()["replays"] == 6


def test_switching_adapters_never_demotes_a_step(device):
    state, x = types.SimpleNamespace(), torch.zeros(1, device=device)
    step = moegraph.graphed(lambda x: x + state.adapter)
    with warnings.catch_warnings(action="error"):
        for state.adapter in range(20):
            assert {step(x).item() for _ in range(3)} == {state.adapter}
    assert step.stats()["eager_runs"] == 0


# Each gives a function whose Python makes every call differ from the last.


def counter():
    state = types.SimpleNamespace(n=0)

    def fn(x):
        state.n += 1
        return x * state.n

    return fn


def slow_counter():
    n = 0

    def fn(x):
        nonlocal n
        n = n + 1
        return x * (n // 5)

    return fn


def counter_for_a_break():
    state, times = {"n": 0}, moegraph.eager(torch.mul)

    def fn(x):
        state["n"] += 1
        return times(x, state["n"])

    return fn


def counter_that_a_break_reads():
    state = types.SimpleNamespace(n=0)
    times = moegraph.eager(lambda x: x * state.n)

    def fn(x):
        state.n += 1
        return times(x)

    return fn


def context_for_a_break():
    context = {}
    shift = moegraph.eager(lambda x: x * 2 + context["layer"])

    def fn(x):
        for layer in range(2):
            context["layer"] = layer
            x = shift(x)
        return x

    return fn


def counter_behind_a_method():
    class Clock:
        now = 0

        def later(self):
            return self.now + 1

    clock = Clock()

    def fn(x):
        clock.now = clock.later()
        return x * (clock.now // 5)

    return fn


def stack_for_a_break():
    scales = [1]
    times = moegraph.eager(lambda x: x * scales[-1])

    def fn(x):
        scales.append(3)
        y = times(x)
        scales.pop()
        return y

    return fn


def variable_for_a_break():
    scale = contextvars.ContextVar("scale", default=1)
    times = moegraph.eager(lambda x: x * scale.get())

    def fn(x):
        token = scale.set(3)
        y = times(x)
        scale.reset(token)
        return y

    return fn


def counter_by_setattr():
    state = types.SimpleNamespace(n=0)
    return lambda x: (setattr(state, "n", state.n + 1), x * (state.n // 5))[1]


def counter_in_an_array():
    counts = np.zeros(1)

    def fn(x):
        counts[0] += 1
        return x * float(counts[0])

    return fn


def counter_and_mean():
    inner = counter()
    return lambda x: inner(x) - x.mean(0)


def growing_list():
    seen = []
    return lambda x: (seen.append(None), x * len(seen))[1]


def double_buffer():
    buffers = [1.0, 2.0]

    def fn(x):
        buffers.reverse()
        return x * buffers[0]

    return fn


def python_draw():
    generator = random.Random(0)
    return lambda x: x * generator.choice([1, 1, 1, 2])


def numpy_draw():
    generator = np.random.default_rng(0)
    return lambda x: x + generator.normal()


@pytest.mark.filterwarnings("ignore:.*keeps changing")
@pytest.mark.parametrize("rows", [3, 4])
@pytest.mark.parametrize(
    "make",
    [
        *(counter, slow_counter, counter_for_a_break, counter_and_mean),
        *(counter_that_a_break_reads, context_for_a_break, counter_behind_a_method),
        *(stack_for_a_break, variable_for_a_break, counter_by_setattr, counter_in_an_array),
        *(growing_list, double_buffer, python_draw, numpy_draw),
    ],
    ids=lambda make: make.__name__,
)
def test_a_value_that_python_advances_is_not_frozen(device, make, rows):
    step, fn = moegraph.graphed(make()), make()
    for x in torch.randn(12, rows, 2, device=device):
        torch.testing.assert_close(step(x), fn(x))


def test_a_break_keeps_the_autocast_that_its_step_puts_around_it(device):
    square = moegraph.eager(lambda x: x @ x)

    def fn(x):
        with torch.autocast(device.type, torch.bfloat16):
            return square(x).float()

    step, x = moegraph.graphed(fn), torch.randn(4, 4, device=device)
    assert all(torch.equal(step(x), fn(x)) for _ in range(2))
    assert step.stats()["replays"] == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + time.perf_counter_ns(),
        lambda x: moegraph.eager(torch.add)(x, time.perf_counter_ns()),
        lambda x: moegraph.eager(torch.add)(x, other=time.perf_counter_ns()),
    ],
    ids=["in a segment", "for a break", "for a break by name"],
)
def test_a_clock_is_not_frozen(device, fn):
    step = moegraph.graphed(fn)
    x = torch.zeros(1, dtype=torch.int64, device=device)
    assert all(time.perf_counter_ns() < step(x).item() for _ in range(3))


def test_a_seed_that_the_step_sets_holds_in_every_call():
    def fn(x):
        torch.manual_seed(1)
        return torch.rand_like(x)

    step, x = moegraph.graphed(fn), torch.ones(4)
    assert all(torch.equal(step(x), fn(x)) for _ in range(3))


def test_an_iterator_that_cannot_be_put_back_is_refused(device):
    numbers = itertools.cycle([1, 1, 2])
    with pytest.raises(moegraph.CaptureError, match="cannot be put back"):
        moegraph.graphed(lambda x: x * next(numbers))(torch.ones(1, device=device))


def test_a_refused_step_leaves_its_state_as_one_call_would(device):
    state = types.SimpleNamespace(total=torch.ones(1, device=device))

    def fn(x):
        state.total = state.total + x

    with pytest.raises(moegraph.CaptureError, match="keeps the tensor"):
        moegraph.graphed(fn)(torch.ones(1, device=device))
    assert state.total.item() == 2


def test_a_debugger_still_sees_the_lines_of_a_capture(device):
    lines, outer = [], sys.gettrace()

    def trace(frame, event, _):
        lines.append((frame.f_code, event))
        return trace

    sys.settrace(trace)
    try:
        moegraph.graphed(times_scale)(torch.ones(1, device=device))
        assert sys.gettrace() is trace
    finally:
        sys.settrace(outer)
    assert lines.count((times_scale.__code__, "line")) == 2


def test_a_part_that_is_older_than_its_owner_is_the_step_s_own(device):
    class Owner:
        def __init__(self, part):
            self.part = part

    def step(x):
        part = {}
        if "scaled" not in part:
            part["scaled"] = x * 2
        owner = Owner(part)
        for each in [Owner(x) for _ in range(200)]:  # These hide the two from later sweeps.
            x = each.part
        return owner.part["scaled"] + x

    step, x = moegraph.graphed(step), torch.ones(2, device=device)
    assert [step(x).tolist() for _ in range(3)] == [[3, 3]] * 3
    assert (step.stats()["captures"], step.stats()["replays"]) == (1, 2)
