"""What a user can do to one module that its stand-in or its graph would skip."""

import inspect
from collections.abc import Callable
from itertools import chain
from typing import Any

from torch import Tensor, nn

from moegraph.engines.transformers import lora
from moegraph.engines.transformers.hub_kernels import kernel_of, with_functions
from moegraph.engines.transformers.provenance import is_own, restates_method

_KNOWN_MODULES = ("torch.nn.modules.", "transformers.models.", "transformers.activations")


def edit_of(module: nn.Module) -> str | None:
    """Names an edit of the instance itself. `ModelCode` finds those of the code that it calls."""
    return replacement_of(module) or ("a forward hook" if has_hooks(module) else None)


def replacement_of(module: nn.Module) -> str | None:
    """Names an edit other than a hook."""
    if not (type(module).__module__.startswith(_KNOWN_MODULES) or lora.is_layer(module)):
        return f"a module of type {type(module).__name__}"
    for each in with_functions(module):
        if "forward" in vars(each) and not (kernel_of(each) or restates_method(each, "forward")):
            return "a replaced forward"
    if (call := module._compiled_call_impl) and not _is_compiled_from(call, module):
        return "a replaced compiled call"
    if call and not is_own(_backend_of(call)):
        return "a torch.compile backend of your own"
    tensors = chain(module._parameters.values(), module._buffers.values())
    kinds = (_quantisation_of(each, module) for each in tensors if each is not None)
    return next(filter(None, kinds), None)


def has_hooks(module: nn.Module) -> bool:
    is_called = forward_of(module) is not nn.Module.forward  # A list of modules is not.
    return is_called and not all(map(_is_idle, hooks_of(module)))


def forward_of(module: nn.Module) -> object:
    """That of its class. TorchScript's raises unless it is looked up statically."""
    return inspect.getattr_static(type(module), "forward")


def is_training(module: nn.Module) -> bool:
    """A frozen module of TorchScript has no mode."""
    return getattr(module, "training", False)


def hooks_of(module: nn.Module) -> list[object]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def _quantisation_of(tensor: Tensor, owner: nn.Module) -> str | None:
    if type(tensor) not in (nn.Parameter, Tensor):
        return f"weights of type {type(tensor).__name__}"
    is_narrow = tensor.is_floating_point() and tensor.element_size() == 1
    is_ours = "down_proj_scales" in owner._parameters  # packed experts
    return f"weights of {tensor.dtype}" if is_narrow and not is_ours else None


def _is_compiled_from(call: object, module: nn.Module) -> bool:
    """A copy of a compiled module may still call the one that it was copied from."""
    return bool(getattr(call, "_torchdynamo_orig_callable", None) == module._call_impl)


def _backend_of(call: Callable[..., Any]) -> object:
    backend = inspect.getclosurevars(call).nonlocals.get("callback")
    while inner := getattr(backend, "_torchdynamo_orig_backend", None):
        backend = inner
    return getattr(backend, "compiler_fn", backend)


def _is_idle(hook: object) -> bool:
    """transformers leaves hooks behind that act only on requested outputs, or on gradients."""
    home, name = getattr(hook, "__module__", None), getattr(hook, "__name__", None)
    return home == "transformers.utils.output_capturing" or (
        home == "transformers.modeling_utils" and name == "make_inputs_require_grads"
    )
