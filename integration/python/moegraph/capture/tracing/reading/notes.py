"""What a run of a step depends on, by the objects that it has read."""

import functools
import operator
import types
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from moegraph.capture.errors import user_line
from moegraph.capture.tracing.reading import facts
from moegraph.capture.tracing.reading.bytecode import Use, summary_of
from moegraph.capture.tracing.reading.effects import Effects, Store, Touched
from moegraph.capture.tracing.reading.objects import Fact, Node, Objects, Source
from moegraph.capture.tracing.reading.values import (
    ATOMS,
    has_state,
    held_by,
    is_container,
    is_generator,
    is_opaque_state,
    parts_of,
)
from moegraph.capture.tracing.state import ABSENT, attributes_of, find_attribute

_SEEDERS = {("torch.random", "manual_seed"), ("torch.random", "set_rng_state")}
WRITERS = {"append", "appendleft", "extend", "insert", "add", "update", "clear"}


class _Uses(NamedTuple):
    source: Source
    sites: set[int]
    segments: set[int]


class Activation:
    """A call that is being followed."""

    def __init__(self, frame: types.FrameType) -> None:
        self.frame = frame
        self.summary = summary = summary_of(frame.f_code)
        self.loose = frozenset(summary.loose_attributes)
        self.reads_any_attribute = summary.reads_any_attribute
        self.line = 0
        self.offset = 0  # of the expression that is being read
        self.stores: list[tuple[range, Store]] = []  # to come, with the offsets that lead to them
        # A container counts as read in full, unless each use hands it to a function that we follow.
        self.uses: dict[Node, _Uses] = {}
        self.handovers: defaultdict[int, set[int]] = defaultdict(set)


class Notes:
    """`on_tensor` is told of the tensors that a line takes from state."""

    def __init__(self, on_tensor: Callable[[torch.Tensor], object], by_breaks: Touched) -> None:
        self.objects = Objects()
        self.effects = Effects(self.objects, by_breaks)
        self.segment = 0
        self.frames: list[Activation] = []
        self.frame: Any = None  # of the line at hand
        self.known_codes: set[int] = set()  # whose closures are known, or made in this call
        self._on_tensor = on_tensor
        self._inner: dict[Node, _Uses] = {}  # containers within those that were read in full
        self._spread_so_far: set[tuple[Any, ...]] = set()

    def finish(self) -> None:
        """An inner container counts as read in full too, unless its own reads were seen."""
        self.frames.clear()
        for node, (source, _, segments) in self._inner.items():
            is_seen_to = node.is_named or id(node.value) in self.effects.by_breaks
            if node.value is not ABSENT and not is_seen_to:
                _note_contents(node, source, segments)
        self._inner.clear()
        self._spread_so_far.clear()

    def attribute(self, node: Node, key: str, use: Use = Use.IDENTITY) -> Any:
        owner = node.value
        if key in ("__dict__", "__class__"):
            return type(owner) if key == "__class__" else attributes_of(owner) or ABSENT
        value = find_attribute(owner, key)
        if type(value).__name__ == "_tuplegetter":
            return getattr(owner, key)
        if not isinstance(owner, torch.Stream | torch.Event):  # a recording patches their classes
            self.rely(node, facts.attribute, key, value, use, f"{node.name}.{key}")
        if type(value) is types.FunctionType:
            self.meet(value, key, node.is_lasting and key not in node.stored)
        return value

    def rely(self, node: Node, watch: Any, key: Any, value: Any, use: Use, name: str) -> None:
        current = self.frames[-1]
        if use is Use.STORE or (use is Use.UPDATE and type(value) in ATOMS):
            store = self.effects.on_store(node, Fact(watch, (key,)), value, self.source(name))
            store.follows_read |= use is Use.UPDATE and not store.has_happened
            if current.line not in current.summary.branching_lines:
                current.stores.append((range(current.frame.f_lasti, current.offset + 1), store))
            return
        if key in node.stored:
            store = node.stored[key]
            if store.has_happened and not store.follows_read:
                return  # the step's own scratch, which other graphs may set otherwise
            store.follows_read = True
        if use is Use.IS_NONE and value is not None and value is not ABSENT:
            self.note(node, name, facts.not_none, watch, key)
        else:
            self.note(node, name, watch, key)

    def meet(self, value: Any, name: str, lasting: bool) -> Node | None:
        """Makes a node if it has state, and looks through what only wraps a function."""
        if isinstance(value, torch.Tensor) and lasting:
            self._on_tensor(value)
        if not has_state(value):
            return None
        is_new = self.objects.find(value) is None
        node = self.objects.node(value, name, lasting)
        if is_new and type(value) is types.FunctionType:
            self.known_codes.add(id(value.__code__))
            for key in ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(value, key) is not None:
                    self.note(node, name, facts.member, key)
        for part in parts_of(value) if is_new else ():
            self.meet(part, name, lasting)
        if is_new and type(value) is functools.partial:
            keywords = self.objects.node(value.keywords, f"{name}.keywords", lasting)
            self.note(keywords, keywords.name, facts.contents)
        return node

    def use(self, value: Any, name: str, lasting: bool, site: int) -> None:
        """Anything may be done with it."""
        if type(value) in (types.BuiltinMethodType, types.MethodType):
            if is_generator(value.__self__):
                self.effects.on_draw(value.__self__, self.source("").line)
            elif type(value) is types.BuiltinMethodType and value.__name__ not in WRITERS:
                value = value.__self__
        elif type(value) is types.FunctionType and (value.__module__, value.__name__) in _SEEDERS:
            self.effects.on_draw(torch.default_generator, self.source("").line)
        if not (node := self.meet(value, name, lasting)):
            return
        current = self.frames[-1]
        if current.line in current.summary.mutating_lines:
            self.effects.on_any_change(node, self.source(name))
        if type(value) is functools._lru_cache_wrapper:
            self.note(node, name, facts.memo)
        if is_container(value) or is_opaque_state(value):
            uses = current.uses.setdefault(node, _Uses(self.source(name), set(), set()))
            uses.sites.add(site)
            uses.segments.add(self.segment)
        elif type(value) is operator.attrgetter or value is operator.attrgetter:
            current.reads_any_attribute = True
        elif node.is_lasting and hasattr(type(value), "__next__"):
            if not hasattr(type(value), "write"):
                unused = current.summary.branching_lines | current.summary.idle_lines
                self.effects.on_iteration(self.source(name), is_used=current.line not in unused)
        elif _has_call_method(value):
            self.attribute(node, "__call__")
        if current.loose or current.reads_any_attribute:
            self.spread(node, current)

    def spread(self, node: Node, current: Activation) -> None:
        """Takes the frame's loose attributes to be read of this object, and of what it holds."""
        owner = node.value
        task = node, current.loose, current.reads_any_attribute, self.segment, len(node.stored)
        if task in self._spread_so_far:
            return
        self._spread_so_far.add(task)
        parts = [(f"an item of {node.name}", item) for item in held_by(owner)]
        keys = [key for key in current.loose if find_attribute(owner, key) is not ABSENT]
        if current.reads_any_attribute and not isinstance(owner, types.ModuleType):
            keys += [key for key in attributes_of(owner) or () if not key.startswith("_")]
        if not is_container(owner):
            parts += [(f"{node.name}.{key}", self.attribute(node, key)) for key in keys]
        for name, part in parts:
            if inner := self.meet(part, name, node.is_lasting):
                if is_container(part) or is_opaque_state(part):
                    self._read_within(inner, self.source(name), {self.segment})
                self.spread(inner, current)

    def read_in_full(self, node: Node, source: Source, segments: set[int]) -> None:
        _note_contents(node, source, segments)
        waiting = [node]
        while waiting:
            outer = waiting.pop()
            for item in held_by(outer.value):
                if is_container(item) or is_opaque_state(item):
                    inner = self.objects.node(item, f"an item of {outer.name}", outer.is_lasting)
                    if self._read_within(inner, source._replace(name=f"`{inner.name}`"), segments):
                        waiting.append(inner)

    def note(self, node: Node, name: str, watch: Callable[..., None], *arguments: Any) -> None:
        """The segment relies on one of the `facts`. `name` is how the line at hand spells it."""
        _, segments = node.facts.setdefault(Fact(watch, arguments), (self.source(name), set()))
        segments.add(self.segment)

    def source(self, name: str) -> Source:
        frame = self.frame
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else user_line()
        return Source(f"`{name}`", line)

    def _read_within(self, inner: Node, source: Source, segments: set[int]) -> bool:
        """Whether that is news."""
        known = self._inner.setdefault(inner, _Uses(source, set(), set())).segments
        is_news = not segments <= known
        known |= segments
        return is_news


def _note_contents(node: Node, source: Source, segments: set[int]) -> None:
    if not isinstance(node.value, tuple):
        node.facts.setdefault(Fact(facts.contents, ()), (source, set()))[1].update(segments)


def _has_call_method(value: Any) -> bool:
    method = None if isinstance(value, type) else find_attribute(value, "__call__")
    return type(method) is types.FunctionType
