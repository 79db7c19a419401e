"""Takes note of all that a pass does with tensors, in segments and in a break's first run."""

import functools
import sys
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from moegraph.capture.errors import Fault, refusal
from moegraph.capture.modes import DispatchMode, never_compiled
from moegraph.capture.operators import (
    Args,
    Kwargs,
    Launch,
    OpCall,
    default_generator,
    is_plain,
    tensors_in,
    traits_of,
)
from moegraph.capture.tracing.journal import Journal
from moegraph.capture.tracing.ledger import Block, Kind, Ledger
from moegraph.capture.tracing.padding.counts import READERS
from moegraph.capture.tracing.padding.labels import Labels
from moegraph.capture.tracing.padding.watch import RowWatch, Serve
from moegraph.capture.tracing.reading.libraries import is_ours
from moegraph.capture.tracing.rules import checked_function
from moegraph.capture.tracing.script import Entry, Script

aten = torch.ops.aten

# They let code that no tracer sees write to a tensor.
_EXPOSERS = {"data_ptr", "numpy", "__array__", "__dlpack__", "__cuda_array_interface__"}
_GO_BETWEENS = {"__torch_function__", "handle_torch_function", "__len__", "__array__", "__dlpack__"}


class Observer:
    """Follows `count` rows, of which `live` are real. A count of 0 follows none."""

    def __init__(
        self, device: torch.device, count: int, live: int, live_rows: torch.Tensor
    ) -> None:
        self.ledger = Ledger()
        self.script = Script(self.ledger)
        self.journal = Journal()
        self.rows = RowWatch(Labels(self.ledger, count), live, live_rows, self.journal)
        self.collectives = 0  # so many have run
        self.is_paused = False
        self.device = device

    def run(self, call: OpCall, launch: Launch) -> Any:
        """Calls `launch`, perhaps with other arguments."""
        if call.op is aten.lift_fresh.default:
            self.ledger[call.args[0]] = Block(Kind.MADE)
        entry = None if self.ledger.in_break else self.script.add_operator(call)
        narrowed = self.rows.narrowed
        result = self.rows.run(call, functools.partial(self._launch, launch, entry))
        if entry:
            entry.is_narrowed = self.rows.narrowed > narrowed
        return result

    def run_step(self, serve: Serve, args: Args, kwargs: Kwargs) -> Any:
        """For a step that a break calls, and that looks after its own operators."""
        self.is_paused = True
        try:
            return self.rows.run_step(serve, args, kwargs)
        finally:
            self.is_paused = False

    def is_host_constant(self, tensor: torch.Tensor) -> bool:
        return tensor.device != self.device and self.ledger[tensor].kind is Kind.MADE

    def take_charge(self) -> None:
        self.rows.take_charge()

    def before_lasting_effect(self) -> None:
        self.rows.before_lasting_effect()
        self.journal.give_up()

    def check_twins(self, used: list[torch.Tensor], written: list[Block]) -> None:
        twins = [twin for block in written for twin in block.twins]
        is_lost = any(twin.kind is not Kind.MADE for twin in twins)
        if is_lost or any(self.ledger[tensor].is_outdated for tensor in used):
            raise refusal(
                "a break has returned a view of an argument or of state, of which the step got a "
                "copy, and a write to the one would not show in the other",
                "let the break return None or a clone()",
                Fault.STALE_ADDRESS,
            )
        for twin in twins:
            twin.is_outdated = True

    def on_new_data(self, tensor: torch.Tensor) -> None:
        if not is_plain(tensor):  # a lazy module is setting itself up
            self.before_lasting_effect()
        elif self.ledger[tensor].kind is Kind.STATE:
            self.journal.save_place(tensor)

    def on_exposure(self, tensor: torch.Tensor) -> None:
        kind = self.ledger[tensor].kind
        if kind is Kind.STATE:
            self.before_lasting_effect()
        elif kind is Kind.ARGUMENT:
            self.ledger[tensor].is_exposed = True

    def _launch(self, launch: Launch, entry: Entry | None, call: OpCall) -> Any:
        op, inputs, written = call.op, call.inputs, call.changed
        blocks = [self.ledger[tensor] for tensor in written]
        if call.launches:
            self.check_twins(inputs, blocks)
            if any(each.kind is Kind.MADE and each.pitch is None for each in blocks):
                self.rows.before_lasting_effect()  # a cache may have been filled with it just now
            self._save(call)
            for tensor in inputs:
                self.ledger.touch(tensor, writes=any(tensor is each for each in written))
        result = launch(call)

        for tensor, block in zip(written, blocks, strict=True):
            if block.kind is Kind.MADE and not call.name.startswith("set_"):
                self.ledger[tensor] = block  # as `out=`, it may have got new memory
        given = [self.ledger[tensor] for tensor in inputs]
        made = [tensor for tensor in tensors_in(result) if self.ledger[tensor] not in given]
        for tensor in made:
            self.ledger[tensor] = Block(Kind.MADE)
            if op is aten.clone.default:  # the script leaves it out
                self.ledger[tensor].origin = given[0].origin
        if entry:
            self.script.credit(inputs + made if op is aten.lift_fresh.default else written + made)
        return result

    def _save(self, call: OpCall) -> None:
        state = [tensor for tensor in call.changed if self.ledger[tensor].kind is Kind.STATE]
        self.collectives += call.is_collective
        if call.is_collective or (state and not self.journal.save(state)):
            self.before_lasting_effect()
        if call.draws and self.journal.is_complete:
            generator = call.kwargs.get("generator") or default_generator(self.device)
            self.journal.save_generator(generator)


class ObservedOperators(DispatchMode):  # type: ignore[no-untyped-call]
    """Where no tracer runs. It forbids nothing."""

    supports_higher_order_operators = True

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would leave a break's functions uncompiled

    @never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._observer.is_paused or not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        call, device = OpCall(func, args, kwargs), self._observer.device
        if traits_of(func, device.type).composite and all(map(is_plain, call.inputs)):
            return self.run_in_parts(func, args, kwargs)
        with torch._C.DisableTorchFunction():
            return self._observer.run(call, OpCall.run)


class ObservedFunctions(TorchFunctionMode):
    """For what reaches no operator: sizes and addresses. A pass that `is_traced` has rules too."""

    def __init__(self, observer: Observer, is_traced: bool) -> None:
        super().__init__()
        self._is_traced = is_traced
        self._observer = observer

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs, observer = kwargs or {}, self._observer
        if not (torch.compiler.is_compiling() or observer.is_paused):
            self._note(func, args)
            if self._is_traced and not observer.ledger.in_break:
                is_constant = observer.is_host_constant
                func = checked_function(func, args, kwargs, observer.device, is_constant)
        return func(*args, **kwargs)

    @never_compiled
    def _note(self, func: Any, args: Args) -> None:
        name = getattr(func, "__name__", "")
        if name == "__set__" and func.__self__.__name__ == "data":
            self._observer.on_new_data(args[0])
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if (name not in READERS and name not in _EXPOSERS) or is_ours((frame := _caller()).f_code):
            return
        with torch._C.DisableTorchFunction():
            if name in _EXPOSERS:
                self._observer.on_exposure(args[0])
            else:
                self._observer.rows.on_count_read(name, args, frame)


def _caller() -> FrameType:
    frame = sys._getframe(2)
    while frame.f_code.co_name in _GO_BETWEENS and frame.f_back:
        frame = frame.f_back
    return frame
