"""The function under test, and the arguments made for it from the examples."""

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from moegraph.capture.errors import definition_line
from moegraph.capture.operators import Args, Kwargs
from moegraph.capture.parameters import body_of, name_of, pads_by_place, positional_names
from moegraph.capture.pool import Pool
from moegraph.capture.pytree import has_rows, split, split_call
from moegraph.capture.step import Step
from moegraph.capture.tracing.passes.call import Definition
from moegraph.checking.reachable_state import Named

_SMALL_BUCKETS = (1, 2, 4, 8)
_LARGE = 1e4  # finite in float16

# What padded rows hold: what a step puts there, or one of the poisons.
Filling = Literal["pad values", "NaN", "large values", "rows of an earlier batch"]
POISONS: tuple[Filling, ...] = ("NaN", "large values", "rows of an earlier batch")


class Batch(NamedTuple):
    """One call. Its arguments depend on `number` and `bucket` alone."""

    number: int
    live: int
    bucket: int

    def __str__(self) -> str:
        rows = f" ({self.live} live of {self.bucket} rows)" if self.bucket else ""
        return f"call {self.number + 1}{rows}"


class Subject:
    def __init__(
        self,
        fn: Callable[..., Any],
        args: Args,
        kwargs: Kwargs,
        buckets: Sequence[int] | None,
        pad_values: Mapping[str, float] | None,
    ) -> None:
        if isinstance(fn, types.MethodType) and isinstance(fn.__func__, Step):
            args = (fn.__self__, *args)
            fn = fn.__func__
        self.pad_values = dict(pad_values or {})
        if isinstance(fn, Step):
            definition = fn._definition
            fn = definition.fn
            buckets = definition.buckets if buckets is None else buckets
            self.pad_values = definition.pad_values | self.pad_values
        if not callable(fn):
            raise TypeError(f"moegraph.check: fn is {type(fn).__name__}; expected a callable")
        self.fn = fn
        self.name = name_of(fn)
        self.line = definition_line(body_of(fn))

        pads = pads_by_place(fn, self.pad_values)
        self.structure, self.examples = split_call(args, kwargs, pads)
        self.names: list[str] = []
        self.roots: list[Named] = [("self", fn)]
        self._declared: list[bool] = []
        places = [*zip(positional_names(fn), range(len(args)), args, strict=False)]
        for name, place, argument in places + [(key, key, arg) for key, arg in kwargs.items()]:
            _, values = split(argument)
            self.roots.append((name, argument))
            self._declared += [place in pads] * len(values)
            many = len(values) > 1
            self.names += [f"tensor {at} of {name}" if many else name for at in range(len(values))]

        tensors = [value.tensor for value in self.examples]
        self.device = tensors[0].device if tensors else torch.get_default_device()
        self.rows = self._count_rows()
        default = (*_SMALL_BUCKETS, 1 << max(self.rows - 1, 0).bit_length())
        self.buckets = tuple(default if buckets is None else buckets)
        self.new_step()  # has the options checked now

    def new_step(self) -> Step[..., Any]:
        """Without what keeps a step right, since an engine's own graphs have none of that."""
        return Step(Definition(self.fn, self.buckets, self.pad_values, is_bare=True), Pool())

    def rows_of(self, at: int, batch: Batch, filling: Filling) -> torch.Tensor:
        """Argument `at`, padded to the bucket.

        Integers may be indices, so they only change places. Floats also shrink, which keeps signs,
        infinities and probabilities what they are.
        """
        example, pad = self.examples[at].tensor.detach(), self.examples[at].pad
        order = ((row + batch.number) % self.rows for row in range(batch.bucket))
        rows = torch.stack([example[row] for row in order]).contiguous()
        is_float = rows.is_floating_point() and rows.element_size() > 1
        if is_float:
            generator = torch.Generator().manual_seed(batch.number * len(self.examples) + at)
            noise = torch.rand(rows.shape, generator=generator, device="cpu").to(rows.device)
            if not example.any():  # zeros would hide most faults
                rows.copy_(noise)
            elif batch.number:
                rows.mul_(1 - noise / 2)

        padded = rows[batch.live :]
        # A mask's False is how it says that a row is padded.
        if filling == "pad values" or self._declared[at] or rows.dtype == torch.bool:
            padded.fill_(pad)
        elif is_float and filling == "NaN":
            padded.fill_(torch.nan)
        elif is_float and filling == "large values":
            padded.copy_((2 * noise[batch.live :] - 1) * _LARGE)
        return rows

    def _count_rows(self) -> int:
        """0 if no argument has rows."""
        rows = 0
        for name, value in zip(self.names, self.examples, strict=True):
            if value.tensor.device != self.device:
                raise ValueError(
                    f"moegraph.check: {name} is on {value.tensor.device}; expected {self.device}"
                )
            if not has_rows(value):
                continue
            if len(value.tensor) == 0 or rows not in (0, len(value.tensor)):
                expected = f"{rows} rows like those before it" if rows else "at least one row"
                raise ValueError(
                    f"moegraph.check: {name} has shape {list(value.tensor.shape)}; expected "
                    f"{expected}, or a tensor marked as whole"
                )
            rows = len(value.tensor)
        return rows
