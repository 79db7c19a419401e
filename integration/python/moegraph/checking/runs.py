"""Runs a series of calls from the first state, eagerly or replayed, and keeps what they gave."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from moegraph.capture.operators import is_plain, storage_id
from moegraph.capture.pytree import Structure, alias, has_rows, join, split
from moegraph.checking.frame import Choice, EagerFrame
from moegraph.checking.snapshot import Snapshot
from moegraph.checking.subject import Batch, Filling, Subject
from moegraph.checking.watcher import Event, Watcher

_ARGUMENT = "the argument "


class Seen(NamedTuple):
    """A copy of a tensor that a call left behind."""

    tensor: torch.Tensor
    role: Literal["rows", "whole", "state"]
    storage: int
    is_fresh: bool = False  # state that began as `torch.empty`, and may be unwritten in part
    is_scattered: bool = False
    is_scratch: bool = False
    row_axes: tuple[int, ...] = ()  # along which a write took just the bucket's rows


@dataclass
class Outcome:
    batch: Batch
    result: Structure
    tensors: dict[str, Seen]
    events: list[Event] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    keeper: Event | None = None  # a break that holds on to memory of the graph
    has_misfit: bool = False
    drew_on_host: bool = False
    generators: torch.Tensor = field(default_factory=torch.Tensor)  # their states afterwards


@dataclass
class Run:
    """It stops at the first call that raises."""

    outcomes: list[Outcome] = field(default_factory=list)
    error: Exception | None = None
    allocations: list[str] = field(default_factory=list)
    precision: float = 0
    invalidations: int = 0

    @property
    def batches(self) -> list[Batch]:
        return [outcome.batch for outcome in self.outcomes]


class Runner:
    def __init__(self, subject: Subject, snapshot: Snapshot) -> None:
        self.subject = subject
        self.snapshot = snapshot

    def eager(
        self,
        batches: Sequence[Batch],
        filling: Filling = "pad values",
        *,
        poisoned: frozenset[str] = frozenset(),
        padded: bool = True,
        detailed: bool = False,
    ) -> Run:
        watcher = Watcher(self.snapshot, self.subject.device, poisoned, detailed)

        def call(batch: Batch, tensors: list[torch.Tensor]) -> Outcome:
            rows = batch.bucket if padded else batch.live
            frame = EagerFrame(batch.live, rows, self.subject.device, watcher)
            watcher.begin_call(batch, [*tensors, frame.live_rows])
            args, kwargs = join(self.subject.structure, tensors)
            randomness = self.snapshot.host_randomness()
            with watcher:
                returned = frame.run_segments(self.subject.fn, args, kwargs)
            outcome = self._observe(batch, returned, tensors, watcher)
            outcome.events, outcome.choices = watcher.events, frame.choices
            outcome.keeper, outcome.has_misfit = self._keeper(outcome, frame), frame.has_misfit
            outcome.drew_on_host = randomness != self.snapshot.host_randomness()
            outcome.generators = self.snapshot.torch_randomness()
            return outcome

        run = self._series(batches, call, filling, padded)
        run.allocations, run.precision = list(watcher.allocations), watcher.flow.precision
        return run

    def replayed(self, batches: Sequence[Batch]) -> Run:
        step = self.subject.new_step()

        def call(batch: Batch, tensors: list[torch.Tensor]) -> Outcome:
            args, kwargs = join(self.subject.structure, tensors)
            if self.subject.rows:
                returned = step.in_bucket(batch.bucket, *args, **kwargs)
            else:
                returned = step(*args, **kwargs)
            return self._observe(batch, returned, tensors, None)

        run = self._series(batches, call, "pad values", padded=False)
        run.invalidations = step.stats()["invalidations"]
        step.reset()
        return run

    def _keeper(self, outcome: Outcome, frame: EagerFrame) -> Event | None:
        kept = {
            seen.storage
            for name, seen in outcome.tensors.items()
            if seen.role == "state" and not name.startswith(_ARGUMENT)
            if self.snapshot.name_of(seen.storage) is None
        }
        return next((event for tensor, event in frame.lent if storage_id(tensor) in kept), None)

    def _series(
        self,
        batches: Sequence[Batch],
        call: Callable[[Batch, list[torch.Tensor]], Outcome],
        filling: Filling,
        padded: bool,
    ) -> Run:
        self.snapshot.restore()
        run = Run()
        # What is passed whole may be state, which one call hands to the next.
        kept = {
            at: alias(value.tensor.detach().clone(), value.whole)
            for at, value in enumerate(self.subject.examples)
            if not has_rows(value)
        }
        for batch in batches:
            rows = batch.bucket if padded else batch.live
            tensors = [
                kept[at] if at in kept else self.subject.rows_of(at, batch, filling)[:rows]
                for at in range(len(self.subject.examples))
            ]
            try:
                run.outcomes.append(call(batch, tensors))
            except Exception as error:
                run.error = error
                break
        return run

    def _observe(
        self, batch: Batch, returned: Any, arguments: list[torch.Tensor], watcher: Watcher | None
    ) -> Outcome:
        structure, results = split(returned)
        outcome = Outcome(batch, structure, {})

        def keep(name: str, tensor: torch.Tensor, role: Literal["rows", "whole", "state"]) -> None:
            if not is_plain(tensor):
                return
            copy = (tensor[: batch.live] if role == "rows" else tensor).detach().clone()
            seen, storage = Seen(copy, role, storage_id(tensor)), tensor.untyped_storage()
            if watcher and role == "state":
                seen = seen._replace(
                    is_fresh=storage in watcher.flow.fresh,
                    is_scattered=storage in watcher.flow.scattered,
                    is_scratch=seen.storage in watcher.flow.scratch,
                    row_axes=watcher.flow.row_axes(tensor),
                )
            outcome.tensors[name] = seen

        for at, value in enumerate(results):
            name = f"result {at}" if len(results) > 1 else "the result"
            # A step has cut its results already, and they bear no mark.
            keep(name, value.tensor, "rows" if watcher and has_rows(value) else "whole")
        subject = self.subject
        for name, example, tensor in zip(subject.names, subject.examples, arguments, strict=True):
            keep(_ARGUMENT + name, tensor, "rows" if has_rows(example) else "state")
        for name, tensor in self.snapshot.changed_tensors():
            keep(name, tensor, "state")
        # State that is also returned is compared as state, spare slots and all.
        state = {seen.storage for seen in outcome.tensors.values() if seen.role == "state"}
        for name, seen in list(outcome.tensors.items()):
            if seen.role == "whole" and seen.storage in state and seen.tensor.dim():
                del outcome.tensors[name]
        return outcome
