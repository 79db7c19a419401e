"""Finds where two runs differ by more than rounding, padded rows and spare slots."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from moegraph.checking.runs import Outcome, Run, Runner, Seen
from moegraph.checking.subject import Batch
from moegraph.checking.text import shown

_LEAST_TOLERANCE = 1e-4


class Difference(NamedTuple):
    at: int  # the call's place in the run
    batch: Batch
    name: str
    detail: str

    def __str__(self) -> str:
        return f"{self.name} {self.detail} in {self.batch}"


class Comparison:
    """Holds other runs against `reference`, the eager run with the step's own padding."""

    def __init__(self, runner: Runner, reference: Run, note: Callable[[str], None]) -> None:
        self.runner = runner
        self.reference = reference
        self.batches = reference.batches
        self.note = note
        self.was_inconclusive = False

    def first_difference(self, other: Run, *, same_shapes: bool = True) -> Difference | None:
        for difference in self._differences(other, same_shapes):
            if difference.name not in self.unsteady:
                return difference
            self.was_inconclusive = True
            self.note(
                f"{difference.name} was not compared, since it differs between equal eager runs: "
                "a kernel is not deterministic, or a break reads state that cannot be restored"
            )
        return None

    @functools.cached_property
    def unsteady(self) -> set[str]:
        return {found.name for found in self._differences(self.runner.eager(self.batches), True)}

    @functools.cached_property
    def _all_live(self) -> Run:
        return self.runner.eager([batch._replace(live=batch.bucket) for batch in self.batches])

    def _differences(self, other: Run, same_shapes: bool) -> Iterator[Difference]:
        pairs = zip(self.reference.outcomes, other.outcomes, strict=False)
        for at, (expected, got) in enumerate(pairs):
            if same_shapes and not _same_constants(expected, got):
                detail = f"are {shown(got.result)} instead of {shown(expected.result)}"
                yield Difference(at, got.batch, "the Python values returned", detail)
            for name, seen in (got.tensors | expected.tensors).items():
                ours, theirs = self._tensor(expected, name), self._tensor(got, name)
                if ours is None or theirs is None or seen.is_scratch:
                    continue
                by_bucket = ours.shape != theirs.shape or name not in got.tensors
                if not same_shapes and (by_bucket or _is_layout(seen)):
                    continue
                if found := self._compare(at, name, seen, ours, theirs, same_shapes):
                    yield Difference(at, got.batch, name, found)

    def _tensor(self, outcome: Outcome, name: str) -> torch.Tensor | None:
        seen = outcome.tensors.get(name)
        return seen.tensor if seen else self.runner.snapshot.original(name)

    def _compare(
        self,
        at: int,
        name: str,
        seen: Seen,
        expected: torch.Tensor,
        got: torch.Tensor,
        same_shapes: bool,
    ) -> str | None:
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            return f"is {_form(got)} instead of {_form(expected)}"
        tolerance = max(8 * self.reference.precision, _LEAST_TOLERANCE)
        wrong = _unequal(expected, got, tolerance if same_shapes else tolerance**0.5)
        if seen.is_fresh:  # where the reference still holds its filling, nothing was written
            wrong &= expected != 0
        if seen.role == "state" and wrong.any():
            if self._only_padded_rows(wrong, self.batches[: at + 1], seen):
                return None
            wrong &= self._in_use(name, wrong, seen)
        if not wrong.any():
            return None
        place = tuple(wrong.nonzero()[0].tolist())
        where = f" at {list(place)}" if place else ""
        return f"holds {_number(got[place])} instead of {_number(expected[place])}{where}"

    @staticmethod
    def _only_padded_rows(wrong: torch.Tensor, batches: list[Batch], seen: Seen) -> bool:
        """State with a row for each row of the batch, as a static cache has, may be padded too."""
        padded = [batch for batch in batches if batch.live < batch.bucket]
        if not padded or seen.is_scattered:
            return False
        live, bucket = min(b.live for b in padded), max(b.bucket for b in padded)
        places = wrong.nonzero()
        return any(
            live <= places[:, axis].min() and places[:, axis].max() < bucket
            for axis, size in enumerate(wrong.shape)
            if axis == 0 or size == bucket or axis in seen.row_axes
        )

    def _in_use(self, name: str, like: torch.Tensor, seen: Seen) -> torch.Tensor:
        """False for spare slots: those that calls without padding leave while they write others."""
        states = [self._tensor(outcome, name) for outcome in self._all_live.outcomes]
        first = self.runner.snapshot.original(name)
        used = torch.zeros_like(like)
        for state in states:
            if state is not None and state.shape == like.shape:
                known = first is not None and _form(first) == _form(state)
                used |= _unequal(first, state, 0) if first is not None and known else state != 0
        is_directed = seen.is_scattered and self.runner.subject.pad_values
        return used if used.any() or is_directed else ~used


def _is_layout(seen: Seen) -> bool:
    """A whole result, such as an alignment's, may depend on the bucket by design."""
    return seen.role == "whole" and seen.tensor.dim() > 0 and not seen.tensor.is_floating_point()


def _same_constants(one: Outcome, other: Outcome) -> bool:
    try:
        return one.result == other.result or shown(one.result) == shown(other.result)
    except RuntimeError:  # objects that compare the tensors within them
        return True


def _unequal(expected: torch.Tensor, got: torch.Tensor, tolerance: float) -> torch.Tensor:
    """NaN equals NaN. A value near zero may be off by the rounding of a typical one."""
    if not (expected.is_floating_point() or expected.is_complex()):
        return expected != got
    if expected.element_size() == 1:
        expected, got = expected.float(), got.float()
    wrong = (expected != got) & ~(expected.isnan() & got.isnan())
    if tolerance and wrong.any():
        sizes = expected[expected.isfinite() & (expected != 0)].abs()
        typical = float(sizes.median()) if len(sizes) else 0
        wrong &= ~torch.isclose(got, expected, tolerance, tolerance * typical)
    return wrong


def _form(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def _number(element: torch.Tensor) -> str:
    value = element.item()
    return f"{value:.5g}" if isinstance(value, float) else str(value)
