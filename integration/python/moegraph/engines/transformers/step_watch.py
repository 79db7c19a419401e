"""Notices a break that edits a module which its own step has yet to run.

A graph runs a copy of that module, which lacks the edit. A check between steps comes too late, and
misses an edit that a later break undoes. So each break first checks the modules that the graph has
run since the break before, and the end of the step checks the rest.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from moegraph._native import CaptureError
from moegraph.capture.tracing.state import State
from moegraph.engines.transformers.unsupported import thread_obstacles
from moegraph.engines.transformers.watch import Watch, state_of_switches


class Unit:
    """A module and all within it, or just the module if there is a break inside."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.modules = modules
        # Its hooks and adapters count only as it starts, and the rest until it ends.
        self.switches, self.attributes = State(), State()


# What a graph has relied on: each a unit, and whether it has started there.
Runs = tuple[tuple[Unit, bool], ...]


class StepWatch:
    def __init__(
        self, model: PreTrainedModel, broken: set[nn.Module], as_they_are: set[nn.Module]
    ) -> None:
        """A user's code runs between the start and the end of each module in `broken`."""
        self._device, self._broken, self._as_they_are = model.device, broken, as_they_are
        self._is_on = False  # An assistant's stays off, since its drafts cannot change the text.
        self._units: dict[nn.Module, Unit] = {}
        if broken:
            self._divide(model)
        # While a graph's Python runs:
        self._under_way: Runs = ()
        self._since_break: Runs = ()
        # All graphs of the body end alike, and so do those of the head.
        self._last_of_body: Runs = ()
        self._last_of_head: Runs = ()

    def start_call(self, watch: Watch) -> None:
        """Takes the model as it is now, which `watch` has found the graphs to fit."""
        for unit in self._units.values():
            if not (self._is_on and unit.switches.holds() and unit.attributes.holds()):
                unit.switches = state_of_switches(unit.modules, watch.placement.hooked)
                unit.attributes = watch.state_read_by(unit.modules)
        self._is_on = True

    def follow(self, module: nn.Module, twin: Any) -> None:
        """Has the module's copy tell when it runs."""
        if unit := self._units.get(module):
            twin.forward = partial(self._run, unit, twin.forward)

    def run_body(self, body: Callable[[], Tensor]) -> Tensor:
        hidden, last = self._run_graph(body, ())
        self._last_of_body = self._last_of_body or last
        return hidden

    def run_head(self, head: Callable[[], Tensor]) -> Tensor:
        logits, last = self._run_graph(head, self._last_of_body)
        self._last_of_head = self._last_of_head or last
        return logits

    def reach_break(self) -> Runs:
        """Gives what that break must `check`."""
        runs, self._since_break = self._since_break, self._under_way
        return runs

    def end_step(self) -> None:
        self.check(self._last_of_head)

    def check(self, runs: Runs) -> None:
        if not (runs and self._is_on):
            return
        changes = chain(
            (unit.attributes.first_change() for unit, _ in runs),
            (unit.switches.first_change() for unit, has_started in runs if has_started),
            thread_obstacles(self._device),
        )
        if change := next(filter(None, changes), None):
            raise CaptureError(
                f"a hook or another break has changed what the rest of its step runs ({change}), "
                "and a graph cannot follow that; make the edit between steps, as in a logits "
                "processor, write to a tensor in place, or call handle.disable()"
            )

    def _divide(self, module: nn.Module) -> None:
        if module in self._as_they_are:
            return
        if self._broken.isdisjoint(module.modules()):
            self._units[module] = Unit([m for m in module.modules() if m not in self._as_they_are])
            return
        # Nothing calls a list of modules, so it counts with its owner.
        lists = [m for m in module.children() if isinstance(m, nn.ModuleList | nn.ModuleDict)]
        self._units[module] = Unit([module, *lists])
        for child in chain(module.children(), *(each.children() for each in lists)):
            if child not in lists:
                self._divide(child)

    def _run(self, unit: Unit, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer = self._under_way
        self._under_way += ((unit, False),)
        self._since_break += ((unit, True),)
        try:
            return forward(*args, **kwargs)
        finally:
            self._under_way = outer

    def _run_graph(self, graph: Callable[[], Tensor], first: Runs) -> tuple[Tensor, Runs]:
        self._under_way, self._since_break = (), first
        try:
            return graph(), self._since_break
        finally:
            self._since_break = ()
