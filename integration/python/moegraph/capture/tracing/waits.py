"""The operators whose CUDA code waits for the device, although no tag of torch says so.

tests/integration/capture/operator_walk.py finds them.
"""

import torch

from moegraph.capture.operators import OpCall, tensors_in

_ALWAYS = {
    *("_linalg_check_errors", "_linalg_svd", "_linalg_eigh", "_linalg_eigvals", "linalg_eigvals"),
    *("linalg_eig", "linalg_pinv", "cholesky", "cholesky_inverse", "_pack_padded_sequence"),
}
_LONGEST_FUSED_MODE = 2048


def isin_waits(elements: object, members: object, assume_unique: bool) -> bool:
    """From this many members on, torch's `isin` calls `unique`."""
    count, among = (x.numel() if isinstance(x, torch.Tensor) else 1 for x in (elements, members))
    return not assume_unique and count > 0 and among >= int(10 * count**0.145)


def waits_on_cuda(call: OpCall, device: torch.device) -> bool:
    """Whether the call would wait, were the tensors on `device` on a GPU."""

    def on_device(*names: str) -> bool:
        values = map(call.by_name().get, names)
        return any(tensor.device == device for tensor in tensors_in(*values))

    if call.op.namespace != "aten":
        return False
    args, kwargs = call.args, call.kwargs
    match call.name.rstrip("_"):
        case "linspace" | "logspace":
            return on_device("start", "end")
        # rewrites.py has taken the usual forms of these. What is left is those with `out=`.
        case "masked_fill" | "index_fill":
            return on_device("value")
        case "normal":
            return on_device("std")
        case "searchsorted":
            return on_device("sorter")
        case "isin":
            return isin_waits(args[0], args[1], kwargs.get("assume_unique", False))
        case "histc":  # without a range, it takes the data's
            given = call.by_name()
            return bool(given.get("min", 0) == given.get("max", 0) and args[0].numel())
        case "segment_reduce":
            return on_device("lengths") and not kwargs.get("unsafe")
        case "mode":
            dim = call.by_name().get("dim", -1)
            return bool(args[0].dim() and args[0].size(dim) > _LONGEST_FUSED_MODE)
        case "linalg_matrix_exp":
            return bool(args[0].numel() and args[0].size(-1) > 1)
        case "_grouped_mm" if device.type == "cuda":  # It depends on the GPU, so the CPU allows it.
            major, _ = torch.cuda.get_device_capability(device)
            return args[0].dtype != torch.bfloat16 or major not in (9, 10)
        case name:
            return name in _ALWAYS
