"""The `moegraph` command."""

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path

from moegraph.tools.bench import options as bench_options
from moegraph.tools.compare import options as compare_options

_PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _picture(text: str) -> Path:
    path = Path(text)
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("it needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in _PICTURES:
        raise argparse.ArgumentTypeError(f"{text!r} ends in none of {', '.join(_PICTURES)}")
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a folder that exists")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="moegraph")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "generate with moegraph off and on, and compare tokens and speed"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument(
        "--model",
        metavar="NAME_OR_PATH",
        help="a hub name or a folder (default: a small random Qwen3-MoE, built in memory)",
    )
    demo.add_argument("--prompt", help="what to ask the checkpoint")
    demo.add_argument(
        "--new-tokens", type=_positive, default=64, metavar="N", help="at most (default: 64)"
    )
    demo.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="differing tokens are a failure in float32 only (default: float32)",
    )
    demo.add_argument("--device", choices=("cpu", "cuda"), help="default: a GPU if there is one")
    demo.add_argument(
        "--report", type=_picture, metavar="FILE", help="draw expert load and bucket use there"
    )
    summary = "time moegraph beside every installed peer"
    bench_options.add_to(commands.add_parser("bench", help=summary, description=summary))
    summary = "run an engine's server with the flag off and on, and compare tokens and speed"
    compare = commands.add_parser("compare", help=summary, description=summary)
    compare_options.add_to(compare, _positive)
    summary = "show what is installed, and test the kernels on this machine"
    commands.add_parser("doctor", help=summary, description=summary)
    # Its options are transformers' own, so all of them, and --help, are passed on.
    summary = "start transformers' server, with continuous batching and moegraph on"
    commands.add_parser("serve", help=summary, add_help=False)
    return parser


def _serve(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    try:
        from moegraph.engines.transformers.serve import command
    except ImportError as error:
        parser.exit(2, f"moegraph serve: {error}; install moegraph[serving]\n")
    command.main(arguments)
    return 0


def _bench(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    from moegraph.tools.bench import command

    try:
        return command.run(options)
    except command.UsageError as error:
        parser.exit(2, f"moegraph bench: {error}\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if moegraph gave a wrong result. Exits with 2 if a command cannot start."""
    parser = _parser()
    options, passed_on = parser.parse_known_args(argv)
    if options.command == "serve":
        return _serve(parser, passed_on)
    options = parser.parse_args(argv)  # The other commands know all their options.
    if options.command == "doctor":
        from moegraph.tools import doctor

        return doctor.run()
    if options.command == "bench":
        return _bench(parser, options)
    if options.command == "compare":
        from moegraph.tools.compare import command

        return command.run(options)
    if options.prompt is not None and options.model is None:
        parser.error("--prompt needs --model: the built-in model has no tokenizer")
    if importlib.util.find_spec("transformers") is None:
        parser.error("the demo needs transformers: pip install transformers")

    from moegraph.tools import demo

    try:
        subject = demo.load(options.model, options.prompt, options.dtype, options.device)
    except (OSError, TypeError, ValueError) as error:
        parser.exit(2, f"moegraph demo: {error}\n")
    try:
        return demo.compare(subject, options.new_tokens, options.report)
    except OSError as error:  # from writing the report
        parser.exit(2, f"moegraph demo: {error}\n")
