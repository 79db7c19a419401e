"""The operators that the native module registers with torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version


def find(name: str) -> Callable[..., None]:
    """Finds the operator, and tells tracing that it returns nothing."""
    operator = getattr(torch.ops.moegraph, name).default

    # torch also sends a call here if any one of its tensors is on the meta device.
    def fake(first: Tensor, *rest: Any) -> None:
        for argument, value in zip(operator._schema.arguments[1:], rest, strict=False):
            if isinstance(value, Tensor) and value.device != first.device:
                raise ValueError(
                    f"moegraph.{name}: {argument.name.removesuffix('_tensor')} is on "
                    f"{value.device}; expected {first.device}"
                )

    torch.library.register_fake(operator, fake)
    written = [at for at, argument in enumerate(operator._schema.arguments) if argument.is_write]

    # The stable ABI cannot tell torch of a write, and autograd and breaks both need to know.
    def call(*arguments: Any) -> None:
        operator(*arguments)
        if not torch.compiler.is_compiling():
            increment_version([arguments[at] for at in written if arguments[at] is not None])

    return call
