"""Notices when a graph's addresses no longer belong to the tensors that its function would read."""

import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from moegraph._native import places, same_entries
from moegraph.capture.errors import Fault, is_library, refusal, user_line


class Guard:
    """Watches the tensors reached by closure, and the places where modules hold them.

    `holds` runs before every replay, so the state is flat lists that C++ walks.
    """

    def __init__(self) -> None:
        self._lines: dict[int, str] = {}  # by the tensor's id: where it is first read
        self._watched: list[weakref.ref[Any]] = []  # the tensors, then the modules
        self._first_places: list[bytes] = []
        self._places = b""
        self._called: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._entries: list[tuple[dict[str, Any], str, object]] = []
        self._late: dict[int, weakref.ref[torch.Tensor]] = {}  # those read after a break
        self._late_watched: list[weakref.ref[torch.Tensor]] = []
        self._late_places = b""

    def watch(self, tensor: torch.Tensor, after_break: bool) -> None:
        if id(tensor) not in self._lines:
            self._lines[id(tensor)] = user_line()
            self._watched.append(weakref.ref(tensor))
            self._first_places.append(places([tensor]))
            self._called.update(_modules_at_work())
        if after_break:
            self._late[id(tensor)] = weakref.ref(tensor)

    def spoil(self) -> None:
        """Has the next call capture again."""
        self._places = b"spoilt"

    @contextmanager
    def watching_modules(self, fn: object) -> Iterator[None]:
        thread = threading.get_ident()

        def note(module: object, _: object = None) -> None:
            if isinstance(module, torch.nn.Module) and threading.get_ident() == thread:
                self._called.add(module)

        note(getattr(fn, "__self__", None))  # calling `module.forward` runs no hook
        with register_module_forward_pre_hook(note):
            yield

    def seal(self) -> None:
        """Ends the watching. Raises if the function itself replaced a tensor that it reads."""
        for reference, place, line in self._records():
            if places([reference]) != place:
                raise refusal(
                    "the step replaces a tensor that it reads here, and a replay would go on "
                    "reading the old one",
                    "update it in place, with copy_()",
                    Fault.STALE_ADDRESS,
                    line,
                )
        for module in {inner for outer in self._called for inner in outer.modules()}:
            self._watched.append(weakref.ref(module))
            for table in (module._parameters, module._buffers, module._modules):
                for name, entry in table.items():
                    # A tensor that only breaks read may be replaced freely.
                    if not isinstance(entry, torch.Tensor) or id(entry) in self._lines:
                        self._entries.append((table, name, entry))
        self._places = places(self._watched)
        self._late_watched = list(self._late.values())
        self._late_places = places(self._late_watched)

    def check_replay(self) -> None:
        """Raises if a break has just replaced a tensor that a later segment went on to read."""
        if not self._late_watched or places(self._late_watched) == self._late_places:
            return
        for key, (reference, place, line) in zip(self._lines, self._records(), strict=True):
            if key in self._late and places([reference]) != place:
                raise refusal(
                    "a break replaced the tensor read here, so the replay read the old one",
                    "let the break return it, or update it in place",
                    Fault.STALE_ADDRESS,
                    line,
                )

    def holds(self) -> bool:
        return places(self._watched) == self._places and same_entries(self._entries)

    def _records(self) -> Iterator[tuple[weakref.ref[Any], bytes, str]]:
        return zip(self._watched, self._first_places, self._lines.values(), strict=False)


def _modules_at_work() -> Iterator[torch.nn.Module]:
    """Those with a method running within the step: `module.forward(x)`, for one, runs no hook."""
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_code.co_name == "run_pass" and is_library(frame)):
        code = frame.f_code
        is_method = code.co_argcount > 0 and code.co_varnames[0] == "self"
        if is_method and isinstance(owner := frame.f_locals.get("self"), torch.nn.Module):
            yield owner
        frame = frame.f_back
