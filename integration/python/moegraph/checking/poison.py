"""Fills padded rows and fresh buffers with poison, and looks for where it comes out."""

import math
from collections.abc import Iterator

import torch

from moegraph.capture.errors import user_line
from moegraph.checking.blame import origin
from moegraph.checking.comparison import Comparison, Difference
from moegraph.checking.indices import OutOfRange
from moegraph.checking.report import Finding
from moegraph.checking.runs import Run
from moegraph.checking.subject import POISONS, Filling
from moegraph.checking.watcher import Event

_WRITE_IT_ALL = "write every element in every call, or allocate with torch.zeros or torch.full"
_MASK_THE_ROWS = (
    "leave out the rows from moegraph.live_rows() on, with torch.where or num_valid (a product "
    "with a mask lets NaN through); point a padded cache index at a spare slot with pad_values"
)
_KEEP_IN_RANGE = (
    "give every row ids in range, whatever it holds: use moegraph.gate, or replace those of padded "
    "and NaN rows with torch.where; pass num_valid=moegraph.live_rows() to align"
)


def out_of_range(error: OutOfRange, circumstance: str) -> Finding:
    cause = f"{error} {circumstance}"
    return Finding("expert id out of range", cause, user_line(error), _KEEP_IN_RANGE)


def unwritten_findings(comparison: Comparison) -> Iterator[Finding]:
    def probe(lines: list[str]) -> Finding | Difference | None:
        run = comparison.runner.eager(comparison.batches, poisoned=frozenset(lines))
        when = f"that comes from the uninitialised buffer made at {lines[0]}"
        if isinstance(run.error, OutOfRange):
            return out_of_range(run.error, when)
        return comparison.first_difference(run) or _stray_choice(comparison, run, when)

    lines = comparison.reference.allocations
    if not lines or not probe(lines):
        return
    for line in lines:
        found = probe([line])
        if isinstance(found, Finding):
            yield found
        if found:
            effect = found if isinstance(found, Difference) else "an id is out of range"
            cause = f"part of this buffer is used but never written; with poison in it, {effect}"
            yield Finding("unwritten output", cause, line, _WRITE_IT_ALL)


def padding_findings(comparison: Comparison, also_unpadded: bool) -> Iterator[Finding]:
    runner, batches = comparison.runner, comparison.batches
    if stray := _stray_choice(comparison, comparison.reference, "in a padded row"):
        yield stray
    leaks: list[Finding] = []
    events = [event for outcome in comparison.reference.outcomes for event in outcome.events]
    excused = _beyond_masks(comparison.reference, events)
    for poison in POISONS:
        run, when = runner.eager(batches, poison), f"with {poison} in the padded rows"
        if isinstance(run.error, OutOfRange):
            yield out_of_range(run.error, when)
        elif run.error:
            comparison.note(f"nothing was compared {when}, which raise {run.error!r}")
        elif stray := _stray_choice(comparison, run, when):
            yield stray
        difference = None if leaks else comparison.first_difference(run)
        if difference and poison in excused:
            comparison.note(f"attention's mask would not stop {poison} in the padded rows")
        elif difference:
            detailed = runner.eager(batches, poison, detailed=True)
            leaks = list(_leak(comparison, detailed, difference, when))
            yield from leaks

    # Padded rows can also count by their mere number. Random draws depend on it by right.
    if also_unpadded and not leaks and not any(event.is_random for event in events):
        unpadded = runner.eager(batches, padded=False)
        if difference := comparison.first_difference(unpadded, same_shapes=False):
            detailed = runner.eager(batches, padded=False, detailed=True)
            yield from _leak(comparison, detailed, difference, "without padding")


def _beyond_masks(reference: Run, events: list[Event]) -> set[Filling]:
    """Attention's mask stops neither a NaN nor an overflow, which the pad values do not bring."""
    if not _has_attention(events):
        return set()
    overflows = reference.precision == torch.finfo(torch.float16).eps
    return {"NaN", "large values"} if overflows else {"NaN"}


def _has_attention(events: list[Event]) -> bool:
    """A fused kernel, or the softmax of a matrix product that is not a router's."""
    scores, has_weights = 0, False  # of the last product
    for event in events:
        shapes = [shape for shape, _, _ in event.layouts]
        if event.name.startswith("_scaled_dot_product"):
            return True
        if event.name in ("mm", "bmm", "baddbmm"):
            scores, has_weights = math.prod(shapes[-2][:-1]) * shapes[-1][-1], bool(event.outside)
        of_scores = event.name in ("_softmax", "_safe_softmax") and math.prod(shapes[0]) == scores
        if of_scores and (len(shapes[0]) > 2 or not has_weights):
            return True
    return False


def _leak(
    comparison: Comparison, detailed: Run, difference: Difference, when: str
) -> Iterator[Finding]:
    reference = comparison.runner.eager(comparison.batches, detailed=True)
    event = origin(reference, detailed, difference)
    event = event or Event("the function", comparison.runner.subject.line)
    cause = f"{event.name} lets padded rows count: {when}, {difference}"
    if not event.is_random:  # some draws use up as many numbers as their inputs ask for
        yield Finding("padding leak", cause, event.line, _MASK_THE_ROWS)


def _stray_choice(comparison: Comparison, run: Run, when: str) -> Finding | None:
    """Looks at ids that go to the caller or a break, where no operator states their range."""
    outcomes = comparison.reference.outcomes
    # Those whose live rows leave the range are no choice among the scores after all.
    others = {
        line
        for outcome in outcomes
        for ids, width, line in outcome.choices
        if ((ids < 0) | (ids >= width))[: outcome.batch.live].any()
    }
    for expected, got in zip(outcomes, run.outcomes, strict=False):
        for sound, (ids, width, line) in zip(expected.choices, got.choices, strict=False):
            if ids.shape != sound.ids.shape or line in others:
                continue
            # -1 marks a padded row on purpose if it does so whatever the row holds.
            stray = ((ids < 0) | (ids >= width)) & ((ids != -1) | (sound.ids != -1))
            if stray.any():
                cause = f"a choice among {width} scores gives the id {int(ids[stray][0])} {when}"
                return Finding("expert id out of range", cause, line, _KEEP_IN_RANGE)
    return None
