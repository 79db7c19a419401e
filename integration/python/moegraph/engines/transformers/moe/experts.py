"""A MoE layer's work on moegraph's routing and torch's matrix products."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from moegraph import capture, ops
from moegraph.engines.transformers.moe.routing_hooks import Choice, hooks
from moegraph.results import Alignment

# The batched product copies an expert's weights for each pick, so it pays only for a few rows.
BATCHED_BYTES_LIMIT = 256 << 20
# On a CPU, `grouped_mm` calls a product for each expert, picked or not. That costs about as much
# as copying this many bytes.
_CPU_GROUP_BYTES = 32 << 10
# On a GPU, `grouped_mm` sets its groups up with one block of threads, and refuses more.
_MOST_GPU_GROUPS = 1023

# Multiplies each dispatched row [N, in] by its expert's matrix in the weights [E, out, in].
Product = Callable[[Tensor, Tensor, Alignment], Tensor]


class Matrices(NamedTuple):
    """A layer's experts, as views [E, out, in] of their parameters, with biases [E, out]."""

    ups: tuple[Tensor, ...]
    activate: Callable[..., Tensor]  # takes the result of each of `ups`
    down: Tensor
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


def grouped_product(x: Tensor, weights: Tensor, alignment: Alignment) -> Tensor:
    return functional.grouped_mm(x, weights.transpose(1, 2), offs=alignment.offsets[1:])


def batched_product(x: Tensor, weights: Tensor, alignment: Alignment) -> Tensor:
    picked = weights.index_select(0, alignment.block_experts)
    return torch.bmm(picked, x.unsqueeze(2)).squeeze(2)


def looped_product(x: Tensor, weights: Tensor, alignment: Alignment) -> Tensor:
    """Reads the offsets on the host, so it can only run in a break."""
    y = x.new_zeros(x.shape[0], weights.shape[1])
    for expert, (start, end) in enumerate(pairwise(alignment.offsets.tolist())):
        if start < end:
            torch.mm(x[start:end], weights[expert].T, out=y[start:end])
    return y


def _grouped_mm_captures(weights: Tensor) -> bool:
    if not (weights.is_contiguous() or weights.mT.is_contiguous()):
        return False
    if any(size * weights.element_size() % 16 != 0 for size in weights.shape[1:]):
        return False
    # A memory-mapped checkpoint can start anywhere, which only the CPU path of torch 2.11 accepts.
    if weights.data_ptr() % 16 != 0 and (weights.is_cuda or torch.__version__ < "2.11"):
        return False
    if not weights.is_cuda:
        return True
    if len(weights) > _MOST_GPU_GROUPS:
        return False
    # Torch's other CUDA paths copy the offsets to the host.
    major, _ = torch.cuda.get_device_capability(weights.device)
    return weights.dtype == torch.bfloat16 and major in (9, 10)


def choose_product(matrices: Matrices, picks: int) -> Product:
    weights = (*matrices.ups, matrices.down)
    experts = len(matrices.down)
    gathered = picks * sum(each.nbytes for each in weights) // experts
    can_gather = gathered <= BATCHED_BYTES_LIMIT
    if can_gather and matrices.down.is_cpu and gathered <= experts * _CPU_GROUP_BYTES:
        return batched_product
    if all(map(_grouped_mm_captures, weights)):
        return grouped_product
    return batched_product if can_gather else looped_product


def pick(logits: Tensor, k: int, bias: Tensor | None = None, **options: Any) -> tuple[Tensor, ...]:
    """The weights and ids of a step's rows. `options` are keywords of `moegraph.gate`."""
    bias = None if bias is None else bias.float()
    if hooks.overrule:
        return hooks.overrule(logits, k, bias=bias, **options)
    gating, alignment = ops.route(
        logits,
        k,
        block_size=1,
        bias=bias,
        num_valid=capture.live_rows(),
        totals=hooks.totals_for(logits) if hooks.totals_for else None,
        index_dtype=torch.int64,
        **options,
    )
    hooks.gate_chose(Choice(gating.ids, logits.shape[1], gating.status), alignment)
    return gating.weights, gating.ids


def run_experts(
    matrices_of: Callable[[Any], Matrices],
    owner: nn.Module,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    product: Product | None = None,
) -> Tensor:
    """Each row's weighted sum over its picks. An id past `owner`'s experts adds nothing."""
    matrices = matrices_of(owner)
    count = len(matrices.down)
    alignment = hooks.experts_got(ids, count)
    alignment = alignment or ops.align(ids, count, block_size=1, num_valid=capture.live_rows())
    product = product or choose_product(matrices, ids.numel())
    run = _multiply_in_break if product is looped_product else _multiply
    return run(matrices_of, owner, product, x.flatten(0, -2), alignment, weights.float()).view_as(x)


def _multiply(
    matrices_of: Callable[[Any], Matrices],
    owner: nn.Module,
    product: Product,
    x: Tensor,
    alignment: Alignment,
    weights: Tensor,
) -> Tensor:
    def linear(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        y = product(rows, matrix, alignment)
        return y if bias is None else y + bias.index_select(0, alignment.block_experts)

    matrices = matrices_of(owner)
    x = ops.dispatch(x, alignment)
    x = matrices.activate(*(linear(x, up, matrices.up_bias) for up in matrices.ups))
    return ops.combine(linear(x, matrices.down, matrices.down_bias), alignment, weights)


_multiply_in_break = capture.eager(_multiply)
