"""The sampler, from raw logits to a token a row."""

import itertools
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import moegraph
from moegraph.tools.bench import logits
from moegraph.tools.bench.cases import (
    OURS,
    Case,
    Run,
    Setup,
    Side,
    Target,
    Tier,
    Trial,
    require,
    rotation,
    warm_and_cold,
)
from moegraph.tools.bench.filters import Filters, check_distribution, check_tokens
from moegraph.tools.bench.peers import flashinfer, llama_cpp, pytorch, transformers, vllm

FILTERS = {"top-k+top-p": Filters(50, 0.9), "top-p": Filters(0, 0.9)}
VOCABULARIES = (32000, 151936, 262144)
BATCHES = (1, 8, 32, 128, 256)
SAMPLE = f"{OURS}.sample"
_CHAIN = 4  # rows of a request that `verify` gets

Sampler = Callable[[Filters, Setup], Run]


def _ours(filters: Filters, setup: Setup) -> Run:
    top_k, top_p = filters
    seeds = cache(lambda rows: torch.arange(rows, device=setup.device))
    positions = itertools.count()

    def run(logits: Tensor) -> moegraph.Samples:
        return moegraph.sample(
            logits,
            seeds=seeds(logits.shape[0]),
            positions=next(positions),
            top_k=top_k,
            top_p=top_p,
        )

    return run


def _samplers(setup: Setup) -> dict[str, Sampler]:
    common = {OURS: _ours, "PyTorch": pytorch.sample, "transformers": transformers.sample}
    if setup.on_gpu:
        return common | {
            "FlashInfer": flashinfer.sample,
            "Cake": flashinfer.cake_sample,
            "vLLM": vllm.sample,
        }
    return common | {llama_cpp.NAME: llama_cpp.sample}


@cache
def _probed(sampler: Sampler, filters: Filters, setup: Setup) -> Run:
    run = sampler(filters, setup)
    check_distribution(filters, run, setup)
    return run


def rotated_logits(setup: Setup, kind: str, rows: int, vocabulary: int) -> list[Tensor]:
    copies = rotation(setup, rows * vocabulary * setup.dtype.itemsize)
    return [logits.make(setup, kind, rows, vocabulary) for _ in range(copies)]


def trial(setup: Setup, filters: Filters, kind: str, vocabulary: int, batch: int) -> Trial:
    inputs = rotated_logits(setup, kind, batch, vocabulary)
    sides = [
        Side(name, partial(_probed, sampler, filters, setup))
        for name, sampler in _samplers(setup).items()
    ]
    return Trial(sides, inputs, partial(check_tokens, filters), inputs[0].nbytes + 8 * batch)


def verify_trial(setup: Setup, filters: Filters, vocabulary: int, requests: int) -> Trial:
    """Each request has a chain of drafts, which are the best tokens of their parents."""
    rows = torch.arange(requests * _CHAIN, device=setup.device)
    parents = torch.where(rows % _CHAIN > 0, rows - 1, -1)
    settings: dict[str, Any] = {"seeds": rows // _CHAIN, "positions": rows % _CHAIN}
    settings |= filters._asdict()
    inputs = rotated_logits(setup, "peaked", len(rows), vocabulary)
    drafts = {id(each): each.argmax(1).roll(1) for each in inputs}

    def verify(logits: Tensor) -> Any:
        return moegraph.verify(logits, drafts[id(logits)], parents, **settings)

    def check(logits: Tensor, result: moegraph.Samples | moegraph.Verified) -> None:
        check_tokens(filters, logits, result)
        if isinstance(result, moegraph.Verified):
            agree = (drafts[id(logits)] == result.tokens.roll(1)) | (parents < 0)
            expected = agree.view(-1, _CHAIN).cumprod(1).flatten().bool()
            require(torch.equal(result.accepted, expected), "it accepts the wrong drafts")

    sides = [
        Side(OURS, lambda: verify),
        Side(SAMPLE, lambda: partial(moegraph.sample, **settings), aside=True),
    ]
    return Trial(sides, inputs, check, inputs[0].nbytes + 8 * len(rows))


def _targets(setup: Setup, filters: Filters, vocabulary: int, batch: int) -> list[Target]:
    if vocabulary != 151936 or batch not in (1, 128 if setup.on_gpu else 32):
        return []
    if setup.on_gpu:
        return [Target(4 if filters.top_k else 3)]
    if filters.top_k:
        return [Target(100, "transformers"), Target(5, llama_cpp.NAME)]
    return [Target(50, "transformers")]


def cases(setup: Setup) -> Iterator[Case]:
    grid = itertools.product(FILTERS.items(), logits.KINDS, VOCABULARIES, BATCHES)
    for (label, filters), kind, vocabulary, batch in grid:
        targets = _targets(setup, filters, vocabulary, batch)
        # On a CPU, the peers that sort take seconds for a large batch.
        tier = Tier.DEFAULT if targets or setup.on_gpu or batch == 1 else Tier.FULL
        case = Case(
            f"sample {label} {kind} V={vocabulary} B={batch}",
            partial(trial, setup, filters, kind, vocabulary, batch),
            Tier.QUICK if targets and kind == "peaked" else tier,
            targets,
        )
        yield from warm_and_cold(setup, case)
    for (label, filters), requests in itertools.product(FILTERS.items(), (1, 8)):
        case = Case(
            f"verify {label} V=151936 T={requests * _CHAIN}",
            partial(verify_trial, setup, filters, 151936, requests),
            targets=[Target(0.87, SAMPLE)],  # at most 15% more
        )
        yield from warm_and_cold(setup, case)
