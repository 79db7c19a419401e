"""A pass that serves a call from padded arguments, and can often be taken back."""

import functools
from typing import Any

import torch

from moegraph import _native
from moegraph._native import PaddedRows
from moegraph.capture.breaks import Break, BreakCall, Results
from moegraph.capture.errors import interrupt_behind, refusal, user_line
from moegraph.capture.pytree import Flat, Value, split
from moegraph.capture.tracing.companion import Companion
from moegraph.capture.tracing.observer import ObservedOperators
from moegraph.capture.tracing.padding.watch import StartOver
from moegraph.capture.tracing.passes.base import ObservedPass, static_arguments
from moegraph.capture.tracing.passes.call import Call
from moegraph.capture.tracing.reading.of_breaks import BreakReads


class RealPass(ObservedPass):
    def __init__(self, call: Call, frame: _native.Frame) -> None:
        super().__init__(call, frame.rows, frame.live_rows)
        self.frame = frame
        self.buffers = static_arguments(call, frame)
        self.break_reads = BreakReads(call.definition.fn)
        self.written: set[int] = set()

    def run(self) -> tuple[list[Value], Companion]:
        versions = [tensor._version for tensor in self.arguments]
        try:
            result, values = self.run_observed()
        except (StartOver, Exception) as error:
            if not self._may_be_due_to_padding(error):
                raise
            self.rows.mix(user_line(error))
            return [], Companion(split(None)[0], PaddedRows.LEAKED, undo=self._undo)
        for at, (tensor, version) in enumerate(zip(self.arguments, versions, strict=True)):
            block = self.ledger[tensor]
            if tensor._version != version or block.last_write >= 0 or block.is_exposed:
                self.frame.mark_written(at)
                self.written.add(at)
        verdict = self.rows.verdict
        if verdict == PaddedRows.LEAKED:
            values.clear()
        return values, Companion(result, verdict, self.ledger.footprint, self.written, self._undo)

    def run_observed(self) -> Flat:
        raise NotImplementedError

    def checked(self, values: list[Value], line: str, *, of_break: bool) -> list[Value]:
        check = self.rows.check_result
        return [each._replace(tensor=check(each, line, of_break)) for each in values]

    def before_break(self, call: BreakCall) -> BreakCall:
        """Gives the call with the tensors that it is to receive."""
        call = self.rows.for_break(call)
        self.observer.before_lasting_effect()
        return call

    def run_first_time(self, work: Break) -> Flat:
        def run(frame: _native.Frame) -> Results:
            with ObservedOperators(self.observer):
                values: Any = self.break_reads.follow(
                    work.call.fn, functools.partial(work.run, frame)
                )
            if not self.call.definition.is_bare:
                self.originals = [self.ledger[value.tensor] for value in values]
            return self.checked(values, work.line, of_break=True)

        buffers = self.frame.eager(run)
        self.rows.counts.begin_break([])
        assert work.returns
        return work.returns.structure, list(map(Value, buffers, work.returns.whole))

    def _may_be_due_to_padding(self, error: BaseException) -> bool:
        """Then the exact rows get their turn. A table may be shorter than the bucket, for one."""
        is_unrelated = isinstance(error, _native.CaptureError | torch.OutOfMemoryError)
        if is_unrelated or interrupt_behind(error):
            return False
        if isinstance(error, StartOver):
            return True
        if self.rows.is_in_charge or not self.rows.is_padded:
            return False
        needs_bucket = self.call.is_ahead or self.call.is_forced
        can_start_over = self.observer.journal.is_complete and not needs_bucket
        return can_start_over or bool(self.rows.leaks_at or self.rows.narrowed)

    def _undo(self) -> bool:
        with torch.inference_mode():  # in which any tensor can be written to
            is_undone = self.observer.journal.undo()
        if self.reads and is_undone:
            is_undone = self.reads.effects.undo()
        self.reads = None  # it holds some of what the function had
        # A cache that was filled and then written to would get that write twice.
        is_undone = is_undone and not (self.tracer and self.tracer.keeps_written_tensor())
        if is_undone or self.call.is_ahead:
            return True
        if self.rows.verdict != PaddedRows.LEAKED or self.call.is_forced:
            return False
        raise refusal(
            "padded rows would reach a result or state here, and the call cannot start over "
            "without them, since what it has done so far cannot be taken back",
            "later calls get their exact rows; or take charge of the padding with live_rows()",
            line=self.rows.leaks_at,
        )
