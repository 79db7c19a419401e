"""What code inside a step can ask about the call that it runs in."""

import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch

from moegraph._native import Frame
from moegraph.capture.errors import Fault, refusal
from moegraph.capture.operators import Args, Kwargs


class Pass(Protocol):
    """A run of a step's function."""

    live_rows: torch.Tensor

    def run_break(self, fn: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any: ...


class Observer(Protocol):
    """Follows a pass, and the first run of each of its breaks."""

    def take_charge(self) -> None: ...
    def run_step(self, serve: Callable[[Args, Kwargs], Any], args: Args, kwargs: Kwargs) -> Any: ...


class _Scope(threading.local):
    def __init__(self) -> None:
        self.in_segment: Pass | None = None
        self.in_break: Frame | None = None
        self.observer: Observer | None = None  # in a pass that has one, and in its breaks
        # The break or function that returned last, and so the subject of an error of the manager.
        self.last_line: str | None = None


scope = _Scope()


def live_rows() -> torch.Tensor | None:
    """The count of the step's real rows, int32 `[1]` on its device; None outside a step.

    A step that calls this or `live_count` has taken charge of its padded rows.
    """
    _take_charge()
    if scope.in_segment:
        return scope.in_segment.live_rows
    return scope.in_break.live_rows if scope.in_break else None


def live_count() -> int | None:
    """Within a break, the count of real rows, without a synchronisation; None outside a step."""
    if scope.in_segment:
        raise refusal(
            "live_count() outside a break would be frozen in the graph",
            "use live_rows(), or call it in a @moegraph.eager function",
            Fault.FROZEN_STATE,
        )
    _take_charge()
    return scope.in_break.live_count if scope.in_break else None


def _take_charge() -> None:
    if scope.observer:
        scope.observer.take_charge()
