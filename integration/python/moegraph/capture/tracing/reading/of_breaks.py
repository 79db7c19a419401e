"""What a step's breaks read in their first run. A segment that sets it is not replayed."""

from collections.abc import Callable
from typing import Any

from moegraph.capture.parameters import body_of
from moegraph.capture.tracing.reading import facts, libraries
from moegraph.capture.tracing.reading.effects import Touched
from moegraph.capture.tracing.reading.reads import Reads
from moegraph.capture.tracing.reading.values import is_container


class BreakReads:
    def __init__(self, step: Callable[..., Any]) -> None:
        self.found: Touched = {}
        code = getattr(body_of(step), "__code__", None)
        # The adapters' own steps leave nothing to their breaks, which are many.
        self.is_on = not (code and libraries.is_adapter(code))
        self._reads = Reads()

    def follow(self, fn: Callable[..., Any], run: Callable[[], Any]) -> Any:
        """`run` calls `fn`."""
        if not self.is_on:
            return run()
        try:
            return self._reads.follow(fn, run)
        finally:
            for node in self._reads.objects:
                keys = self.found.setdefault(id(node.value), set())
                for fact in node.facts:
                    if not (fact.watch is facts.attribute and is_container(node.value)):
                        keys.add(fact.arguments[-1] if fact.arguments else ...)
            self._reads.objects.clear()
