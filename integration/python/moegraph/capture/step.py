"""`graphed`: a function whose calls replay graphs."""

import dataclasses
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

import torch
from torch.autograd.graph import increment_version

from moegraph import _native
from moegraph.capture.backends.base import Backend
from moegraph.capture.errors import refusal, with_line
from moegraph.capture.methods import step_of
from moegraph.capture.operators import Args, Kwargs, fixed
from moegraph.capture.parameters import pads_by_place
from moegraph.capture.pool import Pool
from moegraph.capture.pytree import (
    Structure,
    Value,
    alias,
    are_plain_tensors,
    join,
    positional_tensors,
    split_call,
)
from moegraph.capture.scope import scope
from moegraph.capture.tracing.companion import Companion
from moegraph.capture.tracing.passes.call import Call, Definition
from moegraph.capture.tracing.passes.runner import Runner
from moegraph.capture.warnings import Key, progress_bar, warn
from moegraph.ops.gradients import refusing_backward, versions_of

P = ParamSpec("P")
R = TypeVar("R")
_RunPass = Callable[[_native.Frame], tuple[list[Value], Companion]]
_CPU = torch.device("cpu")


class Step(Generic[P, R]):
    """What `graphed` returns. Call it as you would the function, from any thread."""

    def __init__(self, definition: Definition, pool: Pool) -> None:
        fn, memory_budget = definition.fn, definition.memory_budget
        if not callable(fn):
            raise TypeError(f"moegraph.graphed: fn is {type(fn).__name__}; expected a callable")
        if not isinstance(pool, Pool):
            raise TypeError(f"moegraph.graphed: pool is {type(pool).__name__}; expected a Pool")
        if isinstance(memory_budget, bool) or not isinstance(memory_budget, int | None):
            raise TypeError(
                f"moegraph.graphed: memory_budget is {memory_budget!r}; expected an int of bytes"
            )
        functools.update_wrapper(self, fn, updated=())
        self._fn: Callable[P, R] = fn
        self._definition, self._pool, self._borrow = definition, pool, definition.borrow
        self._pads = pads_by_place(fn, definition.pad_values)
        self._managers: dict[torch.device, tuple[Backend, _native.Manager]] = {}
        self._of_instances: weakref.WeakSet[Step[..., R]] = weakref.WeakSet()  # if it is a method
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
        manager, call, values, key = self._prepare(examples, named, None, True)
        with progress_bar(self._fn, progress) as show:
            _in_own_scope(manager.capture, call, values, key, show)

    def stats(self) -> dict[str, Any]:
        """The totals "captures", "replays", "eager_runs", "padded_rows" and "invalidations"; the
        "graphs", "segments" and "bytes" held now; the "eager_reasons"; and by their rows the
        "buckets", each with "hits", "captures", "capture_seconds", "graphs", "segments", "bytes".
        """
        return _add_up([manager.stats() for manager in self._all_managers()])

    def reset(self) -> None:
        """Frees all graphs; they are captured again on use."""
        for manager in self._all_managers():
            manager.reset()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else step_of(instance, self, self._bound_to)

    def _bound_to(self, instance: object) -> "Step[..., R]":
        fn = types.MethodType(self._fn, instance)
        definition = dataclasses.replace(self._definition, fn=fn, keepers=set())
        step: Step[..., R] = Step(definition, self._pool)
        self._of_instances.add(step)
        return step

    def _all_managers(self) -> list[_native.Manager]:
        steps: list[Step[..., R]] = [self, *self._of_instances]
        return [manager for step in steps for _, manager in list(step._managers.values())]

    def _run(self, bucket: int | None, args: Args, kwargs: Kwargs) -> R:
        if scope.in_segment:  # it becomes part of the graph of the step that calls it
            if self._pads:
                raise refusal(
                    "a step with pad_values is called within another, which does the padding",
                    "give them to the outer step and call the plain function",
                )
            return self._fn(*args, **kwargs)
        if scope.observer is None:
            return self._serve(bucket, args, kwargs)[0]
        # This is the first run of another step's break.
        result: R = scope.observer.run_step(functools.partial(self._serve, bucket), args, kwargs)
        return result

    def _serve(
        self, bucket: int | None, args: Args, kwargs: Kwargs
    ) -> tuple[R, _native.PaddedRows]:
        manager, call, values, key = self._prepare(args, kwargs, bucket)
        given, versions = values, None
        if torch.is_grad_enabled():
            given = values if values is args else [value[0] for value in values]
            versions = versions_of(given) if torch._C._any_requires_grad(*given) else None
        tensors, companion = _in_own_scope(manager.run, call, values, key, bucket, self._borrow)
        if companion.written:
            written = [values[at] for at in companion.written]
            increment_version(written if values is args else [value[0] for value in written])
        if companion.written_state:  # Autograd sees no write of a replay.
            increment_version([x for each in companion.written_state if (x := each()) is not None])
        if self._borrow:
            tensors = list(map(_lent, tensors))
        if versions:
            tensors = refusing_backward(tensors, given, versions)
        return join(companion.result, tensors), companion.padded_rows

    def _prepare(
        self, args: Args, kwargs: Kwargs, bucket: int | None, is_ahead: bool = False
    ) -> tuple[_native.Manager, _RunPass, Sequence[Any], Key]:
        values: Sequence[Any]
        form: Structure | int
        if args and not kwargs and are_plain_tensors(args):  # the usual call, taken apart faster
            form, values, device = len(args), args, args[0].device
            if self._pads:
                values = [(arg, False, self._pads.get(at, 0)) for at, arg in enumerate(args)]
        else:
            form, values = split_call(args, kwargs, self._pads)
            device = values[0].tensor.device if values else torch.get_default_device()
            if len(values) == len(args) and form == positional_tensors(len(args)):
                form = len(args)
        backend, manager = self._managers.get(device) or self._manager(device)
        kind = backend.device_type
        key = form, torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        runner: Runner | None = None

        def run_pass(frame: _native.Frame) -> tuple[list[Value], Companion]:
            nonlocal runner
            if runner is None:
                flat = split_call(args, kwargs, {})
                call = Call(self._definition, backend, *flat, is_ahead, bucket is not None)
                runner = Runner(call)
            return runner.run_pass(frame)

        return manager, run_pass, values, key

    def _manager(self, device: torch.device) -> tuple[Backend, _native.Manager]:
        backend, native = self._pool._backend(device)
        of = self._definition
        options = of.buckets, of.max_graphs, of.memory_budget, of.debug
        manager = _native.Manager(native, *options, functools.partial(warn, self._fn))
        return self._managers.setdefault(device, (backend, manager))


def _lent(result: torch.Tensor) -> torch.Tensor:
    """Sending a tensor to another process moves its storage, which must not be the graph's."""
    return alias(result, storage=fixed(result.untyped_storage())) if result.is_cpu else result


def _in_own_scope(method: Callable[..., R], *args: Any) -> R:
    """Calls the manager, perhaps from another step's break."""
    state = scope.__dict__
    in_break, observer = state["in_break"], state["observer"]
    try:
        state["last_line"] = state["observer"] = None
        return method(*args)
    except _native.CaptureError as error:
        raise with_line(error, scope.last_line) from error.__cause__
    finally:  # also after a Ctrl-C between a break's change of these and its `try`
        state["in_segment"], state["in_break"], state["observer"] = None, in_break, observer


def _add_up(counts: list[dict[Any, Any]]) -> dict[Any, Any]:
    totals = {}
    for name in dict.fromkeys(itertools.chain(*counts)):
        parts = [each[name] for each in counts if name in each]
        totals[name] = _add_up(parts) if isinstance(parts[0], dict) else sum(parts)
    return totals


class _Options(TypedDict, total=False):
    pad_values: Mapping[str, float] | None
    max_graphs: int
    pool: Pool | None
    borrow: bool
    memory_budget: int | None
    debug: bool


@overload
def graphed(
    fn: Callable[P, R], buckets: Sequence[int] = ..., **options: Unpack[_Options]
) -> Step[P, R]: ...
@overload
def graphed(
    *, buckets: Sequence[int] = ..., **options: Unpack[_Options]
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
        options = dict(pad_values or {}), max_graphs, borrow, memory_budget, bool(debug)
        return Step(Definition(fn, tuple(buckets), *options), pool or Pool())

    return wrap if fn is None else wrap(fn)
