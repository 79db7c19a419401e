"""What a graph cannot hold.

The rules are a GPU's. They apply on the CPU too, so that a step tested there is likely to capture
on a GPU; and they apply in the warm-up, since torch does not recover from a broken CUDA capture.
"""

from collections.abc import Callable
from typing import Any

import torch

from moegraph._native import CaptureError
from moegraph.capture.errors import USE_A_BREAK, Fault, refusal
from moegraph.capture.operators import Args, Kwargs, OpCall, has_mask, tensors_in
from moegraph.capture.tracing.waits import waits_on_cuda

_INDEXED_WRITES = {"aten::index_put", "aten::index_put_", "aten::_index_put_impl_"}
_HOST_READERS = {"tolist", "numpy", "__array__", "__repr__", "__format__", "__reduce_ex__"}


def check_operator(call: OpCall, device: torch.device) -> None:
    """Raises if this call, in a step on `device`, cannot be replayed."""
    op, args, name = call.op, call.args, call.op._schema.name
    if torch.Tag.data_dependent_output in op.tags:
        raise _reads_on_host("item(), or the use of a tensor as a Python number or condition,")
    if waits_on_cuda(call, device):
        raise _reads_on_host(str(op))
    if name == "aten::lift_fresh" and (args[0].dim() > 0 or args[0].is_cuda):
        raise _uploads("building a tensor from a Python list or an array")
    if name == "aten::index":
        if has_mask(args[1]):
            raise _shape_from_values("indexing by a mask")
    elif name in _INDEXED_WRITES and has_mask(args[1]) and not _is_masked_fill(*args[1:4]):
        cause = "assignment through a mask counts the mask on the host"
        raise refusal(cause, "use torch.where", Fault.HOST_READ)
    elif torch.Tag.dynamic_output_shape in op.tags and call.kwargs.get("output_size") is None:
        raise _shape_from_values(str(op))


def reshaped(who: str, which: str, line: str) -> CaptureError:
    cause = f"{who} changes the shape or storage of a tensor {which}, whose place is fixed"
    return refusal(cause, "take a view or a clone of it instead", Fault.STALE_ADDRESS, line)


def _reads_on_host(what: str) -> CaptureError:
    return refusal(f"{what} reads a tensor's values on the host", USE_A_BREAK, Fault.HOST_READ)


def _shape_from_values(what: str) -> CaptureError:
    cause = f"{what} gives a result whose shape depends on a tensor's values"
    return refusal(cause, USE_A_BREAK, Fault.HOST_READ)


def _uploads(what: str) -> CaptureError:
    remedy = "make the tensor outside the step, or use torch.full"
    return refusal(f"{what} copies host data to the device", remedy, Fault.HOST_DATA)


def _is_masked_fill(
    indices: list[torch.Tensor | None], values: torch.Tensor, accumulate: bool = False
) -> bool:
    """`x[mask] = 0`, which torch runs as masked_fill_."""
    alone = sum(index is not None for index in indices) == 1
    return alone and not accumulate and values.numel() == 1 and values.is_cpu


def checked_function(
    func: Any, args: Args, kwargs: Kwargs, device: torch.device, is_constant: Callable[[Any], bool]
) -> Any:
    """The rules for torch functions that work without an operator. Gives the function to call."""
    name = getattr(func, "__name__", "")
    if name in _HOST_READERS and not is_constant(args[0]):
        raise _reads_on_host(f"{name}()")
    if name == "tensor_split":
        points = tensors_in(args[1:], kwargs.get("tensor_indices_or_sections"))
        if not all(map(is_constant, points)):
            raise _reads_on_host("tensor_split() at a tensor of positions")
    if name in ("tensor", "as_tensor", "new_tensor") and _is_upload(name, args, kwargs, device):
        raise _uploads(f"{name}()")
    return _one_hot if func is torch.nn.functional.one_hot else func


def _is_upload(name: str, args: Args, kwargs: Kwargs, device: torch.device) -> bool:
    target = kwargs.get("device")
    if name == "new_tensor":
        target, args = target or args[0].device, args[1:]
    data = args[0] if args else kwargs.get("data")
    if target is None or isinstance(data, torch.Tensor):
        return False
    return torch.device(target).type == device.type


def _one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """one_hot as a GPU runs it: the CPU's version first reads the ids to check them."""
    if num_classes < 0:
        raise _shape_from_values("one_hot() without num_classes")
    return input.new_zeros((*input.shape, num_classes)).scatter_(-1, input.unsqueeze(-1), 1)
