"""What the operations return, and what they write into."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor


class Status(IntEnum):
    """What an operation found in a row. PADDED wins over EMPTY, and EMPTY over NONFINITE."""

    OK = 0
    PADDED = 1
    """Past `num_valid`, or marked in `is_padding`. Its input was not used."""
    NONFINITE = 2
    """Holds a NaN or +Inf logit. A result was still chosen."""
    EMPTY = 3
    """Nothing to choose: every logit is NaN or -Inf, or its `forced_ids` are unusable."""


class Gating(NamedTuple):
    """The k experts of each of T rows."""

    ids: Tensor
    """int32, uint32 or int64 [T, k]: distinct, best first."""
    weights: Tensor
    """float32 [T, k]."""
    status: Tensor
    """uint8 [T], of `Status`."""


class Alignment(NamedTuple):
    """Pairs sorted by expert into whole blocks. Pair t * k + j is `ids[t, j]`. All int32."""

    sorted_ids: Tensor
    """[capacity]: each expert's pairs in ascending order. Filler is T * k."""
    block_experts: Tensor
    """[capacity / block_size]: the expert of each block."""
    total: Tensor
    """[1]: how much of `sorted_ids` is in use."""
    counts: Tensor
    """[E]: the live pairs of each expert."""
    offsets: Tensor
    """[E + 1]: where each expert starts, then `total`."""
    slots: Tensor
    """[T, k]: each pair's place in `sorted_ids`, or -1 if it was dropped."""
    invalid: Tensor
    """[1]: how many ids of unpadded rows were neither an expert nor -1."""


class Samples(NamedTuple):
    """A token for each of T rows."""

    tokens: Tensor
    """int64 [T]."""
    status: Tensor
    """uint8 [T], of `Status`."""


class ScoredSamples(NamedTuple):
    """`Samples`, with each token's log-probability."""

    tokens: Tensor
    status: Tensor
    logprobs: Tensor
    """float32 [T]: finite, and 0 for PADDED and EMPTY rows."""


class History(NamedTuple):
    """The tokens that each of S requests has seen, for the penalties. Zeros are an empty one."""

    seen: Tensor
    """int32 [S, ceil(V / 32)]: a bit for each token of the prompt or the output."""
    counts: Tensor
    """int32 [S, V]: how often each token was output."""

    @classmethod
    def zeros(
        cls, requests: int, vocab_size: int, device: torch.device | str | None = None
    ) -> "History":
        widths = (vocab_size + 31) // 32, vocab_size
        return cls(*(torch.zeros(requests, n, dtype=torch.int32, device=device) for n in widths))

    def forget(self, request: int) -> None:
        """Makes a row ready for a new request."""
        self.seen[request].zero_()
        self.counts[request].zero_()


class Tally(NamedTuple):
    """Running totals of a gate's or a sampler's rows. All int64; zeros are an empty one."""

    rows: Tensor
    """[4]: by `Status`."""
    picks: Tensor
    """[E]: how often an unpadded row picked each expert. For a sampler, E is 0."""
    invalid: Tensor
    """[1]: how many ids of unpadded rows were neither an expert nor -1."""

    @classmethod
    def zeros(cls, num_experts: int = 0, device: torch.device | str | None = None) -> "Tally":
        sizes = len(Status), num_experts, 1
        return cls(*(torch.zeros(n, dtype=torch.int64, device=device) for n in sizes))


class Routing(NamedTuple):
    """The experts that a batch's tokens were given, as `handle.record` returns them."""

    ids: Tensor
    """uint8, or int16 past 256 experts, [tokens, MoE layers, k]: sequence after sequence."""
    mask: Tensor
    """bool [batch, length]: the tokens that `ids` describes."""
