"""A break as a graph keeps it, with the checks that each replay makes around it."""

import enum
import functools
from collections.abc import Callable

import torch

from moegraph._native import Frame
from moegraph.capture.breaks import Break, Results
from moegraph.capture.errors import Fault, refusal
from moegraph.capture.pytree import Value, alias
from moegraph.capture.tracing.guard import Guard
from moegraph.capture.tracing.reading.objects import Source
from moegraph.capture.tracing.retained_tensors import RetainedTensors
from moegraph.capture.tracing.state import State


class Retention(enum.Enum):
    """How long a break holds on to the graph's tensors that it receives."""

    NONE = enum.auto()
    CALL = enum.auto()  # for a later break, say: then the pool must not reuse their memory
    BEYOND = enum.auto()  # so it gets copies
    UNKNOWN = enum.auto()  # as for CALL, but a collective's thread lets go when it pleases


class RecordedBreak:
    def __init__(
        self,
        work: Break,
        lent: dict[int, Value],
        retention: Retention,
        guard: Guard,
        keepers: set[str],
    ) -> None:
        """`lent` are the graph's among its tensors. If caught keeping one, it joins `keepers`."""
        self.retention = retention
        self.earlier: RecordedBreak | None = None  # which must have let go when this one begins
        self._work = work
        self._guard = guard
        self._keepers = keepers
        self._arguments: list[tuple[int, torch.Tensor, int]] = []
        self._written: set[int] = set()
        self.retained = RetainedTensors([value.tensor for value in lent.values()])
        self._is_settled = False  # the references are counted, and no traceback has come since
        self._run: Callable[[Frame], Results] = work.run_unchecked
        self._afterwards = State()
        if retention is Retention.BEYOND:
            self._run = functools.partial(_run_on_copies, work, lent)

    def run_under_autocast(self, device_type: str, dtype: torch.dtype, enabled: bool) -> None:
        """The one that the segment's Python has put around the break."""
        run = self._run

        def run_autocast(frame: Frame) -> Results:
            with torch.autocast(device_type, dtype, enabled):
                return run(frame)

        self._run = run_autocast

    def watch_arguments(self, aliases: list[tuple[int, torch.Tensor]], written: set[int]) -> None:
        """`aliases` are of the step's arguments, by place. A write adds that to `written`."""
        self._arguments = [(at, tensor, tensor._version) for at, tensor in aliases]
        self._written = written

    def watch_afterwards(self, next_segment: State) -> None:
        """With what that has read, it must leave its own tensors in their places."""
        for tensor in self._work.tensors:
            next_segment.watch_tensor(tensor, Source("its argument", self._work.line))
        next_segment.seal()
        self._afterwards = next_segment

    def run(self, frame: Frame) -> Results:
        if self.earlier and self.earlier.retained.counts.first_change():
            self.earlier.check_retention()
        if not self._is_settled:
            self.retained.begin()
        try:
            results = self._run(frame)
            if source := self._afterwards.first_change():
                raise refusal(
                    f"a break replaced {source.name}, which is read here, and the graph would "
                    "read the old one",
                    "let the break return it, or update a tensor in place",
                    Fault.STALE_ADDRESS,
                    source.line,
                )
        except BaseException:
            self._is_settled = False
            if not self._work.is_in_place():
                self._guard.spoil("the shape of a break's argument")
                self._work.check_places()
            raise
        self._is_settled = True
        for at, tensor, version in self._arguments:
            if tensor._version != version:
                frame.mark_written(at)
                self._written.add(at)
        return results

    def check_retention(self) -> None:
        if self.retained.is_outstanding():
            self._keepers.add(self._work.line)
            self._guard.spoil("what a break keeps")
            raise refusal(
                "the break keeps a tensor that it receives, but did not when it was captured, so "
                "the graph has reused that memory",
                "keep a clone(); from the next call on it gets copies",
                Fault.STALE_ADDRESS,
                self._work.line,
            )


def _run_on_copies(work: Break, lent: dict[int, Value], frame: Frame) -> Results:
    copies = {at: alias(value.tensor.clone(), value.whole) for at, value in lent.items()}
    versions = [copy._version for copy in copies.values()]
    values = [Value(copies.get(at, v.tensor), v.whole) for at, v in enumerate(work.call.values)]
    results = Break(work.call._replace(values=values), work.returns).run(frame)
    for (at, copy), version in zip(copies.items(), versions, strict=True):
        if copy._version != version:
            lent[at].tensor.copy_(copy)
    return results
