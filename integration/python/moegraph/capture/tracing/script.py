"""The operators that a pass has called, in a form in which two passes can be compared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from moegraph.capture.errors import user_line
from moegraph.capture.operators import (
    OpCall,
    Operator,
    address_of,
    is_plain,
    map_leaves,
    on_meta,
    tensors_in,
)
from moegraph.capture.tracing.ledger import Kind, Ledger

aten = torch.ops.aten

# The views that pick elements. What the others do shows in the shapes that later operators get.
PICKS = {"select", "slice", "split", "split_with_sizes", "unbind", "diagonal", "unfold"}


class Source(NamedTuple):
    """Where an input comes from."""

    origin: int | None  # None for state
    address: int


@dataclass
class Entry:
    op: "Operator | None"  # None for a break, and for the step's return
    arguments: dict[str, Any]  # with tensors on the meta device
    sources: list[Source]
    line: str
    writes_state: bool = False
    is_narrowed: bool = False  # it ran on the live rows alone

    def constants(self) -> dict[str, str]:
        """As text, in which NaN equals NaN and 1 differs from 1.0."""

        def describe(leaf: Any) -> Any:
            return leaf.dtype if isinstance(leaf, torch.Tensor) else leaf

        return {name: repr(map_leaves(describe, value)) for name, value in self.arguments.items()}

    def tensors(self) -> list[torch.Tensor]:
        return tensors_in(*self.arguments.values())


class Script:
    def __init__(self, ledger: Ledger) -> None:
        self.entries: list[Entry] = []
        self._ledger = ledger

    def add_operator(self, call: OpCall) -> Entry | None:
        """Leaves out what torch itself calls only for some sizes."""
        op, args = call.op, call.args
        if op is aten.lift_fresh.default:
            return self.add(op, {"self": args[0].tolist()})
        if not (call.launches or call.name in PICKS):
            return None
        named = call.with_defaults()
        if op is aten.slice.Tensor and not named["start"] and named["step"] == 1:
            return None
        if op is aten.clone.default and self._ledger[args[0]].kind is not Kind.STATE:
            return None
        return self.add(op, named)

    def add(self, op: "Operator | None", arguments: dict[str, Any]) -> Entry:
        sources = [
            Source(self._ledger[each].origin, each.data_ptr() if is_plain(each) else 0)
            for each in tensors_in(*arguments.values())
        ]
        self.entries.append(Entry(op, map_leaves(_kept, arguments), sources, user_line()))
        return self.entries[-1]

    def credit(self, tensors: list[torch.Tensor]) -> None:
        """The last entry has made them, or written to them."""
        for block in map(self._ledger.__getitem__, tensors):
            if block.kind is Kind.STATE:
                self.entries[-1].writes_state = True
            else:
                block.origin = len(self.entries) - 1


def first_difference(
    first: Script,
    later: Script,
    agree: Callable[[Entry, Entry], bool],
    may_skip: Callable[[Entry], bool],
) -> Entry | None:
    """An entry without a match. Only the `first` run may have more, to set things up."""
    candidates = enumerate(first.entries)
    matches: dict[int, int] = {}

    def is_same(one: Source, other: Source) -> bool:
        if other.origin is None:
            return one.address == other.address
        return one.origin == matches.get(other.origin, other.origin)

    def has_same_inputs(one: Entry, other: Entry) -> bool:
        is_alike = one.op is other.op and len(one.sources) == len(other.sources)
        return is_alike and all(map(is_same, one.sources, other.sources))

    for at, entry in enumerate(later.entries):
        for index, candidate in candidates:
            if has_same_inputs(candidate, entry) and agree(candidate, entry):
                matches[at] = index
                break
            if not may_skip(candidate):
                return entry
        else:
            return entry
    return None


def are_identical(one: Entry, other: Entry) -> bool:
    shapes = ([tensor.shape for tensor in entry.tensors()] for entry in (one, other))
    return one.constants() == other.constants() and next(shapes) == next(shapes)


def _kept(leaf: Any) -> Any:
    if isinstance(leaf, torch.Generator):
        return address_of(leaf)
    if isinstance(leaf, torch.Tensor):
        return on_meta(leaf)
    return type(leaf) if isinstance(leaf, torch.ScriptObject | torch.UntypedStorage) else leaf
