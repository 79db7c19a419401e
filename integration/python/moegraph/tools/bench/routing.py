"""The gate alone, and the gate with alignment."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import moegraph
from moegraph.tools.bench.cases import (
    OURS,
    Case,
    Run,
    Setup,
    Side,
    Target,
    Tier,
    Trial,
    rotation,
    warm_and_cold,
)
from moegraph.tools.bench.peers import pytorch, sglang, vllm
from moegraph.tools.bench.routers import Router, check_gate, check_route

ROWS = (1, 16, 64, 256, 1024, 4096, 16384)
# Each router, and whether it has a bias.
ROUTERS = {
    "mixtral 8/2": (Router(8, 2), False),
    "qwen3 128/8": (Router(128, 8), False),
    "softmax 256/8": (Router(256, 8), False),
    "deepseek-v3 256/8": (Router(256, 8, groups=8, top_groups=4, scale=2.5), True),
    "kimi-k2 384/8": (Router(384, 8, scale=2.827), True),
}

Peers = dict[str, Callable[[Router], Run]]


def _options(router: Router) -> dict[str, Any]:
    """Only what differs from the defaults, as a user would write it."""
    options: dict[str, Any] = {}
    if router.bias is not None:
        options.update(scoring="sigmoid", bias=router.bias, scale=router.scale)
    if router.groups > 1:
        options.update(groups=router.groups, top_groups=router.top_groups)
    return options


def our_gate(router: Router) -> Run:
    k, options = router.k, _options(router)
    return lambda logits: moegraph.gate(logits, k, **options)


def our_route(router: Router) -> Run:
    k, block_size, options = router.k, router.block_size, _options(router)
    return lambda logits: moegraph.route(logits, k, block_size, **options)


def _sides(setup: Setup, work: str, router: Router) -> Peers:
    gates: Peers = {OURS: our_gate, "PyTorch": pytorch.gate}
    routes: Peers = {OURS: our_route, "PyTorch": pytorch.route}
    if setup.on_gpu:
        gates |= {"SGLang": sglang.gate, "vLLM": vllm.gate}
        routes |= {"SGLang": sglang.route, "SGLang-JIT": sglang.route_jit, "vLLM": vllm.route}
        if router.experts >= sglang.CUDA_GATE_FROM_EXPERTS:
            gates["SGLang-CUDA"] = sglang.cuda_gate
    return gates if work == "gate" else routes


def problem(setup: Setup, model: str, rows: int) -> tuple[Router, list[Tensor]]:
    """A router, and logits to rotate through it."""
    router, has_bias = ROUTERS[model]
    bias = 0.1 * torch.randn(router.experts, device=setup.device) if has_bias else None
    # The engines' block sizes: small while an expert has few rows.
    router = replace(router, bias=bias, block_size=16 if rows <= router.experts else 64)
    size = rows * router.experts * setup.dtype.itemsize
    inputs = [
        torch.randn(rows, router.experts, device=setup.device).to(setup.dtype)
        for _ in range(rotation(setup, size))
    ]
    return router, inputs


def trial(setup: Setup, work: str, model: str, rows: int) -> Trial:
    """`work` is "gate" or "route"."""
    router, inputs = problem(setup, model, rows)
    sides = [
        Side(name, partial(make, router)) for name, make in _sides(setup, work, router).items()
    ]
    check, bytes_a_pick = (check_gate, 8) if work == "gate" else (check_route, 12)
    moved = inputs[0].nbytes + rows * router.k * bytes_a_pick
    return Trial(sides, inputs, partial(check, router), moved)


def _targets(setup: Setup, work: str, model: str, rows: int) -> list[Target]:
    if setup.on_gpu:
        sizes = (16384,) if work == "gate" else (1, 16, 256, 4096)
        return [Target(2)] if ROUTERS[model][0].experts == 256 and rows in sizes else []
    ratio = {64: 3, 4096: 5}.get(rows) if (work, model) == ("route", "softmax 256/8") else None
    return [Target(ratio, "PyTorch")] if ratio else []


def cases(setup: Setup) -> Iterator[Case]:
    for work in ("gate", "route"):
        for model in ROUTERS:
            for rows in ROWS:
                targets = _targets(setup, work, model, rows)
                build = partial(trial, setup, work, model, rows)
                tier = Tier.QUICK if targets else Tier.DEFAULT
                case = Case(f"{work} {model} T={rows}", build, tier, targets)
                yield from warm_and_cold(setup, case)
