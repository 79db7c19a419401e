"""Keeps a model's graphs while its adapters are switched, and its hooks come and go."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from transformers import PreTrainedModel

from moegraph.capture.tracing.state import State
from moegraph.engines.transformers.generate.runner import GenerateRunner
from moegraph.engines.transformers.watch import MOST_SETTINGS, Watch


class _Entry(NamedTuple):
    runner: GenerateRunner
    copied: State  # what it took from the model

    def fits(self) -> bool:
        return self.copied.holds() and self.runner.network.patch.still_fits()


class Runners:
    """One for each placement that the model has had since it was last moved, cast or edited."""

    def __init__(self, model: PreTrainedModel, buckets: Sequence[int]) -> None:
        self._model, self._buckets = model, buckets
        self._entries: dict[Hashable, _Entry] = {}
        self._dropped: Counter[str] = Counter()
        self.last: GenerateRunner | None = None

    def follow(self, watch: Watch) -> GenerateRunner:
        """The one for the model as `watch` has found it."""
        entry = self._entries.get(watch.placement.key)
        runner = entry.runner if entry and entry.fits() else self._add(watch)
        if self.last and self.last.monitor is not runner.monitor:
            runner.monitor.continue_from(self.last.monitor)
        runner.network.adapters.read_scalings()
        self.last = runner
        return runner

    def counters(self) -> Counter[str]:
        return sum((each.runner.counters() for each in self._entries.values()), self._dropped)

    def free_graphs(self) -> None:
        for each in self._entries.values():
            each.runner.free_graphs()

    def _add(self, watch: Watch) -> GenerateRunner:
        entries = self._entries.values()
        # A pool's graphs can only be freed together, so one too many drops them all.
        joins = len(entries) < MOST_SETTINGS and all(each.fits() for each in entries)
        sibling = self.last if joins else None
        runner = GenerateRunner(self._model, self._buckets, watch.placement, sibling)
        if not joins:
            self.free_graphs()
            self._dropped, self._entries = self.counters(), {}
        self._entries[watch.placement.key] = _Entry(runner, watch.copied)
        return runner
