"""A draw's `kept` as vLLM's sampling masks. It takes no launch, and no bound on their size."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from vllm.v1.outputs import SamplingMaskLists


class Masks(NamedTuple):
    """Stands in for `SamplingMaskTensors`."""

    kept: Tensor
    first_rows: NDArray[np.integer]  # of each request

    def to_cpu_nonblocking(self) -> "Masks":
        return self._replace(kept=self.kept.to("cpu", non_blocking=True))

    def tolists(self, num_sampled: NDArray[np.integer]) -> SamplingMaskLists:
        """The kept ids of each new token. A request's are those of its first rows."""
        starts = np.concatenate(([0], np.cumsum(num_sampled)))
        rows = np.arange(starts[-1]) + np.repeat(self.first_rows - starts[:-1], num_sampled)
        words = self.kept.numpy()[rows]
        # Nearly all words are 0, and unpacking them would hold up the engine's thread.
        used = np.flatnonzero(words != 0)
        bits = np.flatnonzero(np.unpackbits(words.ravel()[used].view(np.uint8), bitorder="little"))
        token, ids = np.divmod(used[bits // 32] * 32 + bits % 32, words.shape[1] * 32)
        offsets = np.searchsorted(token, np.arange(len(rows) + 1))
        return SamplingMaskLists(ids.astype(np.int32), offsets, starts.tolist())
