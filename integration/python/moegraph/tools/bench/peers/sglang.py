"""SGLang's fused gate, and its alignment in two forms."""

import torch
from torch import Tensor

from moegraph.tools.bench.cases import Run
from moegraph.tools.bench.routers import Blocks, Router, gate_then


def gate(router: Router) -> Run:
    from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate

    def run(logits: Tensor) -> tuple[Tensor, Tensor]:
        weights, ids = moe_fused_gate(
            logits,
            router.bias,
            router.k,
            scoring_func=router.scoring,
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
    from sglang.kernels.ops.moe.moe_align import moe_align_block_size
    from sglang.kernels.ops.moe.moe_align_small_numel import moe_align_small_numel

    lists, block = router.experts + 1, router.block_size  # one more, for the id -1

    def align(ids: Tensor) -> Blocks:
        pairs = ids.numel()
        capacity = -(-(pairs + min(lists, pairs) * (block - 1)) // block) * block
        sizes = capacity, capacity // block, 1, lists + 1
        *out, sums = (ids.new_empty(size, dtype=torch.int32) for size in sizes)
        if pairs * pairs <= lists:  # where the engine takes it too
            moe_align_small_numel(ids, lists, block, *out)
        else:
            moe_align_block_size(ids, lists, block, *out, sums, True)
        return Blocks(*out)

    return gate_then(gate(router), align)
