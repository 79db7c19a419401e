"""Remembers pieces of Python state, and tells whether they are still the same."""

import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from moegraph._native import Watch
from moegraph.capture.operators import is_plain

ABSENT: Any = object()
CONTAINERS = (dict, list, set, deque)
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_IMMUTABLE_TYPE = 1 << 8


class _Table(NamedTuple):
    """As `Watch` takes it."""

    owner: Any
    part: str | None
    keys: dict[Any, object]
    ignored: frozenset[Any] | None
    name: object


class State:
    """Say what to watch, then `seal` it. A `name` is what `change` reports."""

    def __init__(self) -> None:
        self._tables: dict[tuple[int, str | None], _Table] = {}
        self._containers: dict[int, tuple[Any, object]] = {}
        self._cells: list[tuple[types.CellType, object]] = []
        self._probes: list[tuple[Callable[..., Any], tuple[Any, ...], object]] = []
        self._tensors: dict[int, tuple[weakref.ref[torch.Tensor], object]] = {}
        self.seal()

    def seal(self) -> None:
        """Takes the present values as the right ones."""
        tables, containers = list(self._tables.values()), list(self._containers.values())
        watch = Watch(tables, containers, self._cells, self._probes, list(self._tensors.values()))
        self.first_change: Callable[[], Any] = watch.first_change

    def holds(self) -> bool:
        return self.first_change() is None

    def change(self) -> str:
        return str(self.first_change())

    def watch_entry(self, table: dict[Any, Any], key: Any, name: object) -> None:
        self._table(table, None, name).keys.setdefault(key, name)

    def watch_attribute(self, owner: Any, attribute: str, name: object = None) -> None:
        """Every place that the lookup tries, so also where an override would go."""
        name = name or f"`{getattr(owner, '__name__', type(owner).__name__)}.{attribute}`"
        for kind in _classes_of(owner):
            if not kind.__flags__ & _IMMUTABLE_TYPE:
                self._table(kind, "", name).keys.setdefault(attribute, name)
        if isinstance(owner, type):
            return
        inherited = _in_classes(owner, attribute)
        if isinstance(inherited, types.MemberDescriptorType):  # a slot
            self.watch_call(getattr, (owner, attribute), name)
        elif isinstance(owner, threading.local):
            read = _in_this_thread if hasattr(inherited, "__get__") else getattr
            self.watch_call(read, (owner, attribute), name)
        elif (own := attributes_of(owner)) is not None:
            self._table(owner, "", name).keys.setdefault(attribute, name)
            if attribute not in own and inherited is ABSENT:
                tables = module_tables(owner)
                for part in [part for part in tables if attribute in tables[part]] or tables:
                    self._table(owner, part, name).keys.setdefault(attribute, name)

    def watch_contents(self, container: Any, name: object) -> None:
        """Of one of `CONTAINERS`, and not of those within it."""
        if isinstance(container, dict):
            self._watch_table(container, None, (), name)
        else:
            self._containers.setdefault(id(container), (container, name))

    def watch_cell(self, cell: types.CellType, name: object) -> None:
        self._cells.append((cell, name))

    def watch_call(self, fn: Callable[..., Any], args: tuple[Any, ...], name: object) -> None:
        self._probes.append((fn, args, name))

    def watch_tensor(self, tensor: torch.Tensor, name: object) -> None:
        """Its address and layout, not its values."""
        self._tensors.setdefault(id(tensor), (weakref.ref(tensor), name))

    def watch_object(self, owner: Any, ignore: Iterable[str] = ()) -> None:
        """Its class and attributes, and the containers and tensors within those."""
        kind, ignore = type(owner).__name__, frozenset(ignore)
        self._watch_table(owner, "", ignore, f"an attribute of a {kind}")
        for attribute, value in vars(owner).items():
            if attribute not in ignore:
                self._watch_within(value, f"`{kind}.{attribute}`")

    def watch_part_of(self, owner: Any, attributes: Iterable[str]) -> None:
        """Likewise, but only these attributes, present or not."""
        kind = type(owner).__name__
        table = self._table(owner, "", f"the class of a {kind}")
        for attribute in attributes:
            table.keys[attribute] = name = f"`{kind}.{attribute}`"
            self._watch_within(vars(owner).get(attribute), name)

    def _watch_within(self, value: Any, name: str) -> None:
        if is_plain(value):
            self.watch_tensor(value, name)
        elif isinstance(value, (*CONTAINERS, tuple)):
            if id(value) in self._containers or (id(value), None) in self._tables:
                return
            if not isinstance(value, tuple):
                self.watch_contents(value, name)
            for item in items_of(value):
                self._watch_within(item, name)

    def _watch_table(
        self, owner: Any, part: str | None, ignore: Iterable[Any], name: object
    ) -> None:
        table = self._table(owner, part, name)
        self._tables[id(owner), part] = table._replace(ignored=frozenset(ignore), name=name)

    def _table(self, owner: Any, part: str | None, name: object) -> _Table:
        if (id(owner), part) not in self._tables:
            self._tables[id(owner), part] = _Table(weak(owner), part, {}, None, name)
        return self._tables[id(owner), part]


def weak(owner: Any) -> Any:
    """A weak reference if there can be one, so that a replaced module does not stay in memory."""
    return weakref.ref(owner) if type(owner).__weakrefoffset__ else owner


def items_of(container: Any) -> list[Any]:
    """What it stores. A subclass's own methods might load or compute more."""
    if isinstance(container, dict):
        return list(dict.values(container))
    base: Any = next(kind for kind in (list, tuple, set, deque) if isinstance(container, kind))
    return list(base.__iter__(container))


def attributes_of(owner: Any) -> dict[str, Any] | None:
    try:
        attributes = object.__getattribute__(owner, "__dict__")
    except (AttributeError, TypeError):
        return None
    return attributes if isinstance(attributes, dict) else None


def find_attribute(owner: Any, attribute: str) -> Any:
    """As `getattr`, but it runs none of the owner's code: a property or a method comes as such."""
    inherited = _in_classes(owner, attribute)
    if isinstance(owner, type):
        return inherited
    if isinstance(owner, threading.local):
        return vars(owner).get(attribute, inherited)
    if isinstance(inherited, types.MemberDescriptorType):
        return getattr(owner, attribute, ABSENT)
    own = attributes_of(owner) or {}
    if attribute in own or inherited is not ABSENT:
        return own.get(attribute, inherited)
    tables = module_tables(owner).values()
    return next((table[attribute] for table in tables if attribute in table), ABSENT)


def _in_this_thread(owner: threading.local, attribute: str) -> Any:
    return vars(owner).get(attribute)


def _classes_of(owner: Any) -> tuple[type, ...]:
    return (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)


def _in_classes(owner: Any, attribute: str) -> Any:
    for kind in _classes_of(owner):
        if attribute in vars(kind):
            return vars(kind)[attribute]
    return ABSENT


def module_tables(owner: Any) -> dict[str, dict[str, Any]]:
    own = vars(owner) if isinstance(owner, torch.nn.Module) else {}
    return {part: own[part] for part in MODULE_TABLES if isinstance(own.get(part), dict)}
