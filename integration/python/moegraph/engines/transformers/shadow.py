"""Copies of a model's layers that can be captured, so that the model itself stays untouched."""

import copy
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from torch import nn

from moegraph.engines.transformers.attention import BREAK_IMPLEMENTATION, Context, make_break
from moegraph.engines.transformers.families import Family


def shallow_copy(module: nn.Module) -> Any:
    """Shares the module's parameters, buffers and children; a child can be replaced in the copy."""
    shadow = object.__new__(type(module))
    vars(shadow).update(vars(module), _modules=dict(module._modules))
    return shadow


def shadow_tree(module: nn.Module) -> Any:
    """A `shallow_copy` of the module and of all within it, in evaluation mode."""
    shadow = shallow_copy(module)
    shadow.training = False
    for name, child in module._modules.items():
        shadow._modules[name] = None if child is None else shadow_tree(child)
    return shadow


def shadow_layer(layer: Any, family: Family, context: Callable[[], Context]) -> nn.Module:
    """The decoder layer with attention as a break, and its MoE block on moegraph's routing."""
    attention = shallow_copy(layer.self_attn)
    attention.training = False
    attention.config = copy.copy(attention.config)
    attention.config._attn_implementation = BREAK_IMPLEMENTATION
    attention.attention_break = make_break(layer.self_attn, family, context)
    if family.latent_cache:
        # The break expands the latents, once it has joined them to the cached ones.
        attention.expand_kv = lambda *latents: latents

    shadow: nn.Module = shallow_copy(layer)
    shadow.training = False
    shadow.self_attn = attention
    setattr(shadow, family.moe_name, shadow_tree(getattr(layer, family.moe_name)))
    return shadow


def fingerprint(model: Any) -> list[object]:
    """All that shadows and graphs freeze: the modules, their settings and where the weights lie."""
    parts = list(_settings(model.config))
    for module in model.modules():
        parts.append(module)
        parts.extend(_settings(module))
    for tensor in chain(model.parameters(), model.buffers()):
        parts.append((id(tensor), tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()))
    return parts


def _settings(owner: object) -> Iterator[object]:
    for name, value in vars(owner).items():
        if isinstance(value, int | float) and not name.startswith("_") and name != "training":
            yield name, value
