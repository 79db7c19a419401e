"""The operators that the native module registers with torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from moegraph.ops import arguments as _arguments

_library = torch.library.Library("moegraph", "IMPL")  # type: ignore[no-untyped-call]


def unobserved() -> bool:
    """Whether nothing would notice a call that goes around torch's dispatcher."""
    return not (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or _profiler_enabled()
    )


def find(name: str) -> Callable[..., None]:
    """Finds the operator, and tells tracing that it returns nothing."""
    operator = getattr(torch.ops.moegraph, name).default
    names = [argument.name.removesuffix("_tensor") for argument in operator._schema.arguments]

    # torch also sends a call here if any one of its tensors is on the meta device.
    def fake(first: Tensor, *rest: Any) -> None:
        for argument, value in zip(names[1:], rest, strict=False):
            if isinstance(value, Tensor) and value.device != first.device:
                raise ValueError(
                    f"moegraph.{name}: {argument} is on {value.device}; expected {first.device}"
                )

    torch.library.register_fake(operator, fake)

    # The stable ABI cannot see autograd. Inference mode, and so a replay, skips this.
    def refuse_gradients(keys: torch.DispatchKeySet, *arguments: Any) -> None:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            for argument, value in zip(names, arguments, strict=False):
                if isinstance(value, Tensor):
                    _arguments.tensor(name, argument, value)
        with torch._C._AutoDispatchBelowAutograd():
            operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    _library.impl(name, refuse_gradients, "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]
    written = [at for at, argument in enumerate(operator._schema.arguments) if argument.is_write]

    # The stable ABI cannot tell torch of a write, and autograd and breaks both need to know.
    def call(*arguments: Any) -> None:
        if torch.compiler.is_compiling():
            operator(*arguments)
            return
        outputs = {names[at]: arguments[at] for at in written if arguments[at] is not None}
        for argument, value in outputs.items():
            # torch's fallback for these takes a result off the stack, and here there is none.
            if value.is_neg() or value.is_conj():
                raise ValueError(
                    f"moegraph.{name}: the output {argument} is a lazily negated or conjugated "
                    "view; expected a plain tensor"
                )
        try:
            operator(*arguments)
        except RuntimeError as error:
            # Recent torch turns every exception of a stable-ABI kernel into this type.
            if type(error) is RuntimeError and str(error).startswith("moegraph."):
                raise ValueError(str(error)) from None
            raise
        increment_version(outputs.values())

    return call
