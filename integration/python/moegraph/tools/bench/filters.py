"""The sampler's settings that are measured, and what counts as a right draw under them."""

from typing import NamedTuple

import torch
from torch import Tensor

from moegraph.tools.bench.cases import Run, Setup, require

_PROBE_DRAWS, _PROBE_VOCABULARY = 2048, 1024


class Filters(NamedTuple):
    """Top-k (0 is off), then top-p over what that kept, at temperature 1."""

    top_k: int
    top_p: float


def check_tokens(filters: Filters, logits: Tensor, result: Tensor | tuple[Tensor, ...]) -> None:
    """Each token must be one that the filters keep, with ties settled in its favour."""
    tokens = (result if isinstance(result, Tensor) else result[0]).long().flatten()
    require(len(tokens) == len(logits), "not one token a row")
    require(((tokens >= 0) & (tokens < logits.shape[1])).all(), "a token is out of range")
    exact = logits.float()
    drawn = exact.gather(1, tokens[:, None])
    mass = exact.softmax(-1)
    base = mass.sum(-1)
    if filters.top_k:
        last = exact.topk(filters.top_k).values[:, -1:]
        require((drawn >= last).all(), "a token is outside the top k")
        base = (mass * (exact >= last)).sum(-1)
    ahead = mass.mul_(exact > drawn).sum(-1)
    slack = max(1e-3, torch.finfo(logits.dtype).eps)
    require((ahead <= (filters.top_p + slack) * base).all(), "a token is outside the top p")


def check_distribution(filters: Filters, run: Run, setup: Setup) -> None:
    """Draws often from one row, since a sampler that is greedy or uniform passes `check_tokens`."""
    places = torch.randperm(_PROBE_VOCABULARY, generator=torch.Generator().manual_seed(0))
    row = (-0.9 * places.add(1).log()).to(setup.dtype)
    result = run(row.to(setup.device).repeat(_PROBE_DRAWS, 1))
    tokens = (result if isinstance(result, Tensor) else result[0]).long().flatten().cpu()
    require(((tokens >= 0) & (tokens < len(row))).all(), "a token is out of range")

    mass = row[places.argsort()].double().softmax(0)
    if filters.top_k:
        mass[filters.top_k :] = 0
    mass *= mass.cumsum(0) - mass < filters.top_p * mass.sum()
    drawn = places[tokens].bincount(minlength=len(row)) / len(tokens)
    # Kolmogorov's distance. A right sampler passes 0.06 once in a million runs.
    distance = float((drawn - mass / mass.sum()).cumsum(0).abs().max())
    require(distance < 0.06, f"its draws are {distance:.2f} off the exact distribution")
