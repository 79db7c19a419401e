"""Compares what two runs of a step have made for a break: its arguments, and its closure.

Each call of the function would make these objects anew, but a graph hands over the recording's.
"""

import types
from typing import Any

import torch

from moegraph.capture.pytree import split
from moegraph.capture.tracing.reading.objects import in_cell
from moegraph.capture.tracing.state import attributes_of, items_of

_ATOMS = (int, float, complex, str, bytes)


def made_anew(first: list[Any], later: list[Any]) -> tuple[tuple[Any, ...], ...]:
    """Of both runs' objects, those that are not state, nor the same number or text."""
    if len(first) != len(later):
        return tuple(first), tuple(later)
    pairs = [
        (one, other)
        for one, other in zip(first, later, strict=True)
        if one is not other and not (type(one) in _ATOMS and are_alike(one, other))
    ]
    return tuple(zip(*pairs, strict=True))


def are_alike(first: Any, later: Any) -> bool:
    pending = [(first, later)]
    met: dict[tuple[int, int], object] = {}  # It keeps each pair alive, and so its ids unique.
    while pending:
        pair = one, other = pending.pop()
        if one is other or met.setdefault((id(one), id(other)), pair) is not pair:
            continue
        if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
            continue  # The tracer follows those.
        if type(one) is not type(other):
            return False
        earlier, parts = _parts_of(one), _parts_of(other)
        if earlier is None or parts is None:
            if split(one) != split(other):  # as a step's arguments are compared
                return False
        elif len(earlier) != len(parts):
            return False
        else:
            pending += zip(earlier, parts, strict=True)
    return True


def _parts_of(value: Any) -> list[Any] | None:
    """None for a value that has none, or hides them."""
    if type(value) in _ATOMS:
        return None
    if type(value) in (tuple, list):
        return items_of(value)
    if type(value) is dict:
        return [*value, *value.values()]
    if isinstance(value, types.FunctionType):
        cells = map(in_cell, value.__closure__ or ())
        return [value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), *cells]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    attributes_of(value)  # A `partial` makes its dict only when asked, and then lists it.
    try:
        reduced = value.__reduce_ex__(4)  # as `copy` takes it apart
    except Exception:
        return None
    if isinstance(reduced, str):
        return None
    return [*reduced[1:3], *(tuple(items or ()) for items in reduced[3:5])]
