"""Stands in for the manager in the eager runs of a check."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from moegraph.capture.breaks import BreakCall
from moegraph.capture.operators import Args, Kwargs, is_plain
from moegraph.capture.parameters import name_of
from moegraph.capture.pytree import Value, has_rows, join, split, whole
from moegraph.capture.scope import scope
from moegraph.checking.text import shown
from moegraph.checking.watcher import Event, Watcher


class Choice(NamedTuple):
    """Integers `[T, k]` that were derived from scores `[T, width]` and left the segments."""

    ids: torch.Tensor
    width: int
    line: str


class EagerFrame:
    """Gives one eager call what a step would: its live rows, and breaks with padded results."""

    def __init__(self, live: int, rows: int, device: torch.device, watcher: Watcher) -> None:
        self.live_count = live
        self.live_rows = torch.full((1,), live, dtype=torch.int32, device=device)
        self.choices: list[Choice] = []
        self.lent: list[tuple[torch.Tensor, Event]] = []  # to breaks
        self.has_misfit = False  # a break's result with neither the live nor the bucket's rows
        self._rows = rows
        self._watcher = watcher

    def run_segments(self, fn: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        returned = _within(self, None, fn, args, kwargs)
        self._note_choices(split(returned)[1])
        return returned

    def run_break(self, fn: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        call, name = BreakCall.of(fn, args, kwargs), f"the break {name_of(fn)}"
        event = Event(name, call.line, is_break=True, constants=[shown(call.arguments)])
        self._note_choices(call.values)
        self.lent += [(tensor, event) for tensor in call.tensors if is_plain(tensor)]
        self._watcher.events.append(event)
        self._watcher.in_break = True
        try:
            result, values = split(_within(None, self, fn, args, kwargs))
            return join(result, [self._padded(value) for value in values])
        finally:
            self._watcher.in_break = False

    def _padded(self, value: Value) -> torch.Tensor:
        tensor = value.tensor.clone(memory_format=torch.contiguous_format)
        self.has_misfit |= has_rows(value) and len(tensor) not in (self.live_count, self._rows)
        if has_rows(value) and len(tensor) == self.live_count < self._rows:
            zeros = tensor.new_zeros((self._rows - len(tensor), *tensor.shape[1:]))
            return torch.cat([tensor, zeros])
        return whole(tensor) if value.whole else tensor

    def _note_choices(self, values: list[Value]) -> None:
        for ids in (value.tensor for value in values if has_rows(value) and is_plain(value.tensor)):
            width, line = self._watcher.flow.choices.get(ids.untyped_storage(), (0, ""))
            if ids.dim() == 2 and ids.shape[1] < width and ids.dtype != torch.bool:
                with _disable_current_modes():
                    self.choices.append(Choice(ids.to(torch.int64, copy=True), width, line))


def _within(segment: Any, frame: Any, fn: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    outer = scope.in_segment, scope.in_break
    scope.in_segment, scope.in_break = segment, frame
    try:
        return fn(*args, **kwargs)
    finally:
        scope.in_segment, scope.in_break = outer
