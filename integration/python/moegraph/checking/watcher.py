"""Sees every operator of an eager run, in segments and breaks alike, and keeps a trace."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from moegraph.capture.backends.cpu_calls import UNINITIALISED
from moegraph.capture.errors import user_line
from moegraph.capture.modes import DispatchMode
from moegraph.capture.operators import (
    Args,
    Kwargs,
    OpCall,
    Operator,
    address_of,
    is_plain,
    storage_id,
    tensors_in,
    traits_of,
)
from moegraph.capture.scope import scope
from moegraph.capture.tracing.passes.base import ObservedPass
from moegraph.checking.flow import Flow
from moegraph.checking.indices import OutOfRange, indices_of
from moegraph.checking.snapshot import Snapshot
from moegraph.checking.subject import Batch
from moegraph.checking.text import shown

# A GPU asserts on a bad weight, as on a bad index: the argument's position, and its upper limit.
_DRAWS_BY_WEIGHT = {
    ("multinomial", "default"): (0, torch.inf),
    ("poisson", "default"): (0, torch.inf),
    ("bernoulli", "default"): (0, 1),
    ("bernoulli_", "Tensor"): (1, 1),
}


@dataclass
class Event:
    """An operator or a break, as one call reached it."""

    name: str
    line: str
    in_break: bool = False
    is_break: bool = False
    is_random: bool = False
    constants: list[str] = field(default_factory=list)
    layouts: list[Any] = field(default_factory=list)
    generator: int | None = None  # an address; the snapshot keeps the generator alive
    outside: list[torch.UntypedStorage] = field(default_factory=list)  # older than the call
    reads: list[int] = field(default_factory=list)
    digests: dict[int, int] = field(default_factory=dict)  # of the live rows, by storage written


class Watcher(DispatchMode):  # type: ignore[no-untyped-call]
    """One run of several calls. Fresh buffers are zeroed, but poisoned at the lines `poisoned`."""

    def __init__(
        self, snapshot: Snapshot, device: torch.device, poisoned: frozenset[str], detailed: bool
    ) -> None:
        super().__init__()
        self.in_break = False
        self.events: list[Event] = []
        self.allocations: dict[str, None] = {}  # the lines that made fresh buffers, in order
        self.flow = Flow()
        self._snapshot = snapshot
        self._device = device
        self._poisoned = poisoned
        self._detailed = detailed
        self._batch = Batch(0, 0, 0)
        self._of_run: weakref.WeakSet[Any] = weakref.WeakSet()  # the storages that it made
        self._of_call: weakref.WeakSet[Any] = weakref.WeakSet()

    def begin_call(self, batch: Batch, arguments: list[torch.Tensor]) -> None:
        self._batch, self.events = batch, []
        self.flow.begin_call(batch)
        self._of_call = weakref.WeakSet(tensor.untyped_storage() for tensor in arguments)
        self._of_run.update(self._of_call)

    def __torch_dispatch__(
        self, func: Operator, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            # A step called from a break is recording. Work of ours would become part of its graph.
            return func(*args, **kwargs)
        if traits_of(func, self._device.type).composite:
            return self.run_in_parts(func, args, kwargs)
        call = OpCall(func, args, kwargs)
        if not all(map(is_plain, call.inputs)):
            return call.run()
        if func is torch.ops.aten.lift_fresh.default:
            self._made(args[0])
        event = self._describe(call)
        self._save(event, call.written)
        if isinstance(scope.in_segment, ObservedPass):  # a step called from a break is capturing
            return call.run()
        self._check(call, event)

        result = call.run()
        made = [t for t in tensors_in(result) if is_plain(t) and storage_id(t) not in event.reads]
        for tensor in made:
            self._made(tensor)
        if call.name in UNINITIALISED and made:
            self._fill(made[0], event.line)
        if call.launches:
            outputs = made + call.written
            self.flow.follow_values(call, event.line, outputs)
            self.flow.follow_writes(call.written)
            if not self.in_break:
                self.flow.follow_accesses(call)
            if self._detailed:
                event.digests = {storage_id(each): _digest(each, self._batch) for each in outputs}
        self.events.append(event)
        return result

    def _made(self, tensor: torch.Tensor) -> None:
        self._of_run.add(tensor.untyped_storage())
        self._of_call.add(tensor.untyped_storage())

    def _describe(self, call: OpCall) -> Event:
        label = call.op._schema.name.replace("::", ".").removeprefix("aten.")
        event = Event(label, user_line(), in_break=self.in_break, is_random=call.draws)
        for name, value in call.by_name().items():
            if isinstance(value, torch.Generator):
                self._snapshot.save_generator(value)
                event.generator = address_of(value)
            elif not tensors_in(value):
                event.constants.append(f"{name}={shown(value)}")
        for tensor in call.inputs:
            event.reads.append(storage_id(tensor))
            event.layouts.append((tuple(tensor.shape), tensor.stride(), tensor.storage_offset()))
            if tensor.untyped_storage() not in self._of_call:
                event.outside.append(tensor.untyped_storage())
        if call.op is torch.ops.aten.lift_fresh.default and call.args[0].dim() == 0:
            event.constants.append(repr(call.args[0].item()))
        return event

    def _save(self, event: Event, written: list[torch.Tensor]) -> None:
        for tensor in written:
            if tensor.untyped_storage() not in self._of_run:
                self._snapshot.save_storage(tensor)
                if not self.in_break:  # a break may be replaying the graphs of another step
                    self._snapshot.adopt(f"the tensor written at {event.line}", tensor)

    def _check(self, call: OpCall, event: Event) -> None:
        for index in indices_of(call):
            if (stray := index.stray()) is not None:
                raise OutOfRange(f"{event.name} gets the id {stray}, outside [0, {index.size})")
            if call.written and index.picks_rows():
                self.flow.scattered.add(call.written[0].untyped_storage())
        if domain := _DRAWS_BY_WEIGHT.get((call.name, call.op._overloadname)):
            weights, limit = call.args[domain[0]], domain[1]
            if not ((weights >= 0) & (weights <= limit) & weights.isfinite()).all():
                raise ValueError(f"{event.name} gets weights outside its domain")

    def _fill(self, buffer: torch.Tensor, line: str) -> None:
        self.allocations[line] = None
        self.flow.fresh.add(buffer.untyped_storage())
        if line not in self._poisoned:
            buffer.zero_()
        elif buffer.is_floating_point() or buffer.is_complex():
            buffer.fill_(torch.nan)
        else:
            buffer.fill_(buffer.dtype == torch.bool or min(torch.iinfo(buffer.dtype).max, 2**30))


def _digest(tensor: torch.Tensor, batch: Batch) -> int:
    if tensor.dim() and batch.bucket and len(tensor) % batch.bucket == 0:
        tensor = tensor[: len(tensor) // batch.bucket * batch.live]
    data = tensor.resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
    data = data.view(torch.uint8)
    return int((data * torch.arange(1, len(data) + 1, device=data.device)).sum())
