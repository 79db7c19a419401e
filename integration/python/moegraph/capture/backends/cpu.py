"""Segments as lists of CPU operators with frozen addresses and scalars, as in a CUDA graph."""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from moegraph._native import Launches
from moegraph.capture.backends.base import Backend
from moegraph.capture.backends.cpu_calls import Call, bind
from moegraph.capture.backends.cpu_memory import CpuMemory, Layout
from moegraph.capture.operators import OpCall, fixed, map_leaves, on_meta


class _Written(NamedTuple):
    """A result that is the operator's `at`-th written argument."""

    at: int


class _Outcome(NamedTuple):
    result: Any  # with a Layout or a _Written in place of each tensor
    written: list[Layout]  # the written arguments afterwards: `out=` may resize them


class CpuBackend(Backend):
    """Recording executes nothing, so it takes the results' layouts from the warm-up."""

    _memory: CpuMemory  # during a capture; afterwards the segments keep it

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._shared_memory: Callable[[], CpuMemory | None] = lambda: None
        self._outcomes: dict[Hashable, _Outcome] = {}
        self._calls: list[Call] = []
        self._recording = False
        self._bytes_before = 0  # of the memory, when the last capture began

    def allocate_intermediate(self, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        if not self._recording:
            return self.allocate(dtype, shape)
        return self._memory.allocate(Layout.of(torch.empty(shape, dtype=dtype, device="meta")))

    def pool_bytes(self) -> int:
        memory = self._shared_memory()
        return memory.nbytes if memory else 0

    def undo_pool_growth(self) -> None:
        if memory := self._shared_memory():
            memory.shrink_to(self._bytes_before)

    def _unclaimed(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        block = self._memory.block_of(storage)
        if block is storage:  # it has no elements, so it took no block
            return storage
        kept = fixed(block)
        vars(kept)["pool"] = self._memory  # which then counts it, even if no segment is left
        return kept

    @contextmanager
    def dry_run(self) -> Iterator[Callable[[], object]]:
        state = torch.get_rng_state()
        try:
            yield lambda: None  # its operators have run
        finally:
            torch.set_rng_state(state)

    def begin_call(self) -> None:
        """The last call's work is done: the CPU has no queue."""

    def begin_capture(self) -> None:
        self._memory = self._shared_memory() or CpuMemory()
        self._shared_memory = weakref.ref(self._memory)
        self._bytes_before = self._memory.nbytes

    def end_capture(self) -> None:
        del self._memory
        self._outcomes.clear()

    def begin_segment(self) -> None:
        self._calls, self._recording = [], True

    def _finish_segment(self) -> Callable[[], object] | None:
        calls, self._calls, self._recording = self._calls, [], False
        return functools.partial(_replay, _merged(calls), self._memory) if calls else None

    def warm_up(self, call: OpCall) -> Any:
        key = _signature(call)
        result, self._outcomes[key] = _observe(call)
        return result

    def record(self, call: OpCall) -> Any:
        outcome = self._outcomes.get(_signature(call)) or _predict(call)
        for tensor, layout in zip(call.written, outcome.written, strict=False):
            if tensor.shape != layout.shape:
                storage = self._memory.allocate(layout).untyped_storage()
                tensor.set_(storage, 0, layout.shape, layout.strides)
        made: list[torch.Tensor] = []

        def realise(leaf: Any) -> Any:
            if isinstance(leaf, Layout):
                made.append(self._memory.allocate(leaf))
                return made[-1]
            return call.written[leaf.at] if isinstance(leaf, _Written) else leaf

        result = map_leaves(realise, outcome.result)
        args, kwargs, results = map_leaves(
            lambda leaf: self._memory.pin(leaf) if isinstance(leaf, torch.Tensor) else leaf,
            (call.args, call.kwargs, made),
        )
        if bound := bind(OpCall(call.op, args, kwargs), results):
            self._calls.append(bound)
        return result


def _merged(calls: list[Call]) -> list[Call]:
    """Each run of our own kernels becomes one call."""
    merged: list[Call] = []
    for kind, group in itertools.groupby(calls, type):
        run = list(group)
        merged += [Launches.joined(run)] if kind is Launches else run
    return merged


def _replay(calls: list[Call], memory: CpuMemory) -> None:
    if torch._C._is_any_autocast_enabled():
        with torch._C._DisableAutocast():  # its casts are among the calls already
            _replay(calls, memory)
        return
    with torch._C._InferenceMode(True):
        for call in calls:
            call()


def _signature(call: OpCall) -> Hashable:
    def describe(leaf: Any) -> Any:
        return Layout.of(leaf) if isinstance(leaf, torch.Tensor) else leaf

    return call.op, repr(map_leaves(describe, (call.args, call.kwargs)))


def _observe(call: OpCall) -> tuple[Any, _Outcome]:
    result, written = call.run(), call.written
    places = {id(tensor): _Written(at) for at, tensor in enumerate(written)}

    def describe(leaf: Any) -> Any:
        return places.get(id(leaf)) or Layout.of(leaf) if isinstance(leaf, torch.Tensor) else leaf

    return result, _Outcome(map_leaves(describe, result), [Layout.of(tensor) for tensor in written])


def _predict(call: OpCall) -> _Outcome:
    """For a call that the warm-up did not make, as when the function's first run differs."""
    if not call.op._schema.returns:
        return _Outcome(None, [])
    return _observe(OpCall(call.op, *map_leaves(on_meta, (call.args, call.kwargs))))[1]
