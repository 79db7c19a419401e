"""An SGLang router's configuration as a call of `moegraph.gate`."""

import functools
from typing import Any, NamedTuple

import torch
from sglang.kernels.ops.moe.router import fused_moe_router_shim
from sglang.srt.layers.moe.topk import TopKConfig, fused_shared_expert_weight
from torch import Tensor

from moegraph import ops
from moegraph.results import Gating, Status


class Formula(NamedTuple):
    options: dict[str, Any]
    """Keywords of `moegraph.gate`."""
    soft_cap: float | None = None
    """Set for Grok's router, which is handed its weight matrix in the place of logits."""


def formula_of(config: TopKConfig) -> Formula | str:
    """What SGLang computes on an NVIDIA GPU for a `TopKConfig`, or why moegraph cannot."""
    custom, bias = config.custom_routing_function, config.correction_bias
    scale = config.routed_scaling_factor if config.apply_routed_scaling_factor_on_output else None
    options = {
        "scoring": config.scoring_func,
        "bias": None if bias is None else bias.data,
        "renormalize": config.renormalize,
        "scale": 1.0 if scale is None else scale,
    }
    # Groups take precedence over a routing function, and with a bias they mean a sigmoid.
    if config.use_grouped_topk:
        options |= {"groups": config.num_expert_group, "top_groups": config.topk_group}
        if bias is None:
            return Formula(options | {"group_score": "max"})
        return Formula(options | {"group_score": "top2", "scoring": "sigmoid"})
    if custom is not None:
        caps = isinstance(custom, functools.partial) and custom.func is fused_moe_router_shim
        if caps and not custom.keywords and not config.num_shared_topk_slots:
            return Formula(options | {"scoring": "softmax", "bias": None}, custom.args[0])
        return "the model has a routing function of its own"
    if config.scoring_func == "softmax":
        if bias is not None or config.num_shared_topk_slots:
            return "SGLang's kernels disagree on a softmax with a bias or with shared experts"
        backend = config.runner_backend
        if not config.renormalize and backend is not None and backend.is_flashinfer_trtllm_routed():
            return "the expert backend takes logits as weights"
    return Formula(options)


def route(
    formula: Formula,
    config: TopKConfig,
    live_rows: Tensor | None,
    *,
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
) -> tuple[Tensor, Tensor]:
    """A `custom_routing_function`, once the first three arguments are bound.

    Padded rows follow row 0. A -1 here would index the end of the load balancer's map.
    """
    logits = gating_output
    if formula.soft_cap is not None:
        logits = hidden_states.float() @ gating_output.data.float().T
        if formula.soft_cap:
            logits = logits.div_(formula.soft_cap).tanh_().mul_(formula.soft_cap)

    # `topk` leaves the shared experts out where SGLang appends them afterwards.
    k = config.top_k - config.num_shared_topk_slots
    rows, experts = logits.shape
    ids = logits.new_empty((rows, topk), dtype=torch.int32)
    weights = logits.new_empty((rows, topk), dtype=torch.float32)
    fields: Any = (ids, weights, None) if topk == k else (ids[:, :k], weights[:, :k], None)
    gating = ops.gate(
        logits,
        k,
        num_valid=live_rows,
        pad="mirror",
        out=Gating(*fields),
        **formula.options,
    )
    if (count := getattr(config, "moegraph_count", None)) is not None:
        count(gating, experts)
    for column in range(k, topk):
        ids[:, column].fill_(experts + column - k)
    if topk > k:
        weight = fused_shared_expert_weight(
            routed_scaling_factor=config.routed_scaling_factor,
            fused_in_topk=bool(config.apply_routed_scaling_factor_on_output),
        )
        weights[:, k:].fill_(weight)
        if live_rows is not None:
            weights[:, k:].masked_fill_(gating.status[:, None] == Status.PADDED.value, 0)
    return weights, ids
