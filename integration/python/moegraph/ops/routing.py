"""The operations of a MoE layer. T is rows, E experts and k picks a row.

docs/operations.md defines each result exactly. None of them synchronises, so all can be captured.
"""

from typing import Literal

import torch
from torch import Tensor

from moegraph import _native
from moegraph.ops import arguments as _arguments
from moegraph.ops import operators as _operators
from moegraph.ops import outputs as _outputs
from moegraph.results import Alignment, Gating

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]
GroupScore = Literal["max", "top2"]
Pad = Literal["first", "mirror", "skip"]


_gate = _operators.find("gate")
_align = _operators.find("align")
_route = _operators.find("route")
_dispatch = _operators.find("dispatch")
_combine = _operators.find("combine")


def gate(
    logits: Tensor,
    k: int,
    *,
    scoring: Scoring = "softmax",
    bias: Tensor | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int | None = None,
    group_score: GroupScore = "top2",
    forced_ids: Tensor | None = None,
    num_valid: int | Tensor | None = None,
    is_padding: Tensor | None = None,
    pad: Pad = "first",
    index_dtype: torch.dtype = torch.int32,
    out: Gating | None = None,
) -> Gating:
    """Picks k distinct experts for each row of `logits` [T, E], best first.

    Args:
        scoring: Turns logits into scores, of which the weights are made.
        bias: [E], added to the scores for ranking only.
        renormalize: Divides a row's weights by their sum.
        scale: Multiplies the weights last.
        groups: Splits the experts into equal runs, of which the `top_groups` best are picked from.
        group_score: A group is worth its best expert, or the sum of its two best.
        forced_ids: [T, k], replaces the choice.
        num_valid: Rows from here on are padded. An int, or one int32 on the device.
        is_padding: bool [T], marks further padded rows.
        pad: A padded row gets experts 0 to k - 1, those of row 0, or -1.
        out: Is written into. Its fields that are None are allocated.
    """
    if _operators.unobserved():
        result = _native.gate(
            logits, k, scoring, bias, renormalize, scale, groups, top_groups, group_score,
            forced_ids, num_valid, is_padding, pad, index_dtype, out,
        )  # fmt: skip
        if result is not None:
            return result
    op = "gate"
    logits, k = _arguments.tensor(op, "logits", logits), _arguments.integer(op, "k", k)
    options = _arguments.gate_options(
        op, scoring, bias, renormalize, scale, groups, top_groups, group_score, forced_ids
    )
    padding = _arguments.padding(op, num_valid, is_padding)
    gating = _outputs.gating(op, out, logits, k, index_dtype)
    _gate(logits, k, *gating, *options, *padding, _arguments.word(op, "pad", pad))
    return gating


def align(
    ids: Tensor,
    num_experts: int,
    block_size: int,
    *,
    expert_map: Tensor | None = None,
    keep_dropped: bool = False,
    num_valid: int | Tensor | None = None,
    is_padding: Tensor | None = None,
    pad: Pad = "first",
    out: Alignment | None = None,
) -> Alignment:
    """Sorts the pairs of `ids` [T, k] by expert, stably, into whole blocks.

    Pairs of padded rows, and those whose id is no expert, are dropped.

    Args:
        expert_map: [E], from global to local id. An expert that maps outside [0, E) is dropped.
        keep_dropped: Lists the dropped pairs last, in blocks labelled -1. Needs `pad="skip"`.
        pad: Unused blocks are labelled -1 under "skip", else 0.
        out: Is written into. Its fields that are None are allocated.
    """
    if _operators.unobserved():
        result = _native.align(
            ids, num_experts, block_size, expert_map, keep_dropped, num_valid, is_padding, pad, out
        )
        if result is not None:
            return result
    op = "align"
    ids = _arguments.tensor(op, "ids", ids)
    num_experts = _arguments.integer(op, "num_experts", num_experts)
    block_size = _arguments.integer(op, "block_size", block_size)
    options = (
        _arguments.optional_tensor(op, "expert_map", expert_map),
        _arguments.flag(op, "keep_dropped", keep_dropped),
        *_arguments.padding(op, num_valid, is_padding),
        _arguments.word(op, "pad", pad),
    )
    alignment = _outputs.alignment(op, out, ids, num_experts, block_size, keep_dropped)
    _align(ids, num_experts, block_size, *alignment, *options)
    return alignment


def route(
    logits: Tensor,
    k: int,
    block_size: int,
    *,
    scoring: Scoring = "softmax",
    bias: Tensor | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int | None = None,
    group_score: GroupScore = "top2",
    forced_ids: Tensor | None = None,
    expert_map: Tensor | None = None,
    keep_dropped: bool = False,
    num_valid: int | Tensor | None = None,
    is_padding: Tensor | None = None,
    pad: Pad = "first",
    index_dtype: torch.dtype = torch.int32,
    out: tuple[Gating | None, Alignment | None] | None = None,
) -> tuple[Gating, Alignment]:
    """The same bits as `gate` then `align`, in one launch at decode sizes."""
    if _operators.unobserved():
        result = _native.route(
            logits, k, block_size,
            scoring, bias, renormalize, scale, groups, top_groups, group_score, forced_ids,
            num_valid, is_padding, pad, expert_map, keep_dropped, index_dtype, out,
        )  # fmt: skip
        if result is not None:
            return result
    op = "route"
    logits, k = _arguments.tensor(op, "logits", logits), _arguments.integer(op, "k", k)
    block_size = _arguments.integer(op, "block_size", block_size)
    options = (
        *_arguments.gate_options(
            op, scoring, bias, renormalize, scale, groups, top_groups, group_score, forced_ids
        ),
        *_arguments.padding(op, num_valid, is_padding),
        _arguments.word(op, "pad", pad),
        _arguments.optional_tensor(op, "expert_map", expert_map),
        _arguments.flag(op, "keep_dropped", keep_dropped),
    )
    if out is None:
        out = (None, None)
    elif not isinstance(out, tuple) or len(out) != 2:
        _arguments.refuse_type(op, "out", out, "a pair (Gating, Alignment) or None")
    gating = _outputs.gating(op, out[0], logits, k, index_dtype)
    num_experts = _outputs.size(logits, 1)
    alignment = _outputs.alignment(op, out[1], gating.ids, num_experts, block_size, keep_dropped)
    _route(logits, k, block_size, *gating, *alignment, *options)
    return gating, alignment


def dispatch(x: Tensor, alignment: Alignment) -> Tensor:
    """Gathers the rows of `x` [T, H] into the order of `sorted_ids`, with zeros for filler."""
    if _operators.unobserved() and (result := _native.dispatch(x, alignment)) is not None:
        return result
    x = _arguments.tensor("dispatch", "x", x)
    sorted_ids, slots = _arguments.places("dispatch", alignment)
    out = x.new_empty((_outputs.size(sorted_ids, 0, rank=1), _outputs.size(x, 1)))
    _dispatch(x, sorted_ids, slots, out)
    return out


def combine(y: Tensor, alignment: Alignment, weights: Tensor) -> Tensor:
    """Sums the rows of `y`, laid out as by `dispatch`, into [T, H], times `weights` [T, k].

    The sum is taken in float32 and in pick order. Dropped and filler slots are never read.
    """
    if _operators.unobserved() and (result := _native.combine(y, alignment, weights)) is not None:
        return result
    y = _arguments.tensor("combine", "y", y)
    sorted_ids, slots = _arguments.places("combine", alignment)
    weights = _arguments.tensor("combine", "weights", weights)
    out = y.new_empty((_outputs.size(slots, 0), _outputs.size(y, 1)))
    _combine(y, sorted_ids, slots, weights, out)
    return out
