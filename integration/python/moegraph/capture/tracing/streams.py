"""The rules for streams: no waiting for the device, and no side stream left forked.

They apply to the recording, since a warm-up may wait, to tune a kernel for one. Each fault is met
before CUDA sees it, because torch does not recover well from a capture that CUDA invalidated.
"""

import functools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from moegraph.capture.errors import USE_A_BREAK, Fault, refusal, user_line

_Clock = Counter[Any]  # by stream: how much of its work comes before


class StreamRules:
    """Follows the streams of one recording."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._current = functools.partial(getattr(torch, device.type).current_stream, device)

    def _begin_segment(self) -> None:
        self._clocks: defaultdict[Any, _Clock] = defaultdict(Counter)
        self._clocks[self._main][self._main] = 1
        self._events: dict[int, tuple[object, _Clock]] = {}
        self._lines: dict[Any, str] = {}  # by side stream: its last operator

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The current stream is the step's own."""
        self._main = self._current()
        self._begin_segment()
        _report_to(self)
        try:
            yield
        except BaseException:
            self._join()
            raise
        else:
            self.end_segment()
        finally:
            stop_reporting()

    def note_operator(self) -> None:
        stream = self._current()
        if stream == self._main:
            return
        if self._is_forked(stream):
            self._clocks[stream][stream] += 1
            self._lines[stream] = user_line()
        # torch.Event, unlike torch.cuda.Event, forks and joins unseen.
        elif self._device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
            raise refusal(
                "this runs on a side stream that has not waited for the step's stream since the "
                "last break, so the graph would miss it",
                "begin with side.wait_stream(main)",
            )

    def end_segment(self) -> None:
        joined = self._clocks[self._main]
        late = [at for side, at in self._lines.items() if joined[side] < self._clocks[side][side]]
        self._join()
        if late:
            raise refusal(
                "this runs on a side stream that is not joined before the next break or the end "
                "of the step",
                "end with main.wait_stream(side)",
                line=late[0],
            )

    def _join(self) -> None:
        """CUDA ends a capture well only when every fork is joined."""
        for stream in list(self._clocks):
            if stream != self._main and self._is_forked(stream):
                self._main.wait_stream(stream)
        self._begin_segment()

    def _is_forked(self, stream: Any) -> bool:
        return self._clocks[stream][self._main] > 0

    def on_record(self, event: object, stream: Any = None) -> None:
        self._events[id(event)] = event, self._clocks[stream or self._current()].copy()

    def on_wait(self, event: object, stream: Any = None) -> None:
        if id(event) in self._events:
            self._clocks[stream or self._current()] |= self._events[id(event)][1]

    def on_wait_stream(self, waiter: Any, stream: Any) -> None:
        self._clocks[waiter] |= self._clocks[stream]

    def on_synchronize(self, *_: object, **__: object) -> None:
        cause = "this waits for the device, or asks how far it is"
        raise refusal(cause, USE_A_BREAK, Fault.HOST_READ)


_Hook = tuple[Any, str, Callable[..., None]]


def _list_hooks() -> list[_Hook]:
    hooks: list[_Hook] = [
        (torch.cpu, "synchronize", StreamRules.on_synchronize),
        (torch._C, "_cuda_synchronize", StreamRules.on_synchronize),
        (torch._C, "_accelerator_synchronizeDevice", StreamRules.on_synchronize),
    ]
    for module in (torch.cpu, torch.cuda):
        hooks += [
            (module.Event, "record", StreamRules.on_record),
            (module.Event, "wait", StreamRules.on_wait),
            (module.Stream, "wait_stream", StreamRules.on_wait_stream),
        ]
        for owner in (module.Event, module.Stream):
            hooks += [(owner, n, StreamRules.on_synchronize) for n in ("synchronize", "query")]
    # On a GPU these two go through the event's own methods.
    hooks += [
        (torch.cpu.Stream, "record_event", lambda rules, stream: rules.on_record(None, stream)),
        (torch.cpu.Stream, "wait_event", lambda rules, stream, event: rules.on_wait(event, stream)),
    ]
    return [hook for hook in hooks if hook[1] in vars(hook[0])]


# No mode of torch sees these calls, so they are wrapped for as long as a thread records.
_HOOKS = _list_hooks()
_lock = threading.Lock()
_rules: dict[int, StreamRules] = {}  # by thread
_originals: list[tuple[Any, str, Any]] = []


def _report_to(rules: StreamRules) -> None:
    with _lock:
        if not _rules:
            for hook in _HOOKS:
                _wrap(*hook)
        _rules[threading.get_ident()] = rules


def stop_reporting() -> None:
    with _lock:
        _rules.pop(threading.get_ident(), None)
        if not _rules:
            for original in _originals:  # after a Ctrl-C here, it can be done again
                setattr(*original)
            _originals.clear()


def _wrap(owner: Any, name: str, report: Callable[..., None]) -> None:
    original = vars(owner)[name]

    @functools.wraps(original)
    def reporting(*args: Any, **kwargs: Any) -> Any:
        if rules := _rules.get(threading.get_ident()):
            report(rules, *args, **kwargs)
        return original(*args, **kwargs)

    _originals.append((owner, name, original))
    setattr(owner, name, reporting)
