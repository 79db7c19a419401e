"""What all passes do: give the function its arguments, and follow what it does with them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from moegraph import _native
from moegraph.capture.breaks import BreakCall
from moegraph.capture.errors import definition_line
from moegraph.capture.operators import Args, Kwargs, fixed
from moegraph.capture.parameters import body_of
from moegraph.capture.pytree import Flat, Structure, Value, alias, atoms_of, has_rows, join, split
from moegraph.capture.scope import scope
from moegraph.capture.tracing.ledger import Block, Kind
from moegraph.capture.tracing.observer import ObservedFunctions, Observer
from moegraph.capture.tracing.padding.watch import mentions_live_rows
from moegraph.capture.tracing.passes.call import Call
from moegraph.capture.tracing.reading.reads import Reads
from moegraph.capture.tracing.rules import reshaped
from moegraph.capture.tracing.tracer import Tracer


def static_arguments(call: Call, frame: _native.Frame) -> list[torch.Tensor]:
    """A buffer that is shared with a larger bucket has more rows than this one."""
    pairs = zip(call.values, frame.arguments, strict=True)
    return [buffer[: frame.rows] if has_rows(given) else buffer for given, buffer in pairs]


class ObservedPass:
    """A run of the function on copies of its arguments, which have `count` rows."""

    follows_rows = True

    def __init__(self, call: Call, count: int, live_rows: torch.Tensor) -> None:
        self.call = call
        self.count = count
        self.live_rows = alias(live_rows, True)
        followed = count if self.follows_rows and not call.definition.is_bare else 0
        self.observer = Observer(call.backend.device, followed, call.live, self.live_rows)
        self.ledger, self.rows = self.observer.ledger, self.observer.rows
        self.ledger[self.live_rows] = Block(Kind.ARGUMENT, origin=-1)
        self.rows.is_trusted = mentions_live_rows(call.definition.fn)
        self.rows.may_narrow = not call.is_ahead
        if call.definition.pad_values:
            self.rows.take_charge()
        self.line = definition_line(body_of(call.definition.fn))
        self.tracer: Tracer | None = None
        self.reads: Reads | None = None
        self.originals: list[Block] = []  # of what the last break returned, if it has run
        self.arguments: list[torch.Tensor] = []

    def receive(self, arguments: list[torch.Tensor]) -> None:
        for given, tensor in zip(self.call.values, arguments, strict=True):
            block = Block(Kind.ARGUMENT, origin=-2 - len(self.arguments))
            self.arguments.append(self._receive(given._replace(tensor=tensor), block))

    def run_function(self) -> Flat:
        fn = self.call.definition.fn
        args, kwargs = join(self.call.arguments, self.arguments)
        run, given = functools.partial(fn, *args, **kwargs), (*args, *kwargs.values())
        before = _native.places(self.arguments)
        outer = scope.in_segment, scope.observer
        scope.in_segment, scope.observer = self, self.observer
        try:
            with ObservedFunctions(self.observer, is_traced=self.tracer is not None):
                returned = self.reads.follow(fn, run, given) if self.reads else run()
        finally:
            scope.in_segment, scope.observer = outer
            if _native.places(self.arguments) != before:
                raise reshaped("the step", "argument", definition_line(fn))
        scope.last_line = definition_line(fn)
        return split(returned)

    def note_results(self, result: Structure, values: list[Value]) -> None:
        self._note("results", result, values).line = self.line

    def run_break(self, fn: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        given = (*args, *kwargs.values())
        if self.reads:
            # A container of tensors is taken apart and frozen, so the break does not get that one.
            self.reads.on_break([each for each in given if not split(each)[1]])
        with _disable_current_modes():
            call = BreakCall.of(fn, args, kwargs)
            self._note("arguments", *split(given, copy=False))
            self.ledger.time += 1
            try:
                structure, results = self.reach_break(call)
            finally:
                self.ledger.time += 1
            origin = len(self.observer.script.entries) - 1
            blocks = [Block(Kind.MADE, origin) for _ in results]
            for block, original in zip(blocks, self.originals, strict=False):
                block.twins.append(original)
                original.twins.append(block)
            return join(structure, list(map(self._receive, results, blocks)))

    def reach_break(self, call: BreakCall) -> Flat:
        """Gives the break's result."""
        raise NotImplementedError

    def is_ours(self, tensor: torch.Tensor) -> bool:
        """Whether its memory is an argument's or an intermediate's."""
        is_on_device = tensor.device == self.call.backend.device
        return is_on_device and self.ledger[tensor].kind is not Kind.STATE

    def lend(self, value: Value) -> Value:
        """With a storage object of its own, whose users are then all the borrower's."""
        if not self.is_ours(value.tensor):
            return value._replace(tensor=alias(value.tensor, value.whole))
        tensor = alias(value.tensor, value.whole, fixed(value.tensor.untyped_storage()))
        self.ledger[tensor] = self.ledger[value.tensor]
        return value._replace(tensor=tensor)

    def _note(self, name: str, structure: Structure, values: list[Value]) -> Any:
        tensors = [value.tensor for value in values]
        self.observer.check_twins(tensors, [])
        return self.observer.script.add(None, {name: tensors, "constants": atoms_of(structure)})

    def _receive(self, value: Value, block: Block) -> torch.Tensor:
        """Gives the function an object of its own for a buffer, to follow in this pass."""
        tensor = alias(value.tensor, value.whole)
        self.ledger[tensor] = block
        if has_rows(value):
            self.rows.labels.label(tensor, 0)
        if self.tracer:
            self.tracer.adopt(tensor)
        return tensor
