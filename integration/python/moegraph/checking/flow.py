"""What the operators of a run reveal about the memory that they touch."""

import weakref
from typing import Any

import torch

from moegraph.capture.operators import OpCall, storage_id
from moegraph.checking.subject import Batch

_LOOKUPS = {"index", "gather", "index_select", "embedding", "take"}
_COUNTING = {"sum", "cumsum", "searchsorted", "bucketize"}
_ADDING = ("_", "remember", "tally")  # how the names of operators end that read what they write
_OVERWRITING = {"copy_", "fill_", "zero_"}


class Flow:
    """Some tables are keyed by the storage objects, since a later tensor may take over an id."""

    def __init__(self) -> None:
        self.precision = torch.finfo(torch.float64).eps  # of the coarsest type computed in
        self.fresh: weakref.WeakSet[Any] = weakref.WeakSet()  # began as `torch.empty`
        self.scattered: weakref.WeakSet[Any] = weakref.WeakSet()  # rows written through an index
        self.scratch: set[int] = set()  # overwritten, then read, by this call's segments
        # Integers derived from scores [T, E] are a choice among E: that width, and the last line.
        self.choices: weakref.WeakKeyDictionary[Any, tuple[int, str]] = weakref.WeakKeyDictionary()
        self._row_strides: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        self._batch = Batch(0, 0, 0)
        self._overwritten_first: dict[int, bool] = {}

    def begin_call(self, batch: Batch) -> None:
        self._batch, self.scratch, self._overwritten_first = batch, set(), {}

    def follow_values(self, call: OpCall, line: str, outputs: list[torch.Tensor]) -> None:
        sources = call.inputs[:1] if call.name in _LOOKUPS else call.inputs
        width = max(map(self._width, sources), default=0) if call.name not in _COUNTING else 0
        for at, tensor in enumerate(outputs):
            if tensor.is_floating_point():
                self.precision = max(self.precision, torch.finfo(tensor.dtype).eps)
            # Of what our operations write, only the gate's first result holds expert ids.
            elif call.op.namespace != "moegraph" or (at == 0 and call.name in ("gate", "route")):
                self.choices[tensor.untyped_storage()] = width, line

    def follow_accesses(self, call: OpCall) -> None:
        overwrites = call.name in _OVERWRITING or not call.name.endswith(_ADDING)
        targets, added_to = set(map(storage_id, call.written)), set(map(storage_id, call.totals()))
        for storage in map(storage_id, call.inputs):
            if storage in targets:
                self._overwritten_first.setdefault(storage, overwrites and storage not in added_to)
            elif self._overwritten_first.setdefault(storage, False):
                self.scratch.add(storage)

    def follow_writes(self, written: list[torch.Tensor]) -> None:
        for view in written:
            axes = zip(view.shape, view.stride(), strict=True)
            strides = self._row_strides.setdefault(view.untyped_storage(), set())
            strides.update(stride for size, stride in axes if size == self._batch.bucket)

    def row_axes(self, state: torch.Tensor) -> tuple[int, ...]:
        """Those that were cut to the bucket for a write, as in `cache[layer, : len(x)] = x`."""
        strides = self._row_strides.get(state.untyped_storage(), ())
        return tuple(axis for axis, stride in enumerate(state.stride()) if stride in strides)

    def _width(self, tensor: torch.Tensor) -> int:
        if not tensor.is_floating_point():
            return self.choices.get(tensor.untyped_storage(), (0, ""))[0]
        has_rows = tensor.dim() == 2 and len(tensor) in (self._batch.bucket, self._batch.live)
        return tensor.shape[1] if has_rows else 0
