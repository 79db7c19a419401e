"""What the commands share of reading their options."""

import argparse

import torch

from moegraph import _native

DTYPES = ("float32", "bfloat16", "float16")


class UsageError(Exception):
    """A command cannot start. Its message is shown, and the exit status is 2."""


def add_count(
    parser: argparse.ArgumentParser, option: str, default: int | None, meaning: str, least: int = 1
) -> None:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer of {least} or more")
        return int(text)

    text = meaning if default is None else f"{meaning} (default: {default})"
    parser.add_argument(option, type=whole_number, default=default, metavar="N", help=text)


def device_for(option: str | None) -> torch.device:
    """For `--device`: by default, a GPU if there is one."""
    has_gpu = torch.cuda.is_available() and _native.WITH_CUDA
    if option == "cuda" and not has_gpu:
        reason = "torch finds no GPU" if _native.WITH_CUDA else "moegraph was built without CUDA"
        raise UsageError(f"--device is cuda, but {reason}")
    return torch.device(option or ("cuda" if has_gpu else "cpu"))
