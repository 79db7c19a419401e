"""The operators that the native module registers with torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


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
    return operator  # type: ignore[no-any-return]
