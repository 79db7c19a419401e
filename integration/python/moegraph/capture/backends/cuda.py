"""Segments as `torch.cuda.CUDAGraph`s, so that torch's allocator and generator know of them.

The warm-up and the replays run on the caller's stream. Only the recording has streams of its own.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from moegraph.capture.backends.base import Backend
from moegraph.capture.backends.cuda_pool import GraphPool, Graphs, LastCall, in_turn
from moegraph.capture.backends.cuda_turns import between_recordings, generator_turn, recording_turn
from moegraph.capture.errors import refusal
from moegraph.capture.modes import DispatchMode
from moegraph.capture.operators import Args, Kwargs, OpCall, Operator, default_generator, fixed
from moegraph.capture.pytree import alias


@dataclass
class _Capture:
    graphs: Graphs
    generator_offset: int  # before the warm-up
    cleanup: ExitStack = field(default_factory=ExitStack)
    warm_up_streams: set[torch.cuda.Stream] = field(default_factory=set)
    # Known once the recording has begun.
    draws: bool = False
    main: torch.cuda.Stream | None = None
    spare_streams: list[torch.cuda.Stream] = field(default_factory=list)
    side_streams: dict[torch.cuda.Stream, torch.cuda.Stream] = field(default_factory=dict)


class CudaBackend(Backend):
    _capture: _Capture  # from begin_capture to end_capture

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._pool: Callable[[], GraphPool | None] = lambda: None
        self._last_call = LastCall()
        self._has_drawn = False
        # By the storage that is handed out: the tensor that torch's allocator knows.
        self._statics: weakref.WeakKeyDictionary[Any, torch.Tensor] = weakref.WeakKeyDictionary()
        self._streams_using_statics: set[torch.cuda.Stream] = set()

    def allocate_static(self, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        tensor = self.allocate(dtype, shape)
        storage = fixed(tensor.untyped_storage())
        if tensor.numel():
            self._statics[storage] = tensor
            self._streams_using_statics.clear()
        return alias(tensor, storage=storage)

    def pool_bytes(self) -> int:
        pool = self._pool()
        return pool.nbytes() if pool else 0

    def undo_pool_growth(self) -> None:
        """torch gives a pool back only as a whole."""

    def _unclaimed(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        kept: Any = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), self.device, storage.nbytes()
        )
        kept.pool = self._capture.graphs.pool
        return cast(torch.UntypedStorage, kept)

    def begin_call(self) -> None:
        caller, last = torch.cuda.current_stream(self.device), self._last_call.stream
        self._last_call.stream = caller
        if last is None or last == caller:
            return
        # The lock orders the host alone: the last call may still be using the static buffers.
        caller.wait_stream(last)
        # torch would hand a freed buffer out again at once, on the stream that it was made on.
        if caller not in self._streams_using_statics:
            self._streams_using_statics.add(caller)
            for tensor in list(self._statics.values()):
                tensor.record_stream(caller)

    def eager_pass(self) -> AbstractContextManager[object]:
        return _DrawsBetweenRecordings() if self._has_drawn else nullcontext()

    def begin_capture(self) -> None:
        # The others have no pools that keep what one graph allocates mapped for the next.
        if (allocator := torch.cuda.get_allocator_backend()) != "native":
            raise refusal(
                f"torch's CUDA allocator is {allocator}, under which graphs cannot share memory",
                "use the native one, which is the default of PYTORCH_CUDA_ALLOC_CONF",
            )
        pool = self._pool() or GraphPool(self.device, self._last_call)
        self._pool = weakref.ref(pool)
        self._capture = _Capture(Graphs(pool), self._generator_offset())
        self._capture.cleanup.enter_context(torch.cuda.device(self.device))

    def end_capture(self) -> None:
        with self._capture.cleanup:
            del self._capture

    def warm_up(self, call: OpCall) -> Any:
        self._capture.warm_up_streams.add(torch.cuda.current_stream(self.device))
        return _run_between_recordings(call)

    def record(self, call: OpCall) -> Any:
        """Moves the work of a side stream to one of the pool's, so that its workspace is too."""
        capture, side = self._capture, torch.cuda.current_stream(self.device)
        if side != capture.main and side not in capture.side_streams and capture.spare_streams:
            capture.side_streams[side] = capture.spare_streams.pop()
        if (own := capture.side_streams.get(side)) is None:
            return call.run()
        with in_turn(own, side):
            return call.run()

    @contextmanager
    def dry_run(self) -> Iterator[Callable[[], object]]:
        """A capture of its own, which also holds back the kernels that no tracer sees."""
        graphs = Graphs(GraphPool(self.device, self._last_call))
        with recording_turn(self.device), graphs.pool.recording(0):
            graphs.begin()
            try:
                yield functools.partial(graphs.replay, 0)
            finally:
                with suppress(RuntimeError):
                    graphs.end()

    def begin_segment(self) -> None:
        capture, pool = self._capture, self._capture.graphs.pool
        if is_first := capture.main is None:
            capture.draws = self._generator_offset() != capture.generator_offset
            self._has_drawn |= capture.draws
            capture.cleanup.enter_context(recording_turn(self.device))
            torch.cuda.empty_cache()  # while capturing, torch cannot do so to make room
            sides = len(capture.warm_up_streams - {self._last_call.stream})
            capture.spare_streams = capture.cleanup.enter_context(pool.recording(sides))
            capture.main = torch.cuda.current_stream(self.device)
        capture.graphs.begin()
        if is_first:
            pool.make_headroom()

    def _finish_segment(self) -> Callable[[], object] | None:
        try:
            replay = self._capture.graphs.end()
        except RuntimeError:
            self._pool = lambda: None
            raise
        if replay and self._capture.draws:
            return generator_turn(self.device)(replay)  # each replay takes a turn of its own
        return replay

    def _generator_offset(self) -> int:
        return default_generator(self.device).get_offset()


def _run_between_recordings(call: OpCall) -> Any:
    """torch raises if an operator draws while another thread records."""
    with between_recordings() if call.draws else nullcontext():
        return call.run()


class _DrawsBetweenRecordings(DispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(
        self, func: Operator, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return _run_between_recordings(OpCall(func, args, kwargs))
