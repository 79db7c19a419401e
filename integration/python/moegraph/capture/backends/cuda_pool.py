"""A memory pool of torch's CUDA allocator, and the streams that record into it.

torch deals its streams from a set of 32, so another thread may be working on any of them, and that
work would be recorded. It also keeps a cuBLAS workspace for each stream, which torch.compile frees
at will. A stream that only ever records into one pool has neither fault: its workspace is made in
that pool, and stays mapped as long as the pool does.
"""

import functools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from moegraph import _native
from moegraph.capture.backends.cuda_turns import NotYet, release_when_safe

# Destroying a graph frees the cuBLAS workspace of its stream.
_GRAPHS_FREE_WORKSPACES = torch.__version__ >= "2.12"

_SMALL_SEGMENT = 20 << 20  # torch packs smaller tensors into segments of up to this size

# Streams are reused and never destroyed, since torch's allocator goes on naming them.
_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)
# torch's allocators keep pointers to a graph whose capture broke, so it must never be freed.
_broken_graphs: list[torch.cuda.CUDAGraph] = []


@contextmanager
def _on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    # Without the outer guard, going back would create a context on the former device.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


@dataclass
class LastCall:
    """Where the work of a backend's last call is queued."""

    stream: torch.cuda.Stream | None = None


class GraphPool:
    """Lives as long as a graph or a borrowed result needs it. Use it within a recording's turn."""

    def __init__(self, device: torch.device, last_call: LastCall) -> None:
        self._device = device
        self.id = torch.cuda.graph_pool_handle()
        self._held = _Held(last_call)
        self._size = 0  # when the last capture began
        self._growths: list[int] = []  # by the captures since it last got headroom
        weakref.finalize(self, release_when_safe, self._held.release).atexit = False

    def nbytes(self) -> int:
        # torch 2.11's `memory_snapshot` drops a reference to each of its arguments, even to the
        # defaults, and the process crashes in the end.
        segments = torch.cuda.memory._snapshot()["segments"]
        return sum(each["total_size"] for each in segments if each["segment_pool_id"] == self.id)

    @contextmanager
    def recording(self, side_streams: int) -> Iterator[list[torch.cuda.Stream]]:
        """Makes the pool's first stream current, and gives `side_streams` more."""
        streams, caller = self._held.streams, torch.cuda.current_stream(self._device)
        # Beginning a capture writes the generator's state, on the stream that will record.
        while len(streams) <= side_streams:
            streams.append(_take_stream(self._device))
            with in_turn(streams[-1], caller):
                self._held.anchors.append(_empty_graph(self.id))
        with in_turn(streams[0], caller):
            yield streams[1:]

    def make_headroom(self) -> None:
        """Within a capture's first graph, before its work.

        torch sizes a large segment to fit one tensor, which the next larger bucket cannot reuse.
        So a pool that keeps growing gets a segment that many further sizes can split.
        """
        size = self.nbytes()
        if size > self._size > 0:
            self._growths.append(size - self._size)
        if len(self._growths) > 1 and self._growths[-1] > _SMALL_SEGMENT:
            with suppress(torch.OutOfMemoryError):
                torch.empty(2 * self._growths[-1], dtype=torch.uint8, device=self._device)
            self._growths.clear()
            size = self.nbytes()
        self._size = size

    def recover(self, graph: torch.cuda.CUDAGraph) -> None:
        """Does what `capture_end` skips when CUDA has invalidated the capture.

        torch's allocator of pinned memory cannot be told, so nothing may record here again.
        """
        _broken_graphs.append(graph)
        with suppress(RuntimeError):  # later releases of torch have done it
            torch._C._cuda_endAllocateToPool(self._device.index, self.id)
            torch._C._cuda_releasePool(self._device.index, self.id)
        # Only a capture that ends well takes the generator out of its capturing state.
        with suppress(RuntimeError):
            self._held.anchors.append(_empty_graph(torch.cuda.graph_pool_handle()))


class Graphs:
    """Those of one capture. They keep their pool, and are never destroyed during a recording."""

    def __init__(self, pool: GraphPool) -> None:
        self.pool = pool
        self._graphs: list[torch.cuda.CUDAGraph] = []
        weakref.finalize(self, release_when_safe, self._graphs.clear).atexit = False

    def begin(self) -> None:
        self._graphs.append(_begin_graph(self.pool.id))

    def end(self) -> Callable[[], None] | None:
        """Gives what replays that graph, unless it is empty. If this raises, the pool is spoilt."""
        try:
            has_work = _end_graph(self._graphs[-1])
        except RuntimeError:
            self.pool.recover(self._graphs.pop())
            raise
        return functools.partial(self.replay, len(self._graphs) - 1) if has_work else None

    def replay(self, index: int) -> None:
        self._graphs[index].replay()


def _end_graph(graph: torch.cuda.CUDAGraph) -> bool:
    """Whether it holds any work. Only torch can tell, since Triton's launches pass no operator."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        graph.capture_end()
    return not any("Graph is empty" in str(warning.message) for warning in caught)


@dataclass
class _Held:
    """What outlasts a `GraphPool` until it is safe to let go."""

    last_call: LastCall
    streams: list[torch.cuda.Stream] = field(default_factory=list)
    # An empty graph for each stream. torch keeps a pool for as long as it has a graph.
    anchors: list[torch.cuda.CUDAGraph] = field(default_factory=list)

    def release(self) -> None:
        if caller := self.last_call.stream:
            with _on_stream(caller):
                if torch.cuda.is_current_stream_capturing():
                    raise NotYet
                # Before torch unmaps an expandable segment, it waits only for its own stream.
                for stream in self.streams:
                    stream.wait_stream(caller)
        self.anchors.clear()
        for stream in self.streams:
            if not _GRAPHS_FREE_WORKSPACES:
                _native.free_blas_workspaces(stream.cuda_stream)
            _idle_streams[stream.device].append(stream)


def _take_stream(device: torch.device) -> torch.cuda.Stream:
    if _idle_streams[device]:
        return _idle_streams[device].pop()
    return torch.cuda.ExternalStream(_native.create_stream(device.index), device)  # type: ignore[no-untyped-call]


@contextmanager
def in_turn(stream: torch.cuda.Stream, caller: torch.cuda.Stream) -> Iterator[None]:
    """Work on `stream` then comes after the caller's so far, and before its next."""
    stream.wait_stream(caller)
    try:
        with _on_stream(stream):
            yield
    finally:
        caller.wait_stream(stream)


def _begin_graph(pool_id: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # The generator's state for graphs is allocated here, and every replay writes to it.
    with torch.inference_mode(False):
        graph.capture_begin(pool_id, capture_error_mode="thread_local")
    return graph


def _empty_graph(pool_id: Any) -> torch.cuda.CUDAGraph:
    graph = _begin_graph(pool_id)
    _end_graph(graph)
    return graph
