"""What the passes of one call share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from moegraph._native import DEFAULT_MAX_GRAPHS
from moegraph.capture.backends.base import Backend
from moegraph.capture.pytree import Structure, Value, has_rows


@dataclass(frozen=True)
class Definition:
    """What is known of a step before any call: the arguments of `graphed`."""

    fn: Callable[..., Any]
    buckets: tuple[int, ...]
    pad_values: dict[str, float]
    max_graphs: int = DEFAULT_MAX_GRAPHS
    borrow: bool = False
    memory_budget: int | None = None
    debug: bool = False
    # As an engine's own graphs would run it: padding, Python values and keepers are its business.
    is_bare: bool = False
    keepers: set[str] = field(default_factory=set)  # the lines of breaks that were caught keeping


@dataclass(frozen=True)
class Call:
    definition: Definition
    backend: Backend
    arguments: Structure
    values: list[Value]
    is_ahead: bool  # of time: a capture on padded rows alone
    is_forced: bool  # into a bucket, by `in_bucket`

    @property
    def live(self) -> int:
        counts = (len(value.tensor) for value in self.values if has_rows(value))
        return 0 if self.is_ahead else next(counts, 0)
