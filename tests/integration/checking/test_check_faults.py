"""`check` on faulty functions. A comment marks the line that each finding must name."""

import itertools
import linecache
import random
import time
import types

import numpy as np
import pytest
import torch

import moegraph

EXPERTS = 6
CASES = []


def faulty(kind):
    """Registers a maker of (function, examples), which gets rows `x` [3, 6] on the device."""

    def register(make):
        CASES.append(pytest.param(kind, make, id=make.__name__))
        return make

    return register


def is_live(x):
    return torch.arange(len(x), device=x.device) < moegraph.live_rows()


def first_best(scores):
    """A gate as kernels write it, which finds no expert in a row of NaN."""
    experts = torch.arange(EXPERTS, device=scores.device)
    return torch.where(scores == scores.amax(1, keepdim=True), experts, EXPERTS).amin(1, True)


@faulty("host read")
def item(x):
    return lambda x: x * x[0, 0].item(), x  # fault


@faulty("host read")
def branch_on_a_tensor(x):
    def fn(x):
        if x[0].sum() > 0:  # fault
            return x
        return -x

    return fn, x


@faulty("host read")
def shape_from_values(x):
    return lambda x: x + x[0][x[0] > 0].sum(), x  # fault


@faulty("host read")
def live_rows_as_a_list(x):
    return lambda x: x * moegraph.live_rows().tolist()[0], x  # fault


@faulty("frozen Python state")
def counter_in_a_closure(x):
    calls = 0

    def fn(x):
        nonlocal calls
        calls += 1
        return x * calls  # fault

    return fn, x


@faulty("frozen Python state")
def position_of_a_module(x):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.position = 0
            self.register_buffer("cache", torch.zeros(8, 32, EXPERTS))

        def forward(self, x):
            self.cache[: len(x), self.position] = x  # fault
            self.position += 1
            return x

    return Layer().to(x.device), x


@faulty("frozen Python state")
def late_branch(x):
    state = {"calls": 0}

    def fn(x):
        state["calls"] += 1
        return x.tanh() if state["calls"] > 6 else x.relu()  # fault

    return fn, x


@faulty("frozen Python state")
def clock(x):
    return lambda x: x + time.perf_counter_ns() % 10**9, x  # fault


@faulty("frozen Python state")
def iterator_without_visible_effect(x):
    steps = itertools.count(100)
    return lambda x: x.clamp(max=next(steps)), x  # fault


@faulty("frozen Python state")
def argument_of_a_break(x):
    state = types.SimpleNamespace(step=0)
    shift = moegraph.eager(lambda x, by: x + by)

    def fn(x):
        state.step += 1
        return shift(x, state.step)  # fault

    return fn, x


@faulty("frozen Python state")
def counter_that_a_break_reads(x):
    state = types.SimpleNamespace(step=0)
    shift = moegraph.eager(lambda x: x + state.step)

    def fn(x):
        y = shift(x)  # fault
        state.step += 1
        return y

    return fn, x


@faulty("frozen Python state")
def break_in_every_other_call(x):
    calls, negate = itertools.count(), moegraph.eager(torch.neg)
    return lambda x: negate(x) if next(calls) % 2 else x, x  # fault


@faulty("frozen Python state")
def break_result_that_reads_like_another_refusal(x):
    calls = itertools.count()
    describe = moegraph.eager(lambda: f"{next(calls)} draws on the host; so far")
    return lambda x: (x, describe())[0], x  # fault


@faulty("frozen Python state")
def live_count_in_a_segment(x):
    return lambda x: x * moegraph.live_count(), x  # fault


@faulty("frozen randomness")
def pythons_generator(x):
    return lambda x: x + random.random(), x  # fault


@faulty("frozen randomness")
def numpy_noise(x):
    rng = np.random.default_rng(0)
    return lambda x: x + torch.tensor(rng.random(EXPERTS), device=x.device), x  # fault


@faulty("frozen randomness")
def seed_drawn_on_the_host(x):
    def fn(x):
        return moegraph.sample(x, seeds=random.getrandbits(32), positions=0)  # fault

    return fn, x


@faulty("frozen randomness")
def sampling_position_counted_in_python(x):
    steps = itertools.count()
    return lambda x: moegraph.sample(x, seeds=1, positions=next(steps)).tokens, x  # fault


@faulty("frozen randomness")
def seeded_in_the_step(x):
    generator = torch.Generator()

    def fn(x):
        generator.manual_seed(1)
        return x + torch.randn(x.shape, generator=generator)  # fault

    return fn, x.cpu()


@faulty("frozen randomness")
def generator_made_in_the_step(x):
    return lambda x: x + torch.rand(6, generator=torch.Generator().manual_seed(1)), x.cpu()  # fault


@faulty("frozen randomness")
def generator_for_later_calls_only(x):
    calls = []

    def fn(x):
        calls.append(None)
        options = {"generator": torch.Generator()} if len(calls) > 2 else {}
        return x + torch.rand(6, **options)  # fault

    return fn, x.cpu()


@faulty("stale address")
def state_rebound(x):
    state = {"sum": torch.zeros_like(x[0])}

    def fn(x):
        state["sum"] = state["sum"] + x[0]  # fault
        return x + state["sum"]

    return fn, x


@faulty("stale address")
def double_buffer(x):
    buffers = [torch.zeros_like(x[0]), torch.ones_like(x[0])]

    def fn(x):
        buffers.reverse()
        return x + buffers[0]  # fault

    return fn, x


@faulty("stale address")
def buffers_from_an_iterator(x):
    buffers = itertools.cycle([torch.randn_like(x[0]) for _ in range(7)])
    return lambda x: x + next(buffers), x  # fault


@faulty("stale address")
def parameter_given_new_storage(x):
    weight = torch.nn.Parameter(torch.ones_like(x[0]))

    def fn(x):
        weight.data = weight.data * 2  # fault
        return x * weight

    return fn, x


@faulty("stale address")
def break_that_keeps_its_argument(x):
    history = []

    @moegraph.eager
    def attend(x):
        history.append(x)
        return sum(history)

    return lambda x: attend(x.tanh()), x  # fault


@faulty("stale address")
def metadata_replaced_by_a_break(x):
    context = types.SimpleNamespace(scale=torch.ones_like(x[0]))

    @moegraph.eager
    def plan():
        context.scale = context.scale + 1

    def fn(x):
        plan()
        return x * context.scale  # fault

    return fn, x


@faulty("padding leak")
def mean_over_rows(x):
    def fn(x):
        y = x.tanh()
        mean = y.mean(0)  # fault
        return (y - mean).exp()

    return fn, x


@faulty("padding leak")
def attention_across_rows(x):
    def fn(x):
        scores = x @ x.T  # fault
        return scores.softmax(-1) @ x

    return fn, x.bfloat16()


@faulty("padding leak")
def product_with_a_mask(x):
    return lambda x: x + (x * is_live(x)[:, None]).sum(0), x  # fault


@faulty("padding leak")
def routers_load_masked_by_a_product(x):
    router = torch.randn(EXPERTS, EXPERTS, device=x.device)
    return lambda x: x + ((x @ router).softmax(-1) * is_live(x)[:, None]).sum(0), x  # fault


@faulty("padding leak")
def maximum_that_ignores_nan(x):
    return lambda x: x / x.nan_to_num(0).abs().amax(), x  # fault


@faulty("padding leak")
def running_total(x):
    total = torch.zeros_like(x[0])

    def fn(x):
        total.add_(x.sum(0))  # fault
        return x

    return fn, x


@faulty("padding leak")
def cache_without_a_spare_slot(x):
    cache = x.new_zeros(16, EXPERTS)

    def fn(x, slots):
        cache[slots] = x  # fault
        return x

    return fn, x, torch.tensor([1, 2, 3], device=x.device)


@faulty("padding leak")
def expert_load_of_padded_rows(x):
    load = torch.zeros(EXPERTS, dtype=torch.int64, device=x.device)

    def fn(x):
        ids = moegraph.gate(x, 2, num_valid=moegraph.live_rows()).ids.long()
        load.index_add_(0, ids.flatten(), torch.ones_like(ids).flatten())  # fault
        return ids

    return fn, x


@faulty("padding leak")
def integers_only(x):
    return lambda ids: ids - ids.amax(), torch.tensor([3, 9, 27], device=x.device)  # fault


@faulty("padding leak")
def within_a_break(x):
    @moegraph.eager
    def normalise(x):
        return x / x.norm()  # fault

    return lambda x: normalise(x) + 1, x


@faulty("padding leak")
def cache_written_row_by_row_in_a_break(x):
    cache = x.new_zeros(16, EXPERTS)

    @moegraph.eager
    def attend(x, slots):
        for row, slot in zip(x, slots.tolist(), strict=True):
            cache[slot] = row  # fault
        return cache[slots[: moegraph.live_count()]]

    return lambda x, slots: attend(x, slots), x, torch.tensor([4, 9, 1], device=x.device)


@faulty("padding leak")
def divided_by_the_row_count(x):
    return lambda x: x / len(x), x  # fault


@faulty("padding leak")
def rows_left_in_a_workspace(x):
    workspace = x.new_zeros(8, EXPERTS)

    def fn(x):
        workspace[: len(x)] = x
        return x + workspace.sum(0)  # fault

    return fn, x


@faulty("padding leak")
def break_with_metadata_that_takes_all_rows(x):
    weights = torch.ones_like(x)

    @moegraph.eager
    def attend(x):
        return x[: moegraph.live_count()] * weights + x.sum(0)  # fault

    return lambda x: attend(x), x


@faulty("padding leak")
def alignment_without_live_rows(x):
    return lambda x: moegraph.route(x, 2, 4), x  # fault


@faulty("padding leak")
def made_for_the_examples_rows(x):
    bias = torch.ones_like(x)
    return lambda x: x + bias, x  # fault


@faulty("unwritten output")
def columns_left_out(x):
    def fn(x):
        out = torch.empty_like(x)  # fault
        out[:, :4] = x[:, :4]
        return out

    return fn, x


@faulty("unwritten output")
def last_row_left_out(x):
    def fn(x):
        out = torch.empty_like(x)  # fault
        out[:-1] = x[:-1]
        return out

    return fn, x


@faulty("unwritten output")
def accumulated_into(x):
    def fn(x):
        scratch = torch.empty_like(x)
        total = x.new_empty(x.shape)  # fault
        return total.add_(scratch.copy_(x))

    return fn, x


@faulty("unwritten output")
def flags_of_a_break(x):
    @moegraph.eager
    def mark(x):
        flags = torch.empty(x.shape, dtype=torch.bool, device=x.device)  # fault
        flags[x > 0] = True
        return flags

    return lambda x: mark(x), x


@faulty("expert id out of range")
def own_gate_into_align(x):
    def fn(x):
        alignment = moegraph.align(first_best(x), EXPERTS, 1)  # fault
        return moegraph.combine(moegraph.dispatch(x, alignment), alignment, x[:, :1])

    return fn, x


@faulty("expert id out of range")
def own_gate_into_weights(x):
    weights = torch.randn(EXPERTS, EXPERTS, device=x.device)
    return lambda x: x * weights[first_best(x)[:, 0]], x  # fault


@faulty("expert id out of range")
def own_gate_returned(x):
    def fn(x):
        best = x.topk(2)
        return best.indices.masked_fill(best.values.isnan(), -1)  # fault

    return fn, x


@faulty("expert id out of range")
def padded_ids_never_written(x):
    @moegraph.eager
    def gate(x):
        ids = torch.empty(len(x), 2, dtype=torch.int64, device=x.device)
        ids[: moegraph.live_count()] = x[: moegraph.live_count()].topk(2).indices
        return ids

    return lambda x: x.gather(1, gate(x)), x  # fault


@faulty("expert id out of range")
def off_by_one_in_live_rows(x):
    return lambda x: moegraph.align(x.topk(EXPERTS).indices + 1, EXPERTS, 2).slots, x  # fault


@faulty("uncapturable")
def result_without_rows(x):
    return lambda x: x[0], x  # fault


@pytest.mark.parametrize(("kind", "make"), CASES)
def test_the_fault_is_found_at_its_line(device, kind, make):
    fn, *examples = make(torch.randn(3, EXPERTS, device=device))
    report = moegraph.check(fn, *examples, buckets=(2, 4))

    assert not report.ok
    assert not report
    found = [finding for finding in report.findings if finding.kind == kind]
    assert found, report
    if kind != "expert id out of range":  # a wild id has causes and effects of other kinds
        assert found == report.findings, report
    path, _, number = found[0].line.rpartition(":")
    assert path == __file__
    assert linecache.getline(path, int(number)).endswith("# fault\n"), report
    for part in (kind, found[0].line, found[0].cause, found[0].remedy):
        assert part
        assert part in str(report)
