"""Reads the traces of eager runs for the operation that is at fault."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from moegraph.checking.comparison import Difference
from moegraph.checking.runs import Outcome, Run
from moegraph.checking.watcher import Event


class Drift(NamedTuple):
    """Something that a graph freezes, and that differs between two eager calls."""

    what: Literal["constants", "operations", "generators", "addresses", "layouts"]
    captured: Event
    later: Event
    outcome: Outcome


def drifts(run: Run) -> Iterator[Drift]:
    """Holds later calls against a bucket's second, which is what the recording pass sees."""
    calls: dict[int, list[Outcome]] = {}
    for outcome in run.outcomes:
        calls.setdefault(outcome.batch.bucket, []).append(outcome)
    for outcomes in calls.values():
        for later in outcomes[2:]:
            yield from _drifts(outcomes[1], later)


def _drifts(captured: Outcome, later: Outcome) -> Iterator[Drift]:
    traces = ([e for e in call.events if not e.in_break] for call in (captured, later))
    for one, other in itertools.zip_longest(*traces):
        if one is None or other is None or one.name != other.name:
            yield Drift("operations", one or other, other or one, later)
            return
        if one.constants != other.constants:
            yield Drift("constants", one, other, later)
        elif one.generator != other.generator:
            yield Drift("generators", one, other, later)
        elif one.outside != other.outside:
            yield Drift("addresses", one, other, later)
        elif one.layouts != other.layouts:
            yield Drift("layouts", one, other, later)


def origin(reference: Run, other: Run, difference: Difference) -> Event | None:
    """The operation at which a difference entered the live rows for good. Needs detailed runs.

    A tensor in another order than the rows', such as what `dispatch` gives, differs harmlessly. So
    a difference is followed along the flow of data, and forgotten where live rows agree again.
    """
    origins: dict[int, Event] = {}
    calls = list(zip(reference.outcomes, other.outcomes, strict=False))[: difference.at + 1]
    if len(calls) <= difference.at:
        return None
    writers: dict[int, Event] = {}
    for expected, got in calls:
        twins = dict(_keyed(expected.events))
        for key, event in _keyed(got.events):
            twin = twins.get(key)
            digests = twin.digests.values() if twin else ()
            inherited = next((origins[read] for read in event.reads if read in origins), event)
            for (storage, digest), theirs in zip(event.digests.items(), digests, strict=False):
                writers[storage] = event
                if digest == theirs:
                    origins.pop(storage, None)
                else:
                    origins[storage] = inherited
    seen = calls[-1][1].tensors.get(difference.name)
    return origins.get(seen.storage, writers.get(seen.storage)) if seen else None


def _keyed(events: list[Event]) -> Iterator[tuple[tuple[str, str, int], Event]]:
    """Keys that pair the events of two runs even where a break takes another path."""
    counts: Counter[tuple[str, str]] = Counter()
    for event in events:
        counts[event.name, event.line] += 1
        yield (event.name, event.line, counts[event.name, event.line]), event
