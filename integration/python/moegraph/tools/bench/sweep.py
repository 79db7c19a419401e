"""Refits the thresholds of the CUDA launch plans, one after another, by timing their candidates."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

import moegraph
from moegraph import _native
from moegraph.tools.bench import report, routing, sampling
from moegraph.tools.bench.cases import Run, Setup, require
from moegraph.tools.bench.timing import Stopwatch

# A candidate must gain this much over the shapes that it changes, or noise would move the table.
_LEAST_GAIN = 1.02
ROWS = (1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)
BATCHES = (1, 4, 16, 32, 64, 128, 256)
_HIDDEN_SIZE = 2048


class Shape(NamedTuple):
    run: Run
    inputs: Sequence[Any]
    plan_query: tuple[Any, ...] | None = None
    """The arguments of `describe_plan`, where it knows the operation."""


class Fit(NamedTuple):
    name: str
    default: int
    value: int
    gains: dict[int, float | None]
    """For each candidate: the default's time over its own, as the geometric mean over the shapes
    where it changes the plan. None if there are none."""


def shapes(setup: Setup, operation: str) -> Iterator[Shape]:
    if operation == "sample":
        for vocabulary in sampling.VOCABULARIES:
            for batch in BATCHES:
                inputs = sampling.rotated_logits(setup, "peaked", batch, vocabulary)
                for filters in sampling.FILTERS.values():
                    run = partial(moegraph.sample, seeds=0, positions=0, **filters._asdict())
                    yield Shape(run, inputs, (operation, batch, vocabulary))
        return
    for model in routing.ROUTERS:
        for rows in ROWS:
            yield _routing_shape(setup, operation, model, rows)


def _routing_shape(setup: Setup, operation: str, model: str, rows: int) -> Shape:
    router, inputs = routing.problem(setup, model, rows)
    query = operation, rows, router.experts, router.k, router.block_size, router.groups
    gate, route = routing.our_gate(router), routing.our_route(router)
    if operation in ("gate", "route"):
        return Shape(gate if operation == "gate" else route, inputs, query)
    if operation == "align":
        picks, sizes = [gate(one).ids for one in inputs], (router.experts, router.block_size)
        return Shape(lambda ids: moegraph.align(ids, *sizes), picks, query)
    gating, alignment = route(inputs[0])
    x = torch.randn(rows, _HIDDEN_SIZE, device=setup.device, dtype=setup.dtype)
    if operation == "dispatch":
        return Shape(lambda x: moegraph.dispatch(x, alignment), [x])
    y = moegraph.dispatch(x, alignment)
    return Shape(lambda y: moegraph.combine(y, alignment, gating.weights), [y])


def fit(
    threshold: _native.Threshold,
    table: dict[str, int],
    shapes: Iterable[Shape],
    stopwatch: Stopwatch,
    device: int | None = None,
) -> Fit:
    """`table` holds the other thresholds. A graph keeps its plan, so candidates can take turns."""
    default = threshold.default
    gains: dict[int, list[float]] = {value: [] for value in threshold.candidates}
    try:
        for shape in shapes:
            plans, works, expected = {}, {}, None
            for value in threshold.candidates:
                _native.set_thresholds(table | {threshold.name: value})
                query = shape.plan_query
                plan = _native.describe_plan(*query, device=device) if query else str(value)  # type: ignore[misc]
                plans[value] = plan
                if plan not in works:
                    bits = tree_leaves(shape.run(shape.inputs[0]))
                    expected = expected or bits
                    same = all(map(torch.equal, bits, expected))
                    require(same, f"{threshold.name} = {value} changes the result of {query}")
                    works[plan] = stopwatch.work(shape.run, shape.inputs, replayed=True)
            if len(works) > 1:
                medians = dict(zip(works, stopwatch.medians([*works.values()]), strict=True))
                for value, plan in plans.items():
                    if plan != plans[default]:
                        gains[value].append(medians[plans[default]] / medians[plan])
    finally:
        _native.set_thresholds({})

    means = {value: statistics.geometric_mean(some) for value, some in gains.items() if some}
    better = [value for value, mean in means.items() if mean >= _LEAST_GAIN]
    # By the product, so that a gain on many shapes counts for more than the same on few.
    best = max(better, key=lambda value: math.prod(gains[value]), default=default)
    return Fit(threshold.name, default, best, {value: means.get(value) for value in gains})


def refit(setup: Setup, stopwatch: Stopwatch) -> Iterator[Fit]:
    table: dict[str, int] = {}
    device = torch.cuda.current_device() if setup.on_gpu else None
    for threshold in _native.thresholds():
        every = (one for operation in threshold.operations for one in shapes(setup, operation))
        found = fit(threshold, table, every, stopwatch, device)
        table[found.name] = found.value
        yield found


def markdown(fits: Sequence[Fit]) -> str:
    rows = [
        {
            "Threshold": one.name,
            "Was": str(one.default),
            "Fitted": str(one.value),
            "Speed of the other candidates": ", ".join(
                f"{value}: {report.times(gain) or 'same plans'}"
                for value, gain in one.gains.items()
                if value != one.default
            ),
        }
        for one in fits
    ]
    fields = "".join(f"  int {one.name} = {one.value};\n" for one in fits)
    return f"{report.table(rows)}\n\nFor `Tuning`, in ops/common/tuning.h:\n\n```cpp\n{fields}```\n"
