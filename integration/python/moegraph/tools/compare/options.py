"""The options of `moegraph compare`."""

import argparse
from collections.abc import Callable

from moegraph.tools.compare.engines import ENGINES


def add_to(parser: argparse.ArgumentParser, positive: Callable[[str], int]) -> None:
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("model", metavar="NAME_OR_PATH")
    for option, default, meaning in (
        ("--requests", 32, "requests sent at once"),
        ("--new-tokens", 128, "tokens of each request"),
        ("--timeout", 1800, "seconds for a server to start, or to answer"),
    ):
        parser.add_argument(
            option,
            type=positive,
            default=default,
            metavar="N",
            help=f"{meaning} (default: {default})",
        )
    parser.add_argument(
        "--server-args",
        nargs=argparse.REMAINDER,
        default=[],
        help="everything after it goes to both servers",
    )
