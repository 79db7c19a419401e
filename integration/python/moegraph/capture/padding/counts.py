"""Notices when a step's Python learns how many rows it has, as by `len(x)`."""

import dis
import functools
import itertools
from types import CodeType, FrameType
from typing import Any

from moegraph.capture.operators import tensors_in
from moegraph.capture.padding.labels import TANGLED, Labels
from moegraph.capture.reading.bytecode import is_subscript, line_of

_QUERIES = {"__len__", "shape", "size", "numel", "nelement", "nbytes", "stride"}
_BORROWERS = {"expand_as", "view_as", "reshape_as", "resize_as_", "broadcast_tensors", "meshgrid"}
READERS = _QUERIES | _BORROWERS
_LOGGERS = {"append", "print", "debug", "info", "warning"}
_HARMLESS_CALLS = {"len", "size", "numel", "tuple", "list", "str"}


class CountReads:
    def __init__(self, labels: Labels) -> None:
        self.in_segments = False
        self.compared: set[int] = set()  # the numbers that those functions compare with something
        self.in_break = False  # the one that is running
        self._labels = labels
        self._coincidences: set[Any] = set()  # numbers that this break has from elsewhere

    def begin_break(self, numbers: list[Any]) -> None:
        self._coincidences.clear()
        self.in_break = self.in_segments and self._labels.count in numbers

    def note(self, name: str, args: Any, kwargs: Any, frame: FrameType) -> None:
        """`frame` calls one of `READERS`."""
        dim = _dimension_asked(name, args, kwargs, frame)
        for tensor in tensors_in(args):
            rows = self._labels.rows_of(tensor)
            if not rows or not tensor.dim() or _only_logs(frame.f_code, frame.f_lineno):
                continue
            if dim is not None and rows != TANGLED and dim % tensor.dim() != rows.dim:
                continue
            if self._labels.ledger.in_break:
                self.in_break = True
                self._coincidences.update(
                    c for c in frame.f_code.co_consts if type(c) in (int, float)
                )
                if dim is None:
                    self._coincidences.update(
                        n for d, n in enumerate(tensor.shape) if d != rows.dim
                    )
            else:
                self.in_segments = True
                self.compared |= _compared_numbers(frame.f_code)

    def reaches(self, args: Any) -> bool:
        """Whether a break gives the count to an operator. It runs once, so this is a guess."""
        count = self._labels.count
        if not self.in_break or count < 2 or count in self._coincidences:
            return False
        guesses = {count, 1 / count, count**0.5, count**-0.5} - self._coincidences
        return any(type(each) in (int, float) and each in guesses for each in args)


def _dimension_asked(name: str, args: Any, kwargs: Any, frame: FrameType) -> int | None:
    if name == "__len__":
        return 0
    dim = args[1] if name == "size" and len(args) > 1 else kwargs.get("dim")
    if dim is None and name in ("shape", "size"):
        return _constant_indices(frame.f_code).get(frame.f_lasti)
    return dim if type(dim) is int else None


@functools.lru_cache(maxsize=4096)
def _constant_indices(code: CodeType) -> dict[int, int]:
    """By the offset of an instruction: `n`, if its value is at once subscripted by `[n]`."""
    each = list(dis.get_instructions(code))
    return {
        offset: index.argval
        for first, index, subscript in zip(each, each[1:], each[2:], strict=False)
        if _is_integer(index) and is_subscript(subscript)
        for offset in range(first.offset, index.offset, 2)
    }


@functools.lru_cache(maxsize=4096)
def _compared_numbers(code: CodeType) -> frozenset[int]:
    pairs = itertools.pairwise(dis.get_instructions(code))
    return frozenset(a.argval for a, b in pairs if _is_integer(a) and b.opname == "COMPARE_OP")


@functools.lru_cache(maxsize=4096)
def _only_logs(code: CodeType, line: int) -> bool:
    """Whether the line is like `print(len(x))`, which a replay leaves out anyway."""
    each = [one for one in dis.get_instructions(code) if line_of(one) == line]
    names = [
        one.argval for one in each if one.opname.startswith("LOAD") and one.opcode in dis.hasname
    ]
    kinds = [one.opname for one in each]
    calls = sum(kind.startswith("CALL") for kind in kinds)
    return (
        "POP_TOP" in kinds
        and not any(kind.startswith(("STORE", "COMPARE")) or "JUMP_IF" in kind for kind in kinds)
        and all(is_subscript(one) for one in each if one.opname.startswith("BINARY"))
        and not _LOGGERS.isdisjoint(names)
        and calls == 1 + sum(name in _HARMLESS_CALLS for name in names)
    )


def _is_integer(instruction: dis.Instruction) -> bool:
    is_constant = instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
    return is_constant and type(instruction.argval) is int
