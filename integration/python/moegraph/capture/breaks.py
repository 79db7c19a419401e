"""Functions that run for real between two graph segments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

import torch

from moegraph._native import Frame, places
from moegraph.capture.errors import Fault, refusal, user_line
from moegraph.capture.operators import Args, Kwargs
from moegraph.capture.pytree import (
    Structure,
    Value,
    are_plain_tensors,
    constants_of,
    has_mutable_container,
    join,
    split,
)
from moegraph.capture.scope import scope
from moegraph.capture.tracing.rules import reshaped

P = ParamSpec("P")
R = TypeVar("R")
Results = Sequence[Value | torch.Tensor]


def eager(fn: Callable[P, R]) -> Callable[P, R]:
    """Marks a break: within a step, `fn` runs for real on every call, between two graphs.

    It receives tensors of the bucket's rows; its other arguments are frozen at capture. It returns
    tensors of the bucket's rows or of `live_count()` rows, `whole` ones, and values that never
    change. Outside a step, and within another break, it is just `fn`.
    """
    if not callable(fn):
        raise TypeError(f"moegraph.eager: got {type(fn).__name__}; expected a callable")

    @functools.wraps(fn, updated=())
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if scope.in_segment is None:
            return fn(*args, **kwargs)
        return cast(R, scope.in_segment.run_break(fn, args, kwargs))

    return run


class Returns(NamedTuple):
    """The form of a break's result."""

    structure: Structure
    whole: list[bool]


class BreakCall(NamedTuple):
    """One place where a step calls a break, and what it passes."""

    fn: Callable[..., Any]
    line: str
    arguments: Structure
    values: list[Value]

    @staticmethod
    def of(fn: Callable[..., Any], args: Args, kwargs: Kwargs) -> "BreakCall":
        return BreakCall(fn, user_line(), *split((args, kwargs), copy=False))

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [value.tensor for value in self.values]

    @property
    def objects(self) -> list[Any]:
        """The function, and what it gets besides the tensors."""
        return [self.fn, *constants_of(self.arguments)]


class Break:
    """Runs such a call, each time on the same tensors."""

    def __init__(self, call: BreakCall, returns: Returns | None = None) -> None:
        self.call = call
        self.returns = returns
        self.line, self.tensors = call.line, call.tensors
        self._fn = call.fn
        # A replay runs every break, so whatever can be is worked out once.
        is_rebuilt = has_mutable_container(call.arguments)
        self._joined = None if is_rebuilt else join(call.arguments, self.tensors)
        self._places = places(self.tensors)
        self._leaves_containers = False  # known after its first run
        self._returns_one_tensor = self._returns_none = False  # the usual results, once seen

    def run(self, frame: Frame) -> Results:
        try:
            return self.run_unchecked(frame)
        finally:
            self.check_places()

    def run_unchecked(self, frame: Frame) -> Results:
        args, kwargs = self._joined or join(self.call.arguments, self.tensors)
        state = scope.__dict__
        outer = state["in_segment"], state["in_break"]
        state["in_segment"], state["in_break"] = None, frame
        try:
            returned = self._fn(*args, **kwargs)
        finally:
            state["in_segment"], state["in_break"] = outer
        state["last_line"] = self.line

        if not self._leaves_containers:
            self._check_containers(args, kwargs)
        if returned is None and self._returns_none:
            return ()
        if self._returns_one_tensor and are_plain_tensors((returned,)):
            return (returned,)
        return self._split_result(returned)

    def is_in_place(self) -> bool:
        return places(self.tensors) == self._places

    def check_places(self) -> None:
        if not self.is_in_place():
            raise reshaped("the break", "that it receives", self.line)

    def _split_result(self, returned: Any) -> list[Value]:
        result, values = split(returned)
        if self.returns is None:
            self.returns = Returns(result, [value.whole for value in values])
        elif result != self.returns.structure:
            raise refusal(
                f"the break returned {result!r}, but {self.returns.structure!r} when it was "
                "captured",
                "all but the values in its tensors must stay the same",
                Fault.FROZEN_STATE,
                self.line,
            )
        self._returns_one_tensor = isinstance(returned, torch.Tensor)
        self._returns_none = returned is None
        return values

    def _check_containers(self, args: Any, kwargs: Any) -> None:
        """A container of tensors is rebuilt for each run, so a change to it would be lost."""
        form, after = split((args, kwargs), copy=False)
        is_same = form == self.call.arguments
        if not (is_same and list(map(id, self.tensors)) == [id(each.tensor) for each in after]):
            raise refusal(
                "the break changes a list or dict of tensors that it receives, but its arguments "
                "are frozen at capture",
                "let it reach that state by closure",
                Fault.FROZEN_STATE,
                self.line,
            )
        self._leaves_containers = True
