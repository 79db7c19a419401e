"""The pass that follows a warm-up and fills its graph. It executes no operator."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from moegraph import _native
from moegraph.capture.backends.base import Backend
from moegraph.capture.breaks import Break, BreakCall
from moegraph.capture.errors import Fault, refusal
from moegraph.capture.operators import OpCall
from moegraph.capture.pytree import Flat, Value
from moegraph.capture.tracing.companion import Companion
from moegraph.capture.tracing.guard import Guard
from moegraph.capture.tracing.ledger import Kind
from moegraph.capture.tracing.made_objects import are_alike, made_anew
from moegraph.capture.tracing.passes.base import static_arguments
from moegraph.capture.tracing.passes.dry import DryPass
from moegraph.capture.tracing.passes.warm_up import WarmUp
from moegraph.capture.tracing.reading.reads import Reads
from moegraph.capture.tracing.recorded_break import RecordedBreak, Retention
from moegraph.capture.tracing.script import are_identical, first_difference
from moegraph.capture.tracing.streams import StreamRules
from moegraph.capture.tracing.tracer import Tracer


class Recording(DryPass):
    def __init__(self, warm_up: WarmUp, frame: _native.Frame) -> None:
        super().__init__(warm_up, frame.rows, warm_up.breaks)
        self._cannot_replay = warm_up.cannot_replay
        self._frame = frame
        self._guard = Guard()
        self._breaks: list[RecordedBreak] = []
        self._callers_autocast = self._autocast()
        self._written = set(warm_up.written)
        launch = functools.partial(_record, self.call.backend, self.streams)
        self.tracer = Tracer(launch, self.observer, self._guard)
        if not self.call.definition.is_bare:
            self.reads = Reads(self.tracer.read, warm_up.break_reads.found)
        self.receive(static_arguments(self.call, frame))
        self.rows.is_padded = False  # nothing runs, so nothing can leak

    def run(self) -> tuple[list[Value], Companion]:
        try:
            result, values = self.run_traced()
        except BaseException:
            if self.reads:
                self.reads.effects.undo()
            raise
        for at, tensor in enumerate(self.arguments):
            if self.ledger[tensor].last_write >= 0:
                self._frame.mark_written(at)
                self._written.add(at)
        held = [self._hold(value) for value in values]
        state = [weakref.ref(x) for x in self._guard.watched() if self.ledger[x].last_write >= 0]
        self.call.backend.check_after_segment(self._finish)
        return held, Companion(
            result,
            self.warm_up.rows.verdict,
            self.warm_up.ledger.footprint + self.ledger.footprint,
            self._written,
            guard=self._guard,
            after_replay=self._chain_retention_checks(),
            written_state=state,
        )

    def reach_break(self, call: BreakCall) -> Flat:
        first = self.next_break(call.line)
        if self.reads and self.warm_up.break_reads.is_on:
            self._compare_objects(first.objects, call)
        claims = first.retention in (Retention.CALL, Retention.UNKNOWN)
        held = [self._hold(value, claims) for value in call.values]
        lent = {at: held[at] for at, tensor in enumerate(call.tensors) if self.is_ours(tensor)}
        work = Break(call._replace(values=held), first.returns)
        keepers = self.call.definition.keepers
        recorded = RecordedBreak(work, lent, first.retention, self._guard, keepers)
        aliases = [
            (at, tensor)
            for tensor, given in zip(work.tensors, call.tensors, strict=True)
            for at, argument in enumerate(self.arguments)
            if self.ledger[given] is self.ledger[argument]
        ]
        recorded.watch_arguments(aliases, self._written)
        if (autocast := self._autocast()) != self._callers_autocast:
            recorded.run_under_autocast(*autocast)
        self._breaks.append(recorded)
        buffers = self._frame.eager(recorded.run)
        return first.returns.structure, list(map(Value, buffers, first.returns.whole))

    def _compare_objects(self, first: list[Any], call: BreakCall) -> None:
        """`first` have been through a whole run, so they also differ if that has changed them."""
        name = f"an object made for the break at {call.line}"
        if not (both := made_anew(first, call.objects)):
            return
        if are_alike(*both):
            self._guard.watch_call(are_alike, both, name)  # A replay's break may yet change one.
        else:
            self._cannot_replay = self._cannot_replay or name

    def _autocast(self) -> tuple[str, torch.dtype, bool]:
        kind = self.call.backend.device_type
        return kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def _hold(self, value: Value, claim: bool = False) -> Value:
        """What a graph keeps of a result or a break's argument: the memory, not the object.

        Without a `claim`, later operators and other graphs of the pool may reuse that memory.
        """
        tensor = value.tensor
        self.tracer.read(tensor)
        if not claim and self.is_ours(tensor) and self.ledger[tensor].kind is Kind.MADE:
            return value._replace(tensor=self.call.backend.pin(tensor, value.whole))
        return self.lend(value)

    def _chain_retention_checks(self) -> Callable[[], None] | None:
        """Checks each break as soon as it should have let go. Gives the check for the end."""
        for earlier, later in zip(self._breaks, self._breaks[1:], strict=False):
            later.earlier = earlier if earlier.retention is Retention.NONE else None
        last = [each for each in self._breaks[-1:] if each.retention is Retention.NONE]
        last += [each for each in self._breaks if each.retention is Retention.CALL]
        return functools.partial(_check_retention, last) if last else None

    def _finish(self) -> None:
        """Once the recording has stopped, and nothing of ours refers to its tensors."""
        reads, guard = self.reads, self._guard
        cause = self._find_unrepeatable_python(reads) if reads else None
        try:
            self._check_nothing_kept(Kind.MADE, *([Kind.ARGUMENT] if cause else []))
        except _native.CaptureError:
            if reads:
                reads.effects.undo()
            raise
        if reads and cause and not reads.effects.undo():
            raise refusal(
                f"{cause} changes from one run of the step to the next, and cannot be put back",
                "pass it as an argument, or use it in a break",
                Fault.FROZEN_STATE,
                self.line,
            )
        guard.seal(reads)
        if cause := cause or self._cannot_replay:
            guard.spoil(cause)
        for segment, each in enumerate(self._breaks, 1):
            each.watch_afterwards(guard.take_state_of(segment))

    def _find_unrepeatable_python(self, reads: Reads) -> str | None:
        """What would be different in the next run, though a replay repeats this one."""
        reads.objects.let_go(everywhere=True)
        if cause := reads.effects.first_dependence():
            return cause
        may_set_up = not reads.effects.has_iterated
        scripts = self.warm_up.observer.script, self.observer.script
        if entry := first_difference(*scripts, are_identical, lambda _: may_set_up):
            return f"a value at {entry.line}"
        if self.rows.mixes_at and self.warm_up.rows.verdict == _native.PaddedRows.HARMLESS:
            return f"the work at {self.rows.mixes_at}"
        return "the trace function, which a debugger sets," if reads.was_displaced else None

    def _check_nothing_kept(self, *kinds: Kind) -> None:
        self.arguments.clear()
        if self.reads and self.tracer.kept_line(*kinds):
            self.reads.objects.forget_doubtful()  # they may be garbage in a cycle
        if line := self.tracer.kept_line(*kinds):
            raise refusal(
                "the step keeps the tensor made here, and a replay would not renew that reference",
                "copy_() it into a tensor made outside the step, return it, or pass it to the "
                "break as an argument",
                Fault.STALE_ADDRESS,
                line,
            )


def _record(backend: Backend, streams: StreamRules, call: OpCall) -> Any:
    streams.note_operator()
    return backend.record(call)


def _check_retention(breaks: list[RecordedBreak]) -> None:
    for each in breaks:
        each.check_retention()
