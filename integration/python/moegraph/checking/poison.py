"""Fills padded rows and fresh buffers with poison, and looks for where it comes out."""

from collections.abc import Iterator

from moegraph.checking.blame import origin
from moegraph.checking.comparison import Comparison, Difference
from moegraph.checking.indices import OutOfRange
from moegraph.checking.report import Finding
from moegraph.checking.runs import Run
from moegraph.checking.subject import POISONS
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
    return Finding("expert id out of range", f"{error} {circumstance}", error.line, _KEEP_IN_RANGE)


def unwritten_findings(comparison: Comparison) -> Iterator[Finding]:
    def probe(lines: list[str]) -> tuple[Run, Finding | Difference | None]:
        run = comparison.runner.eager(comparison.batches, poisoned=frozenset(lines))
        when = f"that comes from the uninitialised buffer made at {lines[0]}"
        if isinstance(run.error, OutOfRange):
            return run, out_of_range(run.error, when)
        return run, comparison.first_difference(run) or _stray_choice(comparison, run, when)

    lines = comparison.reference.allocations
    if not lines or not probe(lines)[1]:
        return
    for line in lines:
        _, found = probe([line])
        if isinstance(found, Finding):
            yield found
        if found:
            effect = found if isinstance(found, Difference) else "an id is out of range"
            cause = f"part of this buffer is used but never written; with poison in it, {effect}"
            yield Finding("unwritten output", cause, line, _WRITE_IT_ALL)


def padding_findings(comparison: Comparison) -> Iterator[Finding]:
    runner, batches = comparison.runner, comparison.batches
    if stray := _stray_choice(comparison, comparison.reference, "in a padded row"):
        yield stray
    leaked = False
    for poison in POISONS:
        run, when = runner.eager(batches, poison), f"with {poison} in the padded rows"
        if isinstance(run.error, OutOfRange):
            yield out_of_range(run.error, when)
        elif run.error:
            comparison.note(f"nothing was compared {when}, which raise {run.error!r}")
        elif stray := _stray_choice(comparison, run, when):
            yield stray
        if not leaked and (difference := comparison.first_difference(run)):
            leaked = True
            yield _leak(comparison, runner.eager(batches, poison, detailed=True), difference, when)

    # Padded rows can also count by their mere number. Random draws depend on it by right.
    events = (event for outcome in comparison.reference.outcomes for event in outcome.events)
    if not leaked and not any(event.is_random for event in events):
        unpadded = runner.eager(batches, padded=False)
        if difference := comparison.first_difference(unpadded, same_shapes=False):
            detailed = runner.eager(batches, padded=False, detailed=True)
            yield _leak(comparison, detailed, difference, "without padding")


def _leak(comparison: Comparison, detailed: Run, difference: Difference, when: str) -> Finding:
    reference = comparison.runner.eager(comparison.batches, detailed=True)
    event = origin(reference, detailed, difference)
    event = event or Event("the function", comparison.runner.subject.line)
    cause = f"{event.name} lets padded rows count: {when}, {difference}"
    return Finding("padding leak", cause, event.line, _MASK_THE_ROWS)


def _stray_choice(comparison: Comparison, run: Run, when: str) -> Finding | None:
    """Looks at ids that go to the caller or a break, where no operator states their range."""
    for expected, got in zip(comparison.reference.outcomes, run.outcomes, strict=False):
        for sound, (ids, width, line) in zip(expected.choices, got.choices, strict=False):
            live = sound.ids[: got.batch.live]
            if ids.shape != sound.ids.shape or ((live < 0) | (live >= width)).any():
                continue  # they are no choice among the scores after all
            # -1 marks a padded row on purpose if it does so whatever the row holds.
            stray = ((ids < 0) | (ids >= width)) & ((ids != -1) | (sound.ids != -1))
            if stray.any():
                cause = f"a choice among {width} scores gives the id {int(ids[stray][0])} {when}"
                return Finding("expert id out of range", cause, line, _KEEP_IN_RANGE)
    return None
