"""Notices a break that edits a module which its own step has yet to run.

A graph runs a copy of that module, which lacks the edit. A check between steps comes too late, and
misses an edit that a later break undoes. So each break first checks the modules that the graph has
run since the break before, and the end of the step checks the rest.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from moegraph._native import CaptureError
from moegraph.capture.tracing.state import State
from moegraph.engines.transformers.unsupported import thread_obstacles
from moegraph.engines.transformers.watch import Watch, state_of_switches

Numbers = tuple[int, ...]


class _Part(NamedTuple):
    """The attributes or the switches of some modules."""

    modules: list[nn.Module]
    is_of_switches: bool


class StepWatch:
    def __init__(
        self, model: PreTrainedModel, broken: set[nn.Module], as_they_are: set[nn.Module]
    ) -> None:
        """A user's code runs between the start and the end of each module in `broken`."""
        self._device = model.device
        self._parts: list[_Part] = []
        self._states: list[State] = []  # of each part
        # What counts when a module starts, and again when it ends.
        self._around: dict[nn.Module, tuple[Numbers, Numbers]] = {}
        self._since_break: Numbers = ()  # while a graph's Python runs
        # All graphs of the body end with the same parts, and so do those of the head.
        self._last_of_body: Numbers = ()
        self._last_of_head: Numbers = ()
        self._broken, self._as_they_are = broken, as_they_are
        if broken:
            self._divide(model)

    def start_call(self, watch: Watch) -> None:
        """Takes the model as it is now, which `watch` has found the graphs to fit."""
        self._states = self._states or [
            state_of_switches(modules, watch.placement.hooked) if of_switches else watch.of(modules)
            for modules, of_switches in self._parts
        ]
        for state in self._states:
            if not state.holds():
                state.seal()

    def follow(self, module: nn.Module, twin: Any) -> None:
        """Has the module's copy tell when it runs."""
        if around := self._around.get(module):
            twin.forward = partial(self._run, twin.forward, *around)

    def run_body(self, body: Callable[[], Tensor]) -> Tensor:
        hidden, last = self._run_graph(body, ())
        self._last_of_body = self._last_of_body or last
        return hidden

    def run_head(self, head: Callable[[], Tensor]) -> Tensor:
        logits, last = self._run_graph(head, self._last_of_body)
        self._last_of_head = self._last_of_head or last
        return logits

    def reach_break(self) -> Numbers:
        """Gives what that break must `check`."""
        numbers, self._since_break = self._since_break, ()
        return numbers

    def end_step(self) -> None:
        self.check(self._last_of_head)

    def check(self, numbers: Numbers) -> None:
        if not (numbers and self._states):
            return
        changes = (self._states[each].first_change() for each in numbers)
        if change := next(filter(None, changes), None) or next(
            thread_obstacles(self._device), None
        ):
            raise CaptureError(
                f"a hook or another break has changed what the rest of its step runs ({change}), "
                "and a graph cannot follow that; make the edit between steps, as in a logits "
                "processor, write to a tensor in place, or call handle.disable()"
            )

    def _divide(self, module: nn.Module) -> None:
        """A module with no break inside counts as one, with all that it holds."""
        if module in self._as_they_are:
            return
        if self._broken.isdisjoint(module.modules()):
            within = [each for each in module.modules() if each not in self._as_they_are]
            self._around[module] = (self._add(within, True), self._add(within, False)), ()
            return
        own = [module, *_lists_in(module)]
        attributes = self._add(own, False)
        self._around[module] = (self._add(own, True), attributes), (attributes,)
        for child in (child for each in own for child in each.children() if child not in own):
            self._divide(child)

    def _add(self, modules: list[nn.Module], is_of_switches: bool) -> int:
        self._parts.append(_Part(modules, is_of_switches))
        return len(self._parts) - 1

    def _run(
        self,
        forward: Callable[..., Any],
        start: Numbers,
        end: Numbers,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._since_break += start
        results = forward(*args, **kwargs)
        self._since_break += end
        return results

    def _run_graph(self, graph: Callable[[], Tensor], first: Numbers) -> tuple[Tensor, Numbers]:
        self._since_break = first
        try:
            return graph(), self._since_break
        finally:
            self._since_break = ()


def _lists_in(module: nn.Module) -> Iterable[nn.Module]:
    """Nothing calls these, so they count with their owner."""
    return (each for each in module.children() if isinstance(each, nn.ModuleList | nn.ModuleDict))
