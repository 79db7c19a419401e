"""Copies of a model's layers that can be captured, so that the model itself stays untouched."""

from collections.abc import Mapping
from types import MethodType
from typing import Any

from torch import nn

from moegraph.engines.transformers.hub_kernels import FUNCTIONS
from moegraph.engines.transformers.provenance import restates_method

HOOKS = [name for name in vars(nn.Module()) if name.startswith("_forward_")]
# A copy is in evaluation mode, has no hooks, and is not compiled: that would call the original.
NOT_COPIED = ("training", "_compiled_call_impl", *HOOKS)


def shallow_copy(module: nn.Module) -> Any:
    """Shares the module's parameters, buffers and children; a child can be replaced in the copy."""
    twin = object.__new__(type(module))
    state = vars(twin)
    state.update(vars(module), _modules=dict(module._modules), _compiled_call_impl=None)
    state.update({name: {} for name in HOOKS}, training=False)
    for name, value in vars(module).items():
        if isinstance(value, MethodType) and value.__self__ is module:  # a hub's kernel, for one
            state[name] = MethodType(value.__func__, twin)
            if restates_method(module, name):  # It would hide the method of a patch.
                del state[name]
    if functions := state.get(FUNCTIONS):
        state[FUNCTIONS] = {name: shallow_copy(each) for name, each in functions.items()}
    return twin


def copy_tree(module: nn.Module, stand_ins: Mapping[nn.Module, nn.Module] | None = None) -> Any:
    """A `shallow_copy` of the module and of all within it, but for those that have `stand_ins`."""
    if stand_ins and module in stand_ins:
        return stand_ins[module]
    twin = shallow_copy(module)
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else copy_tree(child, stand_ins)
    return twin
