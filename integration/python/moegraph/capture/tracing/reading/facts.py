"""The kinds of fact that a recording relies on, each as a way to watch an object."""

import contextvars
import gc
import operator
import types
import weakref
from typing import Any

from moegraph.capture.tracing.state import ABSENT, CONTAINERS, State, find_attribute, weak

attribute = State.watch_attribute


def member(state: State, owner: Any, key: str, name: object) -> None:
    """An attribute that is kept in C, such as a cell's contents or a function's code."""
    if type(owner) is types.CellType:
        state.watch_cell(owner, name)
    else:
        state.watch_call(getattr, (owner, key), name)


def item(state: State, owner: Any, key: Any, name: object) -> None:
    if isinstance(owner, dict):
        state.watch_entry(owner, key, name)
    else:
        state.watch_call(operator.getitem, (owner, key), name)


def computed(state: State, owner: Any, key: str, name: object) -> None:
    """An attribute that torch's C++ works out."""
    state.watch_call(_attribute_of, (weak(owner), key), name)


def element(state: State, owner: Any, key: Any, name: object) -> None:
    state.watch_call(_array_bytes, (owner, key), name)


def memo(state: State, owner: Any, name: object) -> None:
    """What a function under `functools.cache` has returned so far."""
    for table in gc.get_referents(owner):
        if type(table) is dict and table is not vars(owner):
            for key in list(table):
                state.watch_entry(table, key, name)


def presence(state: State, owner: Any, key: Any, name: object) -> None:
    state.watch_call(operator.contains, (owner, key), name)


def length(state: State, owner: Any, name: object) -> None:
    state.watch_call(len, (owner,), name)


def truth(state: State, owner: Any, name: object) -> None:
    state.watch_call(operator.truth, (owner,), name)


def contents(state: State, owner: Any, name: object) -> None:
    if isinstance(owner, CONTAINERS):
        state.watch_contents(owner, name)
    elif isinstance(owner, contextvars.ContextVar):
        state.watch_call(owner.get, (), name)
    else:  # an array
        state.watch_call(bytes if isinstance(owner, bytearray) else _array_bytes, (owner,), name)


def not_none(state: State, owner: Any, watch: object, key: Any, name: object) -> None:
    """For `if self.cache is not None`, which holds whichever cache a break puts there."""
    state.watch_call(_is_none, (weak(owner), watch, key), name)


def _array_bytes(array: Any, key: Any = None) -> bytes:
    return bytes((array if key is None else array[key]).tobytes())


def _attribute_of(owner: Any, key: str) -> Any:
    return getattr(owner() if type(owner) is weakref.ref else owner, key)


def _is_none(owner: Any, watch: object, key: Any) -> bool:
    owner = owner() if type(owner) is weakref.ref else owner
    if watch is item:
        return (dict.get(owner, key) if isinstance(owner, dict) else owner[key]) is None
    value = getattr(owner, key) if watch is member else find_attribute(owner, key)
    return value is None or value is ABSENT  # as `getattr(owner, key, None)` has it
