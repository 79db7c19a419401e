"""Compares what two runs of a step have made for a break: its arguments, and its closure.

Each call of the function would make these objects anew, but a graph hands over the recording's.
"""

import types
from typing import Any

import torch

from moegraph.capture.pytree import split
from moegraph.capture.tracing.reading.objects import in_cell
from moegraph.capture.tracing.state import CONTAINERS, attributes_of, items_of

_ATOMS = (int, float, complex, str, bytes)


class MadeObjects:
    def __init__(self) -> None:
        self.containers: list[Any] = []  # those of the later run, which a break may yet change
        self._met: dict[int, tuple[Any, Any]] = {}

    def are_alike(self, first: Any, later: Any) -> bool:
        """`first` has been through its whole run, so it also differs if anything has changed it."""
        pending = [(first, later)]
        while pending:
            one, other = pending.pop()
            if one is other or (id(other) in self._met and self._met[id(other)][0] is one):
                continue  # It is state, or has been compared.
            self._met[id(other)] = one, other
            if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
                continue  # The tracer follows those.
            if type(one) is not type(other):
                return False
            earlier, parts = _parts_of(one), _parts_of(other)
            if earlier is None or parts is None:
                if split(one) != split(other):  # as a step's arguments are compared
                    return False
                continue
            if len(earlier) != len(parts):
                return False
            pending += zip(earlier, parts, strict=True)
            container = other if isinstance(other, CONTAINERS) else attributes_of(other)
            if container is not None:
                self.containers.append(container)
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
