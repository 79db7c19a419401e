"""Switches a model's `generate` to the graphs and back."""

import inspect
import logging
import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import moegraph
from moegraph.engines.monitor import Monitor
from moegraph.engines.status import Part, table
from moegraph.engines.transformers.decoding import Call, decode, generate_with
from moegraph.engines.transformers.families import Anatomy, family_of
from moegraph.engines.transformers.forcing import forcible_routers
from moegraph.engines.transformers.obstacles import call_obstacles, model_obstacles
from moegraph.engines.transformers.recording import Recording
from moegraph.engines.transformers.runner import GRAPH_COUNTERS, Runner
from moegraph.engines.transformers.sampling import checked_seeds
from moegraph.engines.transformers.shadow import fingerprint

DEFAULT_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)

_COUNTERS = (*GRAPH_COUNTERS, "steps", "stock_calls")
_logger = logging.getLogger("moegraph")


class Handle:
    """A model's link to its graphs, as `moegraph.enable` returns it."""

    def __init__(self, model: Any, buckets: Sequence[int]) -> None:
        self.buckets = tuple(buckets)
        moegraph.graphed(len, self.buckets)  # has them checked now
        self._model = model
        self._family = family_of(model)
        self._runner: Runner | None = None
        self._fingerprint: list[object] | None = None
        self._counts: Counter[str] = Counter()
        self._warned: set[str] = set()
        # Calls from several threads share the graphs, and take turns step by step.
        self._lock = threading.RLock()

    def stats(self) -> dict[str, Any]:
        """Totals since `enable`. A prompt makes two graphed calls, and each further step one."""
        with self._lock:
            counts = self._counts + (self._runner.counters() if self._runner else Counter())
            monitor = self._runner.monitor if self._runner else Monitor(0, "cpu", _logger)
            return {name: counts[name] for name in _COUNTERS} | monitor.read()

    def record(self, *args: Any, **kwargs: Any) -> tuple[Any, moegraph.Routing]:
        """Returns `model.generate(*args, **kwargs)`, and the experts that each token was given.

        `moegraph.force_routing` makes a later forward pass take them.
        """
        if _handle_of(self._model) is not self:
            raise ValueError("record: this handle has been disabled")
        forcible_routers("record", Anatomy.of(self._model).decoder)
        recording = Recording()
        output = self._generate(self._model.generate.bind(args, kwargs), recording)
        return output, recording.finish(getattr(output, "sequences", output))

    def parts(self) -> dict[str, Part]:
        """Whether "gate", "alignment", "sampler" and "graphs" are active, and how or why not."""
        if obstacles := ", ".join(self._model_obstacles()):
            stock = Part(False, f"generate takes transformers' own path because of {obstacles}")
            return dict.fromkeys(("gate", "alignment", "sampler", "graphs"), stock)
        network = self._follow_model().network
        return {
            "gate": network.swap.gate_part(),
            "alignment": network.swap.alignment_part(),
            "sampler": Part(True, "in the graph"),
            "graphs": Part(True, network.describe(self.buckets)),
        }

    def disable(self) -> None:
        """Gives the model its own `generate` back, and frees the graphs."""
        with self._lock:
            if _handle_of(self._model) is self:
                del self._model.generate
            if self._runner:
                self._runner.free_graphs()

    def _forget_load(self) -> None:
        if self._runner:
            self._runner.monitor.reset()

    def _announce(self) -> str | None:
        """Logs the table, and returns the warning that is due if a router stays."""
        name, parts = type(self._model).__name__, self.parts()
        _logger.info("%s", table(f"transformers, for {name}", **parts))
        if self._family is None:
            return f"moegraph: {name} keeps its router; {parts['gate'].detail}"
        if self._runner and self._runner.network.swap.kept:
            kept = self._runner.network.swap.kept.items()
            reasons = "; ".join(f"{router}, because {why}" for router, why in kept)
            return f"moegraph: {name} keeps its router {reasons}"
        return None

    def _model_obstacles(self) -> list[str]:
        if self._family is None:
            return [f"the architecture of {type(self._model).__name__}"]
        return list(dict.fromkeys(model_obstacles(self._model)))

    def _generate(self, arguments: dict[str, Any], recording: Recording | None = None) -> Any:
        model, seeds = self._model, checked_seeds(arguments.pop("seeds", None))
        obstacles = self._model_obstacles()
        if self._family is not None:
            obstacles[:0] = dict.fromkeys(call_obstacles(model, arguments))
        if reason := ", ".join(obstacles):
            if recording is not None:
                raise ValueError(f"record: it needs the graphs, which cannot serve {reason}")
            if seeds is not None:
                raise ValueError(f"generate: seeds need moegraph, which cannot serve {reason}")
            with self._lock:
                self._counts["stock_calls"] += 1
            self._warn_once(
                f"moegraph cannot serve {reason}; generate takes transformers' own path"
            )
            return type(model).generate(model, **arguments)
        runner = self._follow_model()
        call = Call(model, runner, partial(self._step, runner), seeds, recording)
        output = generate_with(partial(decode, call), model, arguments)
        with self._lock:
            runner.monitor.poll(wait=True)
        return output

    def _follow_model(self) -> Runner:
        """Starts afresh if the model was moved, cast or edited since the last call."""
        assert self._family is not None
        current = fingerprint(self._model)
        with self._lock:
            if self._runner is None or current != self._fingerprint:
                runner = Runner(self._model, self._family, self.buckets)
                if self._runner:
                    self._runner.free_graphs()
                    self._counts += self._runner.counters()
                    runner.monitor.continue_from(self._runner.monitor)
                self._runner, self._fingerprint = runner, current
            return self._runner

    def _step(self, runner: Runner, *args: Any) -> moegraph.Samples:
        with self._lock:
            self._counts["steps"] += 1
            return runner.step(*args)

    def _warn_once(self, message: str) -> None:
        with self._lock:
            is_new = message not in self._warned
            self._warned.add(message)
        if is_new:
            warnings.warn(message, stacklevel=4)


class _Generate:
    """The `generate` attribute of an enabled model."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        model = handle._model
        self.__signature__ = inspect.signature(type(model).generate.__get__(model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.handle._generate(self.bind(args, kwargs))

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments, all by name."""
        arguments = self.__signature__.bind(*args, **kwargs).arguments
        arguments.update(arguments.pop("kwargs", {}))
        return arguments

    def __reduce__(self) -> tuple[Any, ...]:
        """Graphs cannot be copied, so a copied or pickled model is not enabled."""
        model = self.handle._model
        return partial, (type(model).generate, model)


def _handle_of(model: Any) -> Handle | None:
    generate = vars(model).get("generate")
    return generate.handle if isinstance(generate, _Generate) else None


def attach(model: Any, buckets: Sequence[int] | None) -> Handle:
    family_of(model)
    if handle := _handle_of(model):
        if buckets is not None and tuple(buckets) != handle.buckets:
            raise ValueError(
                f"enable: buckets is {tuple(buckets)}, but the model is already enabled with "
                f"{handle.buckets}; disable it first"
            )
        return handle
    own = vars(model).get("generate")
    is_copy = isinstance(own, partial) and own.func is type(model).generate and not own.keywords
    if own is not None and not is_copy:
        raise ValueError("enable: model.generate was replaced; accepted is transformers' own")

    handle = Handle(model, DEFAULT_BUCKETS if buckets is None else buckets)
    if warning := handle._announce():
        warnings.warn(warning, stacklevel=3)
    model.generate = _Generate(handle)
    return handle
