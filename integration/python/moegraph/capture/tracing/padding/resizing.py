"""Compares a step's operators at two row counts, which may change lengths and nothing else."""

import torch

from moegraph.capture.tracing.padding.rules import Call, rule_of
from moegraph.capture.tracing.script import PICKS, Entry

_LENGTHS = {"size", "repeats", "output_size"}
_LENGTHS_OF = {"arange": {"end"}, "slice": {"end"}, "empty_strided": {"stride"}}


def agree_but_for_rows(padded: Entry, probed: Entry) -> bool:
    """A dimension whose length differs is taken for rows, though it may be that of `arange(n)`."""
    op = padded.op
    if op is None:  # a break. It gets the padded arguments
        return True
    free, constants = _LENGTHS | _LENGTHS_OF.get(op._opname, set()), probed.constants()
    if any(text != constants[key] for key, text in padded.constants().items() if key not in free):
        return False
    if padded.is_narrowed or op.namespace == "moegraph" or op._opname.startswith("new_"):
        return True
    dims: dict[int, int] = {}
    for one, other, source in zip(padded.tensors(), probed.tensors(), probed.sources, strict=True):
        differing = _differing_dims(one, other)
        if len(differing) > 1 or (source.origin is None and _strides_differ(one, other)):
            return False
        dims.update((id(one), dim) for dim in differing)
    if not dims:
        return True
    if op._opname in PICKS and "dim" not in padded.arguments:
        return False
    call = Call(
        op, padded.arguments, dims, lambda index: id(index) in dims and index.numel() in index.shape
    )
    return not padded.writes_state and (not any(call.inputs()) or rule_of(op)(call) is not None)


def _differing_dims(one: torch.Tensor, other: torch.Tensor) -> list[int]:
    if one.dim() != other.dim():
        return [0, 1]
    return [dim for dim in range(one.dim()) if one.shape[dim] != other.shape[dim]]


def _strides_differ(one: torch.Tensor, other: torch.Tensor) -> bool:
    return any(
        n > 1 and a != b for n, a, b in zip(other.shape, one.stride(), other.stride(), strict=True)
    )
