"""Finds the options under which `moegraph.experts` has the activation of a module of experts."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes
from transformers.activations import ACT2FN

from moegraph import ops
from moegraph.engines.transformers.edits import edit_of
from moegraph.engines.transformers.provenance import is_own
from moegraph.results import Projection

Options = dict[str, Any]  # keywords of `moegraph.experts`

# transformers' names for them, and ours.
_NAMES = {"silu": "silu", "swish": "silu", "relu2": "relu2"}
_NAMES |= {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_BY_CLASS = {type(ACT2FN[theirs]): theirs for theirs in _NAMES}
_NUMBERS = ("limit", "swiglu_limit", "alpha", "swiglu_alpha")


def options_of(activation: Callable[[Tensor], Tensor]) -> Options | None:
    """Of one of transformers' activations on its own. None if the operation does not have it."""
    name = _name_of(activation)
    return {"activation": _NAMES[name]} if name else None


def gating_options(experts: Any, interleaved: bool) -> Options | None:
    """Of a module's `_apply_gate`, which may also clamp and shift."""
    function, activation = getattr(experts._apply_gate, "__func__", None), None
    if hasattr(experts, "act_fn") and not (activation := _name_of(experts.act_fn)):
        return None
    numbers = tuple((name, getattr(experts, name)) for name in _NUMBERS if hasattr(experts, name))
    are_numbers = all(isinstance(value, int | float | None) for _, value in numbers)
    if not (function and is_own(function) and are_numbers):
        return None
    return _matching_options(function, activation, numbers, interleaved)


def split(both: Projection, interleaved: bool) -> tuple[Projection, Projection]:
    """Gate and up, from one projection that holds the rows of both."""

    def halves(tensor: Tensor | None) -> tuple[Any, ...]:
        if tensor is None:
            return None, None
        spans_both = tensor.shape[1] < both.weight.shape[1] if interleaved else tensor.shape[1] == 1
        if spans_both:  # scales whose blocks hold rows of each
            return tensor, tensor
        pairs = torch.unflatten(tensor, 1, (-1, 2) if interleaved else (2, -1))
        return pairs.unbind(2 if interleaved else 1)

    gate, up = zip(*map(halves, both), strict=True)
    return Projection(*gate), Projection(*up)


def _name_of(activation: Any) -> str | None:
    if activation is functional.silu:
        return "silu"
    name = _BY_CLASS.get(type(activation))
    return name if name and is_own(type(activation).forward) and not edit_of(activation) else None


@cache
def _matching_options(
    function: Callable[[Any, Tensor], Tensor],
    activation: str | None,
    numbers: tuple[tuple[str, float | None], ...],
    interleaved: bool,
) -> Options | None:
    """The function gets only these arguments for its module, so nothing else can sway it."""
    module = SimpleNamespace(
        **dict(numbers), **{"act_fn": ACT2FN[activation]} if activation else {}
    )
    limit, alpha = (
        next((value for name, value in numbers if name.endswith(kind)), None)
        for kind in ("limit", "alpha")
    )
    # A step may be tracing, and this is none of its work.
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        sizes = torch.logspace(-2, 5, 22, dtype=torch.float32, device="cpu")
        values = torch.cat([sizes, -sizes])
        pairs = torch.cartesian_prod(values, values)
        rows = torch.cat([pairs, pairs.flip(1)], dim=1)
        try:
            expected = function(module, rows.double()).float()
            for options in _candidates(_NAMES[activation or "silu"], limit, alpha):
                if torch.allclose(_activated(rows, interleaved, options), expected, 1e-4, 1e-6):
                    return options
        except (AttributeError, RuntimeError, TypeError, ValueError):
            pass  # It reads more of its module, or its numbers are none that the operation takes.
    return None


def _candidates(activation: str, limit: float | None, alpha: float | None) -> Iterator[Options]:
    plain = {"activation": activation}
    yield plain
    if limit is not None:
        clamped = plain | {"gate_limit": limit, "up_limit": limit}
        yield clamped
        # Some cap SiLU's result, which is to cap its input where SiLU reaches the limit.
        reached = limit
        for _ in range(50):
            reached = limit * (1 + math.exp(-abs(reached)))
        yield clamped | {"gate_limit": reached}
        yield clamped | {"alpha": alpha or 1.0, "up_offset": 1.0}


def _activated(rows: Tensor, interleaved: bool, options: Options) -> Tensor:
    """Through an expert whose matrices pass all values on."""
    identity = torch.eye(4, dtype=rows.dtype, device="cpu")[None]
    gate, up = split(Projection(identity), interleaved)
    ids, weights = rows.new_zeros(len(rows), 1, dtype=torch.int32), rows.new_ones(len(rows), 1)
    down = Projection(identity[..., :2])
    return ops.experts(rows, ids, weights, gate, up, down, **options).output[:, :2]
