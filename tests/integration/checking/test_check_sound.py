"""`check` on sound functions: no finding, and no trace of the check afterwards."""

import collections
import copy
import itertools
import random

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import moegraph

WIDTH = 8
CASES = []


def sound(make):
    """Registers a maker of (function, examples). It puts what must be restored in `state`."""
    CASES.append(pytest.param(make, id=make.__name__))
    return make


def is_live(x):
    return (torch.arange(len(x), device=x.device) < moegraph.live_rows())[:, None]


def slots_for(x):
    return torch.tensor([5, 0, 3], device=x.device)


@sound
def module_in_bfloat16(x, state):
    layers = torch.nn.Linear(WIDTH, 32), torch.nn.GELU(), torch.nn.LayerNorm(32)
    return torch.nn.Sequential(*layers).to(x.device, torch.bfloat16), x.bfloat16()


@sound
def in_inference_mode(x, state):
    return torch.inference_mode()(lambda x: functional.linear(x, x.new_ones(4, WIDTH))), x


@sound
def nan_results(x, state):
    return lambda x: (x.log(), x / 0, x * torch.nan), x


@sound
def nested_and_whole_arguments(x, state):
    def fn(batch, weight, scale, mode):
        y = batch["x"] @ weight * scale + batch["more"][0]
        return {"y": y, "mode": mode, "norm": moegraph.whole(weight.norm(dim=0))}

    weight = moegraph.whole(torch.randn(WIDTH, WIDTH, device=x.device))
    return fn, {"x": x, "more": [x + 1]}, weight, x.new_tensor(2.0), "fast"


@sound
def no_rows_at_all(x, state):
    return lambda weight: moegraph.whole(weight @ weight.T), moegraph.whole(x)


@sound
def arguments_written_in_place(x, state):
    state["x"], state["steps"] = x, x.new_zeros(2)
    return lambda x, steps: x.mul_(steps.add_(1)[0]), x, moegraph.whole(state["steps"])


@sound
def masked_running_total(x, state):
    state["total"], state["steps"] = torch.zeros_like(x[0]), x.new_zeros(())

    def fn(x):
        state["total"].add_(torch.where(is_live(x), x, 0).sum(0))
        return x + state["total"] / state["steps"].add_(1)

    return fn, x


@sound
def parameter_updated_in_place(x, state):
    state["weight"] = torch.nn.Parameter(torch.ones_like(x[0]))
    return lambda x: x * state["weight"].mul_(0.9), x


@sound
def state_of_each_row(x, state):
    state["hidden"] = x.new_zeros(16, WIDTH)
    return lambda x: state["hidden"][: len(x)].mul_(0.5).add_(x).tanh(), x


@sound
def state_made_on_first_use(x, state):
    def fn(x):
        if "steps" not in state:
            state["steps"] = x.new_zeros(())
        return x + state["steps"].add_(1)

    return fn, x


@sound
def cache_with_a_spare_slot(x, state):
    state["cache"] = torch.randn(9, WIDTH, device=x.device)

    @moegraph.graphed(buckets=(2, 4), pad_values={"slots": 8})
    def step(x, slots):
        state["cache"].index_copy_(0, slots, x)
        return state["cache"][slots] * 2

    return step, x, slots_for(x)


@sound
def paged_cache_that_redirects_padding(x, state):
    state["pages"] = x.new_zeros(3, 4, WIDTH)

    def fn(x, slots):
        slots = torch.where(is_live(x)[:, 0], slots, 11)
        state["pages"][slots // 4, slots % 4] = x
        return x

    return fn, x, slots_for(x)


@sound
def cache_that_holds_the_rows_already_and_is_returned(x, state):
    state["cache"], table = x.new_zeros(8, WIDTH), torch.randn(8, WIDTH, device=x.device)
    state["cache"][:7] = table[:7]

    @moegraph.graphed(pad_values={"slots": 7})
    def step(ids, slots):
        state["cache"][slots] = table[ids]
        return moegraph.whole(state["cache"])

    return step, slots_for(x), slots_for(x)


@sound
def flat_workspace(x, state):
    state["workspace"] = x.new_zeros(100)
    return lambda x: state["workspace"][: x.numel()].view_as(x).copy_(x) * 2, x


@sound
def cache_that_fills_up(x, state):
    state["cache"], state["at"] = x.new_zeros(8, 5, WIDTH), slots_for(x)[1:2]

    def fn(x):
        cache = state["cache"][: len(x)].index_copy_(1, state["at"], x[:, None])
        state["at"].add_(1)
        return cache.sum(1)

    return fn, x


@sound
def mask_as_an_argument(x, state):
    valid = torch.ones(3, 1, dtype=torch.bool, device=x.device)
    return lambda x, valid: x + torch.where(valid, x, 0).sum(0), x, valid


@sound
def embeddings(x, state):
    table = torch.nn.Embedding(6, WIDTH, device=x.device)
    return lambda ids: table(ids) + functional.one_hot(ids, WIDTH), slots_for(x)


@sound
def default_generator(x, state):
    return lambda x: functional.dropout(x) + torch.randn_like(x), x


@sound
def own_generator(x, state):
    state["generator"] = torch.Generator().manual_seed(3)
    return lambda x: x + torch.rand(x.shape, generator=state["generator"]), x.cpu()


@sound
def multinomial(x, state):
    return lambda x: torch.multinomial(x.softmax(-1), 1), x


@sound
def draws_whose_number_depends_on_values(x, state):
    return lambda x: torch.poisson(x.abs()) + torch.rand_like(x), x


@sound
def buffer_written_in_two_halves(x, state):
    def fn(x):
        out = torch.empty_like(x)
        out[:, :4], out[:, 4:] = x[:, 4:], -x[:, :4]
        return out

    return fn, x


@sound
def own_gate(x, state):
    def fn(x):
        weights, ids = x.softmax(-1).topk(2)
        return ids, weights, (x > 0).sum(1, keepdim=True), x.argmax(1)

    return fn, x


def moe(x, live_rows):
    experts = torch.randn(WIDTH, WIDTH, WIDTH, device=x.device)

    def fn(x):
        gating, alignment = moegraph.route(x, 2, 1, num_valid=live_rows())
        rows = moegraph.dispatch(x, alignment)[:, None] @ experts[alignment.block_experts]
        y = moegraph.combine(rows[:, 0], alignment, gating.weights)
        return gating, moegraph.sample(y, top_k=4, num_valid=live_rows())

    return fn, x


@sound
def our_operations(x, state):
    return moe(x, lambda: None)


@sound
def our_operations_with_live_rows(x, state):
    return moe(x, moegraph.live_rows)


@sound
def padding_marked_for_skipping(x, state):
    def fn(x):
        gating = moegraph.gate(x, 2, num_valid=moegraph.live_rows(), pad="skip")
        return gating, moegraph.align(gating.ids, WIDTH, 4, pad="skip")

    return fn, x


@sound
def seeded_sampling(x, state):
    def fn(x, seeds, temperature):
        return moegraph.sample(x, seeds=seeds, positions=7, temperature=temperature)

    return fn, x, slots_for(x), x[:, 0].abs()


@sound
def break_with_python_state(x, state):
    state.update(calls=0, history=[], recent=collections.deque(maxlen=2), last=x[0].clone())

    @moegraph.eager
    def attend(x):
        live = x[: moegraph.live_count()]
        state["calls"] += 1
        state["history"].append(live.clone())
        state["recent"].append(live.sum().item())
        state["last"] = state["last"] + live[0]
        return live * state["calls"] + torch.cat(state["history"]).mean(0) + random.random()

    return lambda x: attend(x.tanh()) + 1, x


@sound
def break_with_state_out_of_reach(x, state):
    steps = itertools.count()
    shift = moegraph.eager(lambda x: x + next(steps))
    return lambda x: shift(x) * 2, x


@sound
def step_within_a_break(x, state):
    inner = moegraph.graphed(lambda x: x.tanh() * 2, buckets=(8,))
    call = moegraph.eager(lambda x: inner(x))
    return lambda x: call(x + 1) - 1, x


@sound
def state_of_each_row_and_layer(x, state):
    state["cache"] = x.new_zeros(2, 16, WIDTH)
    return lambda x: state["cache"][1, : len(x)].add_(x) * 2, x


@sound
def causal_attention_among_the_rows(x, state):
    def fn(x):
        heads = x[None, None]
        return functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)[0, 0]

    return fn, x


@sound
def causal_attention_written_out_in_float16(x, state):
    def fn(x):
        return (x @ x.T + x.new_full((len(x), len(x)), -torch.inf).triu(1)).softmax(-1) @ x

    return fn, x.half()


@sound
def attention_that_masks_the_spare_slot(x, state):
    state["cache"] = torch.randn(9, WIDTH, device=x.device)

    @moegraph.graphed(pad_values={"slots": 8})
    def step(x, slots):
        state["cache"][slots] = x
        table = functional.pad(slots[:, None], (0, 1), value=8)
        keys = state["cache"][table]
        scores = torch.einsum("td,tkd->tk", x, keys).masked_fill(table == 8, -1e30)
        return torch.einsum("tk,tkd->td", scores.softmax(-1), keys)

    return step, x, slots_for(x)


@sound
def break_with_metadata_of_the_examples(x, state):
    state["cache"], slots = x.new_zeros(8, WIDTH), slots_for(x)

    @moegraph.eager
    def attend(x):
        state["cache"][slots] = x[: moegraph.live_count()]
        return state["cache"][slots]

    return lambda x: attend(x.tanh()) + 1, x


@sound
def break_that_counts_rows_by_its_metadata(x, state):
    lengths = slots_for(x[:2])[:2, None]
    attend = moegraph.eager(lambda x: x[: len(lengths)] * lengths)
    return lambda x: attend(x.tanh()), x[:2]


def frozen(state):
    return {
        name: value.get_state() if isinstance(value, torch.Generator) else copy.deepcopy(value)
        for name, value in state.items()
    }


@pytest.mark.parametrize("make", CASES)
def test_nothing_is_found_and_nothing_changes(device, make):
    state = {}
    fn, *examples = make(torch.randn(3, WIDTH, device=device), state)
    objects, values = dict(state), frozen(state)
    generator = torch.cuda if device.type == "cuda" else torch
    torch_state, python_state = generator.get_rng_state(), random.getstate()

    report = moegraph.check(fn, *examples, buckets=(1, 4))

    assert report.ok, report
    assert report.findings == []
    assert state.keys() == objects.keys()
    assert all(state[name] is value for name, value in objects.items())
    assert_close(frozen(state), values, rtol=0, atol=0)
    assert torch.equal(generator.get_rng_state(), torch_state)
    assert random.getstate() == python_state
