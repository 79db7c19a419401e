"""Plain eager calls go around torch's dispatcher. Nothing but their speed may tell."""

import contextlib
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moegraph
from moegraph import Gating, Samples
from moegraph.ops import operation
from test_ops import assert_same, every_operation, inputs

NAMES = operation.OPERATIONS.keys()
SCHEMAS = Path(__file__).with_name("released_schemas.txt").read_text().splitlines()


@contextlib.contextmanager
def only(path):
    """Shuts the other path."""
    with pytest.MonkeyPatch.context() as patch:
        if path == "operators":
            patch.setattr(operation, "is_observed", lambda: True)
        else:
            for each in operation.OPERATIONS.values():
                patch.setattr(each, "_operator", None)
        yield


def every_keyword(logits, history):
    """No two keywords of a type are equal, so a change of their order shows."""
    device = logits.device
    rows = {"num_valid": 5, "is_padding": torch.arange(6, device=device) == 1}
    gate = {"scoring": "sigmoid", "bias": logits[0], "renormalize": False, "scale": 3}
    gate |= {"groups": 4, "top_groups": 2, "group_score": "max", "index_dtype": torch.int64}
    gate |= {"shared_experts": 1, "shared_weight": 0.5, "totals": moegraph.Tally.zeros(32, device)}
    align = {"expert_map": torch.arange(33, device=device) - 8, "keep_dropped": True, "pad": "skip"}
    requests = torch.arange(6, device=device) % 2
    filters = {"temperature": 2.0, "top_k": 9, "top_p": 0.8, "min_p": 0.4, "vocab_size": 30}
    filters |= {"top_p_over": "all", "history": history, "requests": requests}
    filters |= {"repetition_penalty": 1.5, "frequency_penalty": -0.7, "presence_penalty": -0.1}
    filters |= {"allowed": torch.full((6, 1), ~0x1111, dtype=torch.int32, device=device)}
    filters |= {"logit_bias": (requests[:, None] + 5, logits[:, :1] * 9)}
    draw = {"seeds": -3, "positions": 8, "logprobs": "processed", **filters, **rows}
    gating = moegraph.gate(logits, 3, pad="mirror", **gate, **rows)
    for prompt in (False, False, True):
        moegraph.remember(history, gating.ids[:, +prompt], requests=requests, prompt=prompt, **rows)
    return (
        gating,
        moegraph.gate(logits, 2, forced_ids=gating.ids[:, 1:3], index_dtype=torch.uint32),
        moegraph.align(gating.ids, 33, 4, **align, **rows),
        moegraph.align(gating.ids, 33, 4, dropped_first=True, **align, **rows),
        moegraph.route(logits, 3, 4, **gate, **align, **rows),
        moegraph.route(logits, 3, 4, dropped_first=True, **gate, **align, **rows),
        gate["totals"],
        moegraph.sample(logits, **draw),
        moegraph.sample(logits, top_logprobs=7, kept=True, **draw),
        moegraph.verify(logits, requests + 5, requests - 1, top_logprobs=7, kept=True, **draw),
        moegraph.filter_logits(logits, **filters),
        history,
    )


@pytest.mark.parametrize("rows", [0, 7])
def test_both_paths_give_the_same(rows, device):
    arguments, logits = inputs(rows, device), torch.randn(6, 32, device=device)
    results = []
    for path in ("direct", "operators"):
        with only(path):
            history = moegraph.History.zeros(2, 32, device)
            results.append((every_operation(*arguments), every_keyword(logits, history)))
    assert_same(*results)
    assert [type(result) for result in results[0][0]] == [type(result) for result in results[1][0]]
    direct, by_operators = ([(t.shape, t.stride()) for t in tree_leaves(r)] for r in results)
    assert direct == by_operators


@pytest.mark.parametrize("path", ["direct", "operators"])
def test_numpy_scalars_are_numbers(path, device):
    logits = torch.randn(3, 8, device=device)
    expected = moegraph.gate(logits, 2, scale=0.5), moegraph.sample(logits, seeds=-1, positions=4)
    with only(path):
        gating = moegraph.gate(logits, np.int64(2), scale=np.float32(0.5))
        samples = moegraph.sample(logits, seeds=np.uint64(2**64 - 1), positions=np.int32(4))
    assert_same((gating, samples), expected)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "missing 1 required"),
        ((), {"picks": 2}, "unexpected keyword argument 'picks'"),
        ((2,), {"k": 3}, "multiple values"),
        ((2, "sigmoid"), {}, "takes 2 positional"),
    ],
)
def test_a_call_must_fit_the_signature(args, kwargs, message):
    with pytest.raises(TypeError, match=message):
        moegraph.gate(torch.zeros(3, 8), *args, **kwargs)


@pytest.mark.parametrize("released", SCHEMAS, ids=lambda schema: schema.partition("(")[0])
def test_an_operator_only_gains_arguments_at_its_end(released):
    name = released.removeprefix("moegraph::").partition("(")[0]
    schema = str(getattr(torch.ops.moegraph, name).default._schema)
    assert schema.startswith(released.removesuffix(") -> ()"))


def test_compiled_code_drops_no_gradient_in_silence():
    compiled = torch.compile(lambda x: moegraph.gate(x, 2).weights, backend="aot_eager")
    with pytest.raises((ValueError, RuntimeError), match="logits requires grad"):
        compiled(torch.zeros(3, 8, requires_grad=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: moegraph.gate(x, 2, renormalize=None), "gate: renormalize is None"),
        (lambda x: moegraph.gate(x, True), "gate: k is True"),
        (lambda x: moegraph.sample(x, logprobs=False), "sample: logprobs is False"),
    ],
)
def test_compiled_code_takes_nothing_else_for_a_flag(call, message):
    with pytest.raises(TypeError, match=message):
        torch.compile(call, backend="aot_eager")(torch.zeros(3, 8))


def test_compiled_code_refuses_an_index_dtype_that_out_contradicts():
    logits = torch.zeros(3, 8)
    out = moegraph.gate(logits, 2)
    compiled = torch.compile(
        lambda x: moegraph.gate(x, 2, index_dtype=torch.int64, out=out), backend="aot_eager"
    )
    with pytest.raises(ValueError, match=r"index_dtype is torch\.int64; expected torch\.int32"):
        compiled(logits)


def test_each_function_has_its_own_allowance_of_recompilations():
    torch.compiler.reset()
    logits = torch.randn(3, 8)
    calls = {moegraph.gate: (2,), moegraph.route: (2, 4), moegraph.filter_logits: ()}
    with torch._dynamo.config.patch(recompile_limit=1):
        for function, others in calls.items():
            compiled = torch.compile(function, fullgraph=True, backend="eager")
            assert_same(compiled(logits, *others), function(logits, *others))


def test_a_wrapper_s_gradient_is_refused_and_its_version_moves():
    logits = torch.randn(3, 8)
    out = Gating(*(TwoTensor(each, each.clone()) for each in moegraph.gate(logits, 2)))
    wrapped, version = TwoTensor(logits, logits.clone()), out.weights._version
    moegraph.gate(wrapped, 2, out=out)
    assert out.weights._version > version
    with pytest.raises(ValueError, match="gate: logits requires grad"):
        torch.ops.moegraph.gate(wrapped.requires_grad_(), 2, *out)


def test_a_transform_drops_no_gradient_in_silence():
    def total(logits):
        out = moegraph.gate(logits.detach(), 2)
        torch.ops.moegraph.gate(logits, 2, *out)
        return out.weights.sum() + logits.sum()

    with pytest.raises(ValueError, match="gate: logits requires grad"):
        torch.func.grad(total)(torch.randn(3, 8))


def test_modes_and_the_profiler_see_every_operator(device):
    seen = []

    class Dispatches(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            return operator(*args, **(kwargs or {}))

    class Functions(TorchFunctionMode):
        __torch_function__ = Dispatches.__torch_dispatch__

    for mode in (Dispatches(), Functions()):
        seen.clear()
        with mode:
            every_operation(*inputs(3, device))
        assert {f"moegraph.{name}.default" for name in NAMES} <= set(seen)
    with torch.autograd.profiler.profile() as profile:
        every_operation(*inputs(3, device))
    assert {f"moegraph::{name}" for name in NAMES} <= {e.name for e in profile.function_events}


def test_unusual_tensors_are_left_to_torch(device):
    class Tagged(torch.Tensor):
        pass

    logits = torch.randn(3, 8, device=device)
    assert type(moegraph.gate(logits.as_subclass(Tagged), 2).ids) is Tagged
    assert_same(moegraph.gate(torch._neg_view(logits), 2), moegraph.gate(-logits, 2))
    assert moegraph.gate(logits.to("meta"), 2).ids.is_meta


def test_a_sparse_tensor_is_refused_by_its_name():
    with pytest.raises(ValueError, match=r"gate: logits has layout torch\.sparse_coo"):
        moegraph.gate(torch.ones(3, 8).to_sparse(), 2)


def test_a_negated_view_is_no_output(device):
    logits = torch.randn(3, 8, device=device)
    weights = torch.zeros(3, 2, dtype=torch.complex64, device=device).conj().imag
    with pytest.raises(ValueError, match=r"gate: out\.weights is a lazily negated"):
        moegraph.gate(logits, 2, out=Gating(None, weights, None))
    assert not weights.any()


@pytest.mark.parametrize("path", ["direct", "operators"])
def test_autograd_hears_of_writes(path, device):
    logits = torch.randn(3, 8, device=device)
    out, history = moegraph.gate(logits, 2), moegraph.History.zeros(3, 8, device)
    before = [tensor._version for tensor in (*out, *history, logits)]
    with only(path):
        moegraph.remember(history, moegraph.gate(logits, 2, out=out).ids[:, 0])
    grown = [t._version > old for t, old in zip((*out, *history, logits), before, strict=True)]
    assert grown == [True] * 5 + [False]


def test_an_operator_refuses_a_gradient_too(device):
    logits = torch.zeros(3, 8, device=device)
    out, bias = moegraph.gate(logits, 2), torch.arange(8.0, device=device, requires_grad=True)
    with pytest.raises(ValueError, match="gate: bias requires grad"):
        torch.ops.moegraph.gate(logits, 2, *out, bias=bias)
    with torch.no_grad():
        torch.ops.moegraph.gate(logits, 2, *out, bias=bias)
    assert out.ids.tolist() == [[7, 6]] * 3


def test_out_may_overlap_neither_an_input_nor_itself(device):
    logits = torch.ones(3, 8, device=device)
    with pytest.raises(ValueError, match=r"gate: out\.weights overlaps logits; expected"):
        moegraph.gate(logits, 2, out=Gating(None, logits[:, 6:], None))
    assert (logits == 1).all()
    tokens = torch.zeros(3, dtype=torch.int64, device=device)
    with pytest.raises(ValueError, match=r"sample: out\.tokens overlaps out\.status"):
        moegraph.sample(logits, out=Samples(tokens, tokens.view(torch.uint8)[-3:]))
    with pytest.raises(ValueError, match="filter_logits: out overlaps logits"):
        torch.ops.moegraph.filter_logits(logits, logits)


def test_views_of_one_buffer_are_refused_just_if_they_share_an_element(device):
    buffer, places = torch.zeros(64, device=device), torch.arange(64)
    layouts = [(2, 1), (4, 1), (4, 2), (5, 1), (6, 3), (1, 3), (2, 7)]
    refusals = 0
    for read, written, offset in itertools.product([*layouts, (0, 1)], layouts, range(0, 22, 3)):
        views = ((3, 2), read, 10), ((3, 2), written, offset)
        shared = torch.isin(*(places.as_strided(*view).flatten() for view in views)).any()
        logits, weights = (buffer.as_strided(*view) for view in views)
        with pytest.raises(ValueError, match="overlaps") if shared else contextlib.nullcontext():
            moegraph.gate(logits, 2, out=Gating(None, weights, None))
        refusals += int(shared)
    assert 100 < refusals < 348
