"""Notices when a graph's addresses no longer belong to the tensors that its function would read."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import call, is_
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from moegraph.capture.errors import refusal, user_line


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    """All that a graph froze of a tensor."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class Guard:
    """Watches the tensors reached by closure, and the places where modules hold them.

    `holds` runs before every replay, so the state is flat lists that `map` can walk.
    """

    def __init__(self) -> None:
        self._lines: dict[int, str] = {}  # by the tensor's id: where it is first read
        self._tensors: list[Callable[[], Any]] = []
        self._places: list[tuple[object, ...]] = []
        self._called: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._modules: list[weakref.ref[Any]] = []
        self._tables: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._entries: list[object] = []
        self._read_after_break: dict[int, tuple[Callable[[], Any], int]] = {}

    def watch(self, tensor: torch.Tensor, after_break: bool) -> None:
        if id(tensor) not in self._lines:
            self._lines[id(tensor)] = user_line()
            self._tensors.append(weakref.ref(tensor))
            self._places.append(_place(tensor))
        if after_break:
            self._read_after_break[id(tensor)] = weakref.ref(tensor), tensor.data_ptr()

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
        for reference, place, line in zip(
            self._tensors, self._places, self._lines.values(), strict=True
        ):
            tensor = reference()
            if tensor is None or _place(tensor) != place:
                raise refusal(
                    "the step replaces a tensor that it reads here, and a replay would go on "
                    "reading the old one; update it in place, with copy_()",
                    line,
                )
        for module in {inner for outer in self._called for inner in outer.modules()}:
            self._modules.append(weakref.ref(module))
            for table in (module._parameters, module._buffers, module._modules):
                for name, entry in table.items():
                    # A tensor that only breaks read may be replaced freely.
                    if not isinstance(entry, torch.Tensor) or id(entry) in self._lines:
                        self._tables.append(table)
                        self._names.append(name)
                        self._entries.append(entry)

    def check_replay(self) -> None:
        """Raises if a break has just replaced a tensor that a later segment went on to read."""
        for key, (reference, address) in self._read_after_break.items():
            tensor = reference()
            if tensor is not None and tensor.data_ptr() == address:
                continue
            raise refusal(
                "a break replaced the tensor read here, so the replay read the old one; let the "
                "break return it, or update it in place",
                self._lines[key],
            )

    def holds(self) -> bool:
        try:
            places = list(map(_place, map(call, self._tensors)))
        except AttributeError:  # a tensor was freed, so its reference gave None
            return False
        return (
            places == self._places
            and None not in map(call, self._modules)
            and all(map(is_, map(dict.get, self._tables, self._names), self._entries))
        )
