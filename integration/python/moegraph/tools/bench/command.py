"""Runs the cases that the options select, and writes the results."""

import argparse
import importlib
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from moegraph.tools.bench import harness, machine, plot, report, sweep
from moegraph.tools.bench.cases import Case, Setup, Tier
from moegraph.tools.bench.outcomes import Outcome
from moegraph.tools.bench.timing import LEAST_ROUNDS, Stopwatch, record_cuda_graph
from moegraph.tools.usage import DTYPES, UsageError, add_count, device_for

# Modules of this package. Each has `cases(setup)`, and imports an engine only to build a case.
SUITES = (
    "routing",
    "sampling",
    "experts",
    "replay",
    "generation",
    "decoding",
    "drafting",
    "serving",
)


def add_options(parser: argparse.ArgumentParser) -> None:
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--quick", action="store_true", help="the headline cases only")
    size.add_argument("--full", action="store_true", help="also the cases that are slow or large")
    size.add_argument(
        "--sweep", action="store_true", help="refit the CUDA launch thresholds instead, on a GPU"
    )
    add = parser.add_argument
    add(
        "--only",
        action="append",
        metavar="WORDS",
        help="the cases of the whole grid whose names have all these words, which may hold "
        "wildcards: 'sample top-p B=1'; repeat it for more",
    )
    add(
        "--peers",
        nargs="*",
        metavar="NAME",
        help="only the peers whose names start so; with no name, none",
    )
    add("--strict", action="store_true", help="exit with 1 also if a peer could not be timed")
    add("--list", action="store_true", help="print the cases' names and run nothing")
    add("--device", choices=("cpu", "cuda"), help="default: a GPU if there is one")
    add("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU, else float32")
    add_count(parser, "--threads", None, "default: torch's")
    add_count(parser, "--rounds", Stopwatch.rounds, "turns that a side gets at most", LEAST_ROUNDS)
    add(
        "--model",
        default=Setup.model,
        metavar="NAME_OR_PATH",
        help="gives the real logits: a checkpoint, or a saved tensor (default: %(default)s)",
    )
    add(
        "--granite",
        default=Setup.granite,
        metavar="NAME_OR_PATH",
        help="the model of the `decode` and `lookup` cases: a folder, or a name that "
        "`hf download` has fetched (default: %(default)s)",
    )
    add(
        "--out",
        type=Path,
        default=Path("moegraph-bench"),
        metavar="FOLDER",
        help="receives bench.md, bench.json and bench.png (default: %(default)s)",
    )


def run(options: argparse.Namespace) -> int:
    """Returns 1 if moegraph itself failed or was wrong in a case, or as `--strict` says."""
    device = device_for(options.device)
    dtype = getattr(torch, options.dtype or ("bfloat16" if device.type == "cuda" else "float32"))
    setup = Setup(device, dtype, options.model, options.granite)
    if options.sweep and (options.only or options.list or not setup.on_gpu):
        raise UsageError("--sweep needs a GPU, and takes neither --only nor --list")
    cases = _select(setup, options)
    if options.list:
        print(*(case.name for case in cases), sep="\n")
        return 0
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--out: {error}") from None
    if options.threads:
        torch.set_num_threads(options.threads)

    stopwatch = Stopwatch(options.rounds)
    if setup.on_gpu:
        stopwatch = replace(stopwatch, synchronize=torch.cuda.synchronize, record=record_cuda_graph)
    facts = machine.describe(setup)
    if options.sweep:
        _sweep(setup, stopwatch, facts, options.out)
        return 0
    floor = machine.measure_floor(setup.device, stopwatch)
    bandwidth = report.number(floor.bytes_per_second / 1e9)
    facts["floor"] = f"{bandwidth} GB/s, or {report.duration(floor.launch_seconds)} a launch"

    def wanted(peer: str) -> bool:
        starts = options.peers
        return starts is None or peer.lower().startswith(tuple(s.lower() for s in starts))

    outcomes: list[Outcome] = []
    try:
        for at, case in enumerate(cases, 1):
            print(f"[{at}/{len(cases)}] {case.name}", file=sys.stderr, flush=True)
            outcomes.append(harness.measure(case, stopwatch, floor, wanted))
    finally:  # an interrupted run keeps what it has
        _write(facts, outcomes, options.out)
    if options.strict:
        return int(any(side.status != "ok" for outcome in outcomes for side in outcome.sides))
    return int(any(outcome.ours.status in ("failed", "wrong") for outcome in outcomes))


def _matches(name: str, words: str) -> bool:
    own = name.lower().split()
    return all(any(fnmatchcase(one, word) for one in own) for word in words.lower().split())


def _select(setup: Setup, options: argparse.Namespace) -> list[Case]:
    tier = Tier.FULL if options.full or options.only else Tier.DEFAULT
    cases = [
        case
        for suite in SUITES
        for case in importlib.import_module(f"moegraph.tools.bench.{suite}").cases(setup)
        if case.tier <= (Tier.QUICK if options.quick else tier)
    ]
    filters = options.only or [""]
    for words in filters:
        if not any(_matches(case.name, words) for case in cases):
            raise UsageError(f"--only {words!r} selects no case; --list --full names them all")
    return [case for case in cases if any(_matches(case.name, words) for words in filters)]


def _sweep(setup: Setup, stopwatch: Stopwatch, facts: dict[str, str], folder: Path) -> None:
    fits = []
    try:
        for fit in sweep.refit(setup, stopwatch):
            print(f"{fit.name} = {fit.value}", file=sys.stderr, flush=True)
            fits.append(fit)
    finally:
        if fits:
            text = f"{report.bullets(facts)}\n\n{sweep.markdown(fits)}"
            print(text, end="", flush=True)
            (folder / "sweep.md").write_text(text, encoding="utf-8")


def _write(facts: dict[str, str], outcomes: Sequence[Outcome], folder: Path) -> None:
    text = report.markdown(facts, outcomes)
    print(text, end="", flush=True)
    (folder / "bench.md").write_text(text, encoding="utf-8")
    (folder / "bench.json").write_text(json.dumps(report.as_json(facts, outcomes), indent=1))
    picture = folder / "bench.png"
    picture.unlink(missing_ok=True)  # an earlier run's must not pass for this one's
    if any(side.timing for outcome in outcomes for side in outcome.sides):
        try:
            plot.draw(facts, outcomes, picture)
        except ImportError as error:
            print(f"No plot: {error}. pip install matplotlib", file=sys.stderr)
