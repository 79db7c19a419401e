"""A tensor that a hook has kept from an earlier break stays equal to the model's own.

In transformers the two are one, such as a residual that is still to be added. In a break the hook
gets a copy. So each later break also receives the originals that the model may still read.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moegraph._native import places
from moegraph.capture.operators import extent_of, is_plain, storage_id, tensors_in


class _Copy(NamedTuple):
    tensor: weakref.ref[Tensor]
    storage: weakref.ref[torch.UntypedStorage]  # Any view that the user keeps holds it.
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]


class _Original(NamedTuple):
    number: int
    tensor: Tensor
    form: Any  # for the caller
    is_from_a_layer: bool = False


class KeptTensors:
    """Numbers the tensors that go into and come out of a step's breaks, in order."""

    def __init__(self) -> None:
        self._copies: dict[int, _Copy] = {}  # of the last run of each break
        self._originals: list[_Original] = []  # while a graph's Python runs
        self._next_number = 0
        # The number and form of the body's result, if a break gives it. Each of the body's graphs
        # has the same breaks, so the first one tells.
        self._for_the_head: tuple[int, Any] | None = None

    def run_body(self, body: Callable[[], Tensor]) -> Tensor:
        with self._graph():
            hidden = body()
            for number, tensor, form, _ in reversed(self._originals):
                if not self._for_the_head and storage_id(tensor) == storage_id(hidden):
                    self._for_the_head = number, form
            return hidden

    def run_head(self, head: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """After a prompt it is a graph of its own, on each request's last token."""
        with self._graph():
            if self._for_the_head:
                self._next_number, form = self._for_the_head
                self.add_originals([hidden], [form])
            return head(hidden)

    def run_layer(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Lets go of the layers' originals that go no further, which frees the graph's memory."""
        count = len(self._originals)
        results = forward(*args, **kwargs)
        passed_on = set(map(storage_id, tensors_in(args, kwargs, results)))
        own = [each._replace(is_from_a_layer=True) for each in self._originals[count:]]
        self._originals = [
            each
            for each in self._originals[:count] + own
            if not each.is_from_a_layer or storage_id(each.tensor) in passed_on
        ]
        return results

    def originals(self) -> dict[int, tuple[Tensor, Any]]:
        """Those that the model may still read, with their forms."""
        found = (each for each in self._originals if each.tensor.dim() > 1)
        return {each.number: (each.tensor, each.form) for each in found}

    def add_originals(self, tensors: list[Tensor], forms: Iterable[Any]) -> int:
        """A break's arguments, or its results. Gives the number of the first."""
        first = self._next_number
        self._next_number += len(tensors)
        for number, (tensor, form) in enumerate(zip(tensors, forms, strict=True), first):
            self._originals.append(_Original(number, tensor, form))
        return first

    def add_copies(self, first: int, tensors: Iterable[Tensor]) -> None:
        for number, each in enumerate(tensors, first):
            self._copies.pop(number, None)
            if is_plain(each):
                layout = int(each.storage_offset()), each.shape, each.stride()
                storage = weakref.ref(each.untyped_storage())
                self._copies[number] = _Copy(weakref.ref(each), storage, *layout)

    def is_kept(self, number: int) -> bool:
        return number in self._copies and self._copies[number].storage() is not None

    @contextmanager
    def lending(self, originals: Mapping[int, Tensor]) -> Iterator[Callable[[Tensor], Tensor]]:
        """Refreshes the kept copies, and gives a function that lends out one of a graph's tensors.

        At the end, what was written to any copy goes to its original.
        """
        kept = {n: pair for n, each in originals.items() if (pair := self._refresh(n, each))}
        before = [copy.clone() for _, copy in kept.values()]
        new: list[tuple[Tensor, Tensor]] = []

        def lend(tensor: Tensor) -> Tensor:
            for original, copy in (*kept.values(), *new):
                if (part := _same_part(tensor, original, copy)) is not None:
                    return _assign(part, tensor)
            new.append((tensor, tensor.clone()))
            return new[-1][1]

        yield lend
        for original, copy in new:
            _assign(original, copy.reshape_as(original))  # A hook may have squeezed it in place.
        # Only what has changed, since the break may have written to an original in another way.
        for (number, (original, copy)), old in zip(kept.items(), before, strict=True):
            self._check_is_in_place(number, copy)
            original.copy_(torch.where(copy != old, copy, original))

    @contextmanager
    def _graph(self) -> Iterator[None]:
        self._originals, self._next_number = [], 0
        try:
            yield
        finally:
            self._originals, self._next_number = [], 0

    def _refresh(self, number: int, original: Tensor) -> tuple[Tensor, Tensor] | None:
        """Gives the original and its copy in one shape."""
        _, storage, *layout = self._copies[number]
        if (kept := storage()) is None or _is_broadcast(original):
            return None
        copy = original.new_empty(0).set_(kept, *layout)
        if copy.dim() > 2:
            copy = copy[:, -original.shape[1] :]  # The head has only a prompt's last tokens.
        if copy.dim() != original.dim() or len(copy) not in (1, len(original)):
            return None  # In such a shape, the model can only have used it up at once.
        return original, _assign(copy.expand_as(original), original)

    def _check_is_in_place(self, number: int, copy: Tensor) -> None:
        """After `.data =` the model's views would have the old values, and the rest the new."""
        tensor, storage, *layout = self._copies[number]
        now, before = tensor(), storage()
        if now is None or before is None or now.untyped_storage() is before:
            return
        if not _are_equal(now, copy.new_empty(0).set_(before, *layout).to(now)):
            raise RuntimeError(
                "moegraph: a hook assigns to `.data` of a tensor that an earlier hook has kept, "
                "which a graph cannot follow; write to it in place, with copy_()"
            )


def _same_part(tensor: Tensor, original: Tensor, copy: Tensor) -> Tensor | None:
    """The view of `copy` that `tensor` is of `original`, if it is one."""
    if places([tensor]) == places([original]):
        return copy
    if not (tensor.dtype == copy.dtype and original.is_contiguous() and copy.is_contiguous()):
        return None
    first, end = extent_of(tensor)
    start = tensor.data_ptr() - original.data_ptr()
    if start < 0 or start + end - first > copy.nbytes:
        return None
    offset = int(copy.storage_offset()) + start // copy.itemsize
    return copy.as_strided(tensor.shape, tensor.stride(), offset)


def _assign(target: Tensor, values: Tensor) -> Tensor:
    """Memory that torch does not own may be a read-only mapping, so it is left alone if equal."""
    is_foreign = not target.untyped_storage().resizable()
    if not (_is_broadcast(target) or (is_foreign and target.is_cpu and _are_equal(target, values))):
        target.copy_(values)
    return target


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True)


def _is_broadcast(tensor: Tensor) -> bool:
    """torch refuses to write to such a one."""
    return 0 in tensor.squeeze().stride()
