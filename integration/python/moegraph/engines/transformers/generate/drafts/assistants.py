"""Keeps the graphs of a model's assistants, for as long as the caller keeps those."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from moegraph.engines.transformers.generate.driver import alias
from moegraph.engines.transformers.generate.runner import GenerateRunner
from moegraph.engines.transformers.generate.runners import Runners
from moegraph.engines.transformers.models.parts import runs_on_graphs
from moegraph.engines.transformers.watch import Watches


class Assistants:
    """Their runners are apart from any handle's, so that they count in no statistics."""

    def __init__(self, buckets: Sequence[int]) -> None:
        self._buckets = buckets
        self._known: WeakKeyDictionary[Any, tuple[Watches, Runners]] = WeakKeyDictionary()

    def runner_of(self, model: Any) -> GenerateRunner | None:
        """None for a model that graphs cannot serve."""
        if not runs_on_graphs(model):
            return None
        if model not in self._known:
            other = alias(model, type(model))  # which does not keep the key alive
            self._known[model] = Watches(other), Runners(other, self._buckets)
        watches, runners = self._known[model]
        watch = watches.now()
        return None if watch.obstacles else runners.follow(watch)

    def free_graphs(self) -> None:
        while self._known:
            _, (_, runners) = self._known.popitem()
            runners.free_graphs()
