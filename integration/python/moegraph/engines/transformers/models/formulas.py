"""transformers' routers as calls of moegraph's gate. The registry says which router has which.

Each function stands in for a router's method, with that method's arguments and results.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from moegraph import capture, ops
from moegraph.engines.transformers import dense
from moegraph.engines.transformers.models.layouts import jetmoe_picks
from moegraph.engines.transformers.moe.experts import pick

Results = tuple[Tensor, ...]
Method = Callable[..., Results]


class Router(Protocol):
    """The attributes that many families' routers have. The probe finds out if one lacks any."""

    weight: Tensor
    e_score_correction_bias: Tensor
    top_k: int
    num_group: int | None
    topk_group: int
    norm_topk_prob: bool | None
    routed_scaling_factor: float

    def __getattr__(self, name: str) -> Any: ...


class Formula(NamedTuple):
    description: str
    function: Method
    method: str = "forward"  # the one that it replaces
    objection: Callable[[Router], str | None] | None = None  # to a router's present weights
    takes_sequences: bool = False  # [batch, length, hidden], and not rows
    calls_children: bool = False  # else it reads their weights, and would skip a hook on them
    own: Method | None = None  # what to compare it with, if the router has no such method


def _formula(description: str, **traits: Any) -> Callable[[Method], Formula]:
    return partial(Formula, description, **traits)


def _project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return dense.linear(x.flatten(0, -2).to(weight.dtype), weight, bias)


def _all_tie(router: Router) -> str | None:
    """transformers starts some routers at zero, where the rule for ties alone picks the experts."""
    weight = getattr(router, "gate", router).weight
    return None if weight.any() else "its weights are zeros, so all its experts tie"


def _groups(router: Router, score: str) -> dict[str, Any]:
    if router.num_group in (None, 1):
        return {}
    return {"groups": router.num_group, "top_groups": router.topk_group, "group_score": score}


def _scaling(router: Router) -> dict[str, Any]:
    scale = getattr(router, "routed_scaling_factor", 1.0)
    return {"renormalize": bool(router.norm_topk_prob), "scale": scale}


@_formula("softmax")
def softmax(router: Router, x: Tensor) -> Results:
    logits, renormalize = _project(x, router.weight), getattr(router, "norm_topk_prob", False)
    return logits, *pick(logits, router.top_k, renormalize=bool(renormalize))


@_formula("softmax")
def softmax_in_float32(router: Router, x: Tensor) -> Results:
    logits = _project(x, router.weight.float())
    return logits, *pick(logits, router.top_k, renormalize=bool(router.norm_topk_prob))


@_formula("renormalised softmax")
def renormalized(router: Router, x: Tensor) -> Results:
    logits = _project(x, router.weight, getattr(router, "bias", None))
    return logits, *pick(logits, router.top_k)


@_formula("renormalised softmax")
def ids_first(router: Router, x: Tensor) -> Results:
    return renormalized.function(router, x)[::-1]


@_formula("renormalised softmax")
def hunyuan(router: Router, x: Tensor) -> Results:
    logits = _project(x, router.wg.weight)
    return logits, *pick(logits, router.top_k)


@_formula("renormalised softmax", method="route_tokens_to_experts")
def aria(experts: Router, logits: Tensor) -> Results:
    return pick(logits, experts.config.moe_topk)[::-1]


@_formula("renormalised softmax", method="picks", own=jetmoe_picks)
def jetmoe(router: Router, x: Tensor) -> Results:
    """A new method, for its block: `forward` also counts the picks on the host."""
    return pick(_project(x, router.layer.weight), router.top_k)


@_formula("softmax", method="route_tokens_to_experts")
def jamba_block(block: Router, x: Tensor, logits: Tensor) -> Results:
    return pick(logits, block.top_k, renormalize=False)[::-1]


@_formula("softmax, with a p-norm", method="route_tokens_to_experts")
def dbrx(block: Router, logits: Tensor) -> Results:
    order = block.moe_normalize_expert_weights
    weights, ids = pick(logits, block.top_k, renormalize=order == 1)
    return weights if order in (None, 1) else functional.normalize(weights, order), ids


@_formula("softmax, scaled by expert", calls_children=True)
def gemma(router: Router, x: Tensor) -> Results:
    logits = router.proj(router.norm(x) * router.scale * router.scalar_root_size)
    weights, ids = pick(logits, router.config.top_k_experts)
    return logits.float().softmax(-1), weights * router.per_expert_scale[ids], ids


@_formula("softmax, groups by their best")
def deepseek_v2(router: Router, x: Tensor) -> Results:
    logits = _project(x, router.weight.float())
    groups = _groups(router, "max") if router.topk_method == "group_limited_greedy" else {}
    scale = router.routed_scaling_factor
    return logits, *pick(logits, router.top_k, renormalize=False, scale=scale, **groups)


@_formula("softmax, groups by their two best")
def mistral4(router: Router, x: Tensor) -> Results:
    logits = _project(x, router.weight)
    return logits, *pick(logits, router.top_k, **_scaling(router), **_groups(router, "top2"))


@_formula("softmax, groups by their two best")
def mistral_large4(router: Router, x: Tensor) -> Results:
    logits, scale = _project(x, router.weight.float()), router.routed_scaling_factor
    return logits, *pick(logits, router.top_k, scale=scale, **_groups(router, "top2"))


@_formula("softmax with bias", objection=_all_tie)
def ernie(router: Router, x: Tensor) -> Results:
    logits = _project(x, router.weight.float())
    return logits, *pick(logits, router.top_k, router.moe_statics.e_score_correction_bias[0])


@_formula("softmax with bias, ties as in torch.topk")
def untrained_ernie(router: Router, x: Tensor) -> Results:
    logits = _project(x, router.weight.float())
    forced = router.moe_statics(logits.softmax(1)).topk(router.top_k).indices
    return logits, *pick(logits, router.top_k, forced_ids=forced)


@_formula("softmax with bias, identity experts")
def longcat(router: Router, x: Tensor) -> Results:
    logits = _project(x, router.classifier.weight.float())
    bias, scale = router.e_score_correction_bias, router.routed_scaling_factor
    return logits, *pick(logits, router.top_k, bias, renormalize=False, scale=scale)


@_formula("softmax with bias, identity experts")
def longcat_without_logits(router: Router, x: Tensor) -> Results:
    return longcat.function(router, x)[1:]


@_formula("softmax with bias, an expert that skips", takes_sequences=True, calls_children=True)
def zaya(router: Router, x: Tensor, router_states: Tensor | None = None) -> Results:
    states = router.down_proj(x)
    if router.use_eda and router_states is not None:
        states = states + router_states * router.router_states_scale
    logits = router.router_mlp(states).flatten(0, -2)
    weights, ids = pick(logits, router.top_k, router.balancing_biases, renormalize=False)
    works = ids < router.num_experts
    return logits, weights * works, ids * works, states


@_formula("softmax or sigmoid")
def cohere(router: Router, x: Tensor) -> Results:
    logits, scoring = _project(x, router.weight), router.expert_selection_fn
    renormalize = scoring == "softmax" or bool(router.norm_topk_prob)
    return logits, *pick(logits, router.top_k, scoring=scoring, renormalize=renormalize)


@_formula("sigmoid with bias, groups by their two best")
def deepseek_v3(router: Router, x: Tensor) -> Results:
    logits = _project(x, router.weight.float())
    options = {"scoring": "sigmoid", **_scaling(router), **_groups(router, "top2")}
    return logits, *pick(logits, router.top_k, router.e_score_correction_bias, **options)


@_formula("sigmoid")
def flint(router: Router, x: Tensor) -> Results:
    logits, renormalize = _project(x, router.weight.float()), bool(router.norm_topk_prob)
    return logits, *pick(logits, router.top_k, scoring="sigmoid", renormalize=renormalize)


@_formula("sigmoid with bias")
def minimax(router: Router, x: Tensor, bias: Tensor | None = None) -> Results:
    logits = _project(x, router.weight)
    bias = router.e_score_correction_bias if bias is None else bias
    return logits, *pick(logits, router.top_k, bias, scoring="sigmoid")


@_formula("sigmoid with bias", objection=_all_tie, takes_sequences=True)
def afmoe(router: Router, x: Tensor, bias: Tensor) -> Results:
    logits = _project(x, router.gate.weight)
    return logits, *pick(logits, router.top_k, bias, scoring="sigmoid", scale=router.route_scale)


@_formula("sigmoid with bias, ties as in torch.topk", takes_sequences=True)
def untrained_afmoe(router: Router, x: Tensor, bias: Tensor) -> Results:
    logits = _project(x, router.gate.weight)
    forced = (logits.float().sigmoid() + bias).topk(router.top_k).indices
    options = {"scoring": "sigmoid", "scale": router.route_scale}
    return logits, *pick(logits, router.top_k, forced_ids=forced, **options)


@_formula("sigmoid with bias")
def hy_v3(router: Router, x: Tensor, bias: Tensor) -> Results:
    logits, scale = _project(x, router.weight.float()), router.router_scaling_factor
    return logits, *pick(logits, router.top_k, bias, scoring="sigmoid", scale=scale)


@_formula("sigmoid with bias")
def lfm2(router: Router, x: Tensor, bias: Tensor | None = None) -> Results:
    logits, bias = _project(x, router.weight), bias if router.use_expert_bias else None
    return logits, *pick(logits, router.top_k, bias, scoring="sigmoid", **_scaling(router))


@_formula("sigmoid with bias, capped logits")
def laguna(router: Router, x: Tensor) -> Results:
    logits = _project(x, router.weight)
    if (cap := router.router_logit_softcapping) > 0:
        logits = (logits.float() / cap).tanh() * cap
    return logits, *pick(logits, router.top_k, router.e_score_correction_bias, scoring="sigmoid")


@_formula("sigmoid with bias, normalised with the shared experts")
def inkling(router: Router, x: Tensor) -> Results:
    logits, shared = _project(x, router.weight.float()).tensor_split([router.num_experts], dim=1)
    _, ids = pick(logits, router.top_k, router.e_score_correction_bias, scoring="sigmoid")
    shares = functional.logsigmoid(torch.cat([logits.gather(1, ids), shared], dim=1)).softmax(1)
    shares = (shares * router.route_scale * router.global_scale).to(x.dtype)
    return logits, shares[:, : router.top_k], ids, shares[:, router.top_k :].contiguous()


@_formula("sqrtsoftplus with bias")
def deepseek_v4(router: Router, x: Tensor) -> Results:
    logits = _project(x, router.weight)
    return logits, *pick(logits, router.top_k, router.e_score_correction_bias, **_v4(router))


def _repeats_an_expert(router: Router) -> str | None:
    repeats = (router.tid2eid.sort().values.diff() == 0).any()
    return "its hash table gives some token the same expert twice" if repeats else None


@_formula("hash table", objection=_repeats_an_expert)
def hashed(router: Router, x: Tensor, input_ids: Tensor) -> Results:
    logits, forced = _project(x, router.weight), router.tid2eid[input_ids.flatten()]
    return logits, *pick(logits, router.top_k, forced_ids=forced, **_v4(router))


@_formula("hash table with repeats")
def hashed_with_repeats(router: Router, x: Tensor, input_ids: Tensor) -> Results:
    """transformers starts the table at zero. The gate takes no expert twice, so it weighs picks."""
    logits, ids = _project(x, router.weight), router.tid2eid[input_ids.flatten()].long()
    places = torch.arange(router.top_k, device=ids.device).repeat(len(ids), 1)
    options: dict[str, Any] = {
        "forced_ids": places,
        "num_valid": capture.live_rows(),
        **_v4(router),
    }
    return logits, ops.gate(logits.gather(1, ids), router.top_k, **options).weights, ids


def _v4(router: Router) -> dict[str, Any]:
    scoring = "sigmoid" if isinstance(router.score_fn, torch.nn.Sigmoid) else "sqrtsoftplus"
    return {"scoring": scoring, "scale": router.routed_scaling_factor}
