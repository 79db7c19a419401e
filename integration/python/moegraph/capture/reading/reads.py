"""Follows the Python of a recording line by line, and notes the state that it reads.

Each line's expressions, from `bytecode`, are looked up in its frame. That runs none of the step's
own code: where a property or a call stands in the way, its frame is followed in its turn.
"""

import functools
import gc
import itertools
import operator
import sys
import types
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from moegraph import _native
from moegraph.capture.errors import user_line
from moegraph.capture.modes import never_compiled
from moegraph.capture.reading import facts, libraries
from moegraph.capture.reading.bytecode import LOOKUP_METHODS, Constant, Path, Step, Use, summary_of
from moegraph.capture.reading.effects import Effects, Store, Touched
from moegraph.capture.reading.objects import Fact, Node, Objects, Source
from moegraph.capture.reading.values import (
    ATOMS,
    UNKNOWN,
    containers_behind,
    has_state,
    held_by,
    imported,
    is_array,
    is_container,
    is_generator,
    is_key,
    is_mutable,
    is_opaque_state,
    item_of,
    layout_of,
    length_of,
    parts_of,
    target_of,
)
from moegraph.capture.state import ABSENT, CONTAINERS, attributes_of, find_attribute, items_of

_EVENTS_A_SWEEP = 8
_TENSOR_FLAGS = ("requires_grad", "_version")
_SEEDERS = {("torch.random", "manual_seed"), ("torch.random", "set_rng_state")}
_WRITERS = {"append", "appendleft", "extend", "insert", "add", "update", "clear"}
_REMOVERS = {"discard", "pop", "popleft", "popitem", "remove"}
_MUTATORS = _WRITERS | _REMOVERS | {"reverse", "rotate", "sort"}
_LOOKUP_HOOKS = ("__getattr__", "__getattribute__")
_MODULE_GETATTR = torch.nn.Module.__getattr__.__code__  # `find_attribute` knows what it reads


class _Uses(NamedTuple):
    source: Source
    sites: set[int]
    segments: set[int]


class _Frame:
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


class Reads:
    """`on_tensor` is told of the tensors that a line takes from state."""

    def __init__(
        self, on_tensor: Callable[[torch.Tensor], object] = id, by_breaks: Touched | None = None
    ) -> None:
        self.objects = Objects()
        self.segment = 0
        self.effects = Effects(by_breaks or {})
        self.was_displaced = False  # by another trace function, so that reads were missed
        self._on_tensor = on_tensor
        self._events = itertools.count()
        self._spread_so_far: set[tuple[Any, ...]] = set()
        self._frames: list[_Frame] = []
        self._inner: dict[Node, _Uses] = {}  # containers within those that were read in full
        self._known_codes: set[int] = set()  # whose closures are known, or made in this call
        self._frame: Any = None  # with these two, of the line at hand
        self._locals: Any = None

    def follow(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            for argument in (*args, *kwargs.values()):
                if not is_container(argument) and not isinstance(argument, torch.Tensor):
                    self._meet(argument, type(argument).__name__.lower(), True)
        return self.follow_within(fn, functools.partial(fn, *args, **kwargs))

    def follow_within(self, fn: Callable[..., Any], run: Callable[[], Any]) -> Any:
        """`run` calls `fn`."""
        with torch._C.DisableTorchFunction():
            self._meet(fn, getattr(fn, "__name__", "self"), True)
        try:
            return _native.follow(self, run)
        finally:
            self._frames.clear()
            for node, (source, _, segments) in self._inner.items():
                is_seen_to = node.is_named or id(node.value) in self.effects.by_breaks
                if node.value is not ABSENT and not is_seen_to:
                    self._note(node, Fact(facts.contents, ()), source, segments)
            self._inner.clear()
            self._spread_so_far.clear()

    def forget(self) -> None:
        self.objects, self.effects = Objects(), Effects({})

    def on_break(self, values: list[Any]) -> None:
        """What a break receives is the break's to read."""
        if self._frames:
            self._hand_over(values, self._frames[-1], self.segment)
        self.segment += 1
        self.effects.on_break()
        # The rest of each line that is under way belongs to the next segment.
        frames = self._frames
        try:
            for depth, current in enumerate(frames, 1):
                self._frames = frames[:depth]
                self._in_frame(
                    current.frame, self._read_from, current.line, current.frame.f_lasti + 1
                )
        finally:
            self._frames = frames

    @never_compiled
    def interest_in(self, code: types.CodeType) -> _native.Interest:
        self._known_codes.update(id(c) for c in code.co_consts if isinstance(c, types.CodeType))
        return libraries.interest_in(code)

    @never_compiled
    def on_call(self, frame: types.FrameType) -> None:
        caller = self._frames[-1] if self._frames else None
        self._frames.append(_Frame(frame))
        self._in_frame(frame, self._enter, caller)

    @never_compiled
    def on_line(self, frame: types.FrameType) -> None:
        current = self._frames[-1]
        last, current.line = current.line, frame.f_lineno
        if frame.f_code is not _MODULE_GETATTR:
            self._in_frame(frame, self._read_lines, last, current.line)

    @never_compiled
    def on_return(self, frame: types.FrameType, value: Any) -> None:
        self._in_frame(frame, self._leave, value)

    def _in_frame(self, frame: types.FrameType, work: Callable[..., None], *args: Any) -> None:
        self._frame, self._locals = frame, frame.f_locals
        try:
            with torch._C.DisableTorchFunction():
                work(*args)
        finally:
            # Before Python 3.13 it is a copy that the frame keeps, and with it dead tensors.
            is_copy = type(self._locals) is dict and frame.f_code.co_flags & 1
            if is_copy and sys.getrefcount(self._locals) <= 3:
                self._locals.clear()
            self._frame = self._locals = None
        if next(self._events) % _EVENTS_A_SWEEP == 0:
            self.objects.let_go()

    def _enter(self, caller: _Frame | None) -> None:
        code = self._frame.f_code
        count = code.co_argcount + code.co_kwonlyargcount
        named = [self._locals.get(name) for name in code.co_varnames[:count]]
        if caller:
            site = self._frame.f_back.f_lasti
            self._hand_over(named, caller, site)
            for name in code.co_varnames[count : count + (code.co_flags & 12).bit_count()]:
                if isinstance(rest := self._locals.get(name), tuple | dict):
                    for value in items_of(rest):
                        caller.handovers[id(value)].add(site)
        # Python itself has looked up a special method, or one of a base class.
        is_method = named and "." in code.co_qualname and has_state(named[0])
        if is_method and find_attribute(named[0], code.co_name) is not ABSENT:
            self._attribute(self.objects.node(named[0], code.co_varnames[0]), code.co_name)
        if is_method and "super" in code.co_names:
            self._spread(self.objects.node(named[0], code.co_varnames[0]), self._frames[-1])
        for name in code.co_consts if "globals" in code.co_names else ():
            if type(name) is str:
                self._read(Path("global", name, (), 0, 0))
        if code.co_freevars not in ((), ("__class__",)) and id(code) not in self._known_codes:
            self._known_codes.add(id(code))
            for fn in gc.get_referrers(code):
                if type(fn) is types.FunctionType:
                    self._meet(fn, code.co_name, False)

    def _hand_over(self, values: list[Any], caller: _Frame, site: int) -> None:
        for value in values:
            if is_container(value):
                caller.handovers[id(value)].add(site)
                self.objects.node(value, "an argument").is_named = True

    def _read_lines(self, last: int, line: int) -> None:
        current = self._frames[-1]
        for offsets, store in current.stores:
            store.has_happened |= current.frame.f_lasti not in offsets
        current.stores = [each for each in current.stores if not each[1].has_happened]
        if last in current.summary.rebinding_lines:
            self._read_from(last, 0)
        self._read_from(line, self._frame.f_lasti)

    def _read_from(self, line: int, offset: int) -> None:
        """A line may be entered halfway, as a `for` is after its first round."""
        current = self._frames[-1]
        for path in current.summary.paths.get(line, ()):
            if path.offset >= offset:
                current.offset = path.offset
                self._read(path)

    def _leave(self, value: Any) -> None:
        code, current = self._frame.f_code, self._frames[-1]
        self._read_lines(current.line, -1)
        if code.co_name in _LOOKUP_HOOKS and code.co_argcount == 2:
            owner, key = (self._locals.get(name) for name in code.co_varnames[:2])
            if type(key) is str and has_state(owner):
                self._attribute(self.objects.node(owner, code.co_varnames[0]), key)
        self._frames.pop()
        for node, (source, sites, segments) in current.uses.items():
            handovers = current.handovers[id(node.value)]
            if node.value is not ABSENT and len(sites) > len(handovers):
                self._read_in_full(node, source, segments)
        is_lookup = code.co_name in _LOOKUP_HOOKS  # the caller's expression has seen to it
        if self._frames and not (is_lookup and self.objects.find(value)):
            self._use(value, f"{code.co_name}()", False, id(code))

    def _read(self, path: Path) -> Any:
        """Notes what the expression depends on. Gives its value, or `UNKNOWN`."""
        last_use = path.use if not path.steps else Use.IDENTITY
        if path.operands:
            self._loosen(path.steps)
        value, name, lasting = self._root(path, last_use)
        for at, step in enumerate(path.steps):
            value = self._look_through(value, name, lasting, id(path))
            if not has_state(value) and not _is_note_on_tensor(value, step):
                self._note_flag(value, step, name)
                self._use(value, name, lasting, id(path))
                keys = [self._value_of(each.key) for each in path.steps[at:]]
                if value is UNKNOWN:
                    self._loosen(path.steps[at:])
                return layout_of(value, keys)
            node = self.objects.node(value, name, lasting)
            node.is_named = True
            use = path.use if at == len(path.steps) - 1 else Use.IDENTITY
            key = self._value_of(step.key)
            value, name = self._step(node, step.kind, key, use, id(path))
            lasting = node.is_lasting and not (is_key(key) and key in node.stored)
            if value is UNKNOWN or type(value) is property:
                self._loosen(path.steps[at + 1 :])
                if step.kind != "attribute" and path.steps[at + 1 :]:  # it may be any of the items
                    self._spread(node, self._frames[-1])
                return UNKNOWN
        value = self._look_through(value, name, lasting, id(path))
        if path.use is Use.LENGTH and isinstance(value, CONTAINERS):
            node = self.objects.node(value, name, lasting)
            self._note(node, Fact(facts.length, ()), self._source(name))
        elif path.use is Use.TRUTH and type(value) in CONTAINERS and value:
            node = self.objects.node(value, name, lasting)
            self._note(node, Fact(facts.truth, ()), self._source(name))
        elif path.use in (Use.WHOLE, Use.LENGTH, Use.TRUTH):
            self._use(value, name, lasting, id(path))
        elif path.use in (Use.IDENTITY, Use.UPDATE):
            met = self._meet(value, name, lasting)
            if met and path.use is Use.UPDATE and is_mutable(value):
                self.effects.on_mutation(met)
        return value

    def _look_through(self, value: Any, name: str, lasting: bool, site: int) -> Any:
        for container in containers_behind(value):
            self._use(container, name, lasting, site)
        return target_of(value)

    def _note_flag(self, value: Any, step: Step, name: str) -> None:
        if (
            isinstance(value, torch.Tensor)
            and isinstance(step.key, Constant)
            and step.key.value in _TENSOR_FLAGS
        ):
            fact = Fact(facts.computed, (step.key[0],))
            self._note(self.objects.node(value, name), fact, self._source(f"{name}.{step.key[0]}"))

    def _value_of(self, expression: Constant | Path) -> Any:
        return expression.value if isinstance(expression, Constant) else self._read(expression)

    def _root(self, path: Path, use: Use) -> tuple[Any, str, bool]:
        name = path.root
        if path.operands:
            values = tuple(map(self._value_of, path.operands))
            value = length_of(values[0]) if path.scope == "len" else values
            return (value if is_key(value) else UNKNOWN), name, False
        if path.scope == "module":
            return imported(name, self._frame.f_globals), name, True
        if path.scope == "global":
            table = self.objects.node(self._frame.f_globals, "", True)
            value = table.value.get(name, ABSENT)
            self._rely(table, facts.item, name, value, use, name)
            return value, name, name not in table.stored
        value = self._locals.get(name, ABSENT)
        lasting = False
        if path.scope == "cell" and name in self._frame.f_code.co_freevars:
            for cell in self.objects.cells(name, value, use is Use.STORE):
                self._rely(cell, facts.member, "cell_contents", value, use, name)
                lasting |= cell.is_lasting and not cell.stored
        return value, name, lasting

    def _step(self, node: Node, kind: str, key: Any, use: Use, site: int) -> tuple[Any, str]:
        owner = node.value
        if is_generator(owner):
            self.effects.on_draw(owner, self._source("").line)
        if kind in LOOKUP_METHODS and not isinstance(owner, dict):
            self._step(node, "attribute", kind, Use.IDENTITY, site)
            return UNKNOWN, node.name
        if kind == "setdefault":
            self.effects.on_mutation(node)
        if kind == "attribute" and type(key) is str:
            name = f"{node.name}.{key}"
            value = self._attribute(node, key, use)
            if isinstance(value, types.MethodDescriptorType | types.GetSetDescriptorType):
                if key in _MUTATORS and isinstance(owner, CONTAINERS):
                    self.effects.on_mutation(node)
                if key not in _WRITERS:
                    self._use(owner, node.name, node.is_lasting, site)
                return UNKNOWN, name
            if value is ABSENT and isinstance(owner, dict):  # as with `__getattr__ = dict.get`
                self._use(owner, node.name, node.is_lasting, site)
            if type(owner).__module__.startswith("torch.backends") and not callable(value):
                self._note(node, Fact(facts.computed, (key,)), self._source(name))
            return (UNKNOWN if value is ABSENT else value), name
        if is_array(owner) and use in (Use.STORE, Use.UPDATE):
            self.effects.on_mutation(node)
        elif is_array(owner) and kind == "item" and is_key(key):
            name = f"{node.name}[{key!r}]"
            self._note(node, Fact(facts.element, (key,)), self._source(name))
            return UNKNOWN, name
        if kind == "attribute":
            self._frames[-1].reads_any_attribute = True
        elif is_key(key) and is_container(owner):
            name = f"{node.name}[{key!r}]"
            if kind == "contains" and isinstance(owner, dict | set):
                self._note(node, Fact(facts.presence, (key,)), self._source(name))
                return UNKNOWN, name
            if kind != "contains" and (value := item_of(owner, key)) is not UNKNOWN:
                if not isinstance(owner, tuple):
                    self._rely(node, facts.item, key, value, use, name)
                return (UNKNOWN if value is ABSENT else value), name
        if use in (Use.STORE, Use.UPDATE) and isinstance(owner, CONTAINERS):
            self.effects.on_mutation(node)
        if use is not Use.STORE:
            self._use(owner, node.name, node.is_lasting, site)
        return UNKNOWN, node.name

    def _attribute(self, node: Node, key: str, use: Use = Use.IDENTITY) -> Any:
        owner = node.value
        if key in ("__dict__", "__class__"):
            return type(owner) if key == "__class__" else attributes_of(owner) or ABSENT
        value = find_attribute(owner, key)
        if type(value).__name__ == "_tuplegetter":
            return getattr(owner, key)
        if not isinstance(owner, torch.Stream | torch.Event):  # a recording patches their classes
            self._rely(node, facts.attribute, key, value, use, f"{node.name}.{key}")
        if type(value) is types.FunctionType:
            self._meet(value, key, node.is_lasting and key not in node.stored)
        return value

    def _rely(self, node: Node, watch: Any, key: Any, value: Any, use: Use, name: str) -> None:
        current = self._frames[-1]
        if use is Use.STORE or (use is Use.UPDATE and type(value) in ATOMS):
            store = self.effects.on_store(node, Fact(watch, (key,)), value, self._source(name))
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
            self._note(node, Fact(facts.not_none, (watch, key)), self._source(name))
        else:
            self._note(node, Fact(watch, (key,)), self._source(name))

    def _meet(self, value: Any, name: str, lasting: bool) -> Node | None:
        """Makes a node if it has state, and looks through what only wraps a function."""
        if isinstance(value, torch.Tensor) and lasting:
            self._on_tensor(value)
        if not has_state(value):
            return None
        is_new = self.objects.find(value) is None
        node = self.objects.node(value, name, lasting)
        if is_new and type(value) is types.FunctionType:
            self._known_codes.add(id(value.__code__))
            for key in ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(value, key) is not None:
                    self._note(node, Fact(facts.member, (key,)), self._source(name))
        for part in parts_of(value) if is_new else ():
            self._meet(part, name, lasting)
        if is_new and type(value) is functools.partial:
            keywords = self.objects.node(value.keywords, f"{name}.keywords", lasting)
            self._note(keywords, Fact(facts.contents, ()), self._source(keywords.name))
        return node

    def _use(self, value: Any, name: str, lasting: bool, site: int) -> None:
        """Anything may be done with it."""
        if type(value) in (types.BuiltinMethodType, types.MethodType):
            if is_generator(value.__self__):
                self.effects.on_draw(value.__self__, self._source("").line)
            elif type(value) is types.BuiltinMethodType and value.__name__ not in _WRITERS:
                value = value.__self__
        elif type(value) is types.FunctionType and (value.__module__, value.__name__) in _SEEDERS:
            self.effects.on_draw(torch.default_generator, self._source("").line)
        if not (node := self._meet(value, name, lasting)):
            return
        current = self._frames[-1]
        if current.line in current.summary.mutating_lines:
            self.effects.on_any_change(node, self._source(name))
        if type(value) is functools._lru_cache_wrapper:
            self._note(node, Fact(facts.memo, ()), self._source(name))
        if is_container(value) or is_opaque_state(value):
            uses = current.uses.setdefault(node, _Uses(self._source(name), set(), set()))
            uses.sites.add(site)
            uses.segments.add(self.segment)
        elif type(value) is operator.attrgetter or value is operator.attrgetter:
            current.reads_any_attribute = True
        elif node.is_lasting and hasattr(type(value), "__next__"):
            if not hasattr(type(value), "write"):
                is_used = (
                    current.line not in current.summary.branching_lines | current.summary.idle_lines
                )
                self.effects.on_iteration(self._source(name), is_used=is_used)
        elif _has_call_method(value):
            self._attribute(node, "__call__")
        if current.loose or current.reads_any_attribute:
            self._spread(node, current)

    def _loosen(self, steps: tuple[Step, ...]) -> None:
        current = self._frames[-1]
        for kind, key in steps:
            if isinstance(key, Path):
                self._read(key)
            if kind == "attribute" and isinstance(key, Constant):
                current.loose = current.loose | {key.value}
            elif kind == "attribute":
                current.reads_any_attribute = True

    def _spread(self, node: Node, current: _Frame) -> None:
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
            parts += [(f"{node.name}.{key}", self._attribute(node, key)) for key in keys]
        for name, part in parts:
            if inner := self._meet(part, name, node.is_lasting):
                if is_container(part) or is_opaque_state(part):
                    self._read_within(inner, self._source(name), {self.segment})
                self._spread(inner, current)

    def _read_in_full(self, node: Node, source: Source, segments: set[int]) -> None:
        self._note(node, Fact(facts.contents, ()), source, segments)
        waiting = [node]
        while waiting:
            outer = waiting.pop()
            for item in held_by(outer.value):
                if is_container(item) or is_opaque_state(item):
                    inner = self.objects.node(item, f"an item of {outer.name}", outer.is_lasting)
                    if self._read_within(inner, source._replace(name=f"`{inner.name}`"), segments):
                        waiting.append(inner)

    def _read_within(self, inner: Node, source: Source, segments: set[int]) -> bool:
        """Whether that is news."""
        known = self._inner.setdefault(inner, _Uses(source, set(), set())).segments
        is_news = not segments <= known
        known |= segments
        return is_news

    def _note(
        self, node: Node, fact: Fact, source: Source, segments: set[int] | None = None
    ) -> None:
        if fact.watch is not facts.contents or not isinstance(node.value, tuple):
            node.facts.setdefault(fact, (source, set()))[1].update(segments or [self.segment])

    def _source(self, name: str) -> Source:
        frame = self._frame
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else user_line()
        return Source(f"`{name}`", line)


def _has_call_method(value: Any) -> bool:
    method = None if isinstance(value, type) else find_attribute(value, "__call__")
    return type(method) is types.FunctionType


def _is_note_on_tensor(value: Any, step: Step) -> bool:
    """Engines hang settings on their weights."""
    if not (isinstance(value, torch.Tensor) and step.kind == "attribute"):
        return False
    return isinstance(step.key, Constant) and not hasattr(type(value), str(step.key.value))
