"""What the passes of one call share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from moegraph.capture.backends.base import Backend
from moegraph.capture.pytree import Structure, Value, has_rows


@dataclass(frozen=True)
class Definition:
    """What is known of a step before any call."""

    fn: Callable[..., Any]
    buckets: tuple[int, ...]
    pad_values: dict[str, float]
    debug: bool
    # As an engine's own graphs would run it: padding, Python values and keepers are its business.
    is_bare: bool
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
