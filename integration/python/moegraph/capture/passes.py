"""Runs a step's function for the manager: eagerly, as the warm-up, or to record it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from moegraph import _native
from moegraph.capture.backend import Backend
from moegraph.capture.breaks import Break, Returns
from moegraph.capture.errors import Fault, definition_line, refusal, user_line
from moegraph.capture.guard import Guard
from moegraph.capture.loans import Loan
from moegraph.capture.operators import Args, Kwargs, Operator, storage_id
from moegraph.capture.rules import reshaped
from moegraph.capture.scope import scope
from moegraph.capture.streams import StreamRules
from moegraph.capture.structure import Structure, Value, alias, join, split
from moegraph.capture.tracer import Tracer


class Companion(NamedTuple):
    """What the manager keeps with a graph."""

    result: Structure
    guard: Guard | None

    def is_stale(self) -> bool:
        return self.guard is not None and not self.guard.holds()


class WarmBreak(NamedTuple):
    """What the warm-up learnt of a break, which the recording does not run."""

    line: str
    returns: Returns
    keeps_arguments: bool  # for a later break, say: then the pool must not reuse their memory


class Call(NamedTuple):
    """One call of a step. Unless it replays, the manager asks it for each pass."""

    fn: Callable[..., Any]
    backend: Backend
    arguments: Structure
    values: list[Value]
    warm_breaks: list[WarmBreak]

    def run_pass(self, frame: _native.Frame) -> tuple[list[Value], Companion]:
        try:
            return Pass(self, frame).run()
        except Exception as error:
            if frame.kind != _native.Pass.RECORD or isinstance(error, _native.CaptureError):
                raise
            cause = f"this ran in the warm-up, but recording it raised {error!r}"
            raise refusal(cause, line=user_line(error)) from error


class Pass:
    def __init__(self, call: Call, frame: _native.Frame) -> None:
        self._call = call
        self._frame = frame
        self._recording = frame.kind == _native.Pass.RECORD
        self._guard = Guard() if self._recording else None
        self._streams = StreamRules(call.backend.device) if self._recording else None
        self._breaks_passed = 0
        self._last_break: Break | None = None
        self._tracer: Tracer | None = None
        if frame.kind != _native.Pass.EAGER:
            launch = call.backend.warm_up
            if self._streams:
                launch = functools.partial(_record, call.backend, self._streams)
            self._tracer = Tracer(call.backend.device, launch, self._guard)

        self.live_rows = self._hand_over(frame.live_rows, True)
        self._arguments: list[torch.Tensor] = []
        self._staged: list[tuple[int, torch.Tensor]] = []
        for at, (given, tensor) in enumerate(zip(call.values, frame.arguments, strict=True)):
            if tensor is not given.tensor:
                has_rows = not given.whole and tensor.dim() > 0
                tensor = self._hand_over(tensor[: frame.rows] if has_rows else tensor, given.whole)
                self._staged.append((at, tensor))
            self._arguments.append(tensor)

    def run(self) -> tuple[list[Value], Companion]:
        fn, tracer, guard = self._call.fn, self._tracer, self._guard
        versions = [tensor._version for _, tensor in self._staged]
        args, kwargs = join(self._call.arguments, self._arguments)
        with ExitStack() as stack:
            stack.callback(setattr, scope, "in_segment", scope.in_segment)
            scope.in_segment = self
            stack.enter_context(_fixed_in_place(fn, [tensor for _, tensor in self._staged]))
            if self._streams:
                stack.enter_context(self._streams.applied())
            if guard:
                stack.enter_context(guard.watching_modules(fn))
            stack.enter_context(tracer.tracing() if tracer else self._call.backend.eager_pass())
            returned = fn(*args, **kwargs)
        scope.last_line = definition_line(fn)
        if self._recording and (missed := self._call.warm_breaks[self._breaks_passed :]):
            cause = "the step reaches this break on its first run, but not on its second"
            raise _other_path(cause, missed[0].line)

        for (at, tensor), version in zip(self._staged, versions, strict=True):
            if tensor._version != version or (tracer and storage_id(tensor) in tracer.written):
                self._frame.mark_written(at)
        values: list[Value] = []
        result = split(returned, values)
        if tracer and guard:
            values = [value._replace(tensor=self._hold(value.tensor)) for value in values]
            self._call.backend.check_after_segment(lambda: _check_recording(tracer, guard))
        return values, Companion(result, guard)

    def run_break(self, fn: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        with self._tracer.suspended() if self._tracer else nullcontext():
            if self._streams:
                self._streams.end_segment()
            values: list[Value] = []
            arguments = split((args, kwargs), values, copy=False)
            if self._recording:
                first = self._next_warm_break()
                work = self._make_break(fn, arguments, values, first.keeps_arguments)
                work.returns = first.returns
                if not first.keeps_arguments:
                    work.unclaimed = [at for at, v in enumerate(values) if self._has_made(v.tensor)]
                work.earlier, self._last_break = self._last_break, work
                buffers = self._frame.eager(work.run)
            else:
                loan = Loan([value.tensor for value in values])
                work = self._make_break(fn, arguments, values, True)
                buffers = self._frame.eager(work.run)
                line, returns = work.line, work.returns
                assert returns is not None
                del work
                first = WarmBreak(line, returns, loan.is_outstanding())
                self._call.warm_breaks.append(first)
            results = zip(buffers, first.returns.whole, strict=True)
            return join(first.returns.structure, [self._hand_over(*r, made=True) for r in results])

    def _make_break(
        self, fn: Callable[..., Any], arguments: Structure, values: list[Value], claim: bool
    ) -> Break:
        tensors = [self._hold(value.tensor, value.whole, claim) for value in values]
        staged = self._staged + [
            (at, tensor)
            for tensor in tensors
            for at, argument in self._staged
            if storage_id(tensor) == storage_id(argument)
        ]
        return Break(fn, user_line(), arguments, tensors, staged, self._guard)

    def _next_warm_break(self) -> WarmBreak:
        if self._breaks_passed == len(self._call.warm_breaks):
            raise _other_path("the step reaches this break on its second run, but not on its first")
        first = self._call.warm_breaks[self._breaks_passed]
        if first.line != user_line():
            raise _other_path(f"the step's first run reached the break at {first.line} instead")
        self._breaks_passed += 1
        return first

    def _hand_over(self, buffer: torch.Tensor, whole: bool, made: bool = False) -> torch.Tensor:
        """Gives the function an object of its own for a static buffer, to follow in this pass."""
        tensor = alias(buffer, whole)
        if self._tracer:
            self._tracer.adopt(tensor, made=made)
        return tensor

    def _has_made(self, tensor: torch.Tensor) -> bool:
        return self._tracer is not None and self._tracer.has_made(tensor)

    def _hold(self, tensor: torch.Tensor, whole: bool = False, claim: bool = False) -> torch.Tensor:
        """What a graph keeps of a result or a break's argument: the memory, not the object.

        Without a `claim`, later operators and other graphs of the pool may reuse that memory.
        """
        if self._tracer is None:
            return tensor
        self._tracer.read(tensor)
        if not claim and self._has_made(tensor):
            return self._call.backend.pin(tensor, whole)
        return alias(tensor, whole)


def _other_path(cause: str, line: str | None = None) -> _native.CaptureError:
    return refusal(cause, fault=Fault.FROZEN_STATE, line=line)


def _record(
    backend: Backend, streams: StreamRules, op: Operator, args: Args, kwargs: Kwargs
) -> Any:
    streams.note_operator()
    return backend.record(op, args, kwargs)


@contextmanager
def _fixed_in_place(fn: Callable[..., Any], arguments: list[torch.Tensor]) -> Iterator[None]:
    before = _native.places(arguments)
    try:
        yield
    finally:
        if _native.places(arguments) != before:
            raise reshaped("the step", "argument", definition_line(fn))


def _check_recording(tracer: Tracer, guard: Guard) -> None:
    tracer.check_nothing_kept()
    guard.seal()
