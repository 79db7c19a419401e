"""Plain PyTorch, written for speed."""

import torch
from torch import Tensor

from moegraph.tools.bench.cases import Run, Setup
from moegraph.tools.bench.filters import Filters
from moegraph.tools.bench.routers import Router, gate_then


def gate(router: Router) -> Run:
    def softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
        weights, ids = logits.softmax(-1, dtype=torch.float32).topk(router.k)
        return ids, weights / weights.sum(-1, keepdim=True)

    def sigmoid(logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = logits.float().sigmoid()
        ranks = scores + router.bias  # type: ignore[operator]
        if router.groups > 1:
            grouped = ranks.view(len(ranks), router.groups, -1)
            worth = grouped.topk(2).values.sum(-1)
            kept = worth.topk(router.top_groups, sorted=False).indices
            grouped += torch.full_like(worth, -torch.inf).scatter_(1, kept, 0)[..., None]
        ids = ranks.topk(router.k, sorted=False).indices
        weights = scores.gather(1, ids)
        return ids, weights * (router.scale / weights.sum(-1, keepdim=True))

    return softmax if router.bias is None else sigmoid


def route(router: Router) -> Run:
    """Only sorts the pairs: it does not fill or label blocks, as the others do."""
    return gate_then(gate(router), lambda ids: ids.flatten().argsort(stable=True))


def sample(filters: Filters, setup: Setup) -> Run:
    """Sorts only what top-k keeps, and draws by one uniform number a row."""

    def run(logits: Tensor) -> Tensor:
        kept = logits.topk(filters.top_k) if filters.top_k else logits.sort(descending=True)
        mass = kept.values.softmax(-1, dtype=torch.float32).cumsum(-1)
        last = (mass[:, :-1] < filters.top_p).sum(-1, keepdim=True)
        total = mass.gather(1, last)
        return kept.indices.gather(1, torch.searchsorted(mass, total * torch.rand_like(total)))

    return run
