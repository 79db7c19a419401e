"""Runs an operator on the live rows alone, in a padded pass that cannot start over."""

from typing import Any

import torch

from moegraph.capture.operators import Launch, OpCall, map_leaves, on_meta, tensors_in
from moegraph.capture.tracing.ledger import Block, Kind
from moegraph.capture.tracing.padding.labels import Labels


class Narrowing:
    def __init__(self, labels: Labels, live: int) -> None:
        self._labels = labels
        self.live = live

    def can_narrow(self, tensor: torch.Tensor) -> bool:
        rows = self._labels.rows_of(tensor)
        return rows is None or (rows.outer == 1 and self._labels.count > 1)

    def narrow(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or not (rows := self._labels.rows_of(leaf)):
            return leaf
        self._labels.ledger[leaf].is_cut = True
        return leaf.narrow(rows.dim, 0, self.live * rows.inner)

    def widen(self, tensor: torch.Tensor, dim: int = 0, inner: int = 1) -> torch.Tensor:
        shape = list(tensor.shape)
        shape[dim] = self._labels.count * inner
        padded = tensor.new_zeros(shape)
        padded.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
        self._labels.ledger[padded] = Block(Kind.MADE, self._labels.ledger[tensor].origin)
        self._labels.label(padded, dim, inner)
        return padded

    def run(self, call: OpCall, launch: Launch) -> Any:
        """A result gets its padded rows back if they lie along one dimension."""
        narrowed = OpCall(call.op, *map_leaves(self.narrow, (call.args, call.kwargs)))
        result = launch(narrowed)
        if call.op.is_view or call.name == "cat":  # which may be appending to a cache
            return result
        given = dict(zip(map(id, narrowed.inputs), call.inputs, strict=True))
        shapes = iter(_padded_shapes(call))

        def restore(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            shape = next(shapes, leaf.shape)
            return given[id(leaf)] if id(leaf) in given else self._as_padded(leaf, shape)

        return map_leaves(restore, result)

    def _as_padded(self, tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        sizes = enumerate(zip(tensor.shape, shape, strict=False))
        dims = [dim for dim, (size, padded) in sizes if size != padded]
        if len(dims) != 1 or tensor.dim() != len(shape):
            return tensor
        inner, remainder = divmod(shape[dims[0]], self._labels.count)
        fits = not remainder and tensor.shape[dims[0]] == self.live * inner
        return self.widen(tensor, dims[0], inner) if fits else tensor


def _padded_shapes(call: OpCall) -> list[torch.Size]:
    meta_args, meta_kwargs = map_leaves(on_meta, (call.args, call.kwargs))
    try:
        return [tensor.shape for tensor in tensors_in(call.op(*meta_args, **meta_kwargs))]
    except (RuntimeError, ValueError, IndexError):  # they depend on values, or there are none
        return []
