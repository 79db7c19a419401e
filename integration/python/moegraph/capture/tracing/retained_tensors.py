"""Whether a break holds on to the tensors that it receives, whose memory the graph reuses."""

import gc
import sys

import torch

from moegraph.capture.tracing.state import State

_GENERATIONS = 3


class RetainedTensors:
    """Counts who refers to some tensors, which are the only users of their storage objects."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._counters = [(sys.getrefcount, (tensor,)) for tensor in tensors]
        self._counters += [
            (torch._C._storage_Use_Count, (tensor.untyped_storage()._cdata,)) for tensor in tensors
        ]
        self.counts = State()  # which tells faster that they are the same
        for counter in self._counters:
            self.counts.watch_call(*counter, True)
        self._before: list[int] = []

    def begin(self) -> None:
        """Whoever refers to them now is not the break."""
        self.counts.seal()
        self._before = self._count()

    def is_outstanding(self) -> bool:
        """Ask once the break's results are gone, since they may be views of its arguments."""
        if not self.counts.first_change():
            return False
        for generation in range(_GENERATIONS):
            if not self._has_more_users():
                break
            gc.collect(generation)  # garbage in a cycle does not count
        if self._has_more_users():
            return True
        self.begin()
        return False

    def _has_more_users(self) -> bool:
        return any(now > before for now, before in zip(self._count(), self._before, strict=True))

    def _count(self) -> list[int]:
        return [counter(*arguments) for counter, arguments in self._counters]
