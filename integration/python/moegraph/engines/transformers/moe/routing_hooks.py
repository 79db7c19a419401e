"""Where a forward pass shows its choice of experts, and where that choice can be overruled.

The model's own code lies between its caller and its routers, so this travels by thread.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from moegraph import Status
from moegraph.engines.monitor import Monitor


class Choice(NamedTuple):
    """One layer's experts, for each row."""

    ids: Tensor
    experts: int
    status: Tensor | None  # None from a router that stays the model's


class _Tap(threading.local):
    def __init__(self) -> None:
        self.overrule: Callable[..., tuple[Tensor, Tensor]] | None = None  # stands in for `pick`
        self.choices: list[Choice] | None = None
        self._gate_has_chosen = False

    def listen(self) -> list[Choice]:
        self.choices, self._gate_has_chosen = [], False
        return self.choices

    def gate_chose(self, choice: Choice) -> None:
        if self.choices is not None:
            self.choices.append(choice)
            self._gate_has_chosen = True

    def experts_got(self, ids: Tensor, experts: int) -> None:
        if self.choices is not None and not self._gate_has_chosen:
            self.choices.append(Choice(ids, experts, None))
        self._gate_has_chosen = False


tap = _Tap()


@contextmanager
def counted(monitor: Monitor, live: Tensor, graphed: bool) -> Iterator[list[Choice]]:
    """Counts the forward pass within. `live` [rows] is false for padding of any kind.

    Gives the layers' choices, in the order in which they are made.
    """
    choices = tap.listen()
    try:
        yield choices
    finally:
        tap.choices = None
    padding = ~live
    unrepaired = padding.view(torch.uint8)  # OK is 0 and PADDED is 1
    monitor.count_pass(unrepaired, graphed)
    # A router that gets only some of the tokens does not say which.
    whole = [choice for choice in choices if len(choice.ids) == len(live)][: monitor.layers]
    if whole:
        statuses = torch.stack([unrepaired if c.status is None else c.status for c in whole])
        statuses.masked_fill_(padding, Status.PADDED.value)
        for layer, choice in enumerate(whole):
            monitor.count_gate(layer, statuses[layer], choice.ids, choice.experts)
