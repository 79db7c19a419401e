"""A model's dense projections on the experts' loop, which beats torch's on a CPU for a few rows."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from moegraph import ops
from moegraph._native import MAX_FEATURES
from moegraph.engines.transformers.moe import experts
from moegraph.results import Projection


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's, within rounding."""
    outputs, inputs = weight.shape
    if not (
        x.is_cpu
        and 0 < x.numel() <= experts.CPU_PAIRS_PER_EXPERT * inputs
        and x.dtype == weight.dtype
        and type(weight) in (nn.Parameter, Tensor)
        and weight.is_contiguous()
        and not torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cpu")
        and 0 < outputs <= MAX_FEATURES
    ):
        return functional.linear(x, weight, bias)
    projection = Projection(weight[None], None if bias is None else bias[None])
    return ops.linear(x.reshape(-1, inputs), projection).view(*x.shape[:-1], outputs)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def take_over(twin: nn.Module) -> None:
    """Changes the layers within a model's copy."""
    for module in twin.modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            module.__class__ = Linear
