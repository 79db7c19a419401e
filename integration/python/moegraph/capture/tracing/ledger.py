"""What one pass knows of each piece of memory that it meets."""

import enum
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from moegraph.capture.operators import extent_of, is_plain


class Kind(enum.Enum):
    STATE = enum.auto()  # it was there before the pass
    ARGUMENT = enum.auto()
    MADE = enum.auto()


@dataclass(eq=False)
class Block:
    """One storage, and so all views of it."""

    kind: Kind
    origin: int | None = None  # the entry of the script that last wrote it; arguments count down
    last_write: int = -1  # by `Ledger.time`
    is_exposed: bool = False  # to code that no tracer sees
    # A break's result is a copy, where the function would have got a view of something else.
    twins: list["Block"] = field(default_factory=list)
    is_outdated: bool = False  # by a write to a twin
    # See padding/labels.py.
    pitch: int | None = None
    is_cut: bool = False
    numbers_rows: bool = False


class Extent(NamedTuple):
    """Addresses of state, as the manager compares them with the arguments of a call."""

    low: int
    high: int
    is_written: bool
    storage: "weakref.ref[Any]"


class Ledger:
    def __init__(self) -> None:
        self.time = 0  # odd within a break
        self._blocks: weakref.WeakKeyDictionary[Any, Block] = weakref.WeakKeyDictionary()
        self._footprint: dict[tuple[Block, bool], Extent] = {}

    def __getitem__(self, tensor: torch.Tensor) -> Block:
        if tensor.layout != torch.strided:
            return Block(Kind.STATE)
        storage = tensor.untyped_storage()
        return self._blocks.get(storage) or self._blocks.setdefault(storage, Block(Kind.STATE))

    def __setitem__(self, tensor: torch.Tensor, block: Block) -> None:
        if tensor.layout == torch.strided:
            self._blocks[tensor.untyped_storage()] = block

    @property
    def in_break(self) -> bool:
        return self.time % 2 == 1

    @property
    def footprint(self) -> list[Extent]:
        return list(self._footprint.values())

    def touch(self, tensor: torch.Tensor, *, writes: bool) -> None:
        block = self[tensor]
        if writes:
            block.last_write, block.numbers_rows = self.time, False
        if block.kind is Kind.STATE and is_plain(tensor) and tensor.numel():
            storage = tensor.untyped_storage()
            low, high = (storage.data_ptr() + offset for offset in extent_of(tensor))
            if known := self._footprint.get((block, writes)):
                low, high = min(low, known.low), max(high, known.high)
            self._footprint[block, writes] = Extent(low, high, writes, weakref.ref(storage))
