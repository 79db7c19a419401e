"""Which models run on graphs, and what sets one architecture apart from the next."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationMixin

from moegraph.engines.transformers.moe.patch import is_mixture
from moegraph.engines.transformers.provenance import is_own


@dataclass(frozen=True)
class Family:
    # Whether `config.sliding_window` applies wherever the model asks for a causal mask.
    slides: bool = False
    # Whether its sparse attention takes the padding mask [batch, length], not a causal one.
    attends_by_padding: bool = False
    # The class of its cache, where the model makes one itself.
    cache_class: str = "DynamicCache"
    # Further keywords for its trunk.
    options: dict[str, Any] = field(default_factory=dict)
    # Arguments of its mixers that the model derives from the cache or the mask, by their names.
    derive: Callable[..., dict[str, Any]] | None = None


def _qwen4_arguments(
    decoder: Any, cache: Any, tokens: Tensor, position_ids: Tensor, recurrent_mask: Tensor | None
) -> dict[str, Any]:
    """Its indexer rotates all past keys, and its n-grams take padding for an end of sequence."""
    axes = position_ids.expand(4, -1, -1)[1:]
    if "qwen_sparse_attention" in decoder.config.layer_types:  # Later versions cache rotated keys.
        if hasattr(cache, "position_ids"):
            axes = torch.cat([cache.position_ids, axes], dim=-1)
        cache.position_ids = axes
    if decoder.config.ple_layer_ids and recurrent_mask is not None:
        ends = decoder.config.eos_token_id
        tokens = tokens.masked_fill(
            recurrent_mask == 0, ends[0] if isinstance(ends, list) else ends
        )
    rotation = decoder.rotary_emb(decoder.embed_tokens.weight, axes)
    return {"position_embeddings": rotation, "input_ids": tokens}


# By the package of the text decoder. Graphs run a model's own code on the tokens of all requests
# as one sequence, so a family is listed only if nothing but its mixers looks across tokens.
FAMILIES = {
    **dict.fromkeys(
        """afmoe aria axk1 axk2 bailing_hybrid beam cohere2_moe dbrx deepseek_ocr2 deepseek_v2
        deepseek_v3 deepseek_v32 dots1 dots3_note ernie4_5_moe ernie4_5_vl_moe exaone_moe
        flex_olmo flint glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa gpt_oss granitemoe
        granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe hy_v3 hy_v4 hy_v4_vl
        inkling jamba jetmoe kimi_linear kolibri1 laguna lara_mini lfm2_moe llama4 longcat_flash
        mellum mimo_v2_flash minicpm5_moe minimax_m2 minimax_m3_vl mistral4 mistral_large4
        nemotron_h olmoe qwen2_moe qwen3_5_moe qwen3_next qwen3_omni_moe qwen3_vl_moe solar_open
        step3p7 zaya""".split(),  # noqa: SIM905
        Family(),
    ),
    **dict.fromkeys(("deepseek_v4", "mixtral", "phimoe", "qwen3_moe"), Family(slides=True)),
    # Or later versions cut the last layers' rows and masks to those that give logits.
    "gemma4": Family(options={"logits_to_keep": None}),
    "glm5_next": Family(attends_by_padding=True),
    "minimax": Family(slides=True, cache_class="MiniMaxCache"),
    **dict.fromkeys(("qwen4_exp", "qwen4_moe"), Family(derive=_qwen4_arguments)),
}


class ModelParts(NamedTuple):
    """The nested modules of a language model. The decoder is the trunk, or its text part."""

    head: Any  # holds `lm_head` and the trunk
    trunk: Any
    decoder: Any

    @classmethod
    def of(cls, model: Any) -> "ModelParts":
        head = model._modules.get("language_model", model)
        trunk = head._modules.get("model", head._modules.get("transformer", head))
        return cls(head, trunk, trunk._modules.get("language_model", trunk))

    @property
    def layers(self) -> Any:
        return self.decoder._modules.get("layers", self.decoder._modules.get("blocks", ()))


def package_of(module: object) -> str:
    return type(module).__module__.removeprefix("transformers.models.").partition(".")[0]


def defined_beside(module: object, name: str) -> Any:
    return getattr(sys.modules[type(module).__module__], name)


def family_of(model: Any) -> Family | None:
    """None for a MoE model whose steps graphs cannot run. Anything else raises TypeError."""
    kind = type(model)
    # A subclass or remote code may compute anything.
    is_stock = kind.__module__.startswith("transformers.models.")
    if not (is_stock and hasattr(kind, "generate") and is_mixture(model)):
        raise TypeError(
            f"enable: model is a {kind.__module__}.{kind.__name__}; accepted is one of "
            "transformers' own generating models with mixture-of-experts layers, such as "
            "MixtralForCausalLM or Qwen3MoeForCausalLM"
        )
    head, _, decoder = ModelParts.of(model)
    # A patch of `generate` can be undone, so it is an obstacle and no trait of the family.
    has_own_loop = kind.generate is not GenerationMixin.generate and is_own(kind.generate)
    if has_own_loop or "lm_head" not in head._modules:
        return None
    return FAMILIES.get(package_of(decoder))
