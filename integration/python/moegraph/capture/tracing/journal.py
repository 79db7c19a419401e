"""Takes back what a warm-up did to tensors, so that its call can start over."""

import functools
from collections.abc import Callable

import torch

from moegraph.capture.operators import address_of, is_plain
from moegraph.capture.pytree import alias

_MOST_BYTES = 32 << 20  # a copy of a large cache might not fit beside it


class Journal:
    def __init__(self) -> None:
        self.is_complete = True  # false once something has happened that it cannot take back
        self._room = _MOST_BYTES
        self._undos: list[Callable[[], object]] = []
        self._generators: set[int] = set()

    def save(self, tensors: list[torch.Tensor]) -> bool:
        """Before they are written to. False if it cannot."""
        is_possible = self.is_complete and all(map(is_plain, tensors))
        if not is_possible or sum(each.nbytes for each in tensors) > self._room:
            return False
        for tensor in tensors:
            target = _without_repeats(alias(tensor))
            self._undos.append(functools.partial(target.copy_, target.clone()))
            self._room -= tensor.nbytes
        return True

    def save_place(self, tensor: torch.Tensor) -> None:
        """Before it is given other memory, by `.data =`."""
        if self.is_complete:
            self._undos.append(functools.partial(setattr, tensor, "data", tensor.data))

    def save_generator(self, generator: torch.Generator) -> None:
        if self.is_complete and address_of(generator) not in self._generators:
            self._generators.add(address_of(generator))
            self._undos.append(functools.partial(generator.set_state, generator.get_state()))

    def give_up(self) -> None:
        self.is_complete = False
        self._undos.clear()

    def undo(self) -> bool:
        while self._undos:
            self._undos.pop()()
        return self.is_complete


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """`fill_` takes an expanded tensor, but `copy_` does not."""
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.as_strided([n if stride else min(n, 1) for n, stride in sizes], tensor.stride())
