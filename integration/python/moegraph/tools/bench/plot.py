"""Outcomes as a picture: a line for each case, and on it a mark for each side's median."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moegraph.tools.bench.cases import OURS
from moegraph.tools.bench.outcomes import Outcome
from moegraph.tools.bench.report import by_kind, duration, times

_MARKERS = "sD^vP*X<>"
_INCHES_A_CASE, _INCHES_A_PANEL = 0.2, 1.1


def draw(facts: dict[str, str], outcomes: Sequence[Outcome], path: Path) -> None:
    """At least one side must have been timed."""
    from matplotlib.figure import Figure

    timed = [outcome for outcome in outcomes if any(side.timing for side in outcome.sides)]
    kinds = by_kind(timed)
    peers = dict.fromkeys(s.name for one in timed for s in one.sides if s.timing and s.name != OURS)
    styles = {OURS: {"marker": "o", "color": "black", "zorder": 3}}
    for at, name in enumerate(peers):
        styles[name] = {"marker": _MARKERS[at % len(_MARKERS)], "color": f"C{at}"}

    lines = [len(some) for some in kinds.values()]
    height = _INCHES_A_CASE * sum(lines) + _INCHES_A_PANEL * len(lines) + 0.4
    figure = Figure(figsize=(10, height), layout="constrained")
    panels = figure.subplots(len(lines), squeeze=False, height_ratios=lines)[:, 0]
    for axes, some in zip(panels, kinds.values(), strict=True):
        _draw_panel(axes, some, styles)
    hardware = facts.get("GPU") or f"{facts['processor']}, threads: {facts['threads']}"
    figure.suptitle(f"{hardware}, {facts['dtype']}, commit {facts['commit']}", fontsize=10)
    figure.savefig(path, dpi=110)


def _draw_panel(axes: Any, outcomes: list[Outcome], styles: dict[str, dict[str, Any]]) -> None:
    def mark(label: str, points: list[tuple[float, int]], **style: Any) -> None:
        if points:
            seconds, lines = zip(*points, strict=True)
            axes.plot(seconds, lines, ls="", ms=5, label=label, **style)

    numbered = list(enumerate(outcomes))
    for name, style in styles.items():
        medians = [(s.median, at) for at, one in numbered for s in one.sides if s.name == name]
        mark(name, [(median, at) for median, at in medians if median], **style)
    mark("floor", [(one.floor, at) for at, one in numbered if one.floor], marker="|", color="gray")

    axes.set(xscale="log", ylim=(len(outcomes) - 0.5, -0.5))
    low, high = (math.log10(limit) for limit in axes.dataLim.intervalx)
    powers = range(math.floor(low - 0.05), math.ceil(high + 0.05) + 1)
    ticks = [float(f"1e{power}") for power in powers]
    axes.set_xticks(ticks, [re.sub(r"\.0+ ", " ", duration(tick)) for tick in ticks])
    axes.tick_params(which="minor", labelbottom=False)
    axes.set_xlabel("median time of a call", fontsize=8)
    axes.set_yticks(range(len(outcomes)), [outcome.name for outcome in outcomes])
    axes.tick_params(which="both", labelsize=8)
    axes.grid(alpha=0.25)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=5, fontsize=8, frameon=False)
    ratios = axes.secondary_yaxis("right")
    ratios.set_yticks(range(len(outcomes)), [times(one.ratio()) for one in outcomes], fontsize=8)
    for label, outcome in zip(ratios.get_yticklabels(), outcomes, strict=True):
        label.set_color("red" if outcome.behind else "black")
    axes.set_title("fastest peer / ours", loc="right", x=1.06, fontsize=8)
