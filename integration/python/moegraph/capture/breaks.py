"""Functions that run for real between two graph segments."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

import torch

from moegraph._native import Frame
from moegraph.capture.errors import refusal
from moegraph.capture.scope import scope
from moegraph.capture.structure import Structure, Value, join, split

P = ParamSpec("P")
R = TypeVar("R")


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


class Break:
    """One place where a step calls a break, as the manager keeps it."""

    def __init__(
        self,
        fn: Callable[..., Any],
        line: str,
        arguments: Structure,
        tensors: list[torch.Tensor],
        staged: list[tuple[int, torch.Tensor]],
    ) -> None:
        """`staged` are the aliases of the step's arguments that the break may write to."""
        self.line = line
        self.returns: Returns | None = None
        self._fn = fn
        self._arguments = arguments
        self._tensors = tensors
        self._staged = staged
        self._leaves_containers = False  # known after its first run

    def __call__(self, frame: Frame) -> list[Value]:
        args, kwargs = join(self._arguments, self._tensors)
        versions = [tensor._version for _, tensor in self._staged]
        outer = scope.in_segment, scope.in_break
        scope.in_segment, scope.in_break = None, frame
        try:
            returned = self._fn(*args, **kwargs)
        finally:
            scope.in_segment, scope.in_break = outer
        scope.last_line = self.line
        for (argument, tensor), version in zip(self._staged, versions, strict=True):
            if tensor._version != version:
                frame.mark_written(argument)

        if not self._leaves_containers:
            self._check_containers(args, kwargs)

        values: list[Value] = []
        result = split(returned, values)
        if self.returns is None:
            self.returns = Returns(result, [value.whole for value in values])
        elif result != self.returns.structure:
            raise refusal(
                f"the break returned {result!r}, but {self.returns.structure!r} when it was "
                "captured; all but the values in its tensors must stay the same",
                self.line,
            )
        return values

    def _check_containers(self, args: Any, kwargs: Any) -> None:
        """A container of tensors is rebuilt for each run, so a change to it would be lost."""
        after: list[Value] = []
        same_form = split((args, kwargs), after, copy=False) == self._arguments
        if not same_form or any(
            a.tensor is not b for a, b in zip(after, self._tensors, strict=True)
        ):
            raise refusal(
                "the break changes a list or dict of tensors that it receives, but its arguments "
                "are frozen at capture; let it reach that state by closure",
                self.line,
            )
        self._leaves_containers = True
