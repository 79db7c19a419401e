"""A call that no graph serves."""

from collections.abc import Callable
from typing import Any

from moegraph import _native
from moegraph.capture.breaks import Break, BreakCall
from moegraph.capture.errors import definition_line
from moegraph.capture.operators import Args, Kwargs
from moegraph.capture.pytree import Flat, Value, alias, join, split
from moegraph.capture.scope import scope
from moegraph.capture.tracing.companion import Companion
from moegraph.capture.tracing.observer import ObservedOperators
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
        result, values = split(returned)
        return values, Companion(result)

    def run_break(self, fn: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        work = Break(BreakCall.of(fn, args, kwargs))
        results = self._frame.eager(work.run)
        assert work.returns
        return join(work.returns.structure, map(alias, results, work.returns.whole))


class _PaddedPass(RealPass):
    """For `in_bucket` and `debug`."""

    def __init__(self, call: Call, frame: _native.Frame) -> None:
        super().__init__(call, frame)
        self.receive(self.buffers)
        if call.definition.debug:  # it is there to show the padded rows
            self.rows.take_charge()

    def run_observed(self) -> Flat:
        with ObservedOperators(self.observer):
            result, values = self.run_function()
        return result, self.checked(values, self.line, of_break=False)

    def reach_break(self, call: BreakCall) -> Flat:
        return self.run_first_time(Break(self.before_break(call)))
