"""What kind of state a Python value is, found out without running its code."""

import array
import contextlib
import contextvars
import functools
import gc
import importlib.util
import random
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

import torch

from moegraph.capture.operators import is_plain
from moegraph.capture.tracing.state import (
    ABSENT,
    CONTAINERS,
    attributes_of,
    find_attribute,
    items_of,
)

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
UNKNOWN: Any = object()
_DICT_VIEWS = tuple(type(getattr({}, name)()) for name in ("keys", "values", "items"))


def has_state(value: Any) -> bool:
    kind = type(value)
    is_marker = value is ABSENT or value is UNKNOWN
    return kind not in ATOMS and not is_marker and not issubclass(kind, torch.Tensor)


def is_container(value: Any) -> bool:
    return issubclass(type(value), (*CONTAINERS, tuple))


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(type(value), numpy.ndarray)


def is_mutable(value: Any) -> bool:
    return issubclass(type(value), CONTAINERS) or is_array(value)


def target_of(value: Any) -> Any:
    """Of a proxy. Anything else is its own."""
    if type(value) is types.MappingProxyType:
        return gc.get_referents(value)[0]
    if type(value) in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError, AttributeError):
            return value.__repr__.__self__
        return UNKNOWN
    return value


def containers_behind(value: Any) -> list[Any]:
    if type(value) in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet):
        return [value.data]
    return gc.get_referents(value) if type(value) in _DICT_VIEWS else []


def imported(name: str, within: dict[str, Any]) -> Any:
    if name.startswith(".") and within.get("__package__"):
        name = importlib.util.resolve_name(name, within["__package__"])
    return sys.modules.get(name, UNKNOWN)


def is_opaque_state(value: Any) -> bool:
    return is_array(value) or type(value) in (bytearray, array.array, contextvars.ContextVar)


def is_key(key: Any) -> bool:
    """Whether it can be hashed, compared and kept without running the step's code."""
    return type(key) in ATOMS or (type(key) is tuple and all(map(is_key, key)))


def item_of(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        is_overridden = type(find_attribute(container, "__getitem__")) is types.FunctionType
        return UNKNOWN if is_overridden else dict.get(container, key, ABSENT)
    if type(container) in (list, tuple, deque) and type(key) is int:
        return container[key] if -len(container) <= key < len(container) else ABSENT
    return UNKNOWN


def contents_of(container: Any) -> Any:
    """A shallow copy for `refill`. Of a dict, without the keys that a subclass loads on demand."""
    if is_array(container) or isinstance(container, bytearray):
        return container.copy()
    if not isinstance(container, dict):
        return items_of(container)
    base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
    return {key: dict.__getitem__(container, key) for key in base.__iter__(container)}


def entries_of(contents: Any) -> list[Any]:
    """Of what `contents_of` gives: the items, or the keys and the values."""
    return [*contents, *contents.values()] if isinstance(contents, dict) else list(contents)


def refill(container: Any, contents: Any) -> None:
    if is_array(container):
        container[...] = contents
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in contents.items():
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def length_of(value: Any) -> Any:
    is_known = type(value) in (*CONTAINERS, tuple) or (is_plain(value) and value.dim())
    return len(value) if is_known else UNKNOWN


def layout_of(value: Any, keys: list[Any]) -> Any:
    """Of `x.dtype`, `x.device`, `x.shape` and `x.shape[n]`."""
    if not (is_plain(value) and all(map(is_key, keys))):
        return UNKNOWN
    if keys in (["dtype"], ["device"]):
        return getattr(value, keys[0])
    if keys[0] != "shape" or len(keys) > 2:
        return UNKNOWN
    return item_of(tuple(value.shape), keys[1]) if keys[1:] else tuple(value.shape)


def parts_of(value: Any) -> list[Any]:
    """What is called when it is."""
    kind = type(value)
    if kind in (types.MethodType, staticmethod, classmethod):
        return [value.__func__, getattr(value, "__self__", None)]
    if kind is property:
        return [value.fget]
    if kind is functools.partial:
        return [value.func, *value.args]
    return [(attributes_of(value) or {}).get("__wrapped__")]


def held_by(value: Any) -> list[Any]:
    """What C code may hand out of it."""
    if is_container(value):
        return [item for item in items_of(value) if type(item) not in ATOMS]
    if type(value) is weakref.ref:
        return [value()]
    if type(value) is contextvars.ContextVar:
        return [value.get(None)]
    return gc.get_referents(value) if type(value) is functools._lru_cache_wrapper else []


def is_generator(value: Any) -> bool:
    """Of random numbers."""
    numpy = sys.modules.get("numpy.random")
    of_numpy = (numpy.RandomState, numpy.Generator) if numpy else ()
    return issubclass(type(value), (random.Random, torch.Generator, *of_numpy))


def generator_state(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """What reads its state, and what sets it."""
    stateless = lambda: None, lambda _: None
    if isinstance(generator, random.SystemRandom):
        return stateless
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    if isinstance(generator, torch.Generator):
        is_host = generator.device.type == "cpu"  # torch refuses to seed a GPU's in a capture
        return (generator.get_state, generator.set_state) if is_host else stateless
    if hasattr(generator, "set_state"):
        return functools.partial(generator.get_state, legacy=False), generator.set_state
    bits = generator.bit_generator
    return lambda: bits.state, functools.partial(setattr, bits, "state")
