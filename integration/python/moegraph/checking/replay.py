"""Replays a series of calls, and explains why it could not be captured or went another way."""

import itertools
from collections.abc import Iterator

from moegraph._native import CaptureError
from moegraph.capture.errors import Fault, Refusal, refusal_of, user_line
from moegraph.capture.operators import address_of
from moegraph.checking.blame import Drift, drifts
from moegraph.checking.comparison import Comparison, Difference
from moegraph.checking.report import Finding, Kind
from moegraph.checking.runs import Run

_REMEDIES: dict[Kind, str] = {
    "host read": "use torch.where, or move it into a @moegraph.eager function",
    "frozen Python state": (
        "keep what changes in a tensor that is updated in place, pass it as a tensor argument, or "
        "both change and use it in a @moegraph.eager function"
    ),
    "frozen randomness": (
        "draw with torch on the step's device, from a generator that is seeded outside the step; "
        "give moegraph.sample its seeds and positions as tensors"
    ),
    "stale address": (
        "keep one tensor and update it in place with copy_(), as a static cache does; or let a "
        "@moegraph.eager function own the state and return what the step needs"
    ),
    "uncapturable": "see the rules in docs/capture.md",
}
_KINDS: dict[Fault, Kind] = {
    Fault.HOST_READ: "host read",
    Fault.HOST_DATA: "frozen Python state",
    Fault.HOST_DRAW: "frozen randomness",
    Fault.FROZEN_STATE: "frozen Python state",
    Fault.STALE_ADDRESS: "stale address",
    Fault.OTHER: "uncapturable",
}


def from_refusal(error: CaptureError, reference: Run) -> Finding:
    refused = refusal_of(error) or Refusal(Fault.OTHER, str(error), "", user_line(error))
    kind, remedy = _KINDS[refused.fault], refused.remedy
    if refused.fault is Fault.HOST_DATA and any(call.drew_on_host for call in reference.outcomes):
        kind, remedy = "frozen randomness", ""
    return Finding(kind, refused.cause, refused.line, remedy or _REMEDIES[kind])


def replay_findings(comparison: Comparison, compare_values: bool) -> Iterator[Finding]:
    reference, line = comparison.reference, comparison.runner.subject.line
    replayed = comparison.runner.replayed(comparison.batches)
    found = list(drifts(reference))
    if isinstance(replayed.error, CaptureError):
        yield _with_replaced_state(from_refusal(replayed.error, reference), comparison)
        return
    symptom: Difference | str | None = None
    if compare_values:
        symptom = comparison.first_difference(replayed)
    if not symptom and replayed.error:
        symptom = f"it raises {replayed.error!r}"
        line = user_line(replayed.error)
    if not symptom and replayed.invalidations and len({b.bucket for b in replayed.batches}) == 1:
        symptom = "the step has to capture again"

    if symptom:
        effect = f"; on replay, {symptom}"
        if found:
            yield _from_drift(comparison, found[0], effect)
        else:
            yield _unexplained(reference, effect, line)
    elif found and comparison.was_inconclusive:
        yield _from_drift(comparison, found[0], "")
    elif all(drift.what != "operations" for drift in found):
        # These examples may hide the effect of a frozen number, but others would not.
        for drift in found:
            if drift.what == "constants" and not drift.later.is_break:
                yield _from_drift(comparison, drift, "")
                return


def _with_replaced_state(finding: Finding, comparison: Comparison) -> Finding:
    """The line may be deep in a library, while the state has a name that the user knows."""
    snapshot = comparison.runner.snapshot
    replaced = [
        name
        for name, seen in comparison.reference.outcomes[0].tensors.items()
        if snapshot.original(name) is not None and snapshot.name_of(seen.storage) is None
    ]
    if finding.kind != "stale address" or not replaced:
        return finding
    more = f" and {len(replaced) - 1} more" if len(replaced) > 1 else ""
    cause = f"{finding.cause}; each call replaces {replaced[0]}{more}"
    return Finding(finding.kind, cause, finding.line, _REMEDIES[finding.kind])


def _from_drift(comparison: Comparison, drift: Drift, effect: str) -> Finding:
    one, other, batch = drift.captured, drift.later, drift.outcome.batch
    kind: Kind = "frozen Python state"
    if drift.what == "constants":
        pairs = itertools.zip_longest(one.constants, other.constants, fillvalue="the default")
        before, after = next(pair for pair in pairs if pair[0] != pair[1])
        cause = f"{one.name} gets {before} when it is captured, but {after} in {batch}"
        if drift.outcome.drew_on_host or after.startswith(("seeds=", "positions=")):
            kind = "frozen randomness"
    elif drift.what == "operations":
        cause = f"Python takes another path at {other.name} in {batch} than when it is captured"
        if drift.outcome.drew_on_host:
            kind = "frozen randomness"
    elif drift.what == "generators":
        kind, cause = "frozen randomness", f"{one.name} gets a new generator in every call"
    else:
        kind = "stale address"
        names = (comparison.runner.snapshot.name_of(address_of(item)) for item in one.outside)
        known = ", ".join(name for name in names if name)
        cause = f"{one.name} uses another tensor in {batch} than when it is captured"
        cause += f" ({known})" if known else ""
    return Finding(kind, cause + effect, other.line, _REMEDIES[kind])


def _unexplained(reference: Run, effect: str, line: str) -> Finding:
    """Every eager call launches the same work, so the cause is in the Python between operators."""
    events = reference.outcomes[-1].events
    kind: Kind = "frozen Python state"
    cause = "the function depends on work outside torch's operators, which a replay leaves out"
    if keeper := reference.outcomes[-1].keeper:
        cause = f"{keeper.name} keeps a tensor that it receives, and the next replay overwrites it"
        return Finding("stale address", cause + effect, keeper.line, "keep a clone() of it")
    draw = next((event for event in events if event.is_random and not event.in_break), None)
    if draw and reference.outcomes[0].generators.equal(reference.outcomes[-1].generators):
        kind, line = "frozen randomness", draw.line
        cause = f"the generator of {draw.name} is seeded by Python that a replay leaves out"
    elif reached := next((event for event in events if event.is_break), None):
        line = reached.line
        cause = f"{reached.name} or a later one depends on Python that runs only at capture"
    return Finding(kind, cause + effect, line, _REMEDIES[kind])
