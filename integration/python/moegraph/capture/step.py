"""`graphed`: a function whose calls replay graphs."""

import functools
import inspect
import itertools
import types
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, cast, overload

import torch

from moegraph import _native
from moegraph.capture.backend import Backend
from moegraph.capture.errors import names_a_line, refusal
from moegraph.capture.operators import Args, Kwargs
from moegraph.capture.passes import Call
from moegraph.capture.pool import Pool
from moegraph.capture.scope import scope
from moegraph.capture.structure import Value, join, split_call

P = ParamSpec("P")
R = TypeVar("R")
_CPU = torch.device("cpu")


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
    ) -> None:
        if not callable(fn):
            raise TypeError(f"moegraph.graphed: fn is {type(fn).__name__}; expected a callable")
        if not isinstance(pool, Pool):
            raise TypeError(f"moegraph.graphed: pool is {type(pool).__name__}; expected a Pool")
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._options = tuple(buckets), max_graphs
        self._pads = _pads_by_place(fn, pad_values)
        self._pool = pool
        self._borrow = borrow
        self._managers: dict[torch.device, tuple[Backend, _native.Manager]] = {}
        self._manager(_CPU)  # has the options checked now

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._run(None, args, kwargs)

    def in_bucket(self, bucket: int, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls the step padded to `bucket`, one of its buckets: for ranks that must match."""
        return self._run(bucket, args, kwargs)

    def stats(self) -> dict[str, int]:
        """The totals "captures", "replays", "eager_runs", "padded_rows" and "invalidations", and
        the "graphs" and "segments" held now."""
        totals: Counter[str] = Counter()
        for _, manager in list(self._managers.values()):
            totals.update(manager.stats())
        return dict(totals)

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
                    "a step with pad_values is called within another, which does the padding; "
                    "give them to the outer step and call the plain function"
                )
            return self._fn(*args, **kwargs)
        values: list[Value] = []
        arguments = split_call(args, kwargs, values, self._pads)
        device = values[0].tensor.device if values else torch.get_default_device()
        backend, manager = self._managers.get(device) or self._manager(device)
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        call = Call(self._fn, backend, arguments, values, [])
        scope.last_line = None
        key = arguments, autocast
        grad_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)  # `no_grad` costs as much as a small replay
        try:
            tensors, companion = manager.run(call.run_pass, values, key, bucket, self._borrow)
        except _native.CaptureError as error:
            if names_a_line(error):
                raise
            raise refusal(str(error), scope.last_line) from None
        finally:
            torch._C._set_grad_enabled(grad_enabled)
        if companion.guard:
            companion.guard.check_replay()
        return cast(R, join(companion.result, tensors))

    def _manager(self, device: torch.device) -> tuple[Backend, _native.Manager]:
        backend, native = self._pool._backend(device)
        return self._managers.setdefault(device, (backend, _native.Manager(native, *self._options)))


def _pads_by_place(fn: Callable[..., Any], pads: Mapping[str, float]) -> dict[int | str, float]:
    """`pads`, by position too."""
    if not pads:
        return {}
    signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
    parameters = signature.parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    takes_any_name = any(p.kind == p.VAR_KEYWORD for p in parameters)
    for name, pad in pads.items():
        if name not in names and not (takes_any_name and isinstance(name, str)):
            raise ValueError(f"moegraph.graphed: pad_values has {name!r}; expected one of {names}")
        if not isinstance(pad, int | float):
            raise TypeError(f"moegraph.graphed: pad_values[{name!r}] is {pad!r}; expected a number")
    positional = itertools.takewhile(lambda p: p.kind <= p.POSITIONAL_OR_KEYWORD, parameters)
    by_position = ((at, pads[p.name]) for at, p in enumerate(positional) if p.name in pads)
    return dict(itertools.chain(pads.items(), by_position))


@overload
def graphed(
    fn: Callable[P, R],
    buckets: Sequence[int] = ...,
    *,
    pad_values: Mapping[str, float] | None = ...,
    max_graphs: int = ...,
    pool: Pool | None = ...,
    borrow: bool = ...,
) -> Step[P, R]: ...


@overload
def graphed(
    *,
    buckets: Sequence[int] = ...,
    pad_values: Mapping[str, float] | None = ...,
    max_graphs: int = ...,
    pool: Pool | None = ...,
    borrow: bool = ...,
) -> Callable[[Callable[P, R]], Step[P, R]]: ...


def graphed(
    fn: Callable[..., Any] | None = None,
    buckets: Sequence[int] = _native.DEFAULT_BUCKETS,
    *,
    pad_values: Mapping[str, float] | None = None,
    max_graphs: int = _native.DEFAULT_MAX_GRAPHS,
    pool: Pool | None = None,
    borrow: bool = False,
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
    """

    def wrap(fn: Callable[P, R]) -> Step[P, R]:
        return Step(fn, buckets, pad_values or {}, max_graphs, pool or Pool(), borrow)

    return wrap if fn is None else wrap(fn)
