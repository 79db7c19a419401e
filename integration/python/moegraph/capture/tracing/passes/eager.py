"""A call that no graph serves."""

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import _disable_current_modes

from moegraph import _native
from moegraph.capture.breaks import Break
from moegraph.capture.errors import definition_line, user_line
from moegraph.capture.operators import Args, Kwargs
from moegraph.capture.pytree import Structure, Value, alias, join, split
from moegraph.capture.scope import scope
from moegraph.capture.tracing.companion import Companion
from moegraph.capture.tracing.observer import ObservedOperators
from moegraph.capture.tracing.passes.base import static_arguments
from moegraph.capture.tracing.passes.call import Call
from moegraph.capture.tracing.passes.real import RealPass


def run_eagerly(call: Call, frame: _native.Frame) -> tuple[list[Value], Companion]:
    pairs = zip(call.values, frame.arguments, strict=True)
    has_copies = any(tensor is not given.tensor for given, tensor in pairs)
    with call.backend.eager_pass():
        return (_PaddedPass if has_copies else _PlainPass)(call, frame).run()


class _PlainPass:
    """On the caller's own tensors, so there is nothing to follow."""

    def __init__(self, call: Call, frame: _native.Frame) -> None:
        self.live_rows = frame.live_rows
        self._call = call
        self._frame = frame

    def run(self) -> tuple[list[Value], Companion]:
        fn = self._call.definition.fn
        args, kwargs = join(self._call.arguments, self._frame.arguments)
        scope.in_segment = self
        try:
            returned = fn(*args, **kwargs)
        finally:
            scope.in_segment = None
        scope.last_line = definition_line(fn)
        values: list[Value] = []
        return values, Companion(split(returned, values))

    def run_break(self, fn: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        values: list[Value] = []
        arguments = split((args, kwargs), values, copy=False)
        work = Break(fn, user_line(), arguments, [value.tensor for value in values])
        results = self._frame.eager(work.run)
        assert work.returns
        return join(work.returns.structure, map(alias, results, work.returns.whole))


class _PaddedPass(RealPass):
    """For `in_bucket` and `debug`."""

    def __init__(self, call: Call, frame: _native.Frame) -> None:
        super().__init__(call, frame)
        self.receive(static_arguments(call, frame), frame.live_rows, watch=True)
        if call.definition.debug:  # it is there to show the padded rows
            self.observer.take_charge()

    def run_observed(self) -> tuple[Structure, list[Value]]:
        with ObservedOperators(self.observer, self.call.backend.device):
            result, values = self.run_function()
        return result, self.checked(values, self.line, of_break=False)

    def outside_segments(self) -> Any:
        return _disable_current_modes()

    def reach_break(
        self, fn: Callable[..., Any], line: str, arguments: Structure, values: list[Value]
    ) -> tuple[Structure, list[Value]]:
        values = self.before_break(fn, arguments, values)
        work = Break(fn, line, arguments, [value.tensor for value in values])
        results = self.run_first_time(fn, work)
        assert work.returns
        return work.returns.structure, results
