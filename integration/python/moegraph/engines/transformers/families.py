"""What sets one supported architecture apart from the next."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers


@dataclass(frozen=True)
class Family:
    # The keywords of `moegraph.route` that give the formula of this family's router module.
    gate_options: Callable[[Any], dict[str, Any]]
    moe_name: str = "mlp"
    router_name: str = "gate"
    float32_router: bool = False
    # Whether the model's mask honours `config.sliding_window`.
    sliding_window: bool = False
    # Whether the cache holds compressed latents, which `expand_kv` turns into keys and values.
    latent_cache: bool = False
    # Whether embeddings are multiplied, and logits divided, by constants of the model.
    scales_ends: bool = False


def _softmax(router: Any) -> dict[str, Any]:
    return {"scoring": "softmax", "renormalize": router.norm_topk_prob}


def _renormalized_softmax(router: Any) -> dict[str, Any]:
    return {"scoring": "softmax", "renormalize": True}


def _grouped_sigmoid(router: Any) -> dict[str, Any]:
    return {
        "scoring": "sigmoid",
        "bias": router.e_score_correction_bias.float(),
        "groups": router.num_group,
        "top_groups": router.topk_group,
        "group_score": "top2",
        "renormalize": router.norm_topk_prob,
        "scale": router.routed_scaling_factor,
    }


_FAMILIES = {
    "Qwen3MoeForCausalLM": Family(_softmax, sliding_window=True),
    "MixtralForCausalLM": Family(_renormalized_softmax, sliding_window=True),
    "DeepseekV3ForCausalLM": Family(_grouped_sigmoid, float32_router=True, latent_cache=True),
    "GraniteMoeForCausalLM": Family(
        _renormalized_softmax, moe_name="block_sparse_moe", router_name="router", scales_ends=True
    ),
}


def family_of(model: object) -> Family:
    """Only transformers' own classes match: a subclass or remote code may compute anything."""
    kind = type(model)
    if kind.__name__ not in _FAMILIES or kind is not getattr(transformers, kind.__name__):
        raise TypeError(
            f"enable: model is a {kind.__module__}.{kind.__name__}; accepted are these "
            f"mixture-of-experts models of transformers: {', '.join(_FAMILIES)}"
        )
    return _FAMILIES[kind.__name__]
