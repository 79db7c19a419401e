"""vLLM's routers, as its factory picks them."""

from unittest.mock import patch

from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router
from vllm.platforms import current_platform

from moegraph.engines.vllm.gate import Gate


def router_for(shape, bias, *, on_cpu=False, **options):
    """On a CPU the factory gives a router in plain torch, and else one of the GPU's classes."""
    with patch.object(type(current_platform), "is_cpu", lambda self: on_cpu):
        return create_fused_moe_router(
            top_k=shape.k,
            global_num_experts=shape.experts,
            renormalize=shape.renormalize,
            use_grouped_topk=shape.groups is not None,
            num_expert_group=shape.groups,
            topk_group=shape.top_groups,
            scoring_func=shape.scoring,
            routed_scaling_factor=shape.scale,
            e_score_correction_bias=bias,
            **options,
        )


def switched_on(router):
    router._compute_routing = Gate(router)
    return router


def select(router, logits, dtype=None):
    return router.select_experts(logits, logits, dtype)
