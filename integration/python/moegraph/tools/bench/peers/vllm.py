"""vLLM's fused gates and alignment, and the Triton sampler of its second model runner."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from moegraph.tools.bench.cases import Run, Setup
from moegraph.tools.bench.filters import Filters
from moegraph.tools.bench.routers import Router, gate_then


def gate(router: Router) -> Run:
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk
    from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import fused_grouped_topk

    def run(logits: Tensor) -> tuple[Tensor, Tensor]:
        # The first argument stands for the hidden states, of which only the row count is read.
        if router.bias is None:
            weights, ids, _ = fused_topk(logits, logits, router.k, renormalize=True)
        else:
            weights, ids = fused_grouped_topk(
                logits,
                logits,
                router.k,
                renormalize=True,
                e_score_correction_bias=router.bias,
                num_expert_group=router.groups,
                topk_group=router.top_groups,
                scoring_func="sigmoid",
                routed_scaling_factor=router.scale,
            )
        return ids, weights

    return run


def route(router: Router) -> Run:
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

    sizes = router.block_size, router.experts
    return gate_then(gate(router), lambda ids: moe_align_block_size(ids, *sizes))


def sample(filters: Filters, setup: Setup) -> Run:
    from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    @cache
    def settings(rows: int) -> tuple[Any, ...]:
        numbers = torch.arange(rows, device=setup.device)
        ones = torch.ones(rows, device=setup.device)
        top_k = (filters.top_k * ones).int() if filters.top_k else None
        return top_k, filters.top_p * ones, (numbers.int(), ones, numbers, numbers * 0)

    def run(logits: Tensor) -> Any:
        top_k, top_p, requests_temperatures_seeds_positions = settings(len(logits))
        # It masks in place, in float32, so the engine copies too.
        masked = apply_top_k_top_p_triton(
            logits.to(torch.float32, copy=True), top_k, top_p, has_topp_only_rows=top_k is None
        )
        return gumbel_sample(
            masked,
            *requests_temperatures_seeds_positions,
            apply_temperature=False,
            is_drafting=False,
        )

    return run
