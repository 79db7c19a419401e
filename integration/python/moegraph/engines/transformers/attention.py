"""The break in every layer: the cache update and the model's own attention function."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, Cache
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import moegraph
from moegraph.engines.transformers.families import Family

# An attention module whose config names this implementation calls its `attention_break`.
BREAK_IMPLEMENTATION = "moegraph_break"


@dataclass(frozen=True)
class Context:
    """What attention needs to know of a step, and graphs must not: it differs every time."""

    cache: Cache
    position_ids: Tensor  # [batch, length] of the step's tokens
    mask: Any  # in the form that the model's attention function takes


def make_context(
    model: Any, family: Family, cache: Cache, position_ids: Tensor, padding_mask: Tensor
) -> Context:
    slides = family.sliding_window and model.config.sliding_window is not None
    create_mask = create_sliding_window_causal_mask if slides else create_causal_mask
    mask = create_mask(
        config=model.config,
        # Read for its shape, dtype and device only.
        inputs_embeds=position_ids.new_empty((*position_ids.shape, 0), dtype=model.dtype),
        attention_mask=padding_mask,
        past_key_values=cache,
        position_ids=position_ids,
    )
    return Context(cache, position_ids, mask)


def make_break(module: Any, family: Family, context: Callable[[], Context]) -> Callable[..., Any]:
    """Returns attention over token rows [rows, heads, size] for the model's attention `module`."""
    default_function = sys.modules[type(module).__module__].eager_attention_forward

    @moegraph.eager
    def attend(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        step = context()
        batch, length = step.position_ids.shape
        query, key, value = (
            torch.unflatten(rows[: batch * length], 0, (batch, length)).transpose(1, 2)
            for rows in (query, key, value)
        )
        key, value = step.cache.update(key, value, module.layer_idx)
        if family.latent_cache:
            key, value = module.expand_kv(key, value)
        function = ALL_ATTENTION_FUNCTIONS.get_interface(
            module.config._attn_implementation, default_function
        )
        options = options | {"position_ids": step.position_ids}
        output, _ = function(module, query, key, value, step.mask, **options)
        return torch.flatten(output, 0, 1)

    return attend


def _enter_break(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    # The graphs see all tokens as one sequence, [1, heads, rows, size].
    rows = (states[0].transpose(0, 1) for states in (query, key, value))
    return module.attention_break(*rows, options).unsqueeze(0), None


AttentionInterface.register(BREAK_IMPLEMENTATION, _enter_break)
