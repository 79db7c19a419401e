"""Segments as `torch.cuda.CUDAGraph`s, so that torch's allocator and generator know of them."""

import gc
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch

from moegraph.capture.backend import Backend


class _Generation:
    """The graphs captured on one stream, which die together, with the last segment in use.

    Destroying one graph frees the cuBLAS workspace that all graphs of its stream address, and a
    memory pool cannot be captured into again once its graphs are gone.
    """

    def __init__(self) -> None:
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.pools: weakref.WeakKeyDictionary[Backend, Any] = weakref.WeakKeyDictionary()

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
        self._cache_emptied = False

    def begin_call(self) -> None:
        # The lock orders the host alone: the last call may still be using the static buffers.
        caller = torch.cuda.current_stream(self.device)
        if self._last_caller is not None and self._last_caller != caller:
            caller.wait_stream(self._last_caller)
        self._last_caller = caller

    def begin_capture(self) -> None:
        self._cache_emptied = False
        caller = torch.cuda.current_stream(self.device)
        with ExitStack() as cleanup:
            self._generation = _generations.setdefault(self._stream, _Generation())
            cleanup.callback(delattr, self, "_generation")
            if self not in self._generation.pools:
                self._generation.pools[self] = torch.cuda.graph_pool_handle()
            if gc.isenabled():  # collecting some other graph would invalidate the capture
                gc.disable()
                cleanup.callback(gc.enable)
            self._stream.wait_stream(caller)
            cleanup.callback(caller.wait_stream, self._stream)
            cleanup.enter_context(torch.cuda.stream(self._stream))
            self._cleanup = cleanup.pop_all()

    def end_capture(self) -> None:
        self._cleanup.close()

    def begin_segment(self) -> None:
        if not self._cache_emptied:  # while capturing, torch cannot free its cache to make room
            torch.cuda.empty_cache()
            self._cache_emptied = True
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
