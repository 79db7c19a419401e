"""`moegraph.gate` beneath SGLang's `select_experts`."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.topk import TopKConfig
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from moegraph.engines.sglang.formula import Formula, formula_of, route
from moegraph.engines.sglang.padding import LiveRows


def select_experts(
    live_rows: LiveRows,
    original: Callable[..., Any],
    hidden_states: Tensor,
    router_logits: Tensor,
    topk_config: TopKConfig,
    **options: Any,
) -> Any:
    """Hands SGLang our gate as a routing function, so that all that follows it stays SGLang's.

    Leaves its `Formula`, or the reason for having none, in `topk_config.moegraph_formula`.
    """
    placement = options.get("expert_location_dispatch_info")
    formula = formula_of(topk_config)
    if options.get("dynamic_expert_bias") is not None:
        formula = "each token has a bias of its own"
    elif placement is not None and placement.ep_dispatch_algorithm == "fake":
        formula = "the load balancer fakes the routing"
    topk_config.moegraph_formula = formula

    count = options.get("num_token_non_padded")
    hidden = live_rows.hidden() if count is None else None
    count = count if hidden is None else hidden
    if isinstance(formula, Formula):
        topk_config = _with_our_gate(topk_config, formula, None if count is None else count.int())
        records = get_exec().moe.expert_distribution_recorder_mode is not None
        if placement is None and not records:
            hidden = None
    if hidden is None:
        return original(hidden_states, router_logits, topk_config, **options)

    # Given the count, SGLang keeps padded rows out of its records, and marks them with -1.
    options["num_token_non_padded"] = hidden
    output = original(hidden_states, router_logits, topk_config, **options)
    ids, weights = output.topk_ids, output.topk_weights
    padded = torch.arange(ids.shape[0], device=ids.device)[:, None] >= hidden
    return output._replace(
        topk_ids=torch.where(padded, ids[:1].clamp_min(0), ids),
        topk_weights=weights.masked_fill(padded, 0),
    )


def _with_our_gate(config: TopKConfig, formula: Formula, live_rows: Tensor | None) -> TopKConfig:
    ours = copy.copy(config)
    ours.use_grouped_topk = False
    ours.custom_routing_function = functools.partial(route, formula, config, live_rows)
    if config.apply_routed_scaling_factor_on_output:
        # Our gate has applied it.
        ours.routed_scaling_factor = None
    return ours
