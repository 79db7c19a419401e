"""Finds the objects that a function can reach, each under the expression that leads to it."""

import contextlib
import functools
import sys
import sysconfig
import types
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from moegraph.capture.pool import Pool
from moegraph.capture.step import Step
from moegraph.capture.tracing.reading.bytecode import names_in
from moegraph.capture.tracing.reading.objects import in_cell
from moegraph.capture.tracing.reading.values import ATOMS
from moegraph.capture.tracing.state import ABSENT, MODULE_TABLES
from moegraph.checking.text import shown

Named = tuple[str, Any]

INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(torch.__file__).parents[1]),
    str(Path(__file__).parents[1]),
)
# Loggers, queues, threads and the test runner belong to the process, and are not rolled back.
_FOREIGN = (sys.stdlib_module_names | {"_pytest", "pluggy"}) - {"types", "collections", "argparse"}


class Variables:
    """Some attributes of a class or some globals of a module. The others are left alone."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self.owner = owner
        self.names = list(names)

    def read(self) -> dict[str, Any]:
        table = self.owner if isinstance(self.owner, dict) else vars(self.owner)
        return {name: table[name] for name in self.names if name in table}


def reachable(roots: Iterable[Named]) -> Iterator[Named]:
    """Breadth first, so that each object gets its shortest name."""
    queue = deque(roots)
    seen: dict[int, Any] = {}  # holds the objects, or their ids could be used again
    uses: Counter[str] = Counter()
    while queue:
        name, node = queue.popleft()
        if type(node) not in ATOMS and id(node) not in seen and node is not sys.modules:
            seen[id(node)] = node
            if isinstance(node, torch.Tensor):  # two functions may each have a `cache`
                uses[name] += 1
                name += f" (no. {uses[name]} of that name)" if uses[name] > 1 else ""
            yield name, node
            queue.extend(_children(name, node))


def slots_of(node: Any) -> dict[types.MemberDescriptorType, Any]:
    """By descriptor, since a subclass may hide a slot's name. An empty one holds ABSENT."""
    kinds = (kind for kind in type(node).__mro__ if "__slots__" in vars(kind))
    members = (member for kind in kinds for member in vars(kind).values())
    slots = {member: ABSENT for member in members if isinstance(member, types.MemberDescriptorType)}
    for slot in slots:
        with contextlib.suppress(AttributeError):
            slots[slot] = slot.__get__(node)
    return slots


def has_own_state(node: Any) -> bool:
    """Whether its attributes are state of the function that reaches it."""
    if isinstance(node, type | types.ModuleType | torch.Tensor | Step | Pool | Variables):
        return False
    package = str(type(node).__module__).partition(".")[0]
    return isinstance(node, types.FunctionType) or package not in _FOREIGN


def attributes_of(node: Any) -> dict[str, Any]:
    try:
        attributes = vars(node)
    except TypeError:
        return {}
    # A stand-in for a class, such as list[int], answers with that class's read-only table.
    return attributes if isinstance(attributes, dict) else {}


def _children(name: str, node: Any) -> Iterator[Named]:
    if isinstance(node, Variables):
        yield from ((f"{name}.{key}".lstrip("."), item) for key, item in node.read().items())
    elif isinstance(node, dict):
        yield from ((f"{name}[{shown(key)}]", item) for key, item in list(dict.items(node)))
    elif isinstance(node, list | tuple | deque | set | frozenset):
        yield from ((f"{name}[{at}]", item) for at, item in enumerate(node))
    elif isinstance(node, types.CellType):
        yield name, in_cell(node)
    elif isinstance(node, types.FunctionType):
        yield from _used_by(node)
    elif isinstance(node, types.MethodType | types.BuiltinMethodType):
        yield from (("self", node.__self__), (name, getattr(node, "__func__", None)))
    elif isinstance(node, functools.partial):
        yield from ((name, node.func), (f"{name}.args", node.args), (name, node.keywords))
    elif isinstance(node, Step | staticmethod | classmethod):
        yield name, node.__wrapped__  # type: ignore[union-attr]
    elif isinstance(node, property):
        yield name, node.fget
    elif isinstance(node, type) and _is_users(sys.modules.get(node.__module__)):
        yield node.__name__, Variables(node, (key for key in vars(node) if key != "__dict__"))
        yield from ((name, base) for base in node.__bases__)
    if has_own_state(node):
        yield name, type(node)
        slots = {slot.__name__: item for slot, item in slots_of(node).items()}
        for key, item in (attributes_of(node) | slots).items():
            if key in MODULE_TABLES and isinstance(item, dict):
                yield from ((f"{name}.{inner}", entry) for inner, entry in item.items())
            yield f"{name}.{key}", item


def _used_by(fn: types.FunctionType) -> Iterator[Named]:
    code = fn.__code__
    yield from zip(code.co_freevars, fn.__closure__ or (), strict=True)
    yield from zip(
        reversed(code.co_varnames[: code.co_argcount]),
        reversed(fn.__defaults__ or ()),
        strict=False,
    )
    yield from (fn.__kwdefaults__ or {}).items()
    if not code.co_filename.startswith((*INSTALLED, "<frozen ")):
        names = sorted(names_in(code))
        variables = Variables(fn.__globals__, names)
        yield "", variables
        for name, value in variables.read().items():
            if isinstance(value, types.ModuleType) and _is_users(value):
                yield name, Variables(value, names)


def _is_users(module: types.ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return True
    return not (vars(module).get("__file__") or INSTALLED[0]).startswith(INSTALLED)
