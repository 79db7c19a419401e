"""SGLang's fused gate and its alignment, each in two forms."""

from collections.abc import Callable

import torch
from torch import Tensor

from moegraph.tools.bench.cases import Run
from moegraph.tools.bench.routers import Router, gate_then

CUDA_GATE_FROM_EXPERTS = 128  # SGLang has none for fewer


def gate(router: Router) -> Run:
    """Whichever of its kernels this release takes for the shape."""
    from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate

    return _bound(moe_fused_gate, router)


def cuda_gate(router: Router) -> Run:
    """The kernel with a warp for each row, which the sglang wheel compiles on first use."""
    from sglang.kernels.ops.moe.moe_route_warp import moe_route_warp

    return _bound(moe_route_warp, router)


def _bound(kernel: Callable[..., tuple[Tensor, Tensor]], router: Router) -> Run:
    def run(logits: Tensor) -> tuple[Tensor, Tensor]:
        weights, ids = kernel(
            logits,
            router.bias,
            router.k,
            scoring_func="softmax" if router.bias is None else "sigmoid",
            routed_scaling_factor=router.scale,
            apply_routed_scaling_factor_on_output=router.scale != 1,
            num_expert_group=router.groups,
            topk_group=router.top_groups,
        )
        return ids, weights

    return run


def route(router: Router) -> Run:
    """As the engine aligns, which needs its compiled sglang-kernel."""
    from sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size import (
        moe_align_block_size,
    )

    sizes = router.block_size, router.experts
    return gate_then(gate(router), lambda ids: moe_align_block_size(ids, *sizes))


def route_jit(router: Router) -> Run:
    """With the alignment kernels that the sglang wheel compiles on first use."""
    from sglang.kernels.ops.moe import moe_align
    from sglang.kernels.ops.moe.moe_align_small_numel import (
        SMALL_NUMEL_LIMIT,
        moe_align_small_numel,
    )

    lists, block = router.experts + 1, router.block_size  # one more, for the id -1

    def align(ids: Tensor) -> list[Tensor]:
        pairs = ids.numel()
        capacity = -(-(pairs + min(lists, pairs) * (block - 1)) // block) * block
        sizes = capacity, capacity // block, 1, lists + 1
        *out, sums = (ids.new_empty(size, dtype=torch.int32) for size in sizes)
        # Each kernel where the engine takes it too.
        threads = moe_align.select_single_cta_threads(
            pairs, lists, sorted_ids_to_pad=capacity, pairwise_available=True
        )
        if threads is not None:
            moe_align.moe_align_single_cta(
                ids, lists, block, *out, pad_sorted_token_ids=True, cta_threads=threads
            )
        elif pairs <= SMALL_NUMEL_LIMIT:
            moe_align_small_numel(ids, lists, block, *out)
        else:
            moe_align.moe_align_block_size(ids, lists, block, *out, sums, True)
        return out

    return gate_then(gate(router), align)
