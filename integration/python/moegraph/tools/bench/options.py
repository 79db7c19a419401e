"""The options of `moegraph bench`."""

import argparse
from collections.abc import Callable
from pathlib import Path

from moegraph.tools.bench.cases import Setup
from moegraph.tools.bench.timing import LEAST_ROUNDS, Stopwatch


def _at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer of {least} or more")
        return int(text)

    return whole_number


def add_to(parser: argparse.ArgumentParser) -> None:
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--quick", action="store_true", help="the headline cases only")
    size.add_argument("--full", action="store_true", help="also the cases that are slow on a CPU")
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
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="default: bfloat16 on a GPU, else float32",
    )
    add("--threads", type=_at_least(1), metavar="N", help="default: torch's")
    add(
        "--rounds",
        type=_at_least(LEAST_ROUNDS),
        default=Stopwatch.rounds,
        metavar="N",
        help="turns that a side gets at most (default: %(default)s)",
    )
    add(
        "--model",
        default=Setup.model,
        metavar="NAME_OR_PATH",
        help="gives the real logits: a checkpoint, or a saved tensor (default: %(default)s)",
    )
    add("--llama-library", metavar="PATH", help="libllama.so (default: the loader's search)")
    add(
        "--out",
        type=Path,
        default=Path("moegraph-bench"),
        metavar="FOLDER",
        help="receives bench.md, bench.json and bench.png (default: %(default)s)",
    )
