"""`moegraph demo`: one greedy generation with the flag off and on."""

import argparse
import importlib.util
from pathlib import Path

from moegraph.tools.usage import DTYPES, UsageError, add_count

_PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        metavar="NAME_OR_PATH",
        help="a hub name or a folder (default: a small random Qwen3-MoE, built in memory)",
    )
    add("--prompt", help="what to ask the checkpoint")
    add_count(parser, "--new-tokens", 64, "at most")
    add(
        "--dtype",
        choices=DTYPES,
        default="float32",
        help="differing tokens are a failure in float32 only (default: float32)",
    )
    add("--device", choices=("cpu", "cuda"), help="default: a GPU if there is one")
    add("--report", type=_picture, metavar="FILE", help="draw expert load and bucket use there")


def run(options: argparse.Namespace) -> int:
    if options.prompt is not None and options.model is None:
        raise UsageError("--prompt needs --model: the built-in model has no tokenizer")
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("it needs transformers: pip install transformers")

    from moegraph.tools.demo import comparison

    try:
        subject = comparison.load(options.model, options.prompt, options.dtype, options.device)
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(error) from None
    try:
        return comparison.compare(subject, options.new_tokens, options.report)
    except OSError as error:  # from writing the report
        raise UsageError(error) from None


def _picture(text: str) -> Path:
    path = Path(text)
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("it needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in _PICTURES:
        raise argparse.ArgumentTypeError(f"{text!r} ends in none of {', '.join(_PICTURES)}")
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a folder that exists")
    return path
