"""Describes the user's objects without reading the memory of their tensors."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from moegraph.capture.operators import Args, Kwargs

_PLAIN = {type(None), bool, int, float, str}


class _ShapesOnly(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if func in (torch.Tensor.__repr__, torch.Tensor.__format__):
            return f"tensor of shape {list(args[0].shape)}"
        return func(*args, **(kwargs or {}))


def shown(value: Any) -> str:
    """`repr`, except that a tensor, at any depth, shows its shape.

    Its own `repr` would wait for the device, run operators, and change with its values.
    """
    if type(value) in _PLAIN:
        return repr(value)
    if isinstance(value, torch.UntypedStorage):
        return f"storage of {value.nbytes()} bytes"
    with _ShapesOnly():
        return repr(value)
