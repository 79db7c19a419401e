"""Follows the rows through a pass, and keeps padded ones from results and state.

A step *mixes* rows if one row can reach another's result, or state. In a padded pass that is a
*leak*, and the call starts over with its exact rows. Once it cannot, because a break has run, each
operator that mixes runs on the live rows alone. None of this applies to a step in charge of them.
"""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from moegraph._native import PaddedRows
from moegraph.capture.breaks import BreakCall
from moegraph.capture.errors import user_line
from moegraph.capture.operators import Args, Kwargs, Launch, OpCall, is_plain, tensors_in
from moegraph.capture.parameters import names_mentioned
from moegraph.capture.pytree import Value, atoms_of, has_rows, join, split
from moegraph.capture.tracing.journal import Journal
from moegraph.capture.tracing.ledger import Kind
from moegraph.capture.tracing.padding.counts import CountReads
from moegraph.capture.tracing.padding.fates import Fate
from moegraph.capture.tracing.padding.labels import TANGLED, Labels, Rows
from moegraph.capture.tracing.padding.live_count import COUNTING, ROW_OUTPUTS, with_live_count
from moegraph.capture.tracing.padding.narrowing import Narrowing
from moegraph.capture.tracing.padding.rules import Call, rule_of
from moegraph.results import Status

Serve = Callable[[Args, Kwargs], tuple[Any, PaddedRows]]


class StartOver(BaseException):
    """Ends a pass that has leaked, before it does harm. It passes any `except Exception`."""


class RowWatch:
    def __init__(
        self, labels: Labels, live: int, live_rows: torch.Tensor, journal: Journal
    ) -> None:
        self.labels = labels
        self.counts = CountReads(labels)
        self.narrowing = Narrowing(labels, live)
        self.is_padded = live < labels.count
        self.is_in_charge = False
        self.is_trusted = False  # it is in charge, or its code suggests that it will be
        self.may_narrow = True
        self.mixes_at: str | None = None
        self.leaks_at: str | None = None
        self.narrowed = 0  # so many operators
        self._live_rows = live_rows
        self._journal = journal
        self._has_unseen_rows = False

    @property
    def verdict(self) -> PaddedRows:
        if self.is_in_charge:
            return PaddedRows.HANDLED
        if self.leaks_at:
            return PaddedRows.LEAKED
        return PaddedRows.KEPT_OUT if self.mixes_at else PaddedRows.HARMLESS

    @property
    def needs_narrowing(self) -> bool:
        is_exposed = self.is_padded and not self.is_trusted and not self.leaks_at
        return is_exposed and self.may_narrow and not self._journal.is_complete

    @property
    def needs_probing(self) -> bool:
        """Whether the verdict depends on what the step's Python has done with the count."""
        is_open = not self.mixes_at or (self.is_padded and not self.leaks_at)
        return self.counts.in_segments and not self.is_in_charge and is_open

    def take_charge(self) -> None:
        self.is_in_charge = self.is_trusted = True

    def mix(self, line: str | None = None, *, leaks: bool = True) -> None:
        self.mixes_at = self.mixes_at or line or user_line()
        if leaks and self.is_padded:
            self.leaks_at = self.leaks_at or line or user_line()

    def before_lasting_effect(self) -> None:
        """The journal cannot take back what comes next."""
        if self.leaks_at and not self.is_trusted:
            raise StartOver

    def on_count_read(self, name: str, args: Args, frame: FrameType) -> None:
        self.counts.note(name, args, frame)
        if self.counts.in_break is Fate.COMPUTED_WITH:
            self.mix()
            self.before_lasting_effect()

    def for_break(self, call: BreakCall) -> BreakCall:
        """A break runs only once, so one that will compute with its count gets the live rows."""
        self.is_trusted |= mentions_live_rows(call.fn)
        arguments, _ = split(join(call.arguments, call.tensors))  # also the containers of numbers
        self.counts.begin_break(atoms_of(arguments))
        if self.is_trusted or not self.counts.will_compute_with_it(call):
            return call
        if not (self.needs_narrowing and all(map(self.narrowing.can_narrow, call.tensors))):
            self.mix()  # and so the call starts over, if it is padded
            return call
        self.mix(leaks=False)
        self.narrowed += 1
        values = [each._replace(tensor=self.narrowing.narrow(each.tensor)) for each in call.values]
        return call._replace(values=values)

    def run(self, call: OpCall, launch: Launch) -> Any:
        op = call.op
        inputs = () if call.name.startswith("new_") else call.inputs
        found = {id(each): rows for each in inputs if (rows := self.labels.rows_of(each))}
        if self.counts.in_break and self._uses_count(call):
            self.mix()
        if not found:
            return self._run_without_rows(call, launch)
        if op.namespace == "moegraph":
            self._run_ours(call, found, launch)
            return None
        if not call.launches and torch.Tag.data_dependent_output not in op.tags:
            return self._run_view(call, launch)
        if not (op._schema.returns or call.changed):  # an assertion
            return launch(call)
        rows = self._rows_after(call, found)
        if rows is None or any(map(self._outlasts_the_rows, call.changed)):
            return self._run_mixing(call, launch)
        try:
            result = launch(call)
        except RuntimeError:
            if not (self.narrowed and self.needs_narrowing):
                raise
            # Another input comes from a narrowed operator, and has the live rows alone.
            return self._run_mixing(call, launch)
        # Further results, such as a normalisation's statistics, do no harm unless they are used.
        fits = [self.labels.label(each, *rows[:2]) for each in tensors_in(result, call.changed)]
        if not fits or not fits[0]:
            self.mix()
        return result

    def run_step(self, serve: Serve, args: Args, kwargs: Kwargs) -> Any:
        """For a step that a break calls. It pads for itself, so it can be given the live rows."""
        arguments, given = split((args, kwargs))
        has_our_rows = [self.labels.rows_of(value.tensor) for value in given]
        is_by_rows = has_our_rows == [Rows(0) if has_rows(value) else None for value in given]
        narrows = is_by_rows and self.needs_narrowing and self.labels.count > 1
        if narrows:
            tensors = (self.narrowing.narrow(value.tensor) for value in given)
            args, kwargs = join(arguments, tensors)
        returned, verdict = serve(args, kwargs)
        if not any(has_our_rows):
            return returned
        if verdict != PaddedRows.HARMLESS or not is_by_rows:
            self.mix(leaks=not narrows)
        result, values = split(returned)
        return join(result, (self._as_rows(value.tensor, narrows) for value in values))

    def _as_rows(self, result: torch.Tensor, is_narrow: bool) -> torch.Tensor:
        if result.shape[:1] != (self.narrowing.live if is_narrow else self.labels.count,):
            return result
        return self.narrowing.widen(result)

    def check_result(self, value: Value, line: str, of_break: bool) -> torch.Tensor:
        """The manager keeps the first rows of each result, and all of one that is whole."""
        tensor, count = value.tensor, self.labels.count
        rows = self.labels.rows_of(tensor)
        if not has_rows(value):
            is_repaired = self.needs_narrowing and self.narrowing.can_narrow(tensor)
            if rows:
                self.mix(line, leaks=not is_repaired)
            return self.narrowing.narrow(tensor) if is_repaired else tensor
        if rows or not tensor.numel() or not count:
            if rows and rows != Rows(0):
                self.mix(line)
            return tensor
        if self.narrowed and len(tensor) == self.narrowing.live:
            return self.narrowing.widen(tensor)
        # Its length may equal the bucket's by chance.
        is_sized = of_break or self.counts.in_segments or self._has_unseen_rows
        if len(tensor) == count and (self.narrowed or not is_sized):
            self.mix(line)
        return tensor

    def _run_without_rows(self, call: OpCall, launch: Launch) -> Any:
        result = launch(call)
        if call.op.overloadpacket is torch.ops.aten.arange and len(result) == self.labels.count:
            named = call.with_defaults()
            counts_up = named.get("start", 0) == 0 and named.get("step", 1) == 1
            self.labels.ledger[result].numbers_rows = counts_up
        # An extension allocates its result so, and then fills it unseen.
        if call.name.startswith("empty") and isinstance(result, torch.Tensor):
            self._has_unseen_rows |= self.labels.count in result.shape
        return result

    def _run_view(self, call: OpCall, launch: Launch) -> Any:
        result = launch(call)
        base, views = call.args[0], tensors_in(result)
        if self.labels.count == 1 or all(self._has_all_rows(view, base) for view in views):
            return result
        # With fewer rows, `x[-1]` is another row, and `x[3:]` may be none.
        result = self._run_mixing(call, launch)
        self.labels.ledger[base].is_cut = True
        return result

    def _has_all_rows(self, view: torch.Tensor, base: torch.Tensor) -> bool:
        if view.numel():
            return self.labels.rows_of(view) not in (None, TANGLED)
        dim = (self.labels.rows_of(base) or TANGLED).dim
        return view.dim() == base.dim() and view.shape[dim] == base.shape[dim]

    def _run_ours(self, call: OpCall, found: dict[int, Rows], launch: Launch) -> None:
        counted, in_break = None, self.labels.ledger.in_break
        totals = call.totals()
        counts = bool(totals) or call.name in COUNTING
        if not in_break or (counts and not self.is_in_charge):
            counted = with_live_count(call, self.labels, self._live_rows, launch)
        if in_break and counted:  # its replays are not followed, so they would lack the count
            self.mix(leaks=False)
        written = set(map(id, call.changed))
        outputs = [
            tensor
            for name, tensor in call.by_name().items()
            if id(tensor) in written and name in ROW_OUTPUTS and call.name != "dispatch"
        ]
        rows = next(iter(found.values()))
        if (
            set(found.values()) != {Rows(0, rows.inner)}
            or (counts and counted is None)
            or any(map(self._outlasts_the_rows, outputs))
        ):
            self._run_mixing(counted or call, launch)
            return
        launch(counted or call)
        if totals:  # Even with a count, padded rows show in them.
            self.mix(leaks=not self.needs_narrowing)
        if totals and self.needs_narrowing:
            padding = len(call.args[0]) - self.narrowing.live * rows.inner
            launch(OpCall(torch.ops.aten.sub_.Scalar, (totals[0][Status.PADDED.value], padding)))
        for output in outputs:
            if not self.labels.label(output, 0, rows.inner):
                self.mix()

    def _run_mixing(self, call: OpCall, launch: Launch) -> Any:
        can_narrow = not call.is_collective and all(map(self.narrowing.can_narrow, call.inputs))
        # What a break has done with a padded count that it handed on cannot be found out.
        if self.needs_narrowing and can_narrow and self.counts.in_break < Fate.HANDED_ON:
            self.mix(leaks=False)
            self.narrowed += 1
            return self.narrowing.run(call, launch)
        self.mix()
        return launch(call)

    def _rows_after(self, call: OpCall, found: dict[int, Rows]) -> Rows | None:
        if self.labels.count == 1:
            return Rows(0)
        inners = {rows.inner for rows in found.values()}
        if len(inners) > 1 or TANGLED in found.values():
            return None
        dims = {key: rows.dim for key, rows in found.items()}
        rowed = Call(call.op, call.with_defaults(), dims, self._numbers_rows)
        dim = rule_of(call.op)(rowed) if any(rowed.inputs()) else next(iter(dims.values()))
        return None if dim is None else Rows(dim, inners.pop())

    def _numbers_rows(self, tensor: torch.Tensor) -> bool:
        return self.labels.ledger[tensor].numbers_rows

    def _outlasts_the_rows(self, written: torch.Tensor) -> bool:
        block = self.labels.ledger[written]
        return block.kind is not Kind.MADE and block.pitch is None

    def _uses_count(self, call: OpCall) -> bool:
        """In a break: as a number, or as the length of the part of some state that it writes."""
        if torch.Tag.pointwise in call.op.tags and self.counts.may_be_among(call.args):
            return True
        return any(
            self.labels.ledger[each].kind is Kind.STATE
            and self.labels.count in each.shape
            and each.nbytes < each.untyped_storage().nbytes()
            for each in filter(is_plain, call.changed)
        )


def mentions_live_rows(fn: Callable[..., Any]) -> bool:
    return not names_mentioned(fn).isdisjoint(("live_rows", "live_count"))
