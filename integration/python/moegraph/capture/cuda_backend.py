"""Segments as `torch.cuda.CUDAGraph`s, so that torch's allocator and generator know of them."""

import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

import torch

from moegraph.capture.backend import Backend
from moegraph.capture.errors import refusal

# torch's generators and allocator bear one recording at a time in a process, and no graph may be
# destroyed during it.
_recording = threading.Lock()
_retired: list[torch.cuda.CUDAGraph] = []


@contextmanager
def _recording_alone() -> Iterator[None]:
    with _recording, ExitStack() as cleanup:
        cleanup.callback(_retired.clear)
        if gc.isenabled():  # the collector may come upon a graph that is not ours
            gc.disable()
            cleanup.callback(gc.enable)
        yield


def _retire(graphs: list[torch.cuda.CUDAGraph]) -> None:
    _retired.extend(graphs)
    graphs.clear()
    if _recording.acquire(blocking=False):
        _retired.clear()
        _recording.release()


class _Generation:
    """The graphs captured on one stream, which die together, with the last segment in use.

    Destroying one graph frees the cuBLAS workspace that all graphs of its stream address, and a
    memory pool cannot be captured into again once its graphs are gone.
    """

    def __init__(self) -> None:
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.pools: weakref.WeakKeyDictionary[Backend, Any] = weakref.WeakKeyDictionary()
        weakref.finalize(self, _retire, self.graphs).atexit = False

    def replayer(self, index: int) -> Callable[[], None]:
        return lambda: self.graphs[index].replay()


# By stream, not by backend: torch deals its streams from a small set, so backends may share one.
_generations: weakref.WeakValueDictionary[Any, _Generation] = weakref.WeakValueDictionary()


# torch's allocators keep pointers to a graph whose capture broke, so it must never be freed.
_broken: list[torch.cuda.CUDAGraph] = []


class CudaBackend(Backend):
    _generation: _Generation  # during a capture

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._cleanup = ExitStack()
        self._last_caller: torch.cuda.Stream | None = None
        self._has_recorded = False  # in this capture

    def pool_bytes(self) -> int:
        generation = _generations.get(self._stream)
        if generation is None or self not in generation.pools:
            return 0
        segments = torch.cuda.memory_snapshot(generation.pools[self])  # type: ignore[no-untyped-call]
        return sum(segment["total_size"] for segment in segments)

    def undo_pool_growth(self) -> None:
        """torch gives a pool back only as a whole."""

    def _unclaimed(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        kept: Any = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), self.device, storage.nbytes()
        )
        kept.generation = self._generation  # its graphs keep the pool mapped
        return cast(torch.UntypedStorage, kept)

    def begin_call(self) -> None:
        # The lock orders the host alone: the last call may still be using the static buffers.
        caller = torch.cuda.current_stream(self.device)
        if self._last_caller is not None and self._last_caller != caller:
            caller.wait_stream(self._last_caller)
        self._last_caller = caller

    def begin_capture(self) -> None:
        # The others have no pools that keep what one graph allocates mapped for the next.
        if (allocator := torch.cuda.get_allocator_backend()) != "native":
            raise refusal(
                f"torch's CUDA allocator is {allocator}, under which graphs cannot share memory",
                "use the native one, which is the default of PYTORCH_CUDA_ALLOC_CONF",
            )
        self._has_recorded = False
        caller = torch.cuda.current_stream(self.device)
        with ExitStack() as cleanup:
            self._generation = _generations.setdefault(self._stream, _Generation())
            cleanup.callback(delattr, self, "_generation")
            if self not in self._generation.pools:
                self._generation.pools[self] = torch.cuda.graph_pool_handle()
            self._stream.wait_stream(caller)
            cleanup.callback(caller.wait_stream, self._stream)
            cleanup.enter_context(torch.cuda.stream(self._stream))
            self._cleanup = cleanup.pop_all()

    def end_capture(self) -> None:
        self._cleanup.close()

    def begin_segment(self) -> None:
        if not self._has_recorded:
            self._cleanup.enter_context(_recording_alone())
            torch.cuda.empty_cache()  # while capturing, torch cannot do so to make room
            self._has_recorded = True
        self._start_graph(self._generation.pools[self])

    def _start_graph(self, pool: Any) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        self._generation.graphs.append(graph)
        # The generator's state for graphs is allocated here, and every replay writes to it.
        with torch.inference_mode(False):
            graph.capture_begin(pool, capture_error_mode="thread_local")
        return graph

    def _finish_segment(self) -> Callable[[], object] | None:
        # Only torch can tell that a graph is empty, since Triton's launches pass no operator.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                self._generation.graphs[-1].capture_end()
            except RuntimeError:
                self._recover()
                raise
        if any("Graph is empty" in str(warning.message) for warning in caught):
            return None
        return self._generation.replayer(len(self._generation.graphs) - 1)

    def _recover(self) -> None:
        """Does what `capture_end` skips when CUDA has invalidated the capture."""
        _broken.append(self._generation.graphs[-1])
        with suppress(RuntimeError):  # later releases of torch have done it
            torch._C._cuda_endAllocateToPool(self.device.index, self._generation.pools[self])
        self._generation.pools[self] = torch.cuda.graph_pool_handle()
        # Only a capture that ends well takes the generator out of its capturing state.
        with suppress(RuntimeError):
            self._start_graph(torch.cuda.graph_pool_handle()).capture_end()

    def _discard_segment(self) -> None:
        with suppress(RuntimeError):  # the error that caused the abort is the one to report
            self._finish_segment()
