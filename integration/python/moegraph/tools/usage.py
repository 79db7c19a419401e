"""What the commands share of reading their options."""

import argparse
from collections.abc import Callable


class UsageError(Exception):
    """A command cannot start. Its message is shown, and the exit status is 2."""


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer of {least} or more")
        return int(text)

    return whole_number
