"""Where a forward pass shows its choice of experts, and where that choice can be overruled.

The model's own code lies between its caller and its routers, so this travels by thread.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from moegraph import capture, ops
from moegraph.engines.monitor import Monitor
from moegraph.results import Alignment, Status, Tally


class Choice(NamedTuple):
    """One layer's experts, for each row."""

    ids: Tensor
    experts: int
    status: Tensor | None  # None from a router that stays the model's


class _Hooks(threading.local):
    def __init__(self) -> None:
        self.overrule: Callable[..., tuple[Tensor, Tensor]] | None = None  # stands in for `pick`
        self.choices: list[Choice] | None = None
        self.totals_for: Callable[[Tensor], Tally | None] | None = None  # a gate, by its logits
        self.routed: tuple[Tensor, Alignment | None] | None = None  # from a gate to its experts
        self.count: Tensor | None = None  # of the live rows, in a graph that is not ours

    def live_rows(self) -> Tensor | None:
        return capture.live_rows() if self.count is None else self.count

    def gate_chose(self, choice: Choice, alignment: Alignment | None) -> None:
        if self.choices is not None:
            self.choices.append(choice)
            self.routed = choice.ids, alignment

    def experts_got(self, ids: Tensor, experts: int) -> Alignment | None:
        """Gives the alignment of just these ids, if the gate's launch has made it."""
        routed, self.routed = self.routed, None
        if routed is None and self.choices is not None:
            self.choices.append(Choice(ids, experts, None))
        alignment = routed[1] if routed and routed[0] is ids else None
        return alignment if alignment and len(alignment.counts) == experts else None


hooks = _Hooks()


@contextmanager
def counted(
    monitor: Monitor, live: Tensor, graphed: bool, *, is_packed: bool, count: Tensor | None = None
) -> Iterator[list[Choice]]:
    """Counts the forward pass within. `live` [rows] is false for padding of any kind.

    The gates count in their own launch if it `is_packed`: it has no padding but a bucket's. Other
    padding they must route as transformers does, since it shows in the cache and the logits.
    Outside a step of ours, `count` says where a bucket's padding starts.

    Gives the layers' choices, in the order in which they are made.
    """
    choices: list[Choice] = []
    rows, padding = len(live), ~live

    def whole() -> list[Choice]:
        """A router that gets only some of the tokens does not say which."""
        return [choice for choice in choices if choice.ids.shape[0] == rows][: monitor.layers]

    def totals_for(logits: Tensor) -> Tally | None:
        layer = len(whole())
        fits = logits.shape[0] == rows and layer < monitor.layers
        return monitor.totals(layer, logits.shape[1]) if fits else None

    hooks.choices, hooks.totals_for = choices, totals_for if is_packed else None
    hooks.count = count
    try:
        yield choices
    finally:
        hooks.choices = hooks.totals_for = hooks.routed = hooks.count = None
    unrepaired = padding.view(torch.uint8)  # OK is 0 and PADDED is 1
    monitor.count_pass(unrepaired, graphed)
    left = {layer: c for layer, c in enumerate(whole()) if c.status is None or not is_packed}
    if left:
        statuses = torch.stack(
            [unrepaired if c.status is None else c.status for c in left.values()]
        )
        statuses.masked_fill_(padding, Status.PADDED.value)
        for at, (layer, choice) in enumerate(left.items()):
            ops.tally(monitor.totals(layer, choice.experts), statuses[at], choice.ids)
