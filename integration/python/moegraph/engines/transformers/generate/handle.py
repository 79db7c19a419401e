"""Switches a model's `generate` to the graphs and back."""

import inspect
import logging
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

import transformers

from moegraph import capture
from moegraph.capture.errors import users_level
from moegraph.engines.monitor import Monitor
from moegraph.engines.status import Part, table
from moegraph.engines.transformers import lora
from moegraph.engines.transformers.generate.call import Call
from moegraph.engines.transformers.generate.decoding import decode
from moegraph.engines.transformers.generate.drafts.assistants import Assistants
from moegraph.engines.transformers.generate.driver import generate_with
from moegraph.engines.transformers.generate.runner import GenerateRunner
from moegraph.engines.transformers.generate.runners import Runners
from moegraph.engines.transformers.models.parts import check_is_mixture, runs_on_graphs
from moegraph.engines.transformers.moe.forcing import check_routers_are_whole, forcible_routers
from moegraph.engines.transformers.moe.recording import Recording
from moegraph.engines.transformers.provenance import restates_method
from moegraph.engines.transformers.runner import DEFAULT_BUCKETS, GRAPH_COUNTERS
from moegraph.engines.transformers.sampling import checked_seeds
from moegraph.engines.transformers.unsupported import call_obstacles, global_obstacles
from moegraph.engines.transformers.watch import Watch, Watches
from moegraph.results import Routing

_COUNTERS = (*GRAPH_COUNTERS, "steps", "stock_calls", "drafted_tokens", "accepted_tokens")
# The keyword by which `record` reaches our `generate` through a wrapper's.
_RECORDING = "moegraph_recording"
_logger = logging.getLogger("moegraph")
_in_step = ContextVar("in_step", default=False)


class Handle:
    """A model's link to its graphs, as `moegraph.enable` returns it."""

    def __init__(self, model: Any, buckets: Sequence[int]) -> None:
        self.buckets = tuple(buckets)
        capture.graphed(len, self.buckets)  # has them checked now
        self._model = model
        self._is_listed = runs_on_graphs(model)
        self._given = weakref.ref(model)  # to `enable`: the model, or peft's wrapper of it
        self._runners = Runners(model, self.buckets)
        self._watches = Watches(model)
        self._assistants = Assistants(self.buckets)
        self._is_enabled = True
        self._counts: Counter[str] = Counter()
        self._warned: set[str] = set()
        # Calls from several threads share the graphs, and take turns step by step.
        self._lock = threading.RLock()

    @property
    def _runner(self) -> GenerateRunner | None:
        return self._runners.last

    def stats(self) -> dict[str, Any]:
        """Totals since `enable`. A prompt makes two graphed calls, and each further step one."""
        with self._lock:
            counts = self._counts + self._runners.counters()
            monitor = self._runner.monitor if self._runner else Monitor(0, "cpu", _logger)
            return {name: counts[name] for name in _COUNTERS} | monitor.read()

    def record(self, *args: Any, **kwargs: Any) -> tuple[Any, Routing]:
        """Returns `model.generate(*args, **kwargs)`, and the experts that each token was given.

        `moegraph.force_routing` makes a later forward pass take them.
        """
        if not self._is_enabled:
            raise ValueError("record: this handle has been disabled")
        if _handle_of(self._model) is not self:
            raise ValueError("record: model.generate was replaced, and recording would skip that")
        check_routers_are_whole("record", self._model)
        recording = Recording()
        given = self._given()
        model = self._model if given is None else given
        output = model.generate(*args, **kwargs, **{_RECORDING: recording})
        return output, recording.finish(getattr(output, "sequences", output))

    def parts(self) -> dict[str, Part]:
        """Whether "gate", "alignment", "sampler" and "graphs" are active, and how or why not."""
        if obstacles := ", ".join([*self._model_obstacles(), *global_obstacles()]):
            stock = Part(False, f"generate takes transformers' own path because of {obstacles}")
            return dict.fromkeys(("gate", "alignment", "sampler", "graphs"), stock)
        runner, _ = self._follow_model()
        network = runner.network
        return {
            "gate": network.patch.gate_part(),
            "alignment": network.patch.alignment_part(),
            "sampler": runner.sampler_part,
            "graphs": Part(True, network.describe(self.buckets)),
        }

    def disable(self) -> None:
        """Gives the model its own `generate` back, and frees the graphs."""
        with self._lock:
            self._is_enabled = False
            for name, value in list(vars(self._model).items()):
                if isinstance(value, _Override) and value.handle is self:
                    del vars(self._model)[name]
            self._runners.free_graphs()
            self._assistants.free_graphs()

    def _forget_load(self) -> None:
        if self._runner:
            self._runner.monitor.reset()

    def _announce(self) -> None:
        """Logs the table, and warns of each part that stays the model's own."""
        name, parts = type(self._model).__name__, self.parts()
        _logger.info("%s", table(f"transformers, for {name}", **parts))
        if not self._is_listed:
            self._warn_once(f"moegraph: {name} keeps its router; {parts['gate'].detail}")
        elif self._runner:
            self._warn_of_kept_parts(self._runner)

    def _warn_of_kept_parts(self, runner: GenerateRunner) -> None:
        patch, start = runner.network.patch, f"moegraph: {type(self._model).__name__} keeps its"
        for part, kept in (("router", patch.kept), ("experts", patch.kept_experts)):
            if reasons := "; ".join(f"{name}, because {why}" for name, why in kept.items()):
                self._warn_once(f"{start} {part} {reasons}")
        if not runner.sampler_part.active:
            self._warn_once(f"{start} sampler, because {runner.sampler_part.detail}")

    def _model_obstacles(self) -> list[str]:
        if not self._is_listed:
            return [f"the architecture of {type(self._model).__name__}"]
        if _in_step.get():
            return ["a call from within a step, as by a hook"]
        with self._lock:
            return self._watches.now().obstacles

    def _getstate(self) -> dict[str, Any]:
        """Keeps our `generate` out of a copy of the model, where it would run the original."""
        kind: Any = type(self._model)
        state = kind.__getstate__(self._model)
        return {name: value for name, value in state.items() if not isinstance(value, _Override)}

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        if not self._is_enabled:  # A user's wrapper still holds our `generate`.
            return type(model).generate(model, *args, **kwargs)
        recording: Recording | None = kwargs.pop(_RECORDING, None)
        seeds = checked_seeds(kwargs.pop("seeds", None))
        if not (obstacles := self._model_obstacles()):
            arguments = _by_name(model, args, kwargs)
            obstacles = list(dict.fromkeys(call_obstacles(model, arguments)))
        if reason := ", ".join(obstacles):
            if seeds is not None and recording is None:
                raise ValueError(f"generate: seeds need moegraph, which cannot serve {reason}")
            self._leave_graphs(recording, reason)
            return type(model).generate(model, *args, **kwargs)
        runner, watch = self._follow_model()
        if recording is not None:
            forcible_routers("record", model, runner.network.patch)
        self._warn_of_kept_parts(runner)
        call = Call(
            model,
            runner,
            turn=self._lock,
            step=self._step,
            add_to_stats=self._count,
            change=watch.change,
            leave_graphs=partial(self._leave_graphs, recording),
            warn=self._warn_once,
            assistant_runner=self._assistant_runner,
            seeds=seeds,
            recording=recording,
        )
        output = generate_with(partial(decode, call), model, arguments)
        with self._lock:
            runner.monitor.poll(wait=True)
        return output

    def _leave_graphs(self, recording: Recording | None, reason: str) -> None:
        if recording is not None:
            raise ValueError(f"record: it needs the graphs, which cannot serve {reason}")
        self._count({"stock_calls": 1})
        self._warn_once(f"moegraph cannot serve {reason}; generate takes transformers' own path")

    def _follow_model(self) -> tuple[GenerateRunner, Watch]:
        with self._lock:
            watch = self._watches.last
            assert watch is not None
            runner = self._runners.follow(watch)
            runner.network.watch.start_call(watch)
            return runner, watch

    def _assistant_runner(self, assistant: Any) -> GenerateRunner | None:
        with self._lock:
            return self._assistants.runner_of(assistant)

    def _count(self, counts: Mapping[str, int]) -> None:
        with self._lock:
            self._counts.update(counts)

    def _step(self, runner: GenerateRunner, *args: Any, is_prompt: bool) -> Any:
        with self._lock:
            outside = _in_step.set(True)
            try:
                return runner.step(*args, is_prompt=is_prompt)
            finally:
                _in_step.reset(outside)

    def _warn_once(self, message: str) -> None:
        with self._lock:
            is_new = message not in self._warned
            self._warned.add(message)
        if is_new:
            warnings.warn(message, stacklevel=users_level(*transformers.__path__))


def _by_name(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    arguments = _signature(type(model).generate).bind(model, *args, **kwargs).arguments
    del arguments["self"]
    arguments.update(arguments.pop("kwargs", {}))
    return arguments


_signature = lru_cache(maxsize=4)(inspect.signature)


class _Override:
    """An attribute of an enabled model, which hides the method `name` of its class."""

    def __init__(self, handle: Handle, name: str, method: Callable[..., Any]) -> None:
        self.handle, self._name, self._method = handle, name, method
        model = handle._model
        self.__signature__ = inspect.signature(getattr(type(model), name).__get__(model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._method(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Graphs cannot be copied, so a copy of whatever holds this gets the class's method."""
        model = self.handle._model
        return partial, (getattr(type(model), self._name), model)


def _handle_of(model: Any) -> Handle | None:
    generate = vars(model).get("generate")
    is_ours = isinstance(generate, _Override) and generate.handle._model is model
    return generate.handle if is_ours and generate.handle._is_enabled else None


def attach(given: Any, buckets: Sequence[int] | None) -> Handle:
    handle = _attach(lora.without_wrapper(given), buckets)
    handle._given = weakref.ref(given)
    return handle


def _attach(model: Any, buckets: Sequence[int] | None) -> Handle:
    check_is_mixture(model)
    if handle := _handle_of(model):
        if buckets is not None and tuple(buckets) != handle.buckets:
            raise ValueError(
                f"enable: buckets is {tuple(buckets)}, but the model is already enabled with "
                f"{handle.buckets}; disable it first"
            )
        return handle
    own = vars(model).get("generate")
    is_copy = isinstance(own, partial) and own.func is type(model).generate and not own.keywords
    if not (
        own is None or is_copy or isinstance(own, _Override) or restates_method(model, "generate")
    ):
        raise ValueError("enable: model.generate was replaced; accepted is transformers' own")

    handle = Handle(model, DEFAULT_BUCKETS if buckets is None else buckets)
    handle._announce()
    for name, method in (("generate", handle._generate), ("__getstate__", handle._getstate)):
        vars(model)[name] = _Override(handle, name, method)
    return handle
