"""A graph's first call, which runs for real and finds out what the recording must know."""

import dataclasses

from moegraph import _native
from moegraph.capture.breaks import Break, BreakCall
from moegraph.capture.operators import on_meta, storage_id
from moegraph.capture.parameters import names_mentioned
from moegraph.capture.pytree import Flat
from moegraph.capture.tracing.ledger import Block, Kind
from moegraph.capture.tracing.passes.call import Call
from moegraph.capture.tracing.passes.dry import WarmBreak
from moegraph.capture.tracing.passes.probe import first_dependence_on_count
from moegraph.capture.tracing.passes.real import RealPass
from moegraph.capture.tracing.reading.reads import Reads
from moegraph.capture.tracing.recorded_break import Retention
from moegraph.capture.tracing.retained_tensors import RetainedTensors
from moegraph.capture.tracing.tracer import Tracer

_BYPASSES = {"data", "numpy"}  # of the version counter, which shows a replay what a break wrote


@dataclasses.dataclass
class _Retained:
    to: WarmBreak
    retained: RetainedTensors
    blocks: list[Block]
    time: int
    holders: object  # our own references, which have been counted


class WarmUp(RealPass):
    tracer: Tracer

    def __init__(self, call: Call, frame: _native.Frame) -> None:
        super().__init__(call, frame)
        self.breaks: list[WarmBreak] = []
        self.cannot_replay: str | None = None  # what only an eager run gets right
        self._retained: list[_Retained] = []
        self.tracer = Tracer(call.backend.warm_up, self.observer)
        # Copies, since a break may keep one. And the probes want the arguments as they came.
        self.receive([each.clone() for each in self.buffers])
        storages = {storage_id(value.tensor) for value in call.values}
        if (self.rows.is_padded and not self.rows.is_trusted) or len(storages) < len(call.values):
            self.reads = Reads()  # it may have to start over

    def run_observed(self) -> Flat:
        with self.tracer.tracing():
            result, values = self.run_function()
        self.note_results(result, values)
        values = self.checked(values, self.line, of_break=False)
        self._settle_retention()
        if self.rows.needs_probing and (line := first_dependence_on_count(self, self.breaks)):
            self.rows.mix(line)
        for buffer, copy in zip(self.buffers, self.arguments, strict=True):
            buffer.copy_(copy)
        return result, values

    def reach_break(self, call: BreakCall) -> Flat:
        call = self.before_break(call)
        work = Break(call._replace(values=[self.lend(value) for value in call.values]))
        lent = list(filter(self.is_ours, work.tensors))
        blocks = [self.ledger[tensor] for tensor in lent]
        versions = [tensor._version for tensor in lent]
        collectives = self.observer.collectives
        retained = RetainedTensors(lent)
        retained.begin()
        structure, results = self.run_first_time(work)
        assert work.returns

        may_bypass = not _BYPASSES.isdisjoint(names_mentioned(call.fn))
        for at, block in enumerate(blocks):
            block.is_exposed |= may_bypass and block.kind is Kind.ARGUMENT
            if lent[at]._version != versions[at]:
                block.last_write = self.ledger.time
        layouts = [value._replace(tensor=on_meta(value.tensor)) for value in results]
        first = WarmBreak(call.line, work.returns, layouts, Retention.NONE, call.objects)
        self.breaks.append(first)
        if self.observer.collectives > collectives:
            first.retention = Retention.UNKNOWN
        elif call.line in self.call.definition.keepers or retained.is_outstanding():
            first.retention = Retention.CALL
            holders = work, lent
            self._retained.append(_Retained(first, retained, blocks, self.ledger.time, holders))
        return structure, results

    def _settle_retention(self) -> None:
        definition = self.call.definition
        for each in self._retained:
            if definition.is_bare:
                each.to.retention = Retention.UNKNOWN
            elif each.to.line in definition.keepers or each.retained.is_outstanding():
                each.to.retention = Retention.BEYOND
                if any(block.last_write >= each.time for block in each.blocks):
                    self.cannot_replay = f"a tensor that the break at {each.to.line} keeps"
        self._retained.clear()
