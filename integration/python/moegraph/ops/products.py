"""The experts' matrix products at decoding sizes. docs/operations.md defines their results."""

from typing import Literal

import torch
from torch import Tensor

from moegraph.ops import outputs
from moegraph.ops.operation import Operation
from moegraph.results import Mixture, Projection

Activation = Literal["silu", "gelu_tanh", "relu2"]

_WEIGHTS_PER_ELEMENT = {torch.uint8: 2, torch.int32: 8}


@Operation(
    "Tensor x, Tensor ids, Tensor weights",
    "Tensor? gate_weight, Tensor? gate_bias, Tensor? gate_scales",
    "Tensor up_weight, Tensor? up_bias, Tensor? up_scales",
    "Tensor down_weight, Tensor? down_bias, Tensor? down_scales",
    "Tensor(a!) output, Tensor(b!) invalid_ids",
    gate=Projection,
    up=Projection,
    down=Projection,
    out=Mixture,
)
def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate: Projection | None,
    up: Projection,
    down: Projection,
    *,
    activation: Activation = "silu",
    alpha: float = 1.0,
    gate_limit: float | None = None,
    up_limit: float | None = None,
    up_offset: float = 0.0,
    num_valid: int | Tensor | None = None,
    is_padding: Tensor | None = None,
    out: Mixture | None = None,
) -> Mixture:
    """Runs each row of `x` [T, H] through its experts, and sums their results times `weights`.

    An expert computes `down(activation(gate(x)) * up(x))`, or without a gate
    `down(activation(up(x)))`. It is bound by memory, so it suits the few rows of a decoding step.

    Args:
        ids: [T, k], a gate's. One that is no expert adds nothing.
        weights: float32 [T, k].
        alpha: makes SiLU `g * sigmoid(alpha * g)`.
        gate_limit: caps what the activation is given.
        up_limit, up_offset: clamp `up(x)` on both sides, and then add to it.
        num_valid, is_padding: padded rows wake no expert, and get zeros.
    """
    shape = outputs.size(x, 0), outputs.size(x, 1)
    return outputs.completed(Mixture, out, x, (shape, x.dtype), (shape[:1], torch.int32))


@Operation(
    "Tensor x, Tensor weight, Tensor? bias, Tensor? scales, Tensor(a!) out", projection=Projection
)
def linear(
    x: Tensor,
    projection: Projection,
    *,
    num_valid: int | Tensor | None = None,
    is_padding: Tensor | None = None,
) -> Tensor:
    """The product of `experts`, for `x` [T, in] and a projection of one expert."""
    return x.new_empty((outputs.size(x, 0), outputs.size(projection.weight, 1, rank=3)))


@Operation("Tensor weight, Tensor scales, Tensor(a!) target")
def dequantize_into(weight: Tensor, scales: Tensor, target: Tensor) -> None:
    """`target` is [E * out, in]."""


def dequantize(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The weights [E, out, in] of a quantised `Projection`."""
    width = weight.shape[-1] * _WEIGHTS_PER_ELEMENT.get(weight.dtype, 1)
    plain = weight.new_empty((*weight.shape[:-1], width), dtype=dtype)
    dequantize_into(weight, scales, plain.flatten(0, -2))
    return plain
