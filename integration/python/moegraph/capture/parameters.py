"""The parameters of a step's function, by which messages and `pad_values` name its arguments."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from moegraph.capture.tracing.reading.bytecode import names_in


def name_of(fn: Callable[..., Any]) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def body_of(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn.forward if isinstance(fn, torch.nn.Module) else fn


def names_mentioned(fn: Callable[..., Any]) -> set[str]:
    """The globals and attributes in its own code, whether or not a call reaches them."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    code = getattr(inspect.unwrap(body_of(fn)), "__code__", None)
    return names_in(code) if code else set()


def positional_names(fn: Callable[..., Any]) -> Iterator[str]:
    """Endless: an argument without a parameter of its own is `args[n]`."""
    try:
        parameters = inspect.signature(body_of(fn)).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except ValueError:  # built in
        names = []
    return itertools.chain(names, (f"args[{at}]" for at in itertools.count(len(names))))


def pads_by_place(fn: Callable[..., Any], pads: Mapping[str, float]) -> dict[int | str, float]:
    """`pads`, by position too."""
    if not pads:
        return {}
    parameters = inspect.signature(body_of(fn)).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    takes_any_name = any(p.kind == p.VAR_KEYWORD for p in parameters)
    for name, pad in pads.items():
        if name not in names and not (takes_any_name and isinstance(name, str)):
            raise ValueError(f"moegraph.graphed: pad_values has {name!r}; expected one of {names}")
        if not isinstance(pad, int | float):
            raise TypeError(f"moegraph.graphed: pad_values[{name!r}] is {pad!r}; expected a number")
    positional = itertools.takewhile(lambda p: p.kind <= p.POSITIONAL_OR_KEYWORD, parameters)
    by_position = ((at, pads[p.name]) for at, p in enumerate(positional) if p.name in pads)
    return dict(itertools.chain(pads.items(), by_position))
