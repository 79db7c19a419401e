"""What the CUDA graphs of a process must do one at a time.

torch's allocator bears one recording at a time. During it, no graph may be destroyed, and no other
thread may draw from the device's generator.
"""

import gc
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

_lock = threading.Lock()
_releases: deque[Callable[[], None]] = deque()
_last_draws: dict[torch.device, torch.cuda.Event] = {}


class NotYet(Exception):
    """A release that raises it is called again after the next recording or release."""


@contextmanager
def between_recordings() -> Iterator[None]:
    with _lock:
        try:
            yield
        finally:
            _run_releases()


@contextmanager
def generator_turn(device: torch.device) -> Iterator[None]:
    """For a recording, or the replay of a graph that draws random numbers.

    Each first writes the generator's state to device memory that all graphs share, so their work
    takes turns too, whatever its streams.
    """
    with between_recordings():
        stream = torch.cuda.current_stream(device)
        if device not in _last_draws:
            _last_draws[device] = torch.cuda.Event()  # type: ignore[no-untyped-call]
        stream.wait_event(_last_draws[device])
        try:
            yield
        finally:
            _last_draws[device].record(stream)


@contextmanager
def recording_turn(device: torch.device) -> Iterator[None]:
    with generator_turn(device), ExitStack() as cleanup:
        if gc.isenabled():  # the collector may come upon a graph that is not ours
            gc.disable()
            cleanup.callback(gc.enable)
        yield


def release_when_safe(release: Callable[[], None]) -> None:
    """For finalizers, which run anywhere."""
    _releases.append(release)
    if _lock.acquire(blocking=False):
        try:
            _run_releases()
        finally:
            _lock.release()


def _run_releases() -> None:
    if _releases and torch.cuda.is_current_stream_capturing():  # the caller's own graph
        return
    later = []
    while _releases:
        release = _releases.popleft()
        try:
            release()
        except NotYet:
            later.append(release)
    _releases.extend(later)
