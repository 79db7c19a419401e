"""Allocates the results of a call that goes through an operator, perhaps with symbolic sizes.

This comes before the checks of their values, so sizes are kept within the limits: a bad argument is
then refused by its name, and not by torch's allocator.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor

from moegraph._native import (
    MAX_BLOCK_SIZE,
    MAX_EXPERTS,
    MAX_PICKS,
    MAX_TOP_LOGPROBS,
    MAX_VOCABULARY,
)
from moegraph.results import Alignment, Gating

R = TypeVar("R", bound=tuple[Tensor | None, ...])
Field = tuple[Any, torch.dtype] | None


def size(tensor: Tensor, axis: int, rank: int = 2) -> int:
    """0 if the tensor has the wrong rank."""
    return tensor.shape[axis] if tensor.dim() == rank else 0


def completed(kind: type[R], out: Any, like: Tensor, *fields: Field) -> R:
    """`out`, with a new tensor of the field's shape and dtype for each None that has a field."""
    pairs = zip(out or [None] * len(fields), fields, strict=True)
    return kind(
        *[like.new_empty(f[0], dtype=f[1]) if f and given is None else given for given, f in pairs]
    )


def details(
    logits: Tensor, vocab_size: int | None, logprobs: str | None, top_logprobs: int, kept: bool
) -> tuple[Field, ...]:
    """The last four fields of a detailed draw."""
    rows, places = size(logits, 0), _within(top_logprobs, MAX_TOP_LOGPROBS)
    tokens = size(logits, 1) if vocab_size is None else _within(vocab_size, MAX_VOCABULARY)
    return (
        ((rows,), torch.float32) if logprobs else None,
        ((rows, places), torch.int64) if top_logprobs else None,
        ((rows, places), torch.float32) if top_logprobs else None,
        ((rows, (tokens + 31) // 32), torch.int32) if kept else None,
    )


def gating(out: Gating | None, logits: Tensor, k: int, index_dtype: torch.dtype) -> Gating:
    ids = out.ids if out else None
    if ids is not None and index_dtype not in (torch.int32, ids.dtype):  # No operator gets it.
        raise ValueError(f"index_dtype is {index_dtype}; expected {ids.dtype}, that of out.ids")
    picks = size(logits, 0), _within(k, MAX_PICKS)
    fields = (picks, index_dtype), (picks, torch.float32), (picks[:1], torch.uint8)
    return completed(Gating, out, logits, *fields)


def alignment(
    out: Alignment | None,
    ids: Tensor,
    num_experts: int,
    block_size: int,
    keep_dropped: bool,
    dropped_first: bool,
) -> Alignment:
    experts, block = _within(num_experts, MAX_EXPERTS), _within(block_size, MAX_BLOCK_SIZE)
    rows, k = size(ids, 0), _within(size(ids, 1), MAX_PICKS)

    # align_capacity of the C++ API, which torch.compile could not call with a symbolic row count.
    lists = experts + 1 if keep_dropped else experts
    capacity = (rows * k + min(lists, rows * k) * (block - 1)) // block * block
    if capacity >= 2**31:
        capacity = rows = 0
    if out is not None and out.sorted_ids is not None:
        capacity = size(out.sorted_ids, 0, rank=1)

    blocks, total = (capacity + block - 1) // block, 2 if dropped_first else 1
    shapes = (capacity,), (blocks,), (total,), (experts,), (experts + 1,), (rows, k), (1,)
    return completed(Alignment, out, ids, *[(shape, torch.int32) for shape in shapes])


def _within(value: int, most: int) -> int:
    return max(1, min(value, most))
