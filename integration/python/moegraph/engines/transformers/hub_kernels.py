"""Kernels from the hub, which transformers gives to a model that it loads onto a GPU.

The `kernels` package binds such a kernel to a module as its `forward`. The kernel computes what
the module's own `forward` does, so either may run in a graph.
"""

import sys
from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch import nn

# Where a module keeps a further module for each function of its own that can get a kernel.
FUNCTIONS = "_kernel_funcs"


def with_functions(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    yield from vars(module).get(FUNCTIONS, {}).values()


def kernel_of(module: nn.Module) -> Any:
    """The hub's class whose `forward` the module has. None for its own, or for a user's patch."""
    forward = vars(module).get("forward")
    if not (isinstance(forward, MethodType) and forward.__self__ is module):
        return None
    # The package also marks the module, but that mark outlasts a patch.
    return next((each for each in _loaded() if each.forward is forward.__func__), None)


def _loaded() -> list[Any]:
    repository = getattr(sys.modules.get("kernels"), "LayerRepository", None)
    if repository is None:
        return []
    return list(getattr(sys.modules[repository.__module__], "_CACHED_LAYER", {}).values())


def remove_kernel(module: nn.Module) -> dict[str, Any]:
    """Gives the module its own `forward` back. Returns the attributes that it has lost."""
    return {"forward": vars(module).pop("forward")} if kernel_of(module) else {}


def keep_capturable(twin: nn.Module, on_gpu: bool) -> list[str]:
    """Removes the kernels that a graph might not replay. Returns phrases for a table."""
    kept: set[str] = set()
    removed: set[str] = set()
    for module in twin.modules():
        for each in with_functions(module):
            if kernel := kernel_of(each):
                name = getattr(each, "kernel_layer_name", type(each).__name__)
                # A GPU records any launch, but the CPU only torch's operators. A kernel that does
                # not compile may wait for the host, and one for a whole block would pass by the
                # routers and breaks within it.
                if on_gpu and getattr(kernel, "can_torch_compile", False) and not each._modules:
                    kept.add(name)
                else:
                    removed.add(name)
                    remove_kernel(each)
    phrases = {"with the hub's": kept, "without the hub's": removed}
    return [f"{how} {', '.join(sorted(names))}" for how, names in phrases.items() if names]
