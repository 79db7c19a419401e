"""`moegraph.gate` beneath SGLang's `select_experts`."""

import copy
from collections.abc import Callable
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.layers.moe import route_quant_handoff
from sglang.srt.layers.moe.topk import TopKConfig, _resolve_dp_real_rows, fused_shared_expert_weight
from sglang.srt.layers.moe.utils import has_per_rank_fused_shared_slots
from torch import Tensor

from moegraph import ops
from moegraph._native import MAX_EXPERTS, MAX_PICKS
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

    Leaves `moegraph_has_routed`, or why not in `moegraph_obstacle`, on `topk_config`.
    """
    config, count = topk_config, options.get("num_token_non_padded")
    if obstacle := obstacle_in(config) or _obstacle_in_call(config, router_logits, options):
        config.moegraph_obstacle = obstacle
        return original(hidden_states, router_logits, config, **options)
    config.moegraph_has_routed = True

    # Given the count, SGLang marks padded rows with -1 in a launch of its own. Our gate does that
    # instead, unless the ids go on through a map, in which -1 would be an index.
    marks = count is not None and not _maps_ids(config, options)
    if marks:
        options["num_token_non_padded"] = None
    count = live_rows.hidden() if count is None else count
    totals_for = getattr(config, "moegraph_totals_for", None)

    def route(*, gating_output: Tensor, topk: int, **_: Any) -> tuple[Tensor, Tensor]:
        # `topk` leaves the shared experts out where SGLang appends them afterwards.
        k = config.top_k - config.num_shared_topk_slots
        ids, weights, _status = ops.gate(
            gating_output,
            k,
            num_valid=None if count is None else count.int(),
            pad="skip" if marks else "mirror",
            shared_experts=topk - k,
            totals=totals_for(gating_output) if totals_for else None,
            **_formula_of(config),
        )
        return weights, ids

    ours = copy.copy(config)
    ours.use_grouped_topk, ours.custom_routing_function = False, route
    if config.apply_routed_scaling_factor_on_output:
        ours.routed_scaling_factor = None  # Our gate applies it.
    return original(hidden_states, router_logits, ours, **options)


def obstacle_in(config: TopKConfig) -> str | None:
    """Why no call of this layer can be served."""
    if config.top_k > MAX_PICKS:
        return f"a token picks more than {MAX_PICKS} experts"
    if config.use_grouped_topk:  # Groups take precedence over all that follows.
        return None
    if config.custom_routing_function is not None:
        return "the model has a routing function of its own"
    is_softmax, backend = config.scoring_func == "softmax", config.runner_backend
    if config.fused_gate_packed_ids or (is_softmax and envs.SGLANG_EXPERIMENTAL_LORA_OPTI.get()):
        return "its gate also packs the ids"
    if is_softmax and (config.correction_bias is not None or config.num_shared_topk_slots):
        return "SGLang's kernels disagree on a softmax with a bias or with shared experts"
    if is_softmax and not config.renormalize and backend and backend.is_flashinfer_trtllm_routed():
        return "the expert backend takes logits as weights"
    if config.scoring_func == "sqrtsoftplus" and _maps_ids(config, {}):
        return "its gate also marks padded rows, ahead of each rank's shared experts"
    return None


def _obstacle_in_call(config: TopKConfig, logits: Tensor, options: dict[str, Any]) -> str | None:
    placement = options.get("expert_location_dispatch_info")
    if logits.shape[-1] + config.num_shared_topk_slots > MAX_EXPERTS:
        return f"it has more than {MAX_EXPERTS} experts"
    if options.get("dynamic_expert_bias") is not None:
        return "each token has a bias of its own"
    if placement is not None and placement.ep_dispatch_algorithm == "fake":
        return "the load balancer fakes the routing"
    if route_quant_handoff._handoff.request_x is not None:
        return "its gate also packs the ids and quantises the activations"
    if _resolve_dp_real_rows() is not None and _formula_of(config)["scoring"] != "softmax":
        return "its gate also marks the padded rows of each data-parallel rank"
    return None


def _maps_ids(config: TopKConfig, options: dict[str, Any]) -> bool:
    is_balanced = options.get("expert_location_dispatch_info") is not None
    return is_balanced or bool(has_per_rank_fused_shared_slots(config.num_shared_topk_slots))


def _formula_of(config: TopKConfig) -> dict[str, Any]:
    """What SGLang computes on an NVIDIA GPU, as keywords of `moegraph.gate`."""
    bias, scale = config.correction_bias, config.routed_scaling_factor
    scales = bool(config.apply_routed_scaling_factor_on_output)
    formula = {
        "scoring": config.scoring_func,
        "bias": None if bias is None else bias.data,
        "renormalize": config.renormalize,
        "scale": scale if scales and scale is not None else 1.0,
        "shared_weight": fused_shared_expert_weight(
            routed_scaling_factor=scale, fused_in_topk=scales
        ),
    }
    if not config.use_grouped_topk:
        return formula
    formula |= {"groups": config.num_expert_group, "top_groups": config.topk_group}
    if bias is None:
        return formula | {"group_score": "max"}
    return formula | {"group_score": "top2", "scoring": "sigmoid"}  # whatever `scoring_func` says
