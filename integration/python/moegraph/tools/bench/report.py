"""Outcomes as Markdown and as JSON."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from moegraph.tools.bench.cases import FASTEST, OURS, Target
from moegraph.tools.bench.outcomes import Measurement, Outcome

_SUBJECTS = {"median": "", "ready": ", time to ready", "memory": ", memory"}


def number(value: float) -> str:
    """Three significant digits, without an exponent."""
    value = float(f"{value:.3g}")
    digits = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(digits, 0)}f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, scale = ("µs", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{number(seconds * scale)} {unit}"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{number(ratio)}\N{MULTIPLICATION SIGN}"


def table(rows: Sequence[dict[str, str]]) -> str:
    """Columns that are empty throughout are left out."""
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [name for name in names if any(row.get(name) for row in rows)]
    cells = [columns, *([row.get(name, "") for name in columns] for row in rows)]
    cells = [[cell.replace("|", "\\|") for cell in line] for line in cells]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def _cell(side: Measurement) -> str:
    return f"{duration(side.median)} ±{side.timing.spread / 2:.0%}" if side.timing else side.status


def _timings(outcomes: list[Outcome]) -> list[dict[str, str]]:
    names = dict.fromkeys(side.name for outcome in outcomes for side in outcome.sides)
    return [
        {
            "Case": outcome.name.removeprefix(outcome.kind).strip(),
            **dict.fromkeys(names, ""),
            **{side.name: _cell(side) for side in outcome.sides},
            "Fastest peer / ours": times(outcome.ratio()) + " (behind)" * outcome.behind,
            "Floor": duration(outcome.floor),
            "Ours / floor": times(outcome.over_floor),
            "Workspace": _workspace(outcome),
        }
        for outcome in outcomes
    ]


def _workspace(outcome: Outcome) -> str:
    if outcome.workspace_bytes is None or outcome.workspace_limit is None:
        return ""
    too_large = outcome.workspace_bytes > outcome.workspace_limit
    return f"{outcome.workspace_bytes:,} B" + " (over the limit)" * too_large


def _figures(outcomes: list[Outcome]) -> list[dict[str, str]]:
    return [
        {
            "Case": outcome.name.removeprefix(outcome.kind).strip(),
            "Side": side.name,
            "Tokens/s": number(outcome.tokens / side.median) if outcome.tokens else "",
            "Ready after": duration(side.ready) if outcome.tokens else "",
            **{name: number(value) for name, value in side.figures.items()},
        }
        for outcome in outcomes
        for side in outcome.sides
        if side.median and (outcome.tokens or side.figures)
    ]


def _rival(outcome: Outcome, target: Target) -> str:
    """With peers absent, the fastest may be a slow one, so the verdict must stand by its name."""
    if target.peer != FASTEST or outcome.fastest_peer is None:
        return target.peer
    peers = [side for side in outcome.sides if side.name != OURS and not side.aside]
    timed = sum(side.timing is not None for side in peers)
    return f"{outcome.fastest_peer.name} (fastest; {timed} of {len(peers)} peers timed)"


def _ours(outcome: Outcome, target: Target) -> str:
    value = getattr(outcome.ours, target.of)
    return f"{number(value)} MiB" if value and target.of == "memory" else duration(value)


def _targets(outcomes: Iterable[Outcome]) -> list[dict[str, str]]:
    return [
        {
            "Case": outcome.name + _SUBJECTS[target.of],
            "Ours": _ours(outcome, target),
            "Against": _rival(outcome, target),
            "Ratio": times(outcome.ratio(target.peer, target.of)),
            "Target": f"{target.ratio:g}\N{MULTIPLICATION SIGN}",
            "Verdict": outcome.verdict(target),
        }
        for outcome in outcomes
        for target in outcome.targets
    ]


def _absences(outcomes: Iterable[Outcome]) -> list[dict[str, str]]:
    counts = Counter(
        (side.name, side.status, side.reason)
        for outcome in outcomes
        for side in outcome.sides
        if side.status != "ok"
    )
    return [
        {"Side": name, "Status": status, "Cases": str(count), "Why": reason}
        for (name, status, reason), count in counts.items()
    ]


def by_kind(outcomes: Iterable[Outcome]) -> dict[str, list[Outcome]]:
    kinds: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        kinds.setdefault(outcome.kind, []).append(outcome)
    return kinds


def bullets(facts: dict[str, str]) -> str:
    return "\n".join(f"- {name}: {value}" for name, value in facts.items())


def markdown(facts: dict[str, str], outcomes: Sequence[Outcome]) -> str:
    parts = [bullets(facts)]
    sections = {
        **{kind: [_timings(some), _figures(some)] for kind, some in by_kind(outcomes).items()},
        "Not timed": [_absences(outcomes)],
        "Targets": [_targets(outcomes)],
    }
    for title, tables in sections.items():
        if any(tables):
            parts += [f"### {title}", *(table(rows) for rows in tables if rows)]
    parts.append(summary(outcomes))
    return "\n\n".join(parts) + "\n"


def summary(outcomes: Sequence[Outcome]) -> str:
    compared = sum(outcome.ratio() is not None for outcome in outcomes)
    behind = sum(outcome.behind for outcome in outcomes)
    verdicts = Counter(one.verdict(target) for one in outcomes for target in one.targets)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()) or "none"
    return f"{OURS} is behind a peer in {behind} of {compared} cases. Targets: {tally}."


def as_json(facts: dict[str, str], outcomes: Iterable[Outcome]) -> dict[str, Any]:
    return {"run": facts, "cases": [_case_json(outcome) for outcome in outcomes]}


def _case_json(outcome: Outcome) -> dict[str, Any]:
    return {
        "name": outcome.name,
        "fastest_peer": outcome.fastest_peer and outcome.fastest_peer.name,
        "fastest_peer_over_ours": outcome.ratio(),
        "behind": outcome.behind,
        "floor_seconds": outcome.floor,
        "ours_over_floor": outcome.over_floor,
        "workspace_bytes": outcome.workspace_bytes,
        "workspace_limit_bytes": outcome.workspace_limit,
        "tokens": outcome.tokens,
        "targets": [
            {
                "peer": target.peer,
                "of": target.of,
                "target": target.ratio,
                "ratio": outcome.ratio(target.peer, target.of),
                "verdict": outcome.verdict(target),
            }
            for target in outcome.targets
        ],
        "sides": {
            side.name: {
                "status": side.status,
                "reason": side.reason,
                "median_seconds": side.median,
                "spread": side.timing and side.timing.spread,
                "samples_seconds": side.timing and side.timing.samples,
                "ready_seconds": side.ready,
                "figures": side.figures,
            }
            for side in outcome.sides
        },
    }
