"""`moegraph.gate` in the place of a vLLM router's choice of experts."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter, get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from moegraph import ops
from moegraph.results import Tally


class Gate:
    """Stands in for `router._compute_routing`. Load balancing and recording follow it as before.

    Raises ValueError, with the reason, for a router whose formula is not one of moegraph's.
    `num_experts` is the width of the logits. The router's own count includes redundant experts.
    """

    def __init__(self, router: BaseRouter, num_experts: int | None = None) -> None:
        num_experts = num_experts or router.global_num_experts
        self.pad: Literal["mirror", "skip"] = "skip" if router.masks_padding else "mirror"
        self.was_called = False
        self.totals_for: Callable[[Tensor], Tally] | None = None
        self._router = router
        self._biased, self._formula = _formula_of(router, num_experts)
        # With no rows, this only checks the arguments against moegraph's limits.
        ops.gate(torch.empty(0, num_experts, device="cpu"), **self._formula)

    def __call__(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        indices_type: torch.dtype | None,
        *,
        input_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        self.was_called = True
        ids, weights, _ = ops.gate(
            router_logits,
            bias=self._router.e_score_correction_bias.data if self._biased else None,
            is_padding=get_moe_padding_mask(router_logits.shape[0]),
            pad=self.pad,
            totals=self.totals_for(router_logits) if self.totals_for else None,
            index_dtype=torch.int64 if indices_type == torch.int64 else torch.int32,
            **self._formula,
        )
        # -1 needs a signed type, and the router would launch a kernel to convert it.
        return weights, ids.view(indices_type) if indices_type == torch.uint32 else ids


def gate_for(layer: MoERunner) -> Gate:
    """The gate of a `MoERunner`. Raises ValueError, with the reason, if it cannot have one."""
    # Under data parallelism, vLLM routes ahead of such a kernel if that takes ready routes.
    config, experts = layer.moe_config, layer.routed_experts
    if layer.is_monolithic and not (config.dp_size > 1 and experts.supports_precomputed_routing):
        raise ValueError("the expert backend routes inside its own kernel")
    return Gate(layer.router, config.num_logical_experts)


def _formula_of(router: BaseRouter, num_experts: int) -> tuple[bool, dict[str, Any]]:
    """Whether the router applies a bias, and the other arguments of `moegraph.gate`."""
    routing = getattr(type(router), "_compute_routing", None)
    on_cpu = routing is CPURouter._compute_routing
    known = FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter
    if not on_cpu and all(routing is not kind._compute_routing for kind in known):
        raise ValueError(f"{type(router).__name__} has a formula of its own")
    if getattr(router, "custom_routing_function", None) is not None:
        raise ValueError("the model has a routing function of its own")
    if getattr(router, "_hash_indices_table", None) is not None or router.bias_vl is not None:
        raise ValueError("the routing depends on the token ids")

    formula = {"k": router.top_k, "scoring": router.scoring_func, "renormalize": router.renormalize}
    if shared := getattr(router, "num_fused_shared_experts", 0):
        appends = routing is FusedTopKBiasRouter._compute_routing
        if not appends or router.global_num_experts != num_experts:
            raise ValueError("its fused shared experts do not follow the routed ones")
        formula |= {"shared_experts": shared, "shared_weight": router.shared_expert_weight}
    grouped = routing is GroupedTopKRouter._compute_routing or (on_cpu and router.use_grouped_topk)
    # These two ignore any bias and scale.
    plain_on_cpu = on_cpu and not grouped and router.scoring_func == "softmax"
    if routing is FusedTopKRouter._compute_routing or plain_on_cpu:
        return False, formula

    biased = router.e_score_correction_bias is not None
    formula["scale"] = router.routed_scaling_factor
    if grouped:
        if router.num_expert_group >= num_experts:
            raise ValueError("its groups have no more than one expert")
        formula["groups"], formula["top_groups"] = router.num_expert_group, router.topk_group
        formula["group_score"] = "top2" if biased else "max"
    return biased, formula
