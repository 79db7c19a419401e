"""The routers that are measured, and what counts as a right answer from one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moegraph.tools.bench.cases import Run, require


@dataclass(frozen=True)
class Router:
    """A renormalised softmax gate or, with a bias, a sigmoid one."""

    experts: int
    k: int
    bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    block_size: int = 16


def gate_then(gate: Run, align: Run) -> Run:
    def route(logits: Tensor) -> tuple[Any, Any]:
        gating = gate(logits)
        return gating, align(gating[0])

    return route


def check_gate(router: Router, logits: Tensor, gating: tuple[Tensor, ...]) -> None:
    """`gating` starts with ids and weights. Picks may come in any order, and ties go either way."""
    ids, weights = gating[0].long(), gating[1].double()
    require(ids.shape == weights.shape == (len(logits), router.k), "results of the wrong shape")
    require(((ids >= 0) & (ids < router.experts)).all(), "an id is no expert")
    require((ids.sort().values.diff() > 0).all(), "a row repeats an expert")

    slack = max(1e-5, torch.finfo(logits.dtype).eps)
    exact = logits.double()
    scores = exact.softmax(-1) if router.bias is None else exact.sigmoid()
    ranks = exact if router.bias is None else scores + router.bias
    decided = torch.ones_like(ids[:, 0], dtype=torch.bool)
    if router.top_groups < router.groups:
        grouped = torch.unflatten(ranks, 1, (router.groups, -1))
        worth = grouped.topk(2).values.sum(-1)
        last_in, first_out = worth.topk(router.top_groups + 1).values[:, -2:].unbind(1)
        decided = last_in - first_out > 2 * slack
        ranks = grouped.masked_fill((worth < last_in[:, None])[..., None], -torch.inf).flatten(1)
    shortfall = ranks.topk(router.k).values - ranks.gather(1, ids).sort(descending=True).values
    require((shortfall[decided] <= slack).all(), "a row misses one of its best experts")

    picked = scores.gather(1, ids)
    expected = router.scale * picked / picked.sum(-1, keepdim=True)
    require(torch.allclose(weights, expected, rtol=4 * slack, atol=1e-6), "weights are off")


def check_route(router: Router, logits: Tensor, routed: tuple[Any, Any]) -> None:
    """`routed` is a gating, then an alignment or just the pairs in the order of their experts.

    Every engine's alignment begins as ours does: `sorted_ids`, `block_experts` and `total`.
    """
    gating, alignment = routed
    check_gate(router, logits, gating)
    experts = gating[0].long().flatten()
    in_blocks = not isinstance(alignment, Tensor)
    listed = (alignment[0][: int(alignment[2])] if in_blocks else alignment).long()
    live = listed < len(experts)
    pairs = listed[live]
    each_pair = torch.arange(len(experts), device=pairs.device)
    require(torch.equal(pairs.sort().values, each_pair), "pairs are lost or repeated")
    if in_blocks:
        labels = alignment[1].repeat_interleave(router.block_size)[: len(listed)]
        require((labels[live] == experts[pairs]).all(), "a pair is in another expert's block")
    else:
        require((experts[pairs].diff() >= 0).all(), "pairs are not sorted by expert")
