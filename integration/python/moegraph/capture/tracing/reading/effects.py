"""What a run of a step's Python has changed, and how to take that back."""

import contextvars
import functools
import operator
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from moegraph.capture.errors import user_line
from moegraph.capture.tracing.reading import facts
from moegraph.capture.tracing.reading.objects import Fact, Node, Objects, Source, in_cell
from moegraph.capture.tracing.reading.values import (
    ATOMS,
    UNKNOWN,
    contents_of,
    entries_of,
    generator_state,
    is_array,
    is_mutable,
    item_of,
    refill,
)
from moegraph.capture.tracing.state import ABSENT, attributes_of, find_attribute, module_tables

# By the `id` of an object: the keys and attributes that were read of it, with `...` for all.
Touched = dict[int, set[Any]]


@dataclass(eq=False)
class Store:
    """The assignments to one name, attribute or item."""

    node: Node
    fact: Fact
    source: Source
    before: Any  # UNKNOWN if it may be an intermediate, which must not be kept
    follows_read: bool
    has_happened: bool = False
    seen_by_breaks: set[Any] = field(default_factory=set)

    def now(self) -> Any:
        owner, (key,) = self.node.value, self.fact.arguments
        if self.fact.watch is facts.member:
            return in_cell(owner)
        return item_of(owner, key) if self.fact.watch is facts.item else find_attribute(owner, key)

    def has_changed(self) -> bool:
        is_property = hasattr(type(self.before), "__set__")  # whose setter is followed in its turn
        return not is_property and _token(self.before) != _token(self.now())

    def undo(self) -> bool:
        if self.before is UNKNOWN:
            return not self.follows_read
        is_item = self.fact.watch is facts.item
        put, delete = (operator.setitem, operator.delitem) if is_item else (setattr, delattr)
        if self.before is ABSENT:
            delete(self.node.value, *self.fact.arguments)
        else:
            put(self.node.value, self.fact.arguments[0], self.before)
        return True


class Effects:
    """A replay runs the breaks, but not the Python that sets what they read: `by_breaks`."""

    def __init__(self, objects: Objects, by_breaks: Touched) -> None:
        self._objects = objects
        self.by_breaks = by_breaks
        self.has_iterated = False  # over something that outlives the call
        self._causes: list[str] = []  # of a dependence, as far as they are known at once
        self._rewinders: dict[int, Callable[[], object]] = {}
        self._context = contextvars.copy_context()
        self._stores_for_breaks: list[Store] = []
        self._containers_for_breaks: list[Node] = []

    def on_draw(self, generator: Any, line: str) -> None:
        self._causes.append(f"the generator of random numbers at {line}")
        if id(generator) not in self._rewinders:
            get, put = generator_state(generator)
            self._rewinders[id(generator)] = functools.partial(put, get())

    def on_iteration(self, source: Source, *, is_used: bool) -> None:
        self.has_iterated = True
        if is_used:
            self._causes.append(str(source))

    def on_store(self, node: Node, fact: Fact, before: Any, source: Source) -> Store:
        key = fact.arguments[0]
        if key not in node.stored:
            if not (node.is_lasting or type(before) in ATOMS or before is ABSENT):
                before = UNKNOWN
            was_read = any(key in each.arguments or not each.arguments for each in node.facts)
            node.stored[key] = Store(node, fact, source, before, was_read)
            if not self.by_breaks.get(id(node.value), set()).isdisjoint((key, ...)):
                self._stores_for_breaks.append(node.stored[key])
        store: Store = node.stored[key]
        return store

    def on_mutation(self, node: Node) -> None:
        """Of a container or an array, by a method or at a key that is not known."""
        if not node.is_lasting or node.contents_before is not None:
            return
        node.contents_before = contents = contents_of(node.value)
        for key, store in node.stored.items():  # what it holds there now may be an intermediate
            if store.fact.watch is facts.item and store.before is ABSENT and type(contents) is dict:
                contents.pop(key, None)
            elif store.fact.watch is facts.item and store.before is not ABSENT:
                contents[key] = store.before
        if self.by_breaks.get(id(node.value)):
            self._containers_for_breaks.append(node)

    def on_any_change(self, node: Node, source: Source) -> None:
        """As by `setattr` or `del`, which do not say what they change."""
        owner = node.value
        if is_mutable(owner):
            self.on_mutation(node)
        elif node.is_lasting and not isinstance(owner, types.ModuleType):
            for table in (attributes_of(owner) or {}, *module_tables(owner).values()):
                for key, value in list(table.items()):
                    self.on_store(node, Fact(facts.attribute, (key,)), value, source)

    def on_break(self) -> None:
        for store in self._stores_for_breaks:
            if store.node.value is not ABSENT:
                store.seen_by_breaks.add(_token(store.now()))
        for node in self._containers_for_breaks:
            if _has_other_contents(node):
                node.facts.setdefault(Fact(facts.contents, ()), (Source(node.name, ""), {0}))
                self._causes.append(f"`{node.name}`, changed for the break at {user_line()},")
        for variable, value in contextvars.copy_context().items():
            if self._context.get(variable, ABSENT) is not value and id(variable) in self.by_breaks:
                self._causes.append(f"`{variable.name}`, set for the break at {user_line()},")

    def first_dependence(self) -> str | None:
        """State by which this run would shape the next, such as a counter."""
        self.on_break()  # that of the next call
        if self._causes:
            return self._causes[0]
        for store in self._stores_for_breaks:
            if store.node.value is ABSENT:
                continue
            now = store.now()
            wears_out = store.follows_read or is_mutable(now) or hasattr(type(now), "__next__")
            if len(store.seen_by_breaks) > 1 or (wears_out and store.has_changed()):
                return f"{store.source.name}, set for a break at {store.source.line},"
            # The break needs what this graph's Python has left there.
            store.node.facts.setdefault(store.fact, (store.source, {0}))
        changed = (
            source
            for node in self._objects
            for fact, (source, _) in node.facts.items()
            if _has_changed(node, fact)
        )
        return next(map(str, changed), None)

    def undo(self) -> bool:
        """Whether all of it could be. What is only written, such as a log, is left as it is."""
        for rewind in self._rewinders.values():
            rewind()
        is_complete = not self.has_iterated
        for node in self._objects:
            is_read = any(fact.watch is not facts.attribute for fact in node.facts)
            if _has_other_contents(node) and (is_read or is_array(node.value)):
                refill(node.value, node.contents_before)
            for store in node.stored.values():
                # Otherwise the run may have made the object.
                if (node.is_lasting or store.follows_read) and store.has_changed():
                    is_complete &= store.undo()
        return is_complete


def _has_changed(node: Node, fact: Fact) -> bool:
    if fact.watch is facts.truth:
        return not node.value
    if fact.watch is not facts.attribute and _has_other_contents(node):
        if fact.watch is not facts.item:
            return True
        before, now = (item_of(c, *fact.arguments) for c in (node.contents_before, node.value))
        return before is not ABSENT and _token(before) != _token(now)
    stores = (node.stored[key] for key in fact.arguments[-1:] or node.stored if key in node.stored)
    return any(each.follows_read and each.has_changed() and _matters(each, fact) for each in stores)


def _matters(store: Store, fact: Fact) -> bool:
    if fact.watch is facts.not_none:
        return store.now() is None or store.now() is ABSENT
    if fact.watch in (facts.presence, facts.length):
        return (store.before is ABSENT) != (store.now() is ABSENT)
    return True


def _token(value: Any) -> Any:
    """Stands for it, and does not keep it."""
    return repr(value) if type(value) in ATOMS else id(value)


def _has_other_contents(node: Node) -> bool:
    def tokens(contents: Any) -> Any:
        if is_array(contents):
            return contents.tobytes()
        return list(map(_token, entries_of(contents)))

    is_known = node.contents_before is not None and node.value is not ABSENT
    return is_known and tokens(node.contents_before) != tokens(contents_of(node.value))
