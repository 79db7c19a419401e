"""Notices when a step's Python learns how many rows it has, as by `len(x)`."""

import dis
import functools
import inspect
import itertools
from types import CodeType, FrameType
from typing import Any

from moegraph.capture.breaks import BreakCall
from moegraph.capture.operators import Args, tensors_in
from moegraph.capture.parameters import body_of
from moegraph.capture.pytree import join
from moegraph.capture.tracing.padding.fates import QUERIES, Fate, fates_in
from moegraph.capture.tracing.padding.labels import TANGLED, Labels, Rows

_BORROWERS = {"expand_as", "view_as", "reshape_as", "resize_as_", "broadcast_tensors", "meshgrid"}
READERS = QUERIES | _BORROWERS | {"__len__"}


class CountReads:
    def __init__(self, labels: Labels) -> None:
        self.in_segments = False
        self.compared: set[int] = set()  # the numbers that those functions compare with something
        self.in_break = Fate.LOGGED  # the worst that the running break has done with the count
        self._labels = labels

    def begin_break(self, numbers: list[Any]) -> None:
        """`numbers` are among its arguments."""
        is_given = self.in_segments and self._labels.count in numbers
        self.in_break = Fate.HANDED_ON if is_given else Fate.LOGGED

    def note(self, name: str, args: Args, frame: FrameType) -> None:
        """`frame` calls one of `READERS`."""
        for tensor in tensors_in(args):
            if not (rows := self._labels.rows_of(tensor)) or not tensor.dim():
                continue
            fate = Fate.SHAPES
            if name not in _BORROWERS:
                fate = _fate_of_count(frame, name.strip("_"), rows, tensor.dim())
            if self._labels.ledger.in_break:
                self.in_break = max(self.in_break, fate)
            elif fate > Fate.LOGGED:
                self.in_segments = True
                self.compared |= _compared_numbers(frame.f_code)

    def will_compute_with_it(self, call: BreakCall) -> bool:
        """Whether a break's own code says so, of one of its parameters."""
        body = inspect.unwrap(body_of(call.fn))
        if not hasattr(body, "__code__"):
            return False
        names = body.__code__.co_varnames[inspect.ismethod(body) : body.__code__.co_argcount]
        args, kwargs = join(call.arguments, call.tensors)
        given = dict(zip(names, args, strict=False)) | kwargs
        return any(
            fate is Fate.COMPUTED_WITH
            and (rows := self._labels.rows_of(tensor))
            and size.dim in (None, rows.dim)
            for size, fate in fates_in(body.__code__).items()
            for tensor in tensors_in(given.get(size.subject))[:1]
            if tensor is given[size.subject]
        )

    def may_be_among(self, args: Args) -> bool:
        """Whether a break gives the count to an operator. It runs once, so this is a guess."""
        count = self._labels.count
        if self.in_break < Fate.HANDED_ON or count < 2:
            return False
        return any(type(each) in (int, float) and each == count for each in args)


def _fate_of_count(frame: FrameType, query: str, rows: Rows, rank: int) -> Fate:
    on_line = {
        size: fate
        for size, fate in fates_in(frame.f_code).items()
        if size.line == frame.f_lineno and size.query == query
    }
    if not on_line:  # as in `map(len, tensors)`
        return Fate.HANDED_ON
    dims = (None, rows.dim, rows.dim - rank)
    fates = (fate for size, fate in on_line.items() if size.dim in dims or rows == TANGLED)
    return max(fates, default=Fate.LOGGED)


@functools.lru_cache(maxsize=4096)
def _compared_numbers(code: CodeType) -> set[int]:
    pairs = itertools.pairwise(dis.get_instructions(code))
    return {
        first.argval
        for first, second in pairs
        if second.opname == "COMPARE_OP" and first.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        if type(first.argval) is int
    }
