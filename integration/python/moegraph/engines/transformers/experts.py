"""A MoE block on moegraph's routing and torch's matrix products."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import moegraph
from moegraph.engines.transformers.families import Family

# The batched product copies an expert's weights for each pick, so it pays only for a few rows.
BATCHED_BYTES_LIMIT = 256 << 20

# Multiplies each dispatched row [N, in] by its expert's matrix in the weights [E, out, in].
Product = Callable[[Tensor, Tensor, moegraph.Alignment], Tensor]


def grouped_product(x: Tensor, weights: Tensor, alignment: moegraph.Alignment) -> Tensor:
    return functional.grouped_mm(x, weights.transpose(1, 2), offs=alignment.offsets[1:])


def batched_product(x: Tensor, weights: Tensor, alignment: moegraph.Alignment) -> Tensor:
    picked = weights.index_select(0, alignment.block_experts)
    return torch.bmm(picked, x.unsqueeze(2)).squeeze(2)


def looped_product(x: Tensor, weights: Tensor, alignment: moegraph.Alignment) -> Tensor:
    """Reads the offsets on the host, so it can only run in a break."""
    y = x.new_zeros(x.shape[0], weights.shape[1])
    for expert, (start, end) in enumerate(pairwise(alignment.offsets.tolist())):
        if start < end:
            torch.mm(x[start:end], weights[expert].T, out=y[start:end])
    return y


def _grouped_mm_captures(weights: Tensor) -> bool:
    row_bytes = weights.shape[2] * weights.element_size()
    if not weights.is_contiguous() or row_bytes % 16 != 0:
        return False
    # A memory-mapped checkpoint can start anywhere, which only the CPU path of torch 2.11 accepts.
    if weights.data_ptr() % 16 != 0 and (weights.is_cuda or torch.__version__ < "2.11"):
        return False
    if not weights.is_cuda:
        return True
    # Torch's other CUDA paths copy the offsets to the host.
    major, _ = torch.cuda.get_device_capability(weights.device)
    return weights.dtype == torch.bfloat16 and major in (9, 10)


def choose_product(experts: Any, picks: int) -> Product:
    matrices = (experts.gate_up_proj, experts.down_proj)
    if all(map(_grouped_mm_captures, matrices)):
        return grouped_product
    expert_bytes = sum(weights.nbytes // len(weights) for weights in matrices)
    return batched_product if picks * expert_bytes <= BATCHED_BYTES_LIMIT else looped_product


class RoutedBlock(nn.Module):
    """Stands in for a model's MoE block, and reads that block's weights in place."""

    def __init__(self, block: Any, family: Family) -> None:
        super().__init__()
        self.family = family
        self.router = getattr(block, family.router_name)
        self.experts = block.experts
        self.shared_experts = getattr(block, "shared_experts", None)
        self._run_experts_in_break = moegraph.eager(self._run_experts)

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.flatten(0, 1)
        logits_dtype = torch.float32 if self.family.float32_router else x.dtype
        gating, alignment = moegraph.route(
            functional.linear(x.to(logits_dtype), self.router.weight.to(logits_dtype)),
            self.router.top_k,
            block_size=1,
            num_valid=moegraph.live_rows(),
            **self.family.gate_options(self.router),
        )
        product = choose_product(self.experts, gating.ids.numel())
        run = self._run_experts_in_break if product is looped_product else self._run_experts
        y = run(x, alignment, gating.weights, product)
        if self.shared_experts is not None:
            y = y + self.shared_experts(x)
        return y.view_as(hidden_states)

    def _run_experts(
        self, x: Tensor, alignment: moegraph.Alignment, weights: Tensor, product: Product
    ) -> Tensor:
        x = moegraph.dispatch(x, alignment)
        gate, up = product(x, self.experts.gate_up_proj, alignment).chunk(2, dim=1)
        y = product(self.experts.act_fn(gate) * up, self.experts.down_proj, alignment)
        return moegraph.combine(y, alignment, weights)
