"""transformers' routers as calls of moegraph's gate: one formula, and the classes that use it.

Each function stands in for a router's method, with that method's arguments and results.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import moegraph
from moegraph.engines.transformers.moe.experts import pick

Method = Callable[..., tuple[Tensor, ...]]
Objection = Callable[[Any], str | None]


class Formula(NamedTuple):
    description: str
    function: Method
    method: str  # the one that it replaces
    objection: Objection | None = None  # why it does not suit a router, whatever the probe says


# A class has several where versions of transformers, or its weights, call for them. The first that
# passes the probe is used.
FORMULAS: dict[str, list[Formula]] = {}


def _formula(
    description: str, classes: str, method: str = "forward", objection: Objection | None = None
) -> Callable[[Method], Method]:
    def register(function: Method) -> Method:
        for name in classes.split():
            FORMULAS.setdefault(name, []).append(Formula(description, function, method, objection))
        return function

    return register


def _project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(x.flatten(0, -2).to(weight.dtype), weight, bias)


def _all_tie(router: Any) -> str | None:
    """transformers starts some routers at zero, where the rule for ties alone picks the experts."""
    weight = getattr(router, "gate", router).weight
    return None if weight.any() else "its weights are zeros, so all its experts tie"


def _groups(router: Any, score: str) -> dict[str, Any]:
    if router.num_group in (None, 1):
        return {}
    return {"groups": router.num_group, "top_groups": router.topk_group, "group_score": score}


def _scaling(router: Any) -> dict[str, Any]:
    return {"renormalize": bool(router.norm_topk_prob), "scale": router.routed_scaling_factor}


@_formula(
    "softmax",
    """FlexOlmoTopKRouter MellumTopKRouter OlmoeTopKRouter Qwen2MoeTopKRouter Qwen3MoeTopKRouter
    Qwen3NextTopKRouter Qwen3OmniMoeThinkerTextTopKRouter Qwen4ExpTextTopKRouter
    Qwen4MoeTextTopKRouter""",
)
def _softmax(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits = _project(x, router.weight)
    return logits, *pick(logits, router.top_k, renormalize=bool(router.norm_topk_prob))


@_formula("softmax", "LaraMiniTopKRouter")
def _softmax_in_float32(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits = _project(x, router.weight.float())
    return logits, *pick(logits, router.top_k, renormalize=bool(router.norm_topk_prob))


_GRANITE = "GraniteMoeTopKRouter GraniteMoeHybridTopKRouter GraniteMoeSharedTopKRouter"


@_formula(
    "renormalised softmax",
    f"""AriaTextTopKRouter GptOssTopKRouter {_GRANITE} GraniteMoeSWATopKRouter MiniMaxTopKRouter
    MixtralTopKRouter Qwen3_5MoeTopKRouter Qwen3VLMoeTextTopKRouter""",
)
def _renormalized(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits = _project(x, router.weight, getattr(router, "bias", None))
    return logits, *pick(logits, router.top_k)


@_formula("renormalised softmax", _GRANITE)
def _ids_first(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    return _renormalized(router, x)[::-1]


@_formula("renormalised softmax", "HunYuanMoEV1Gate")
def _hunyuan(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits = _project(x, router.wg.weight)
    return logits, *pick(logits, router.top_k)


@_formula("renormalised softmax", "AriaExperts", "route_tokens_to_experts")
def _aria(experts: Any, logits: Tensor) -> tuple[Tensor, ...]:
    return pick(logits, experts.config.moe_topk)[::-1]


@_formula("renormalised softmax", "JetMoeTopKGating", "picks")
def _jetmoe(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    """A new method, for its block: `forward` also counts the picks on the host."""
    return pick(_project(x, router.layer.weight), router.top_k)


@_formula("softmax", "JambaTopKRouter")
def _jamba(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits = _project(x, router.weight)
    return logits, *pick(logits, router.top_k, renormalize=False)


@_formula("softmax", "JambaSparseMoeBlock", "route_tokens_to_experts")
def _jamba_block(block: Any, x: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
    return pick(logits, block.top_k, renormalize=False)[::-1]


@_formula("softmax, with a p-norm", "DbrxFFN", "route_tokens_to_experts")
def _dbrx(block: Any, logits: Tensor) -> tuple[Tensor, ...]:
    order = block.moe_normalize_expert_weights
    weights, ids = pick(logits, block.top_k, renormalize=order == 1)
    return weights if order in (None, 1) else functional.normalize(weights, order), ids


@_formula("softmax, scaled by expert", "Gemma4TextRouter")
def _gemma(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits = router.proj(router.norm(x) * router.scale * router.scalar_root_size)
    weights, ids = pick(logits, router.config.top_k_experts)
    return logits.float().softmax(-1), weights * router.per_expert_scale[ids], ids


@_formula("softmax, groups by their best", "DeepseekV2TopkRouter DeepseekOcr2TextTopkRouter")
def _deepseek_v2(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits = _project(x, router.weight.float())
    groups = _groups(router, "max") if router.topk_method == "group_limited_greedy" else {}
    scale = router.routed_scaling_factor
    return logits, *pick(logits, router.top_k, renormalize=False, scale=scale, **groups)


@_formula("softmax, groups by their two best", "Mistral4TopkRouter")
def _mistral4(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits = _project(x, router.weight)
    return logits, *pick(logits, router.top_k, **_scaling(router), **_groups(router, "top2"))


@_formula("softmax, groups by their two best", "MistralLarge4TextTopkRouter")
def _mistral_large4(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits, scale = _project(x, router.weight.float()), router.routed_scaling_factor
    return logits, *pick(logits, router.top_k, scale=scale, **_groups(router, "top2"))


_ERNIE = "Ernie4_5_MoeTopKRouter Ernie4_5_VLMoeMoeTopKRouter"


@_formula("softmax with bias", _ERNIE, objection=_all_tie)
def _ernie(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits = _project(x, router.weight.float())
    return logits, *pick(logits, router.top_k, router.moe_statics.e_score_correction_bias[0])


@_formula("softmax with bias, ties as in torch.topk", _ERNIE)
def _untrained_ernie(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits = _project(x, router.weight.float())
    forced = router.moe_statics(logits.softmax(1)).topk(router.top_k).indices
    return logits, *pick(logits, router.top_k, forced_ids=forced)


@_formula("softmax with bias, identity experts", "LongcatFlashTopkRouter")
def _longcat(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits = _project(x, router.classifier.weight.float())
    bias, scale = router.e_score_correction_bias, router.routed_scaling_factor
    return logits, *pick(logits, router.top_k, bias, renormalize=False, scale=scale)


@_formula("softmax with bias, identity experts", "LongcatFlashTopkRouter")
def _longcat_without_logits(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    return _longcat(router, x)[1:]


@_formula("softmax with bias, an expert that skips", "ZayaRouter")
def _zaya(router: Any, x: Tensor, router_states: Tensor | None = None) -> tuple[Tensor, ...]:
    states = router.down_proj(x)
    if router.use_eda and router_states is not None:
        states = states + router_states * router.router_states_scale
    logits = router.router_mlp(states).flatten(0, -2)
    weights, ids = pick(logits, router.top_k, router.balancing_biases, renormalize=False)
    works = ids < router.num_experts
    return logits, weights * works, ids * works, states


@_formula("softmax or sigmoid", "Cohere2MoeTopKRouter")
def _cohere(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits, scoring = _project(x, router.weight), router.expert_selection_fn
    renormalize = scoring == "softmax" or bool(router.norm_topk_prob)
    return logits, *pick(logits, router.top_k, scoring=scoring, renormalize=renormalize)


@_formula(
    "sigmoid with bias, groups by their two best",
    """AXK1TopkRouter AXK2TopkRouter BailingHybridTopkRouter DeepseekV32TopkRouter
    DeepseekV3TopkRouter Dots1TopkRouter Dots3NoteTextTopkRouter ExaoneMoeTopkRouter
    Glm4MoeLiteTopkRouter Glm4MoeTopkRouter Glm4vMoeTextTopkRouter Glm5NextTextTopkRouter
    GlmMoeDsaTopkRouter HYV4TopkRouter HYV4VLTopkRouter KimiLinearTopkRouter
    MiMoV2FlashTopkRouter MiniCPM5MoeTopkRouter NemotronHTopkRouter SolarOpenTopkRouter""",
)
def _deepseek_v3(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits = _project(x, router.weight.float())
    options = {"scoring": "sigmoid", **_scaling(router), **_groups(router, "top2")}
    return logits, *pick(logits, router.top_k, router.e_score_correction_bias, **options)


@_formula("sigmoid with bias, groups by their two best", "BeamTopKRouter")
def _beam(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits, bias = _project(x, router.weight.float()), router.e_score_correction_bias
    options = {"renormalize": bool(router.norm_topk_prob), **_groups(router, "top2")}
    return logits, *pick(logits, router.top_k, bias, scoring="sigmoid", **options)


@_formula("sigmoid", "FlintTopKRouter")
def _flint(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits, renormalize = _project(x, router.weight.float()), bool(router.norm_topk_prob)
    return logits, *pick(logits, router.top_k, scoring="sigmoid", renormalize=renormalize)


@_formula("sigmoid with bias", "MiniMaxM2TopKRouter MiniMaxM3VLTopKRouter Step3p7TopKRouter")
def _minimax(router: Any, x: Tensor, bias: Tensor | None = None) -> tuple[Tensor, ...]:
    logits = _project(x, router.weight)
    bias = router.e_score_correction_bias if bias is None else bias
    return logits, *pick(logits, router.top_k, bias, scoring="sigmoid")


@_formula("sigmoid with bias", "AfmoeTokenChoiceRouter", objection=_all_tie)
def _afmoe(router: Any, x: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    logits = _project(x, router.gate.weight)
    return logits, *pick(logits, router.top_k, bias, scoring="sigmoid", scale=router.route_scale)


@_formula("sigmoid with bias, ties as in torch.topk", "AfmoeTokenChoiceRouter")
def _untrained_afmoe(router: Any, x: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    logits = _project(x, router.gate.weight)
    forced = (logits.float().sigmoid() + bias).topk(router.top_k).indices
    options = {"scoring": "sigmoid", "scale": router.route_scale}
    return logits, *pick(logits, router.top_k, forced_ids=forced, **options)


@_formula("sigmoid with bias", "HYV3TopKRouter")
def _hy_v3(router: Any, x: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    logits, scale = _project(x, router.weight.float()), router.router_scaling_factor
    return logits, *pick(logits, router.top_k, bias, scoring="sigmoid", scale=scale)


@_formula("sigmoid with bias", "Lfm2MoeTopKRouter")
def _lfm2(router: Any, x: Tensor, bias: Tensor | None = None) -> tuple[Tensor, ...]:
    logits, bias = _project(x, router.weight), bias if router.use_expert_bias else None
    return logits, *pick(logits, router.top_k, bias, scoring="sigmoid", **_scaling(router))


@_formula("sigmoid with bias, capped logits", "LagunaTopKRouter")
def _laguna(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits = _project(x, router.weight)
    if (cap := router.router_logit_softcapping) > 0:
        logits = (logits.float() / cap).tanh() * cap
    return logits, *pick(logits, router.top_k, router.e_score_correction_bias, scoring="sigmoid")


@_formula("sigmoid with bias, normalised with the shared experts", "InklingTopkRouter")
def _inkling(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits, shared = _project(x, router.weight.float()).tensor_split([router.num_experts], dim=1)
    _, ids = pick(logits, router.top_k, router.e_score_correction_bias, scoring="sigmoid")
    shares = functional.logsigmoid(torch.cat([logits.gather(1, ids), shared], dim=1)).softmax(1)
    shares = (shares * router.route_scale * router.global_scale).to(x.dtype)
    return logits, shares[:, : router.top_k], ids, shares[:, router.top_k :].contiguous()


@_formula("sqrtsoftplus with bias", "DeepseekV4TopKRouter")
def _deepseek_v4(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits = _project(x, router.weight)
    return logits, *pick(logits, router.top_k, router.e_score_correction_bias, **_v4(router))


def _repeats_an_expert(router: Any) -> str | None:
    repeats = (router.tid2eid.sort().values.diff() == 0).any()
    return "its hash table gives some token the same expert twice" if repeats else None


@_formula("hash table", "DeepseekV4HashRouter", objection=_repeats_an_expert)
def _hashed(router: Any, x: Tensor, input_ids: Tensor) -> tuple[Tensor, ...]:
    logits, forced = _project(x, router.weight), router.tid2eid[input_ids.flatten()]
    return logits, *pick(logits, router.top_k, forced_ids=forced, **_v4(router))


@_formula("hash table with repeats", "DeepseekV4HashRouter")
def _hashed_with_repeats(router: Any, x: Tensor, input_ids: Tensor) -> tuple[Tensor, ...]:
    """transformers starts the table at zero. The gate takes no expert twice, so it weighs picks."""
    logits, ids = _project(x, router.weight), router.tid2eid[input_ids.flatten()].long()
    places = torch.arange(router.top_k, device=ids.device).repeat(len(ids), 1)
    options = {"forced_ids": places, "num_valid": moegraph.live_rows(), **_v4(router)}
    return logits, moegraph.gate(logits.gather(1, ids), router.top_k, **options).weights, ids


def _v4(router: Any) -> dict[str, Any]:
    scoring = "sigmoid" if isinstance(router.score_fn, torch.nn.Sigmoid) else "sqrtsoftplus"
    return {"scoring": scoring, "scale": router.routed_scaling_factor}
