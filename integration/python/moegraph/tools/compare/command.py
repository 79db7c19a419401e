"""Runs the two servers one after the other, and prints how they compare."""

import argparse
import importlib.util
import re
import tempfile
from pathlib import Path

from moegraph.tools.child_server import ServerError
from moegraph.tools.compare.engines import ENGINES
from moegraph.tools.compare.server import Server
from moegraph.tools.compare.workload import Measurement, greedy_tokens, measure
from moegraph.tools.usage import UsageError, add_count

_TABLE_LINE = re.compile(
    r"moegraph in .*:$|  (?:gate|alignment|sampler|drafts|graphs) +(?:in)?active.*"
)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("model", metavar="NAME_OR_PATH")
    add_count(parser, "--requests", 32, "requests sent at once")
    add_count(parser, "--new-tokens", 128, "tokens of each request")
    add_count(parser, "--timeout", 1800, "seconds for a server to start, or to answer")
    parser.add_argument(
        "--server-args",
        nargs=argparse.REMAINDER,
        default=[],
        help="everything after it goes to both servers",
    )


def run(options: argparse.Namespace) -> int:
    """Returns 0 if the greedy tokens agree, and 1 if they do not."""
    engine, model, timeout = ENGINES[options.engine], options.model, options.timeout
    try:
        if importlib.util.find_spec(options.engine) is None:
            raise ValueError(f"{options.engine} is not installed in this environment")
        switched_on = engine.switch_on(options.server_args)
        logs = Path(tempfile.mkdtemp(prefix="moegraph-compare-"))
        print(f"The servers' logs are in {logs}", flush=True)

        # First, so that an adapter that cannot start costs no wait for the other run.
        print("Running with the flag on", flush=True)
        with Server(engine, model, switched_on, logs / "on.log", timeout) as server:
            print(_status_table(server.log()), flush=True)
            on = measure(server, options.requests, options.new_tokens)
        print("Running with the flag off", flush=True)
        with Server(engine, model, options.server_args, logs / "off.log", timeout) as server:
            off = measure(server, options.requests, options.new_tokens)
        status = report(off, on)
        if status:  # Some kernels, such as Marlin's, add in another order on every run.
            print("Running with the flag off again, as a control", flush=True)
            with Server(engine, model, options.server_args, logs / "again.log", timeout) as server:
                _report_control(off.greedy_tokens, greedy_tokens(server, options.new_tokens))
    except (ValueError, ServerError) as error:
        raise UsageError(error) from None
    return status


def _report_control(first: list[list[int]], second: list[list[int]]) -> None:
    same = sum(one == other for one, other in zip(first, second, strict=True))
    print(f"With the flag off twice, greedy tokens agree for {same} of {len(first)} prompts")
    if same < len(first):
        print("The engine does not repeat itself, so the difference need not come from the flag.")


def _status_table(log: str) -> str:
    """The workers' tables, without their prefixes and with each line once."""
    matches = map(_TABLE_LINE.search, log.splitlines())
    lines = dict.fromkeys(match[0] for match in matches if match)
    if not lines:
        raise ServerError(
            "no worker logged moegraph's table: the plugin was not loaded, or INFO is not logged"
        )
    return "\n".join(lines)


def report(off: Measurement, on: Measurement) -> int:
    print(f"\n{'new tokens/s':<18}{'flag off':>10}{'flag on':>10}{'on/off':>8}")
    for batch, before in off.tokens_per_second.items():
        after = on.tokens_per_second[batch]
        print(f"{batch:<18}{before:>10.1f}{after:>10.1f}{after / before:>8.2f}")

    pairs = list(zip(off.greedy_tokens, on.greedy_tokens, strict=True))
    differing = [(n, *pair) for n, pair in enumerate(pairs, 1) if pair[0] != pair[1]]
    print(f"\nGreedy tokens agree for {len(pairs) - len(differing)} of {len(pairs)} prompts")
    for prompt, before_tokens, after_tokens in differing:
        agreeing = [a == b for a, b in zip(before_tokens, after_tokens, strict=False)]
        print(f"  prompt {prompt} differs from token {[*agreeing, False].index(False) + 1} on")
    if differing:
        print("Below float32, rounding and ties between experts can change a token.")
    return 1 if differing else 0
