"""What a run of a step's Python has changed, and how to take that back."""

import operator
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from moegraph.capture.reading import facts
from moegraph.capture.reading.objects import Fact, Node, Objects, Source, in_cell
from moegraph.capture.reading.values import ATOMS, UNKNOWN, item_of, rewinder
from moegraph.capture.state import ABSENT, find_attribute, items_of


class _Access(NamedTuple):
    get: Callable[[Any, Any], Any]
    put: Callable[[Any, Any, Any], None]
    delete: Callable[[Any, Any], None]


_ACCESS: dict[Any, _Access] = {
    facts.attribute: _Access(find_attribute, setattr, delattr),
    facts.item: _Access(item_of, operator.setitem, operator.delitem),
    facts.member: _Access(lambda cell, _: in_cell(cell), setattr, delattr),
}


@dataclass(eq=False)
class Store:
    """The assignments to one name, attribute or item."""

    node: Node
    fact: Fact
    source: Source
    before: Any  # UNKNOWN if it may be an intermediate, which must not be kept
    follows_read: bool
    has_happened: bool = False
    is_ours: bool = False
    seen_by_breaks: set[Any] = field(default_factory=set)

    @property
    def key(self) -> Any:
        return self.fact.arguments[0]

    @property
    def name(self) -> Any:
        return self.node.name if self.fact.watch is facts.member else self.key

    def now(self) -> Any:
        return _ACCESS[self.fact.watch].get(self.node.value, self.key)


class Effects:
    """`read_by_breaks` are the names that the step's breaks may read."""

    def __init__(self, read_by_breaks: Container[str]) -> None:
        self.has_iterated = False  # over something that outlives the call
        self._generators: dict[int, tuple[str, Callable[[], object]]] = {}
        self._read_by_breaks = read_by_breaks
        self._shared: list[Store] = []

    def on_draw(self, generator: Any, line: str) -> None:
        if id(generator) not in self._generators:
            self._generators[id(generator)] = line, rewinder(generator)

    def on_store(self, node: Node, fact: Fact, before: Any, source: Source) -> Store:
        key = fact.arguments[0]
        if key not in node.stored:
            if not (node.is_lasting or type(before) in ATOMS or before is ABSENT):
                before = UNKNOWN
            was_read = any(key in each.arguments or not each.arguments for each in node.facts)
            node.stored[key] = store = Store(node, fact, source, before, was_read)
            if store.name in self._read_by_breaks:
                self._shared.append(store)
        known: Store = node.stored[key]
        return known

    def on_break(self) -> None:
        for store in self._shared_with_breaks():
            store.seen_by_breaks.add(_token(store.now()))

    def on_mutation(self, node: Node) -> None:
        """Of a container, by a method or at a key that is not known."""
        if node.is_lasting and node.contents_before is None:
            value = node.value
            node.contents_before = (
                dict(dict.items(value)) if isinstance(value, dict) else items_of(value)
            )

    def first_dependence(self, objects: Objects) -> str | None:
        """State that the run has both read and left changed, such as a counter."""
        for line, _ in self._generators.values():
            return f"the generator of random numbers at {line}"
        for store in self._shared_with_breaks():
            now = store.now()
            is_counter = store.follows_read and not _is_same(store.before, now)
            if is_counter or store.seen_by_breaks - {_token(now)}:
                return f"{store.source.name}, set for a break at {store.source.line},"
            # The break needs what this graph's Python has left there.
            store.node.facts.setdefault(store.fact, (store.source, {0}))
        for node in objects:
            for fact, (source, _) in node.facts.items():
                if _has_changed(node, fact):
                    return str(source)
        return None

    def undo(self, objects: Objects) -> bool:
        """Whether all of it could be. What is only written, such as a log, is left as it is."""
        for _, rewind in self._generators.values():
            rewind()
        is_complete = not self.has_iterated
        for node in objects:
            if _has_other_contents(node) and any(
                f.watch is not facts.attribute for f in node.facts
            ):
                node.value.clear()
                refill = (
                    node.value.update if isinstance(node.value, dict | set) else node.value.extend
                )
                refill(node.contents_before)
            for key, store in node.stored.items():
                access = _ACCESS[store.fact.watch]
                if store.now() is store.before or _is_descriptor(store.before):
                    continue
                if not (node.is_lasting or store.follows_read):  # perhaps the run has made it
                    continue
                if store.before is UNKNOWN:
                    is_complete &= not store.follows_read
                elif store.before is ABSENT:
                    access.delete(node.value, key)
                else:
                    access.put(node.value, key, store.before)
        return is_complete

    def _shared_with_breaks(self) -> list[Store]:
        return [each for each in self._shared if each.node.value is not ABSENT and not each.is_ours]


def _token(value: Any) -> Any:
    """Stands for it, and does not keep it."""
    return repr(value) if type(value) in ATOMS else id(value)


def _has_changed(node: Node, fact: Fact) -> bool:
    if fact.watch is facts.truth:
        return not node.value
    if fact.watch is not facts.attribute and _has_other_contents(node):
        if fact.watch is not facts.item:
            return True
        before, now = (
            item_of(each, *fact.arguments) for each in (node.contents_before, node.value)
        )
        return before is not ABSENT and not _is_same(before, now)
    keys = fact.arguments[-1:] or node.stored
    stores = [node.stored[key] for key in keys if key in node.stored]
    return any(
        store.follows_read
        and not _is_descriptor(store.before)
        and _differ(store.before, store.now(), fact)
        for store in stores
    )


def _differ(before: Any, now: Any, fact: Fact) -> bool:
    if fact.watch is facts.not_none:
        return now is None
    if fact.watch in (facts.presence, facts.length):
        return (before is ABSENT) != (now is ABSENT)
    return not _is_same(before, now)


def _is_same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and type(now) in ATOMS and before == now)


def _has_other_contents(node: Node) -> bool:
    before = node.contents_before
    if before is None:
        return False
    now = items_of(node.value)
    if isinstance(before, dict):
        before, now = [*before, *before.values()], [*dict.keys(node.value), *now]
    return len(before) != len(now) or not all(map(_is_same, before, now))


def _is_descriptor(value: Any) -> bool:
    """A property's setter is followed in its turn."""
    return hasattr(type(value), "__set__")
