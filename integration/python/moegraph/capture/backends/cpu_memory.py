"""The memory of recorded CPU graphs."""

import weakref
from collections import defaultdict
from typing import NamedTuple

import torch

from moegraph.capture.operators import fixed, storage_id

_SMALLEST_BLOCK = 64
_SIZES_TRIED = 4  # a tensor takes a free block of up to 8 times its size


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def nbytes(self) -> int:
        if 0 in self.shape:
            return 0
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize


class CpuMemory:
    """Reuses blocks as a CUDA graph's pool does.

    The function being recorded gets a lease on a block, which ends when it drops the last view.
    Recorded calls address the block itself, so they keep it mapped without keeping it taken.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[torch.UntypedStorage]] = defaultdict(list)
        self._leased: dict[int, torch.UntypedStorage] = {}  # the block of each lease
        self._blocks: list[torch.UntypedStorage] = []  # all of them, oldest first

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes() for block in self._blocks)

    def shrink_to(self, nbytes: int) -> None:
        """Back to a size that it had before. No graph may use what came since."""
        excess = self.nbytes - nbytes
        while excess > 0:
            size = self._blocks[-1].nbytes()
            if self._blocks[-1] not in self._free[size]:
                return
            self._free[size].remove(self._blocks.pop())
            excess -= size

    def block_of(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        return self._leased.get(storage._cdata, storage)

    def allocate(self, layout: Layout) -> torch.Tensor:
        if layout.nbytes == 0:  # a lease could not grow, as the `out=` of an operator may
            return torch.empty_strided(*layout[:2], dtype=layout.dtype, device="cpu")
        block = self._take(layout.nbytes)
        lease = block[0 : layout.nbytes]
        self._leased[lease._cdata] = block
        weakref.finalize(lease, self._release, lease._cdata).atexit = False
        tensor = torch.empty(0, dtype=layout.dtype, device="cpu")
        return tensor.set_(lease, 0, layout.shape, layout.strides)

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        """An alias with the address and layout that `tensor` has now, and no claim on its lease."""
        alias = tensor.detach()
        block = self._leased.get(storage_id(tensor))
        if block is not None:
            alias.set_(block, tensor.storage_offset(), tensor.shape, tensor.stride())
        return alias

    def _take(self, nbytes: int) -> torch.UntypedStorage:
        size = 1 << (max(nbytes, _SMALLEST_BLOCK) - 1).bit_length()
        for doublings in range(_SIZES_TRIED):
            if blocks := self._free[size << doublings]:
                return blocks.pop()
        block = fixed(torch.zeros(size, dtype=torch.uint8, device="cpu").untyped_storage())
        self._blocks.append(block)
        return block

    def _release(self, lease: int) -> None:
        block = self._leased.pop(lease)
        self._free[block.nbytes()].append(block)
