"""What the manager keeps with a graph, and asks about the pass that made it."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from moegraph._native import PaddedRows
from moegraph.capture.pytree import Structure
from moegraph.capture.tracing.guard import Guard
from moegraph.capture.tracing.ledger import Extent


@dataclass
class Companion:
    result: Structure
    padded_rows: PaddedRows = PaddedRows.HARMLESS
    footprint: Sequence[Extent] = ()
    written: set[int] = field(default_factory=set)  # the arguments that are copied back
    undo: Callable[[], bool] | None = None
    guard: Guard | None = None
    after_replay: Callable[[], None] | None = None
    written_state: Sequence[weakref.ref[Tensor]] = ()  # by the segments
