"""The state that a function starts from, to which every run returns."""

import contextlib
import functools
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from operator import is_
from typing import Any

import torch

from moegraph.capture.operators import address_of, default_generator, is_plain, storage_id
from moegraph.capture.pytree import alias
from moegraph.capture.tracing.reading.objects import in_cell
from moegraph.capture.tracing.reading.values import (
    contents_of,
    entries_of,
    generator_state,
    is_array,
    is_generator,
    refill,
)
from moegraph.capture.tracing.state import ABSENT
from moegraph.checking.reachable_state import (
    Named,
    Variables,
    attributes_of,
    has_own_state,
    reachable,
    slots_of,
)

Undo = Callable[[], object]


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Snapshot:
    """Python objects, tensors and generators, as they were when it was made.

    Parameters are too large to copy on suspicion. They, and whatever the search from `roots`
    misses, are saved when an operator is about to write to them.
    """

    def __init__(self, roots: list[Named], device: torch.device) -> None:
        self._roots = list(roots)
        self._names: dict[int, str] = {}  # of storages
        self._undo: list[Undo] = []
        self._storages: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        self._generators: dict[int, torch.Generator] = {}
        self._host_generators: list[Callable[[], object]] = []

        self.save_generator(torch.default_generator)
        self.save_generator(default_generator(device))
        self._save_host_generator(random.getstate, random.setstate)
        if numpy := sys.modules.get("numpy"):
            self._save_host_generator(numpy.random.get_state, numpy.random.set_state)
        for name, node in reachable(roots):
            self._save(name, node)

    def save_storage(self, tensor: torch.Tensor) -> None:
        if storage_id(tensor) not in self._storages:
            storage = tensor.untyped_storage()
            self._storages[storage_id(tensor)] = storage, storage.clone()  # type: ignore[no-untyped-call]

    def save_generator(self, generator: torch.Generator) -> None:
        if address_of(generator) not in self._generators:
            self._generators[address_of(generator)] = generator
            self._undo.append(functools.partial(generator.set_state, generator.get_state()))

    def restore(self) -> None:
        for key, (storage, saved) in self._storages.items():
            if storage.nbytes() != saved.nbytes():
                storage.resize_(saved.nbytes())
            if self._was_written(key):  # else it may be mapped read-only
                storage.copy_(saved)
        for undo in self._undo:
            undo()

    def host_randomness(self) -> int:
        """Changes with each draw from Python's or NumPy's generators."""
        return hash(pickle.dumps([state() for state in self._host_generators]))

    def torch_randomness(self) -> torch.Tensor:
        return torch.cat([generator.get_state() for generator in self._generators.values()])

    def changed_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The reachable tensors that are new or were written to."""
        for name, node in reachable(self._roots):
            if not is_plain(node):
                continue
            first = self._tensors.get(name)
            is_new = first is None or _place_of(first) != _place_of(node)
            if is_new or self._was_written(storage_id(node)):
                yield name, node

    def name_of(self, storage: int) -> str | None:
        return self._names.get(storage)

    def adopt(self, name: str, tensor: torch.Tensor) -> None:
        """Follows a tensor that the search has missed."""
        if storage_id(tensor) not in self._names and name not in self._tensors:
            self._roots.append((name, self._remember(name, tensor)))

    def original(self, name: str) -> torch.Tensor | None:
        tensor = self._tensors.get(name)
        if tensor is None or storage_id(tensor) not in self._storages:
            return tensor
        _, saved = self._storages[storage_id(tensor)]
        return alias(tensor, storage=saved)

    def _was_written(self, storage: int) -> bool:
        pair = self._storages.get(storage)
        return pair is not None and not torch.equal(*map(_bytes_of, pair))

    def _remember(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        self._names.setdefault(storage_id(tensor), name)
        self._tensors[name] = alias(tensor)
        return self._tensors[name]

    def _save(self, name: str, node: Any) -> None:
        if is_plain(node):
            self._undo.append(functools.partial(_rebind, node, self._remember(name, node)))
            if not isinstance(node, torch.nn.Parameter):
                self.save_storage(node)
        elif torch.nn.parameter.is_lazy(node):
            self._undo.append(functools.partial(setattr, node, "data", node.data))
            self._undo.append(functools.partial(_reclass, node, type(node)))
        elif isinstance(node, torch.Generator):
            self.save_generator(node)
        elif is_generator(node):
            self._save_host_generator(*generator_state(node))
        elif is_array(node) and node.flags.writeable:
            self._undo.append(functools.partial(refill, node, contents_of(node)))
        else:
            self._undo.extend(_undo_changes(node))

    def _save_host_generator(self, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self._host_generators.append(get)
        self._undo.append(functools.partial(put, get()))


def _place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def _rebind(tensor: torch.Tensor, first: torch.Tensor) -> None:
    if _place_of(tensor) != _place_of(first):
        tensor.data = first


def _undo_changes(node: Any) -> Iterator[Undo]:
    if isinstance(node, dict | list | deque | set | bytearray):
        yield functools.partial(_restore, node, contents_of(node))
    elif isinstance(node, types.CellType) and in_cell(node) is not ABSENT:
        yield functools.partial(setattr, node, "cell_contents", in_cell(node))
    elif isinstance(node, Variables):
        yield functools.partial(_reassign, node, node.read())
    if has_own_state(node):
        yield functools.partial(_reclass, node, type(node))
        attributes = attributes_of(node)
        yield functools.partial(_restore, attributes, contents_of(attributes))
        for slot, value in slots_of(node).items():
            yield functools.partial(_refill_slot, node, slot, value)


def _reclass(node: Any, kind: type) -> None:
    """A lazy module and its parameters change their class in their first call."""
    if type(node) is not kind:
        node.__class__ = kind


def _restore(container: Any, contents: Any) -> None:
    now, before = entries_of(contents_of(container)), entries_of(contents)
    if len(now) != len(before) or not all(map(is_, now, before)):
        refill(container, contents)


def _refill_slot(node: Any, slot: types.MemberDescriptorType, value: Any) -> None:
    """Through its descriptor: object.__setattr__ refuses classes written in C, like msgspec's."""
    with contextlib.suppress(AttributeError):  # it is read-only or still empty, and so unchanged
        if value is ABSENT:
            slot.__delete__(node)
        else:
            slot.__set__(node, value)


def _reassign(variables: Variables, before: dict[str, Any]) -> None:
    owner, now = variables.owner, variables.read()
    for name in now.keys() - before.keys():
        owner.pop(name) if isinstance(owner, dict) else delattr(owner, name)
    for name, value in before.items():
        if name not in now or now[name] is not value:
            owner.update({name: value}) if isinstance(owner, dict) else setattr(owner, name, value)
