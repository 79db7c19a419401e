"""A layer of experts of Qwen3-30B-A3B's shape, on weights that come from memory in every call."""

from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import moegraph
from moegraph.tools.bench.cases import (
    FLOOR,
    OURS,
    Case,
    Run,
    Setup,
    Side,
    Target,
    Tier,
    Trial,
    require,
)

GROUPED = "PyTorch grouped_mm"
EXPERTS, HIDDEN, INTERMEDIATE, PICKS = 128, 2048, 768, 8
ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
# Up to so many, `enable` takes `moegraph.experts` for this shape.
_DECODING_ROWS, _CPU_ROWS = 8, 128


class Layer(NamedTuple):
    """A trial's input is the ids."""

    x: Tensor
    weights: Tensor
    gate_up: Tensor  # [E, 2 * intermediate, hidden], as in transformers
    down: Tensor


@cache
def _matrices(setup: Setup, outputs: int, inputs: int) -> Tensor:
    """Two copies, or a side would find in a cache what the side before it has read.

    They are windows on one run of random numbers: a CPU takes seconds to draw them all.
    """
    numbers = torch.randn(outputs * inputs + EXPERTS - 1, device=setup.device) / inputs**0.5
    windows = numbers.to(setup.dtype).unfold(0, outputs * inputs, 1)
    return torch.stack([windows, windows]).view(2, EXPERTS, outputs, inputs)


def _picks(rows: int) -> list[Tensor]:
    """Uniform picks. Each input takes as many experts, and those that have waited longest."""
    used, ids = torch.unique(torch.rand(rows, EXPERTS).topk(PICKS).indices, return_inverse=True)
    order, count = torch.randperm(EXPERTS), max(2, EXPERTS // len(used))
    return [order[(ids + turn * len(used)) % EXPERTS].int() for turn in range(count)]


def _ours(layer: Layer) -> Run:
    gate, up, down = map(moegraph.Projection, (*layer.gate_up.chunk(2, dim=1), layer.down))
    return lambda ids: moegraph.experts(layer.x, ids, layer.weights, gate, up, down).output


def _grouped(layer: Layer) -> Run:
    """What `enable` does for many rows."""
    gate_up, down = layer.gate_up.mT, layer.down.mT

    def run(ids: Tensor) -> Tensor:
        alignment = moegraph.align(ids, EXPERTS, block_size=1)
        product = partial(functional.grouped_mm, offs=alignment.offsets[1:])
        gate, up = product(moegraph.dispatch(layer.x, alignment), gate_up).chunk(2, dim=1)
        return moegraph.combine(product(functional.silu(gate) * up, down), alignment, layer.weights)

    return run


def check(layer: Layer, ids: Tensor, output: Tensor) -> None:
    """Holds the first row and the last against a formula in float32."""
    require(output.shape == layer.x.shape, "the wrong shape")
    tolerance = max(4 * torch.finfo(output.dtype).eps, 1e-4)
    for row in {0, len(ids) - 1}:
        gate, up = (layer.gate_up[ids[row]].float() @ layer.x[row].float()).chunk(2, dim=1)
        results = layer.down[ids[row]].float() @ (functional.silu(gate) * up)[..., None]
        expected = layer.weights[row] @ results[..., 0]
        require((output[row] - expected).norm() < tolerance * expected.norm(), "a row is off")


def trial(setup: Setup, rows: int) -> Trial:
    inputs = _picks(rows)
    x = torch.randn(rows, HIDDEN, dtype=setup.dtype, device=setup.device)
    weights = torch.randn(rows, PICKS, device=setup.device).softmax(1)
    copies = _matrices(setup, 2 * INTERMEDIATE, HIDDEN), _matrices(setup, HIDDEN, INTERMEDIATE)
    layer, twin = (Layer(x, weights, *matrices) for matrices in zip(*copies, strict=True))
    read = len(torch.unique(inputs[0])) * (layer.gate_up.nbytes + layer.down.nbytes) // EXPERTS
    past_the_change_over = rows > (_DECODING_ROWS if setup.on_gpu else _CPU_ROWS)
    return Trial(
        [
            Side(OURS, partial(_ours, layer)),
            Side(GROUPED, partial(_grouped, twin), aside=past_the_change_over),
        ],
        [ids.to(setup.device) for ids in inputs],
        partial(check, layer),
        bytes_moved=read + 2 * layer.x.nbytes,
        workspace_limit=rows * PICKS * INTERMEDIATE * x.element_size() + (1 << 20),
    )


def cases(setup: Setup) -> Iterator[Case]:
    for rows in ROWS:
        tier, targets = Tier.FULL, []
        if setup.on_gpu:
            tier = Tier.QUICK if rows in (1, _DECODING_ROWS) else Tier.DEFAULT
            targets = [Target(0.7, FLOOR)] if rows <= _DECODING_ROWS else []
        yield Case(f"experts qwen3-30b T={rows}", partial(trial, setup, rows), tier, targets)
