"""transformers' warpers, and the draw that `generate` makes after them."""

from typing import Any

import torch
from torch import Tensor

from moegraph.tools.bench.cases import Run, Setup
from moegraph.tools.bench.filters import Filters


def sample(filters: Filters, setup: Setup) -> Run:
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    warpers: list[Any] = [TopKLogitsWarper(filters.top_k)] if filters.top_k else []
    warpers.append(TopPLogitsWarper(filters.top_p))

    def run(logits: Tensor) -> Tensor:
        scores = logits.float()
        for warper in warpers:
            scores = warper(None, scores)
        return torch.multinomial(scores.softmax(-1), 1)

    return run
