"""What code inside a step can ask about the call that it runs in."""

import threading
from typing import TYPE_CHECKING

import torch

from moegraph._native import Frame
from moegraph.capture.errors import Fault, refusal

if TYPE_CHECKING:
    from moegraph.capture.passes import Pass


class _Scope(threading.local):
    def __init__(self) -> None:
        self.in_segment: Pass | None = None
        self.in_break: Frame | None = None
        # The break or function that returned last, and so the subject of an error of the manager.
        self.last_line: str | None = None


scope = _Scope()


def live_rows() -> torch.Tensor | None:
    """The count of the step's real rows, int32 `[1]` on its device; None outside a step."""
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
    return scope.in_break.live_count if scope.in_break else None
