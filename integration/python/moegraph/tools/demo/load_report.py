"""`handle.stats()` as a picture: the load of each expert, and the use of each bucket."""

import warnings
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from moegraph.engines.monitor import relative_load, repairs

_SHARES = {1 / 4: "≤ ¼", 1 / 2: "½", 1: "even", 2: "2x", 4: "≥ 4x"}
_LIVE, _PADDING, _UNUSED = "#3b75af", "#f0a860", "#a9b4c0"
_MOST_NUMBERED = 40  # layers or experts, up to which a cell has room for its count


def draw(stats: dict[str, Any], title: str, path: Path) -> None:
    layers = stats["tokens_per_expert"]
    heights = [min(max(0.2 * len(layers), 2.2), 7), 2]
    figure = Figure(figsize=(11, sum(heights) + 1.9), layout="constrained")
    halves: Any = figure.subfigures(2, height_ratios=[height + 0.8 for height in heights])
    load, peaks = halves[0].subplots(1, 2, sharey=True, width_ratios=(6, 1))
    if layers:
        _draw_load(load, peaks, layers)
    else:
        load.text(0.5, 0.5, "moegraph sees none of this model's routing", ha="center")
        load.set_axis_off()
        peaks.set_axis_off()
    passes, rows = halves[1].subplots(1, 2)
    _draw_buckets(passes, rows, stats)
    figure.suptitle(title, fontweight="bold", parse_math=False, wrap=True)
    figure.supxlabel(repairs(stats), fontsize=9)
    figure.get_layout_engine().set(w_pad=0.1, h_pad=0.06)  # type: ignore[call-arg,union-attr]
    with warnings.catch_warnings():  # The title may hold a path in any script.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(path, dpi=120)


def _draw_load(axes: Any, peaks: Any, layers: list[list[int]]) -> None:
    loads = [relative_load(tokens) for tokens in layers]
    widest = max(map(len, loads))
    # A logarithmic scale has no place for 0, so unused experts get the colour for bad values.
    image = axes.imshow(
        [row + [0] * (widest - len(row)) for row in loads],
        norm=LogNorm(min(_SHARES), max(_SHARES)),
        cmap=colormaps["YlOrRd"].with_extremes(bad=_UNUSED),
        aspect="auto",
        interpolation="nearest",
    )
    if max(widest, len(layers)) <= _MOST_NUMBERED and max(map(max, layers)) < 1000:
        for layer, counts in enumerate(layers):
            for expert, count in enumerate(counts):
                color = "white" if loads[layer][expert] > 2 else "black"
                axes.text(expert, layer, count, ha="center", va="center", size=7, color=color)
    unused, experts = sum(row.count(0) for row in layers), sum(map(len, layers))
    _label(
        axes,
        f"Tokens per expert, coloured against an even share ({unused} of {experts} unused)",
        "expert",
    )
    axes.set_ylabel("MoE layer")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=(1, 2, 4, 8, 10)))
    scale = axes.figure.colorbar(image, ax=axes, pad=0.01, aspect=max(20, len(layers)))
    scale.set_ticks(list(_SHARES), labels=list(_SHARES.values()))
    scale.ax.yaxis.set_minor_locator(NullLocator())

    peaks.barh(range(len(loads)), [max(row) for row in loads], color="#c81d25", height=0.7)
    peaks.axvline(1, color="black", linewidth=0.8)
    peaks.set_ylim(len(loads) - 0.5, -0.5)
    _label(peaks, "Busiest expert", "even shares")


def _draw_buckets(passes: Any, rows: Any, stats: dict[str, Any]) -> None:
    hits, padding = stats["bucket_hits"], stats["bucket_padding"]
    sizes = [str(size) for size in hits]
    passes.bar_label(passes.bar(sizes, hits.values(), color=_LIVE, width=0.6), size=9)
    _label(passes, "Forward passes in each bucket", "bucket (rows)")

    live = [size * count - padding[size] for size, count in hits.items()]
    rows.bar(sizes, live, color=_LIVE, width=0.6, label="tokens")
    tops = rows.bar(
        sizes, padding.values(), bottom=live, color=_PADDING, width=0.6, label="padding"
    )
    rows.bar_label(
        tops, [f"{padding[size] / (size * count):.0%}" for size, count in hits.items()], size=9
    )
    _label(rows, f"Rows ({stats['padding_waste']:.0%} of all are padding)", "bucket (rows)")
    rows.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for axes, values in ((passes, hits.values()), (rows, [size * n for size, n in hits.items()])):
        axes.set(xlim=(-0.75, len(sizes) - 0.25), ylim=(0, 1.15 * max(values, default=1)))
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))


def _label(axes: Any, title: str, below: str) -> None:
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_xlabel(below)
    axes.spines[["top", "right"]].set_visible(False)
