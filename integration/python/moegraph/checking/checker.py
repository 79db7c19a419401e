"""`check`: which series of calls are run, and what each is probed for."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from moegraph._native import CaptureError
from moegraph.capture.errors import user_line
from moegraph.capture.scope import scope
from moegraph.checking.comparison import Comparison
from moegraph.checking.indices import OutOfRange
from moegraph.checking.poison import out_of_range, padding_findings, unwritten_findings
from moegraph.checking.reachable_state import INSTALLED
from moegraph.checking.replay import from_refusal, replay_findings
from moegraph.checking.report import Finding, Report
from moegraph.checking.runs import Run, Runner
from moegraph.checking.snapshot import Snapshot
from moegraph.checking.subject import Batch, Subject

_LONG_SERIES = 12  # calls in the examples' own bucket, for state that changes only now and then
_SHORT_SERIES = 4


def check(
    fn: Callable[..., Any],
    /,
    *example_args: Any,
    buckets: Sequence[int] | None = None,
    pad_values: Mapping[str, float] | None = None,
    **example_kwargs: Any,
) -> Report:
    """Tests that `graphed(fn)` would give what `fn` gives, on the device of the examples.

    Calls `fn` many times, eagerly and replayed, over changing inputs and row counts, with poison in
    padded rows and fresh buffers. Afterwards its tensors, generators and Python state are as they
    were. If `fn` raises on the examples themselves, so does `check`.

    Args:
        fn: a function, a module or a `graphed` step, whose own graphs are not used.
        buckets: by default the step's; else 1, 2, 4, 8 and a power of two that holds the rows.
        pad_values: as for `graphed`, and added to the step's. These arguments get no poison.
    """
    if scope.in_segment or scope.in_break:
        raise RuntimeError("moegraph.check: called within a step; expected to be called outside")
    with torch.no_grad():
        subject = Subject(fn, example_args, example_kwargs, buckets, pad_values)
        snapshot = Snapshot(subject.roots, subject.device)
        checker = _Checker(Runner(subject, snapshot))
        findings: dict[tuple[str, str], Finding] = {}  # a fault shows in most buckets
        try:
            for finding in checker.findings():
                findings.setdefault((finding.kind, finding.line), _located(finding, subject))
        finally:
            snapshot.restore()
    notes = list(dict.fromkeys(checker.notes))
    return Report(subject.name, list(findings.values()), notes, sorted(checker.buckets))


def _located(finding: Finding, subject: Subject) -> Finding:
    """Where the line is a library's, says which function of the user's leads there."""
    if not finding.line.startswith(INSTALLED) or subject.line.startswith(INSTALLED):
        return finding
    cause = f"{finding.cause} (reached from {subject.name} at {subject.line})"
    return dataclasses.replace(finding, cause=cause)


class _Checker:
    def __init__(self, runner: Runner) -> None:
        self.notes: list[str] = []
        self.buckets: list[int] = []  # those that the function could be run in
        self._runner = runner
        self._subject = runner.subject

    def findings(self) -> Iterator[Finding]:
        rows = self._subject.rows
        as_given = self._runner.eager([Batch(0, rows, rows)])
        if isinstance(as_given.error, OutOfRange):
            yield out_of_range(as_given.error, "on the examples")
            return
        if isinstance(as_given.error, CaptureError):
            yield from_refusal(as_given.error, as_given)
            return
        if as_given.error:
            raise as_given.error

        buckets = sorted(set(self._subject.buckets)) if rows else [0]
        fixed_live = rows if rows and self._needs_the_examples_live_count() else None
        if fixed_live:
            self.notes.append(f"every call had {rows} live rows: a break takes no other number")
            buckets = [bucket for bucket in buckets if bucket >= rows]
            if not buckets:
                return
        own = next((bucket for bucket in buckets if bucket >= rows), buckets[-1])
        found: list[Finding] = []
        for bucket in sorted(buckets, key=lambda bucket: bucket != own):
            found += self._check_bucket(bucket, bucket == own, fixed_live)
        yield from found
        checked = sorted(self.buckets)
        if len(checked) > 1 and not found:  # graphs that share state and memory take turns
            sizes = [checked[0]] * 2 + [checked[-1]] * 2 + [checked[0], checked[-1]]
            turns = [Batch(at, fixed_live or size, size) for at, size in enumerate(sizes)]
            run = self._runner.eager(turns)
            if run.outcomes:
                yield from replay_findings(self._against(run), compare_values=True)

    def _needs_the_examples_live_count(self) -> bool:
        """As a break does whose metadata, reached by closure, describes the examples' batch."""

        def runs(live: int, bucket: int) -> bool:
            outcomes = self._runner.eager([Batch(0, live, bucket)]).outcomes
            return bool(outcomes) and not outcomes[0].has_misfit

        rows = self._subject.rows
        others = [live for live in (rows + 1, rows - 1) if live > 1]  # a single row broadcasts
        return not any(runs(live, live) for live in others) and runs(rows, rows + 1)

    def _check_bucket(self, bucket: int, is_own: bool, fixed_live: int | None) -> Iterator[Finding]:
        # Rows only ever leave a series: the state of a padded row need not be fit to use again.
        fewer = [max(bucket - 1, 1), 1] if bucket else [0, 0]
        full = fixed_live or bucket
        if fixed_live:
            fewer = [fixed_live] * 2
        calls = _LONG_SERIES if is_own else _SHORT_SERIES
        series = _series(bucket, [full, full, *fewer[:1] * (calls - 3), fewer[1]])
        reference = self._runner.eager(series)
        if reference.error:
            yield from self._explain_error(reference, series, is_own)
        if not reference.outcomes:
            return
        if bucket:
            self.buckets.append(bucket)

        start = dataclasses.replace(reference, outcomes=reference.outcomes[:3])
        unwritten = list(unwritten_findings(self._against(start)))
        yield from unwritten
        if all(finding.kind == "unwritten output" for finding in unwritten):
            yield from replay_findings(self._against(reference), compare_values=not unwritten)
        if bucket > 1 and (padded := self._runner.eager(_series(bucket, fewer))).outcomes:
            yield from padding_findings(self._against(padded), also_unpadded=not unwritten)

    def _explain_error(self, run: Run, series: list[Batch], is_own: bool) -> Iterator[Finding]:
        """A function may be made for few rows or few calls. That is no fault of replay."""
        error, batch = run.error, series[len(run.outcomes)]
        if run.outcomes and not self._runner.eager([batch]).error:
            if len(run.outcomes) < _SHORT_SERIES:
                self.notes.append(f"the series ended early, since {batch} raises {error!r}")
            return
        is_padded = batch.live < batch.bucket
        if run.outcomes and isinstance(error, OutOfRange):
            yield out_of_range(error, f"in {batch}")
        elif (is_own and not run.outcomes) or (
            is_padded and not self._runner.eager([batch._replace(live=batch.bucket)]).error
        ):
            cause = f"the function runs on the examples, but raises {error!r} in {batch}"
            remedy = "let it take all the rows of the bucket, whatever the number of live ones"
            yield Finding("padding leak", cause, user_line(error), remedy)
        else:
            self.notes.append(f"bucket {batch.bucket} was left at {batch}, which raises {error!r}")

    def _against(self, reference: Run) -> Comparison:
        return Comparison(self._runner, reference, self.notes.append)


def _series(bucket: int, live_counts: Iterable[int]) -> list[Batch]:
    return [Batch(number, live, bucket) for number, live in enumerate(live_counts)]
