"""Whether a break holds on to the tensors that it receives, whose memory the pool would reuse."""

import gc
import operator
import sys

import torch


class Loan:
    """Counts who refers to some tensors or to their memory, before a break and after it."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors = tensors
        self._before = self._count_users()

    def is_outstanding(self) -> bool:
        """Ask once the break's results are gone, since they may be views of its arguments."""
        return any(map(operator.gt, self._count_users(), self._before))

    def is_kept(self) -> bool:
        """As `is_outstanding`, but garbage in a cycle does not count."""
        if self.is_outstanding():
            gc.collect()
        return self.is_outstanding()

    def _count_users(self) -> list[int]:
        return [
            sys.getrefcount(tensor) + torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
            for tensor in self._tensors
        ]
