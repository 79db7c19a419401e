"""A pass that serves no call: it runs no break, and writes to no state."""

from dataclasses import dataclass
from typing import Any

from moegraph._native import CaptureError
from moegraph.capture.breaks import Returns
from moegraph.capture.errors import Fault, refusal
from moegraph.capture.pytree import Flat, Value
from moegraph.capture.tracing.passes.base import ObservedPass
from moegraph.capture.tracing.passes.real import RealPass
from moegraph.capture.tracing.recorded_break import Retention
from moegraph.capture.tracing.streams import StreamRules
from moegraph.capture.tracing.tracer import Tracer


@dataclass
class WarmBreak:
    """What the warm-up learnt of a break."""

    line: str
    returns: Returns
    results: list[Value]  # on the meta device
    retention: Retention
    objects: list[Any]  # the break itself, and its arguments other than tensors


class DryPass(ObservedPass):
    tracer: Tracer

    def __init__(self, warm_up: RealPass, count: int, breaks: list[WarmBreak]) -> None:
        super().__init__(warm_up.call, count, warm_up.live_rows)
        self.warm_up = warm_up
        self.observer.journal.give_up()
        self.streams = StreamRules(self.call.backend.device)
        self._breaks_to_come = iter(breaks)

    def run_traced(self) -> Flat:
        with self.streams.applied(), self.tracer.tracing():
            result, values = self.run_function()
        if missed := next(self._breaks_to_come, None):
            cause = "the step reaches this break on its first run, but not on its second"
            raise _other_path(cause, missed.line)
        self.note_results(result, values)
        return result, values

    def next_break(self, line: str) -> WarmBreak:
        self.streams.end_segment()
        first = next(self._breaks_to_come, None)
        if first is None:
            raise _other_path("the step reaches this break on its second run, but not on its first")
        if first.line != line:
            raise _other_path(f"the step's first run reached the break at {first.line} instead")
        return first


def _other_path(cause: str, line: str | None = None) -> CaptureError:
    return refusal(cause, fault=Fault.FROZEN_STATE, line=line)
