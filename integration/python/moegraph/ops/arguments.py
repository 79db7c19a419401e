"""Turns Python values into the arguments of torch.ops.moegraph.*.

Only what the operators cannot see is checked here: Python types and autograd. Values, shapes,
dtypes and devices are checked in C++.
"""

import reprlib
from numbers import Integral, Real
from typing import Any, NoReturn

import torch
from torch import Tensor

from moegraph.ops.gradients import comes_from_steps
from moegraph.results import Alignment, History

_INT64_MAX = 2**63 - 1


def refuse_type(op: str, name: str, value: object, expected: str) -> NoReturn:
    received = "a tensor" if isinstance(value, Tensor) else reprlib.repr(value)
    raise TypeError(
        f"moegraph.{op}: {name} is {received} ({type(value).__name__}); expected {expected}"
    )


def tensor(op: str, name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        refuse_type(op, name, value, "a tensor")
    if value.requires_grad and torch.is_grad_enabled() and not comes_from_steps(value):
        raise ValueError(
            f"moegraph.{op}: {name} requires grad, but there is no backward; "
            "expected a detached tensor, or a call under torch.no_grad() or torch.inference_mode()"
        )
    return value


def optional_tensor(op: str, name: str, value: object) -> Tensor | None:
    return None if value is None else tensor(op, name, value)


def flag(op: str, name: str, value: object) -> bool:
    if not isinstance(value, bool):
        refuse_type(op, name, value, "True or False")
    return value


def word(op: str, name: str, value: object) -> str:
    if not isinstance(value, str):
        refuse_type(op, name, value, "a str")
    return value


def _any_integer(op: str, name: str, value: Any, expected: str) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not isinstance(value, (Integral, torch.SymInt)):
        refuse_type(op, name, value, expected)
    return value if isinstance(value, torch.SymInt) else int(value)  # type: ignore[return-value]


def integer(op: str, name: str, value: object, expected: str = "an int") -> int:
    number = _any_integer(op, name, value, expected)
    if not -_INT64_MAX - 1 <= number <= _INT64_MAX:
        raise ValueError(f"moegraph.{op}: {name} is {number}; expected an int that fits 64 bits")
    return number


def optional_integer(op: str, name: str, value: object) -> int | None:
    return None if value is None else integer(op, name, value, "an int or None")


def real(op: str, name: str, value: Any, expected: str = "a float") -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, Real):
        refuse_type(op, name, value, expected)
    try:
        return float(value)
    except OverflowError:
        raise ValueError(
            f"moegraph.{op}: {name} is {reprlib.repr(value)}; expected a number that fits a float"
        ) from None


# A schema has no union type, so "scalar or tensor" is a scalar and a tensor that overrides it.


def integer_or_tensor(op: str, name: str, value: object) -> tuple[int, Tensor | None]:
    if isinstance(value, Tensor):
        return 0, value
    return integer(op, name, value, "an int or a tensor"), None


def real_or_tensor(op: str, name: str, value: object) -> tuple[float, Tensor | None]:
    if isinstance(value, Tensor):
        return 0.0, tensor(op, name, value)
    return real(op, name, value, "a float or a tensor"), None


def seeds(op: str, value: object) -> tuple[int, Tensor | None]:
    """A seed is 64 bits, so an unsigned one wraps."""
    if not isinstance(value, Tensor):
        number = _any_integer(op, "seeds", value, "an int, a tensor or None")
        value = number - 2**64 if _INT64_MAX < number < 2**64 else number
    return integer_or_tensor(op, "seeds", value)


def padding(
    op: str, num_valid: object, is_padding: object
) -> tuple[int, Tensor | None, Tensor | None]:
    mask = optional_tensor(op, "is_padding", is_padding)
    if num_valid is None:
        return _INT64_MAX, None, mask
    return *integer_or_tensor(op, "num_valid", num_valid), mask


def gate_options(
    op: str,
    scoring: object,
    bias: object,
    renormalize: object,
    scale: object,
    groups: object,
    top_groups: object,
    group_score: object,
    forced_ids: object,
) -> tuple[object, ...]:
    return (
        word(op, "scoring", scoring),
        optional_tensor(op, "bias", bias),
        flag(op, "renormalize", renormalize),
        real(op, "scale", scale),
        integer(op, "groups", groups),
        optional_integer(op, "top_groups", top_groups),
        word(op, "group_score", group_score),
        optional_tensor(op, "forced_ids", forced_ids),
    )


def filters(
    op: str,
    temperature: object,
    top_k: object,
    top_p: object,
    min_p: object,
    top_p_over: object,
    vocab_size: object,
) -> tuple[object, ...]:
    return (
        *real_or_tensor(op, "temperature", temperature),
        *integer_or_tensor(op, "top_k", top_k),
        *real_or_tensor(op, "top_p", top_p),
        *real_or_tensor(op, "min_p", min_p),
        word(op, "top_p_over", top_p_over),
        optional_integer(op, "vocab_size", vocab_size),
    )


def history(op: str, value: object) -> tuple[Tensor, Tensor]:
    if not isinstance(value, History):
        refuse_type(op, "history", value, "a moegraph.History")
    return tensor(op, "history.seen", value.seen), tensor(op, "history.counts", value.counts)


def adjustments(
    op: str,
    allowed: object,
    past: object,
    requests: object,
    repetition: object,
    frequency: object,
    presence: object,
) -> tuple[object, ...]:
    return (
        optional_tensor(op, "allowed", allowed),
        *((None, None) if past is None else history(op, past)),
        optional_tensor(op, "requests", requests),
        *real_or_tensor(op, "repetition_penalty", repetition),
        *real_or_tensor(op, "frequency_penalty", frequency),
        *real_or_tensor(op, "presence_penalty", presence),
    )


def places(op: str, alignment: object) -> tuple[Tensor, Tensor]:
    """All that dispatch and combine need of an alignment."""
    if not isinstance(alignment, Alignment):
        refuse_type(op, "alignment", alignment, "a moegraph.Alignment")
    return (
        tensor(op, "alignment.sorted_ids", alignment.sorted_ids),
        tensor(op, "alignment.slots", alignment.slots),
    )
