"""Runs a step that reads its row count at other counts, to see what depends on it."""

import functools
from typing import Any

import torch

from moegraph._native import CaptureError
from moegraph.capture.breaks import BreakCall
from moegraph.capture.errors import Fault, interrupt_behind, refusal_of, user_line
from moegraph.capture.operators import OpCall
from moegraph.capture.pytree import Flat, Value, has_rows
from moegraph.capture.tracing.ledger import Kind, Ledger
from moegraph.capture.tracing.padding.resizing import agree_but_for_rows
from moegraph.capture.tracing.passes.dry import DryPass, WarmBreak
from moegraph.capture.tracing.passes.real import RealPass
from moegraph.capture.tracing.reading.reads import Reads
from moegraph.capture.tracing.script import Entry, first_difference
from moegraph.capture.tracing.tracer import Tracer


def first_dependence_on_count(warm_up: RealPass, breaks: list[WarmBreak]) -> str | None:
    """The line of an operator that would be another for some call of this bucket."""
    bucket, compared = warm_up.count, warm_up.rows.counts.compared
    fewest = 1 + max((size for size in warm_up.call.definition.buckets if size < bucket), default=0)

    def probe(count: int) -> str | None:
        return _Probe(warm_up, count, breaks).first_difference()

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
    reads: Reads
    follows_rows = False

    def __init__(self, warm_up: RealPass, count: int, breaks: list[WarmBreak]) -> None:
        super().__init__(warm_up, count, breaks)
        launch = functools.partial(_launch_sparing_state, self.ledger)
        self.tracer = Tracer(launch, self.observer)
        self.reads = Reads()
        rows = torch.arange(count, device=self.call.backend.device) % warm_up.count
        pairs = zip(self.call.values, warm_up.buffers, strict=True)
        copies = [each[rows] if has_rows(given) else each.clone() for given, each in pairs]
        self.receive(copies)

    def first_difference(self) -> str | None:
        with self.call.backend.dry_run() as compute:
            line = self._run()
        self.reads.effects.undo()
        if self.tracer.kept_line(Kind.MADE):  # by a cache, which will hand it out again
            compute()
        scripts = self.warm_up.observer.script, self.observer.script
        entry = first_difference(*scripts, self._agree, lambda entry: not entry.writes_state)
        return entry.line if entry else line

    def reach_break(self, call: BreakCall) -> Flat:
        first = self.next_break(call.line)
        return first.returns.structure, list(map(self._zeros_like, first.results))

    def _run(self) -> str | None:
        try:
            _, values = self.run_traced()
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
        triples = zip(padded.tensors(), probed.tensors(), self._with_rows, strict=True)
        return all(other.shape == self._resized(one, has) for one, other, has in triples)

    def _resized(self, tensor: torch.Tensor, has_rows: bool) -> tuple[int, ...]:
        return (self.count, *tensor.shape[1:]) if has_rows else tensor.shape

    def _zeros_like(self, value: Value) -> Value:
        shape = self._resized(value.tensor, has_rows(value))
        zeros = torch.zeros(shape, dtype=value.tensor.dtype, device=self.call.backend.device)
        return value._replace(tensor=zeros)


def _launch_sparing_state(ledger: Ledger, call: OpCall) -> Any:
    op, kwargs, written = call.op, call.kwargs, call.changed
    if call.is_collective:
        raise CaptureError("the other ranks do not probe")
    if kwargs.get("generator"):
        kwargs = kwargs | {"generator": None}
    if all(ledger[tensor].kind is not Kind.STATE for tensor in written):
        return op(*call.args, **kwargs)
    if len(op._schema.returns) > len(written):
        raise CaptureError("its results cannot be had without its writes")
    returned = tuple(written[: len(op._schema.returns)])
    return returned if len(returned) > 1 else next(iter(returned), None)
