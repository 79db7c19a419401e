"""The Python objects that a recording has come upon, and what must stay true of each."""

import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from moegraph.capture.tracing.state import ABSENT

_LASTING = (type, types.ModuleType, torch.nn.Module)
_RECENT = 64


class Fact(NamedTuple):
    """`watch(state, owner, *arguments, name)` has a `State` watch it."""

    watch: Callable[..., None]
    arguments: tuple[Any, ...]


class Source(NamedTuple):
    """What was read, and where."""

    name: str
    line: str

    def __str__(self) -> str:
        return f"{self.name}, read at {self.line},"


class Node:
    __slots__ = ("contents_before", "facts", "is_lasting", "is_named", "name", "stored", "value")

    def __init__(self, value: Any, name: str, is_lasting: bool) -> None:
        self.value = value
        self.name = name
        self.is_lasting = is_lasting  # it was there before the recording, and will be after
        self.contents_before: Any = None  # if the step changes them, as by `append`
        self.is_named = False  # a function has had it in a variable, so its reads were seen
        self.facts: dict[Fact, tuple[Source, set[int]]] = {}  # with the segments that rely on it
        self.stored: dict[Any, Any] = {}  # by what the step assigns to


class Objects:
    """Holds an object no longer than the step does, or it would keep intermediates in the pool."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._nodes: dict[int, Node] = {}
        self._doubtful: list[Node] = []
        # A frame shows the values of its closure, but not the cells.
        self._cells: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
        self._stored_cells: defaultdict[str, set[int]] = defaultdict(set)

    def __iter__(self) -> Iterator[Node]:
        return iter(list(self._nodes.values()))

    def find(self, value: Any) -> Node | None:
        return self._nodes.get(id(value))

    def node(self, value: Any, name: str, is_lasting: bool = False) -> Node:
        node = self._nodes.get(id(value))
        if node is None:
            is_lasting = is_lasting or issubclass(type(value), _LASTING)
            node = self._nodes[id(value)] = Node(value, name, is_lasting)
            if not is_lasting:
                self._doubtful.append(node)
            if type(value) is types.FunctionType:
                self._index_cells(value, is_lasting)
        return node

    def cells(self, name: str, value: Any, will_store: bool) -> list[Node]:
        """Those of the functions so far that may be this variable."""
        ids = self._cells[name, id(value)] | self._stored_cells[name]
        nodes = filter(None, map(self._nodes.get, ids))
        cells = [n for n in nodes if type(n.value) is types.CellType and in_cell(n.value) is value]
        if will_store:
            self._stored_cells[name].update(id(node.value) for node in cells)
        return cells

    def let_go(self, everywhere: bool = False) -> None:
        """Of what only this refers to. Most owners come before their parts, which go with them."""
        start = 0 if everywhere else -_RECENT
        while True:
            count = len(self._nodes)
            for node in list(self) if everywhere else self._doubtful[start:]:
                if sys.getrefcount(node.value) <= 2:
                    self._forget(node)
            if not everywhere or len(self._nodes) == count:
                break
        self._doubtful[start:] = [n for n in self._doubtful[start:] if n.value is not ABSENT]

    def forget_doubtful(self) -> None:
        for node in self._doubtful:
            self._forget(node)
        self._doubtful.clear()

    def _forget(self, node: Node) -> None:
        del self._nodes[id(node.value)]
        node.value = ABSENT
        node.facts.clear()
        node.stored.clear()

    def _index_cells(self, fn: types.FunctionType, is_lasting: bool) -> None:
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            self.node(cell, name, is_lasting)
            self._cells[name, id(in_cell(cell))].add(id(cell))


def in_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return ABSENT
