"""The `moegraph` command. Each of its commands is a module with `add_options` and `run`."""

import argparse
from collections.abc import Sequence

from moegraph.tools import demo, doctor
from moegraph.tools.bench import command as bench
from moegraph.tools.compare import command as compare
from moegraph.tools.usage import UsageError

_COMMANDS = {
    "demo": (demo, "generate with moegraph off and on, and compare tokens and speed"),
    "bench": (bench, "time moegraph beside every installed peer"),
    "compare": (compare, "compare the tokens and speed of an engine's server, flag off and on"),
    "doctor": (doctor, "show what is installed, and test the kernels on this machine"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if moegraph gave a wrong result. Exits with 2 if a command cannot start."""
    parser = argparse.ArgumentParser(prog="moegraph")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (command, summary) in _COMMANDS.items():
        command.add_options(commands.add_parser(name, help=summary, description=summary))
    # Its options are transformers' own, so all of them, and --help, are passed on.
    summary = "start transformers' server, with continuous batching and moegraph on"
    commands.add_parser("serve", help=summary, add_help=False)
    options, passed_on = parser.parse_known_args(argv)
    try:
        if options.command == "serve":
            return _serve(passed_on)
        return int(_COMMANDS[options.command][0].run(parser.parse_args(argv)))
    except UsageError as error:
        parser.exit(2, f"moegraph {options.command}: {error}\n")


def _serve(arguments: Sequence[str]) -> int:
    try:
        from moegraph.engines.transformers.serve import command
    except ImportError as error:
        raise UsageError(f"{error}; install moegraph[serving]") from None
    command.main(arguments)
    return 0
