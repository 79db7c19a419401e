"""Which tensors of a pass hold the step's rows, and where.

Rows are a property of memory: an element's row is `address // pitch % count`. So a view needs no
rule of its own, since its strides tell which dimension is rows.
"""

from typing import NamedTuple

import torch

from moegraph.capture.operators import is_plain
from moegraph.capture.tracing.ledger import Ledger


class Rows(NamedTuple):
    """Dimension `dim` is `outer` runs of all rows, each of `inner` entries a row."""

    dim: int
    inner: int = 1
    outer: int = 1


TANGLED = Rows(-1, 0, 0)  # it depends on the rows, but no dimension holds them all in order


class Labels:
    """With a `count` of one row, a label tells no more than that a tensor depends on it."""

    def __init__(self, ledger: Ledger, count: int) -> None:
        self.ledger = ledger
        self.count = count

    def rows_of(self, tensor: torch.Tensor) -> Rows | None:
        block = self.ledger[tensor]
        if block.pitch is None or not tensor.numel():
            return None
        if self.count == 1:
            return Rows(0)
        return _find_rows(tensor, block.pitch, self.count) or (None if block.is_cut else TANGLED)

    def label(self, tensor: torch.Tensor, dim: int, inner: int = 1) -> bool:
        """False if `dim` cannot be rows, and the tensor is then tangled."""
        if not is_plain(tensor):
            return False
        if not self.count or not tensor.numel():
            return True
        block = self.ledger[tensor]
        fits = -tensor.dim() <= dim < tensor.dim()
        if block.pitch is None:
            block.pitch = tensor.stride(dim) * inner * tensor.element_size() if fits else 0
        rows = self.rows_of(tensor) or TANGLED
        if self.count == 1 or (fits and rows[:2] == (dim % tensor.dim(), inner)):
            return True
        block.pitch = 0
        return False


def _find_rows(view: torch.Tensor, pitch: int, count: int) -> Rows | None:
    """None for a view such as `x[0]` or `x.view(2, -1)`."""
    step, remainder = divmod(pitch, view.element_size())
    if remainder or not step:
        return None
    period = step * count
    found, reach = None, int(view.storage_offset()) % period
    for dim, (size, stride) in enumerate(zip(view.shape, view.stride(), strict=True)):
        if size == 1 or stride % period == 0:
            continue
        if found is None and step % stride == 0 and size * stride % period == 0:
            found = Rows(dim, step // stride, size * stride // period)
            reach += step - stride
        else:
            reach += (size - 1) * stride
    return found if reach < step else None
