"""The host's time for a replay of 49 segments, as of a model with 48 attention breaks.

The kernels are tiny, so that the launch queue does not fill up. Our step checks the address of
each tensor that it reads by closure, which the peer does not. So it is timed twice with the same
kernels: reading one weight over and over, and reading as many as a model has.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import moegraph
from moegraph.tools.bench.cases import (
    OURS,
    Case,
    Missing,
    Run,
    Setup,
    Side,
    Target,
    Tier,
    Trial,
    require,
)

BREAKABLE = "breakable-cuda-graphs"
_SEGMENTS, _WEIGHTS_A_SEGMENT = 49, 10

Weights = list[list[Tensor]]


def _negate(x: Tensor) -> None:
    x.neg_()


def _model(weights: Weights, attend: Callable[[Tensor], None]) -> Run:
    def forward(x: Tensor) -> Tensor:
        for layer in weights[:-1]:
            x = x + torch.cat(layer)
            attend(x)
        return x + torch.cat(weights[-1])

    return forward


def _ours(weights: Weights) -> Run:
    return moegraph.graphed(_model(weights, moegraph.eager(_negate)), buckets=(1,), borrow=True)


def _breakable(weights: Weights, example: Tensor) -> Run:
    if not example.is_cuda:
        raise Missing("it needs a GPU")
    from breakable_cuda_graphs import BreakableCUDAGraph, breakable_graph, no_graph

    graph, static = BreakableCUDAGraph(), example.clone()
    with breakable_graph(graph):
        result = _model(weights, no_graph(_negate))(static)

    def run(x: Tensor) -> object:
        static.copy_(x)
        graph.replay()
        return result

    return run


def trial(setup: Setup, segments: int = _SEGMENTS) -> Trial:
    one = torch.ones(1, device=setup.device)
    shared = [[one] * _WEIGHTS_A_SEGMENT] * segments
    distinct = [[one.clone() for _ in layer] for layer in shared]
    inputs = torch.randn(2, 1, _WEIGHTS_A_SEGMENT, device=setup.device).unbind()
    plain = _model(shared, _negate)

    def check(x: Tensor, result: Tensor) -> None:
        require(torch.equal(result, plain(x)), "its result is not the function's")

    addresses = segments * _WEIGHTS_A_SEGMENT
    sides = [
        Side(OURS, partial(_ours, shared)),
        Side(f"{OURS}, checking {addresses} addresses", partial(_ours, distinct), aside=True),
        Side(BREAKABLE, partial(_breakable, shared, inputs[0])),
        Side("no graph", lambda: plain, aside=True),
    ]
    return Trial(sides, inputs, check, host_only=True)


def cases(setup: Setup) -> Iterator[Case]:
    level = Target(0.9, BREAKABLE)
    yield Case(f"replay {_SEGMENTS} segments", partial(trial, setup), Tier.QUICK, [level])
