"""The operations of a MoE layer. T is rows, E experts and k picks a row.

docs/operations.md defines each result exactly. None of them synchronises, so all can be captured.
"""

from typing import Literal

import torch
from torch import Tensor

from moegraph.ops import outputs
from moegraph.ops.operation import Operation
from moegraph.results import Alignment, Gating, Tally

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]
GroupScore = Literal["max", "top2"]
Pad = Literal["first", "mirror", "skip"]

_GATING = "Tensor(a!) ids, Tensor(b!) weights, Tensor(c!) status"
_ALIGNMENT = """Tensor(d!) sorted_ids, Tensor(e!) block_experts, Tensor(f!) total,
    Tensor(g!) counts, Tensor(h!) offsets, Tensor(i!) slots, Tensor(j!) invalid"""
_PLACES = "Tensor sorted_ids, Tensor slots"


@Operation("Tensor logits, int k", _GATING, totals=Tally, out=Gating)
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
    shared_experts: int = 0,
    shared_weight: float = 1.0,
    totals: Tally | None = None,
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
        shared_experts: Appends so many columns, of experts E, E + 1, ... with `shared_weight`.
        totals: Gets what `tally` would add for the status and the k picks, in the same launch.
        out: Is written into. Its fields that are None are allocated.
    """
    return outputs.gating(out, logits, k + shared_experts, index_dtype)


@Operation("Tensor ids, int num_experts, int block_size", _ALIGNMENT, out=Alignment)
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
    dropped_first: bool = False,
    out: Alignment | None = None,
) -> Alignment:
    """Sorts the pairs of `ids` [T, k] by expert, stably, into whole blocks.

    Pairs of padded rows, and those whose id is no expert, are dropped.

    Args:
        expert_map: [E], from global to local id. An expert that maps outside [0, E) is dropped.
        keep_dropped: Lists the dropped pairs last, in blocks labelled -1. Needs `pad="skip"`.
        pad: Unused blocks are labelled -1 under "skip", else 0.
        dropped_first: Lists the kept ones first instead, and their number of blocks in `total[1]`.
        out: Is written into. Its fields that are None are allocated.
    """
    return outputs.alignment(out, ids, num_experts, block_size, keep_dropped, dropped_first)


@Operation(
    "Tensor logits, int k, int block_size",
    _GATING,
    _ALIGNMENT,
    totals=Tally,
    out=(Gating, Alignment),
)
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
    num_valid: int | Tensor | None = None,
    is_padding: Tensor | None = None,
    pad: Pad = "first",
    expert_map: Tensor | None = None,
    keep_dropped: bool = False,
    shared_experts: int = 0,
    shared_weight: float = 1.0,
    totals: Tally | None = None,
    dropped_first: bool = False,
    index_dtype: torch.dtype = torch.int32,
    out: tuple[Gating | None, Alignment | None] | None = None,
) -> tuple[Gating, Alignment]:
    """The same bits as `gate` then `align`, in one launch at decode sizes."""
    first, second = out or (None, None)
    gating = outputs.gating(first, logits, k + shared_experts, index_dtype)
    experts = outputs.size(logits, 1) + shared_experts
    return gating, outputs.alignment(
        second, gating.ids, experts, block_size, keep_dropped, dropped_first
    )


@Operation("Tensor x", _PLACES, "Tensor(a!) out", alignment=Alignment)
def dispatch(x: Tensor, alignment: Alignment) -> Tensor:
    """Gathers the rows of `x` [T, H] into the order of `sorted_ids`, with zeros for filler."""
    return x.new_empty((outputs.size(alignment.sorted_ids, 0, rank=1), outputs.size(x, 1)))


@Operation("Tensor y", _PLACES, "Tensor weights, Tensor(a!) out", alignment=Alignment)
def combine(y: Tensor, alignment: Alignment, weights: Tensor) -> Tensor:
    """Sums the rows of `y`, laid out as by `dispatch`, into [T, H], times `weights` [T, k].

    The sum is taken in float32 and in pick order. Dropped and filler slots are never read.
    """
    return y.new_empty((outputs.size(alignment.slots, 0), outputs.size(y, 1)))
