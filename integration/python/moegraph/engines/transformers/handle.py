"""Switches a model's `generate` to the graphs and back."""

import inspect
import logging
import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

import moegraph
from moegraph.engines.transformers.decoding import decode, generate_with
from moegraph.engines.transformers.families import family_of
from moegraph.engines.transformers.obstacles import call_obstacles, model_obstacles
from moegraph.engines.transformers.runner import GRAPH_COUNTERS, Runner
from moegraph.engines.transformers.shadow import fingerprint

DEFAULT_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)

_COUNTERS = (*GRAPH_COUNTERS, "steps", "stock_calls", "empty_rows", "nonfinite_rows")
_logger = logging.getLogger("moegraph")


class Handle:
    """A model's link to its graphs, as `moegraph.enable` returns it."""

    def __init__(self, model: Any, buckets: Sequence[int]) -> None:
        self.buckets = tuple(buckets)
        self._model = model
        self._family = family_of(model)
        self._runner = Runner(model, self._family, self.buckets)
        self._fingerprint: list[object] | None = None
        self._counts: Counter[str] = Counter()
        self._warned: set[str] = set()
        # Calls from several threads share the graphs, and take turns step by step.
        self._lock = threading.RLock()

    def stats(self) -> dict[str, int]:
        """Totals since `enable`. A step makes two graphed calls: the body and the head."""
        with self._lock:
            counts = self._counts + self._runner.counters()
        return {name: counts[name] for name in _COUNTERS}

    def disable(self) -> None:
        """Gives the model its own `generate` back, and frees the graphs."""
        with self._lock:
            if _handle_of(self._model) is self:
                del self._model.generate
            self._runner.free_graphs()

    def _generate(self, arguments: dict[str, Any]) -> Any:
        model = self._model
        obstacles = dict.fromkeys([*call_obstacles(model, arguments), *model_obstacles(model)])
        if obstacles:
            self._report_stock_call(", ".join(obstacles))
            return type(model).generate(model, **arguments)
        self._follow_model()
        return generate_with(partial(decode, self._step, self._report_status), model, arguments)

    def _follow_model(self) -> None:
        """Starts afresh if the model was moved, cast or edited since the last call."""
        current = fingerprint(self._model)
        with self._lock:
            if current != self._fingerprint:
                self._runner.free_graphs()
                runner = Runner(self._model, self._family, self.buckets)
                self._counts += self._runner.counters()
                self._runner, self._fingerprint = runner, current

    def _step(self, *args: Any) -> moegraph.Samples:
        with self._lock:
            self._counts["steps"] += 1
            return self._runner.step(*args)

    def _report_stock_call(self, reason: str) -> None:
        with self._lock:
            self._counts["stock_calls"] += 1
            is_new = reason not in self._warned
            self._warned.add(reason)
        if is_new:
            message = f"moegraph cannot serve {reason}; generate takes transformers' own path"
            warnings.warn(message, stacklevel=4)

    def _report_status(self, status: Tensor) -> None:
        rows = Counter(status.tolist())
        empty, nonfinite = rows[moegraph.Status.EMPTY], rows[moegraph.Status.NONFINITE]
        with self._lock:
            self._counts.update(empty_rows=empty, nonfinite_rows=nonfinite)
        if empty or nonfinite:
            _logger.warning(
                "generate: %d rows of logits had nothing to choose from and gave token 0; "
                "%d more held NaN or +Inf",
                empty,
                nonfinite,
            )


class _Generate:
    """The `generate` attribute of an enabled model."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        model = handle._model
        self.__signature__ = inspect.signature(type(model).generate.__get__(model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self.__signature__.bind(*args, **kwargs).arguments
        arguments.update(arguments.pop("kwargs", {}))
        return self.handle._generate(arguments)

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
    model.generate = _Generate(handle)
    obstacles = ", ".join(model_obstacles(model))
    _logger.info(
        "%s: gate, alignment, sampler and graphs are %s",
        type(model).__name__,
        f"inactive because of {obstacles}" if obstacles else "active",
    )
    return handle
