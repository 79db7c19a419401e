"""Plain attention: projections in the graph, then a break or the preallocated cache."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import moegraph
from moegraph.engines.transformers.attention.context import Context
from moegraph.engines.transformers.attention.static import Slot
from moegraph.engines.transformers.models.registry import defined_beside
from moegraph.engines.transformers.provenance import Code

# An attention module whose config names this implementation calls its `attend`.
IMPLEMENTATION = "moegraph_attend"
_EAGER = "eager_attention_forward"

# These hand what the cache returns straight to the attention function...
_DIRECT = """Afmoe AriaText Beam Cohere2Moe Dbrx DeepseekOcr2Text Dots1 Ernie4_5_Moe
    Ernie4_5_VLMoeText ExaoneMoe FlexOlmo Flint Glm4Moe Glm4vMoeText GptOss GraniteMoe
    GraniteMoeHybrid GraniteMoeSWA GraniteMoeShared HYV3 HunYuanMoEV1 Jamba Kolibri1 Laguna
    LaraMini Lfm2Moe Mellum MiMoV2Flash MiniCPM5Moe MiniMax MiniMaxM2 Mixtral NemotronH Olmoe
    Phimoe Qwen2Moe Qwen3Moe Qwen3Next Qwen3OmniMoeThinkerText Qwen3VLMoeText Qwen3_5Moe
    SolarOpen Step3p7"""
# ...and these cache latents, which their `expand_kv` turns into keys and values.
_LATENT = "AXK1 BailingHybrid DeepseekV2 DeepseekV3 Glm4MoeLite KimiLinear Mistral4"
_PLAIN = {f"{name}Attention" for name in f"{_DIRECT} {_LATENT}".split()} | {"LongcatFlashMLA"}


def is_plain(module: object) -> bool:
    return type(module).__name__ in _PLAIN


def _function_of(module: Any) -> Any:
    implementation = module.config._attn_implementation
    return ALL_ATTENTION_FUNCTIONS.get_interface(implementation, defined_beside(module, _EAGER))


def attention_code(module: Any) -> Code:
    """A plain module's attention function, and the function that writes out its masks."""
    code, implementation = Code(), module.config._attn_implementation
    code.lookups.append((sys.modules[type(module).__module__], _EAGER))
    code.follow(_function_of(module), "attention function")
    mask = ALL_MASK_ATTENTION_FUNCTIONS.get(implementation)
    if mask not in (sdpa_mask, eager_mask):
        code.replaced.append("mask function")
    code.follow(mask, "mask function")
    return code


class Attention:
    """Takes over the cache update and the attention function of `shadow`, a copy of `module`."""

    def __init__(self, module: Any, shadow: Any, context: Context) -> None:
        self.layer: int = module.layer_idx
        self.kind: str | None = None  # of its mask, known once it has run
        self.slot: Slot | None = None  # set while a step on the preallocated cache is traced
        self._module = module
        self._context = context
        self._function = _function_of(module)
        # A user's function may have taken either name, or that of the mask. It expects a call in
        # each step, and the tokens in order.
        self.is_stock = is_stock = not attention_code(module).replaced
        self._is_eager = is_stock and module.config._attn_implementation == "eager"
        self._is_eager &= self._function is defined_beside(module, _EAGER)
        self._is_sdpa = is_stock and self._function is sdpa_attention_forward
        self._is_latent = hasattr(module, "expand_kv")
        self._in_break = moegraph.eager(self._attend_with_cache)
        shadow.attend = self._attend
        if self._is_latent:  # The break expands them, once it has joined them to the cached ones.
            shadow.expand_kv = lambda *latents: latents

    @property
    def can_be_captured(self) -> bool:
        return not self._is_latent and (self._is_eager or self._is_sdpa)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, kind: str | None, options: dict[str, Any]
    ) -> Tensor:
        """From [1, heads, rows, size] to [rows, heads, size]."""
        self.kind = kind or self._context.default_kind
        options.pop("position_ids", None)
        if self.slot is not None:
            rows = (states.transpose(0, 2) for states in (query, key, value))
            return self._attend_in_place(self.slot, *rows, options=options)
        rows = (states[0].transpose(0, 1) for states in (query, key, value))
        for name, option in options.items():
            options[name] = moegraph.whole(option) if isinstance(option, Tensor) else option
        return self._in_break(*rows, options=options)

    def _attend_with_cache(self, *rows: Tensor, options: dict[str, Any]) -> Tensor:
        step = self._context
        query, key, value = (step.sequences(each).transpose(1, 2) for each in rows)
        if not self.is_stock:  # It may keep the query, which belongs to the graph.
            query = query.clone()
        key, value = step.cache.update(key, value, self.layer)
        if self._is_latent:
            key, value = self._module.expand_kv(key, value)
        output, _ = self._function(
            self._module,
            query,
            key,
            value,
            step.mask(self.kind),
            position_ids=step.position_ids,
            **options,
        )
        return torch.flatten(output, 0, 1)

    def _attend_in_place(self, slot: Slot, *states: Tensor, options: dict[str, Any]) -> Tensor:
        """One token of each request: `states` are [rows, heads, 1, size]."""
        query, key, value = states
        keys = slot.keys.index_copy_(2, slot.place, key)
        values = slot.values.index_copy_(2, slot.place, value)
        if self._is_eager:
            output, _ = self._function(self._module, query, keys, values, slot.mask, **options)
            return torch.squeeze(output, 1)
        # The heads that share a key pass for its queries, so that no key is repeated.
        grouped = torch.unflatten(query[:, :, 0], 1, (keys.shape[1], -1))
        return functional.scaled_dot_product_attention(
            grouped, keys, values, slot.mask, scale=options.get("scaling")
        ).flatten(1, 2)


def _enter(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    return module.attend(query, key, value, attention_mask, options).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _enter)
