"""Copies of a model's layers that can be captured, so that the model itself stays untouched."""

from collections.abc import Iterator
from itertools import chain
from types import MethodType
from typing import Any

from torch import nn

from moegraph.engines.transformers.hub_kernels import FUNCTIONS, kernel_of, with_functions


def shallow_copy(module: nn.Module) -> Any:
    """Shares the module's parameters, buffers and children; a child can be replaced in the copy."""
    shadow = object.__new__(type(module))
    vars(shadow).update(vars(module), _modules=dict(module._modules))
    if kernel := kernel_of(module):  # It is bound to the original.
        shadow.forward = MethodType(kernel.forward, shadow)
    if functions := vars(module).get(FUNCTIONS):
        vars(shadow)[FUNCTIONS] = {name: shallow_copy(each) for name, each in functions.items()}
    return shadow


def shadow_tree(module: nn.Module) -> Any:
    """A `shallow_copy` of the module and of all within it, in evaluation mode."""
    shadow = shallow_copy(module)
    shadow.training = False
    for name, child in module._modules.items():
        shadow._modules[name] = None if child is None else shadow_tree(child)
    return shadow


def fingerprint(model: Any) -> list[object]:
    """All that shadows and graphs freeze: modules, settings, kernels and where the weights lie."""
    text = model.config.get_text_config(decoder=True)
    parts = [*_settings(model.config), *_settings(text), text._attn_implementation]
    for module in model.modules():
        parts.append(module)
        parts.extend(_settings(module))
        parts.extend(map(kernel_of, with_functions(module)))
    for tensor in chain(model.parameters(), model.buffers()):
        parts.append((id(tensor), tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()))
    return parts


def _settings(owner: object) -> Iterator[object]:
    for name, value in vars(owner).items():
        if isinstance(value, int | float) and not name.startswith("_") and name != "training":
            yield name, value
