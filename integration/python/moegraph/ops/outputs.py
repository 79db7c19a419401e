"""Allocates the outputs that a caller did not bring.

This comes before the checks in C++, so sizes are clamped to the limits: a bad argument is then
refused by its name, and not by torch's allocator.
"""

from typing import Any

import torch
from torch import Tensor

from moegraph._native import MAX_BLOCK_SIZE, MAX_EXPERTS, MAX_PICKS
from moegraph.ops import arguments as _arguments
from moegraph.results import Alignment, Gating, Samples, ScoredSamples

_Field = tuple[tuple[int, ...], torch.dtype]


def size(tensor: Tensor, axis: int, rank: int = 2) -> int:
    """0 if the tensor has the wrong rank."""
    return tensor.shape[axis] if tensor.dim() == rank else 0


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def _given(op: str, out: Any, kind: Any) -> list[Tensor | None]:
    if out is None:
        return [None] * len(kind._fields)
    if not isinstance(out, kind):
        _arguments.refuse_type(op, "out", out, f"a moegraph.{kind.__name__} or None")
    return [
        _arguments.optional_tensor(op, f"out.{name}", field)
        for name, field in zip(kind._fields, out, strict=True)
    ]


def _complete(given: list[Tensor | None], like: Tensor, *fields: _Field) -> list[Tensor]:
    return [
        like.new_empty(shape, dtype=dtype) if tensor is None else tensor
        for tensor, (shape, dtype) in zip(given, fields, strict=True)
    ]


def gating(op: str, out: object, logits: Tensor, k: int, index_dtype: torch.dtype) -> Gating:
    given = _given(op, out, Gating)
    if index_dtype is not torch.int32:
        _check_index_dtype(op, index_dtype, given[0])
    rows = size(logits, 0)
    picks = (rows, _clamp(k, 0, MAX_PICKS))
    fields = (picks, index_dtype), (picks, torch.float32), ((rows,), torch.uint8)
    return Gating(*_complete(given, logits, *fields))


def _check_index_dtype(op: str, index_dtype: object, ids: Tensor | None) -> None:
    accepted = "torch.int32, torch.uint32 or torch.int64"
    if not isinstance(index_dtype, torch.dtype):
        _arguments.refuse_type(op, "index_dtype", index_dtype, accepted)
    if index_dtype not in (torch.uint32, torch.int64):
        raise ValueError(f"moegraph.{op}: index_dtype is {index_dtype}; expected {accepted}")
    if ids is not None and ids.dtype != index_dtype:
        raise ValueError(
            f"moegraph.{op}: index_dtype is {index_dtype}; expected {ids.dtype}, that of out.ids"
        )


def alignment(
    op: str, out: object, ids: Tensor, num_experts: int, block_size: int, keep_dropped: bool
) -> Alignment:
    given = _given(op, out, Alignment)
    experts = _clamp(num_experts, 0, MAX_EXPERTS)
    block = _clamp(block_size, 1, MAX_BLOCK_SIZE)
    rows, k = size(ids, 0), min(size(ids, 1), MAX_PICKS)

    # align_capacity of the C++ API, which torch.compile could not call with a symbolic row count.
    lists = experts + 1 if keep_dropped else experts
    capacity = (rows * k + min(lists, rows * k) * (block - 1)) // block * block
    if capacity >= 2**31:
        capacity = rows = 0
    if given[0] is not None:
        capacity = size(given[0], 0, rank=1)

    blocks = (capacity + block - 1) // block
    shapes = (capacity,), (blocks,), (1,), (experts,), (experts + 1,), (rows, k), (1,)
    return Alignment(*_complete(given, ids, *[(shape, torch.int32) for shape in shapes]))


def samples(op: str, out: object, logits: Tensor, scored: bool) -> Samples | ScoredSamples:
    rows = (size(logits, 0),)
    fields = (rows, torch.int64), (rows, torch.uint8)
    if scored:
        given = _given(op, out, ScoredSamples)
        return ScoredSamples(*_complete(given, logits, *fields, (rows, torch.float32)))
    return Samples(*_complete(_given(op, out, Samples), logits, *fields))
