"""`graphed`: a function whose calls replay graphs."""

import functools
import itertools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

import torch

from moegraph import _native
from moegraph.capture.backend import Backend
from moegraph.capture.errors import refusal, with_line
from moegraph.capture.notices import Key, progress_bar, warn
from moegraph.capture.operators import Args, Kwargs
from moegraph.capture.parameters import pads_by_place
from moegraph.capture.passes import Call, Companion
from moegraph.capture.pool import Pool
from moegraph.capture.scope import scope
from moegraph.capture.structure import (
    Structure,
    Value,
    are_plain_tensors,
    join,
    positional_tensors,
    split_call,
)

P = ParamSpec("P")
R = TypeVar("R")
_RunPass = Callable[[_native.Frame], tuple[list[Value], Companion]]
_CPU = torch.device("cpu")


class Definition(NamedTuple):
    """What decides the results of a step."""

    fn: Callable[..., Any]
    buckets: tuple[int, ...]
    pad_values: dict[str, float]


class Step(Generic[P, R]):
    """What `graphed` returns. Call it as you would the function, from any thread."""

    def __init__(
        self,
        fn: Callable[P, R],
        buckets: Sequence[int],
        pad_values: Mapping[str, float],
        max_graphs: int,
        pool: Pool,
        borrow: bool,
        memory_budget: int | None = None,
        debug: bool = False,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"moegraph.graphed: fn is {type(fn).__name__}; expected a callable")
        if not isinstance(pool, Pool):
            raise TypeError(f"moegraph.graphed: pool is {type(pool).__name__}; expected a Pool")
        if isinstance(memory_budget, bool) or not isinstance(memory_budget, int | None):
            raise TypeError(
                f"moegraph.graphed: memory_budget is {memory_budget!r}; expected an int of bytes"
            )
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._definition = Definition(fn, tuple(buckets), dict(pad_values))
        self._options = self._definition.buckets, max_graphs, memory_budget, bool(debug)
        self._pads = pads_by_place(fn, pad_values)
        self._pool = pool
        self._borrow = borrow
        self._managers: dict[torch.device, tuple[Backend, _native.Manager]] = {}
        self._manager(_CPU)  # has the options checked now

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._run(None, args, kwargs)

    def in_bucket(self, bucket: int, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls the step padded to `bucket`, one of its buckets: for ranks that must match."""
        return self._run(bucket, args, kwargs)

    def capture(self, /, *examples: Any, progress: bool = True, **named: Any) -> None:
        """Captures every bucket for calls like `step(*examples, **named)`, largest first.

        The function and its breaks run once a bucket, on padded rows alone. The examples are not
        written to. With `progress`, a bar is shown on stderr.
        """
        if scope.in_segment:
            raise refusal("capture() is called within a step", "call it before")
        manager, call, values, key = self._prepare(examples, named)
        scope.last_line = None
        with torch.no_grad(), progress_bar(self._fn, progress) as show:
            try:
                manager.capture(call, values, key, show)
            except _native.CaptureError as error:
                raise with_line(error, scope.last_line) from error.__cause__

    def stats(self) -> dict[str, Any]:
        """The totals "captures", "replays", "eager_runs", "padded_rows" and "invalidations"; the
        "graphs", "segments" and "bytes" held now; the "eager_reasons"; and by their rows the
        "buckets", each with "hits", "captures", "capture_seconds", "graphs", "segments", "bytes".
        """
        return _add_up([manager.stats() for _, manager in list(self._managers.values())])

    def reset(self) -> None:
        """Frees all graphs; they are captured again on use."""
        for _, manager in list(self._managers.values()):
            manager.reset()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _run(self, bucket: int | None, args: Args, kwargs: Kwargs) -> R:
        if scope.in_segment:  # it becomes part of the graph of the step that calls it
            if self._pads:
                raise refusal(
                    "a step with pad_values is called within another, which does the padding",
                    "give them to the outer step and call the plain function",
                )
            return self._fn(*args, **kwargs)
        manager, call, values, key = self._prepare(args, kwargs)
        scope.last_line = None
        grad_enabled = torch.is_grad_enabled()
        if grad_enabled:
            torch._C._set_grad_enabled(False)  # `no_grad` costs as much as a small replay
        try:
            tensors, companion = manager.run(call, values, key, bucket, self._borrow)
        except _native.CaptureError as error:
            raise with_line(error, scope.last_line) from error.__cause__
        finally:
            if grad_enabled:
                torch._C._set_grad_enabled(True)
        if companion.guard:
            companion.guard.check_replay()
        result: R = join(companion.result, tensors)
        return result

    def _prepare(
        self, args: Args, kwargs: Kwargs
    ) -> tuple[_native.Manager, _RunPass, Sequence[Any], Key]:
        values: Sequence[Any]
        form: Structure | int
        if args and not kwargs and are_plain_tensors(args):  # the usual call, taken apart faster
            form, values, device = len(args), args, args[0].device
            if self._pads:
                values = [(arg, False, self._pads.get(at, 0)) for at, arg in enumerate(args)]
        else:
            values = []
            form = split_call(args, kwargs, values, self._pads)
            device = values[0].tensor.device if values else torch.get_default_device()
            if len(values) == len(args) and form == positional_tensors(len(args)):
                form = len(args)
        backend, manager = self._managers.get(device) or self._manager(device)
        kind = backend.device_type
        key = form, torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        call: Call | None = None

        def run_pass(frame: _native.Frame) -> tuple[list[Value], Companion]:
            nonlocal call
            if call is None or frame.kind != _native.Pass.RECORD:
                given: list[Value] = []
                call = Call(self._fn, backend, split_call(args, kwargs, given, {}), given, [])
            return call.run_pass(frame)

        return manager, run_pass, values, key

    def _manager(self, device: torch.device) -> tuple[Backend, _native.Manager]:
        backend, native = self._pool._backend(device)
        manager = _native.Manager(native, *self._options, functools.partial(warn, self._fn))
        return self._managers.setdefault(device, (backend, manager))


def definition_of(step: Step[..., Any]) -> Definition:
    return step._definition


def _add_up(counts: list[dict[Any, Any]]) -> dict[Any, Any]:
    totals = {}
    for name in dict.fromkeys(itertools.chain(*counts)):
        parts = [each[name] for each in counts if name in each]
        totals[name] = _add_up(parts) if isinstance(parts[0], dict) else sum(parts)
    return totals


@overload
def graphed(
    fn: Callable[P, R],
    buckets: Sequence[int] = ...,
    *,
    pad_values: Mapping[str, float] | None = ...,
    max_graphs: int = ...,
    pool: Pool | None = ...,
    borrow: bool = ...,
    memory_budget: int | None = ...,
    debug: bool = ...,
) -> Step[P, R]: ...


@overload
def graphed(
    *,
    buckets: Sequence[int] = ...,
    pad_values: Mapping[str, float] | None = ...,
    max_graphs: int = ...,
    pool: Pool | None = ...,
    borrow: bool = ...,
    memory_budget: int | None = ...,
    debug: bool = ...,
) -> Callable[[Callable[P, R]], Step[P, R]]: ...


def graphed(
    fn: Callable[..., Any] | None = None,
    buckets: Sequence[int] = _native.DEFAULT_BUCKETS,
    *,
    pad_values: Mapping[str, float] | None = None,
    max_graphs: int = _native.DEFAULT_MAX_GRAPHS,
    pool: Pool | None = None,
    borrow: bool = False,
    memory_budget: int | None = None,
    debug: bool = False,
) -> Any:
    """Returns `fn` as a step that pads its rows to a bucket, captures on first use, then replays.

    Dimension 0 of every tensor argument and result is rows, unless it is 0-d or `whole`. Steps
    compute no gradients.

    Args:
        buckets: the row counts to capture. A call with more rows runs eagerly.
        pad_values: what padded rows hold, by the name of the argument; 0 for the others.
        max_graphs: calls that would need one more graph run eagerly.
        pool: shares the memory of intermediates with other steps.
        borrow: results are not copied, and last until the next call.
        memory_budget: the most bytes that the graphs may hold, on each device. A bucket that
            would pass it runs eagerly, with a warning.
        debug: captures nothing; every call runs `fn`, padded, on the static buffers.
    """

    def wrap(fn: Callable[P, R]) -> Step[P, R]:
        pads = pad_values or {}
        return Step(fn, buckets, pads, max_graphs, pool or Pool(), borrow, memory_budget, debug)

    return wrap if fn is None else wrap(fn)
