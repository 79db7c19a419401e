"""What a step tells its operator: a warning when a limit is met, and the progress of a capture."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from moegraph._native import LimitWarning
from moegraph.capture.errors import users_level
from moegraph.capture.parameters import name_of, positional_names
from moegraph.capture.pytree import Structure, parts_of, positional_tensors

_BAR_WIDTH = 20

# What selects a graph beside the tensors' layouts: the form of the arguments, and autocast's dtype.
# A number stands for so many plain tensors, given by position.
Key: TypeAlias = tuple[Structure | int, object]


def warn(fn: Callable[..., Any], warning: LimitWarning, key: Key, others: list[Key]) -> None:
    """Words a warning of the manager, which knows only numbers, with the names of `fn`."""
    message = warning.message
    if warning.layout:
        tensors = [name for name, part in _named_parts(fn, key).items() if part is None]
        message = (
            f"{warning.limit}; the dtype or trailing shape of `{tensors[warning.argument]}` keeps "
            f"changing (now {warning.layout}); pad it to a few fixed sizes, or make that dimension "
            "the rows"
        )
    elif warning.is_of_key:
        message = f"{warning.limit}; {_blame(fn, key, others)}"
    warnings.warn(f"{message} (in {name_of(fn)})", RuntimeWarning, stacklevel=users_level())


def _blame(fn: Callable[..., Any], key: Key, others: list[Key]) -> str:
    now = _named_parts(fn, key)
    seen = defaultdict(set, {name: {part} for name, part in now.items()})
    for other in others:
        for name, part in _named_parts(fn, other).items():
            seen[name].add(part)
    name = max(now, key=lambda name: len(seen[name]), default="")
    if len(seen[name]) <= 1:
        return "the autocast state, or which arguments are given and how, keeps changing"
    return (
        f"`{name}` keeps changing (now {now[name]!r:.80}); pass a number as a 0-d tensor, and "
        "let a break reach other state by closure"
    )


def _named_parts(fn: Callable[..., Any], key: Key) -> dict[str, object]:
    call = positional_tensors(key[0]) if isinstance(key[0], int) else key[0]
    return dict(parts_of(call, positional_names(fn)))


@contextmanager
def progress_bar(fn: Callable[..., Any], shown: bool) -> Iterator[Callable[[int, int], None]]:
    """Gives the function that the manager tells how many buckets are done, of how many."""
    if not shown:
        yield lambda done, total: None
        return

    def show(done: int, total: int) -> None:
        bar = f"{done / total:4.0%}|{'#' * (_BAR_WIDTH * done // total):<{_BAR_WIDTH}}|"
        print(
            f"\rCapturing {name_of(fn)}: {bar} {done}/{total}", end="", file=sys.stderr, flush=True
        )

    try:
        yield show
    finally:
        print(file=sys.stderr)
