"""Follows the Python of a recording line by line, and notes the state that it reads.

Each line's expressions, from `bytecode`, are looked up in its frame. That runs none of the step's
own code: where a property or a call stands in the way, its frame is followed in its turn.
"""

import gc
import itertools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from moegraph import _native
from moegraph.capture.modes import never_compiled
from moegraph.capture.operators import Args
from moegraph.capture.tracing.reading import libraries
from moegraph.capture.tracing.reading.bytecode import Path
from moegraph.capture.tracing.reading.effects import Touched
from moegraph.capture.tracing.reading.expressions import Expressions
from moegraph.capture.tracing.reading.notes import Activation, Notes
from moegraph.capture.tracing.reading.values import has_state, is_container
from moegraph.capture.tracing.state import ABSENT, find_attribute, items_of

_EVENTS_A_SWEEP = 8
_LOOKUP_HOOKS = ("__getattr__", "__getattribute__")
_MODULE_GETATTR = torch.nn.Module.__getattr__.__code__  # `find_attribute` knows what it reads


class Reads:
    def __init__(
        self, on_tensor: Callable[[torch.Tensor], object] = id, by_breaks: Touched | None = None
    ) -> None:
        self.was_displaced = False  # by another trace function, so that reads were missed
        self._notes = Notes(on_tensor, by_breaks or {})
        self._expressions = Expressions(self._notes)
        self._events = itertools.count()
        self.objects, self.effects = self._notes.objects, self._notes.effects

    def follow(self, fn: Callable[..., Any], run: Callable[[], Any], arguments: Args = ()) -> Any:
        """`run` calls `fn`. Those of its `arguments` that are objects count as state."""
        with torch._C.DisableTorchFunction():
            for argument in arguments:
                if not is_container(argument) and not isinstance(argument, torch.Tensor):
                    self._notes.meet(argument, type(argument).__name__.lower(), True)
            self._notes.meet(fn, getattr(fn, "__name__", "self"), True)
        try:
            return _native.follow(self, run)
        finally:
            self._notes.finish()

    def on_break(self, values: list[Any]) -> None:
        """What a break receives is the break's to read."""
        if self._notes.frames:
            self._hand_over(values, self._notes.frames[-1], self._notes.segment)
        self._notes.segment += 1
        self.effects.on_break()
        # The rest of each line that is under way belongs to the next segment.
        frames = self._notes.frames
        try:
            for depth, current in enumerate(frames, 1):
                self._notes.frames = frames[:depth]
                frame = current.frame
                self._in_frame(frame, self._read_from, current.line, frame.f_lasti + 1)
        finally:
            self._notes.frames = frames

    @never_compiled
    def interest_in(self, frame: types.FrameType) -> _native.Interest:
        inner = (each for each in frame.f_code.co_consts if isinstance(each, types.CodeType))
        self._notes.known_codes.update(map(id, inner))
        return libraries.interest_in(frame)

    @never_compiled
    def on_call(self, frame: types.FrameType) -> None:
        caller = self._notes.frames[-1] if self._notes.frames else None
        self._notes.frames.append(Activation(frame))
        self._in_frame(frame, self._enter, caller)

    @never_compiled
    def on_line(self, frame: types.FrameType) -> None:
        current = self._notes.frames[-1]
        last, current.line = current.line, frame.f_lineno
        if frame.f_code is not _MODULE_GETATTR:
            self._in_frame(frame, self._read_lines, last, current.line)

    @never_compiled
    def on_return(self, frame: types.FrameType, value: Any) -> None:
        self._in_frame(frame, self._leave, value)

    def _in_frame(self, frame: types.FrameType, work: Callable[..., None], *args: Any) -> None:
        self._notes.frame, self._expressions.locals = frame, frame.f_locals
        try:
            with torch._C.DisableTorchFunction():
                work(*args)
        finally:
            # Before Python 3.13 it is a copy that the frame keeps, and with it dead tensors.
            is_copy = type(self._expressions.locals) is dict and frame.f_code.co_flags & 1
            if is_copy and sys.getrefcount(self._expressions.locals) <= 3:
                self._expressions.locals.clear()
            self._notes.frame = self._expressions.locals = None
        if next(self._events) % _EVENTS_A_SWEEP == 0:
            self.objects.let_go()

    def _enter(self, caller: Activation | None) -> None:
        code = self._notes.frame.f_code
        count = code.co_argcount + code.co_kwonlyargcount
        named = [self._expressions.locals.get(name) for name in code.co_varnames[:count]]
        if caller:
            site = self._notes.frame.f_back.f_lasti
            self._hand_over(named, caller, site)
            for name in code.co_varnames[count : count + (code.co_flags & 12).bit_count()]:
                if isinstance(rest := self._expressions.locals.get(name), tuple | dict):
                    for value in items_of(rest):
                        caller.handovers[id(value)].add(site)
        # Python itself has looked up a special method, or one of a base class.
        is_method = named and "." in code.co_qualname and has_state(named[0])
        if is_method and find_attribute(named[0], code.co_name) is not ABSENT:
            self._notes.attribute(self.objects.node(named[0], code.co_varnames[0]), code.co_name)
        if is_method and "super" in code.co_names:
            instance = self.objects.node(named[0], code.co_varnames[0])
            self._notes.spread(instance, self._notes.frames[-1])
        for name in code.co_consts if "globals" in code.co_names else ():
            if type(name) is str:
                self._expressions.read(Path("global", name, (), 0, 0))
        if code.co_freevars not in ((), ("__class__",)) and id(code) not in self._notes.known_codes:
            self._notes.known_codes.add(id(code))
            for fn in gc.get_referrers(code):
                if type(fn) is types.FunctionType:
                    self._notes.meet(fn, code.co_name, False)

    def _hand_over(self, values: list[Any], caller: Activation, site: int) -> None:
        for value in values:
            if is_container(value):
                caller.handovers[id(value)].add(site)
                self.objects.node(value, "an argument").is_named = True

    def _read_lines(self, last: int, line: int) -> None:
        current = self._notes.frames[-1]
        for offsets, store in current.stores:
            store.has_happened |= current.frame.f_lasti not in offsets
        current.stores = [each for each in current.stores if not each[1].has_happened]
        if last in current.summary.rebinding_lines:
            self._read_from(last, 0)
        self._read_from(line, self._notes.frame.f_lasti)

    def _read_from(self, line: int, offset: int) -> None:
        """A line may be entered halfway, as a `for` is after its first round."""
        current = self._notes.frames[-1]
        for path in current.summary.paths.get(line, ()):
            if path.offset >= offset:
                current.offset = path.offset
                self._expressions.read(path)

    def _leave(self, value: Any) -> None:
        code, current = self._notes.frame.f_code, self._notes.frames[-1]
        self._read_lines(current.line, -1)
        if code.co_name in _LOOKUP_HOOKS and code.co_argcount == 2:
            owner, key = (self._expressions.locals.get(name) for name in code.co_varnames[:2])
            if type(key) is str and has_state(owner):
                self._notes.attribute(self.objects.node(owner, code.co_varnames[0]), key)
        self._notes.frames.pop()
        for node, (source, sites, segments) in current.uses.items():
            handovers = current.handovers[id(node.value)]
            if node.value is not ABSENT and len(sites) > len(handovers):
                self._notes.read_in_full(node, source, segments)
        is_lookup = code.co_name in _LOOKUP_HOOKS  # the caller's expression has seen to it
        if self._notes.frames and not (is_lookup and self.objects.find(value)):
            self._notes.use(value, f"{code.co_name}()", False, id(code))
