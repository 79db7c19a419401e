"""Runs a step that reads its row count at other counts, to see what depends on it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from moegraph._native import CaptureError
from moegraph.capture.errors import Fault, interrupt_behind, refusal_of, user_line
from moegraph.capture.operators import Args, Kwargs, Operator, changed_tensors, is_collective
from moegraph.capture.pytree import Structure, Value, has_rows
from moegraph.capture.tracing.ledger import Kind, Ledger
from moegraph.capture.tracing.padding.resizing import agree_but_for_rows
from moegraph.capture.tracing.passes.base import ObservedPass
from moegraph.capture.tracing.passes.dry import DryPass, WarmBreak
from moegraph.capture.tracing.reading.reads import Reads
from moegraph.capture.tracing.script import Entry, first_difference
from moegraph.capture.tracing.streams import StreamRules
from moegraph.capture.tracing.tracer import Tracer


def first_dependence_on_count(
    warm_up: ObservedPass,
    arguments: list[torch.Tensor],
    live: torch.Tensor,
    breaks: list[WarmBreak],
) -> str | None:
    """The line of an operator that would be another for some call of this bucket."""
    assert warm_up.observer.rows
    bucket, compared = warm_up.count, warm_up.observer.rows.counts.compared
    fewest = 1 + max((size for size in warm_up.call.definition.buckets if size < bucket), default=0)

    def probe(count: int) -> str | None:
        return _Probe(warm_up, count, arguments, live, breaks).first_difference()

    served = range(fewest, bucket)
    counts = {warm_up.call.live, fewest, *compared, *(number + 1 for number in compared)}
    for count in sorted(filter(served.__contains__, counts)) or range(max(bucket - 1, 1), bucket):
        line = probe(count)
        # torch itself takes other paths for a single row.
        if line and count == 1 and not (1 in served and compared & {1, 2}):
            line = probe(2 if bucket > 2 else 3)
        if line:
            return line
    return None


class _Probe(DryPass):
    def __init__(
        self,
        warm_up: ObservedPass,
        count: int,
        arguments: list[torch.Tensor],
        live: torch.Tensor,
        breaks: list[WarmBreak],
    ) -> None:
        super().__init__(warm_up.call, count, breaks)
        self._warm_up = warm_up
        self.observer.journal.give_up()
        launch = functools.partial(_launch_sparing_state, self.ledger)
        self.tracer = Tracer(self.call.backend.device, launch, self.observer)
        self.reads = Reads()
        rows = torch.arange(count, device=live.device) % warm_up.count
        pairs = zip(self.call.values, arguments, strict=True)
        copies = [each[rows] if has_rows(given) else each.clone() for given, each in pairs]
        self.receive(copies, live, watch=False)

    def first_difference(self) -> str | None:
        assert self.reads
        assert self.tracer
        with self.call.backend.dry_run() as compute:
            line = self._run()
        self.reads.effects.undo(self.reads.objects)
        if self.tracer.kept_line(Kind.MADE):  # by a cache, which will hand it out again
            compute()
        scripts = self._warm_up.observer.script, self.observer.script
        entry = first_difference(*scripts, self._agree, lambda entry: not entry.writes_state)
        return entry.line if entry else line

    def reach_break(
        self, fn: Callable[..., Any], line: str, arguments: Structure, values: list[Value]
    ) -> tuple[Structure, list[Value]]:
        first = self.next_break(line)
        return first.returns.structure, list(map(self._zeros_like, first.results))

    def _run(self) -> str | None:
        assert self.reads
        try:
            _, values = self.run_traced(StreamRules(self.call.backend.device))
        except CaptureError as error:
            # A kernel that tunes itself for each shape waits, for one. So far, so good.
            refused = refusal_of(error)
            return refused.line if refused and refused.fault is Fault.FROZEN_STATE else None
        except Exception as error:
            if interrupt_behind(error):
                raise
            return user_line(error)
        finally:
            self.reads.objects.let_go(everywhere=True)
        self._with_rows = list(map(has_rows, values))
        return None

    def _agree(self, padded: Entry, probed: Entry) -> bool:
        if "results" not in probed.arguments:
            return agree_but_for_rows(padded, probed)
        if padded.constants() != probed.constants():
            return False
        return all(
            other.shape == ((self.count, *one.shape[1:]) if has else one.shape)
            for one, other, has in zip(
                padded.tensors(), probed.tensors(), self._with_rows, strict=True
            )
        )

    def _zeros_like(self, value: Value) -> Value:
        like = value.tensor
        shape = (self.count, *like.shape[1:]) if has_rows(value) else like.shape
        zeros = torch.zeros(shape, dtype=like.dtype, device=self.call.backend.device)
        return value._replace(tensor=zeros)


def _launch_sparing_state(ledger: Ledger, op: Operator, args: Args, kwargs: Kwargs) -> Any:
    written = changed_tensors(op, args, kwargs)
    if is_collective(op):
        raise CaptureError("the other ranks do not probe")
    if kwargs.get("generator"):
        kwargs = kwargs | {"generator": None}
    if all(ledger[tensor].kind is not Kind.STATE for tensor in written):
        return op(*args, **kwargs)
    if len(op._schema.returns) > len(written):
        raise CaptureError("its results cannot be had without its writes")
    returned = tuple(written[: len(op._schema.returns)])
    return returned if len(returned) > 1 else next(iter(returned), None)
