"""The tuples that the operations take, return and write into."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

_INTEGERS = (torch.uint8, torch.int16, torch.int32, torch.int64)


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
    """int32, uint32 or int64 [T, k + shared_experts]: distinct, best first."""
    weights: Tensor
    """float32, of the same shape."""
    status: Tensor
    """uint8 [T], of `Status`."""


class Alignment(NamedTuple):
    """Pairs sorted by expert into whole blocks. Pair t * k + j is `ids[t, j]`. All int32."""

    sorted_ids: Tensor
    """[capacity]: each expert's pairs in ascending order. Filler is T * k."""
    block_experts: Tensor
    """[capacity / block_size]: the expert of each block."""
    total: Tensor
    """[1]: how much of `sorted_ids` is in use. With `dropped_first`, then the dropped blocks."""
    counts: Tensor
    """[E]: the live pairs of each expert."""
    offsets: Tensor
    """[E + 1]: where each expert starts, then `total`."""
    slots: Tensor
    """[T, k]: each pair's place in `sorted_ids`, or -1 if it was dropped."""
    invalid: Tensor
    """[1]: how many ids of unpadded rows were neither an expert nor -1."""


class Projection(NamedTuple):
    """A matrix for each of E experts."""

    weight: Tensor
    """[E, out, in] in the dtype of the rows, or quantised: float8_e4m3fn, uint8 or int32."""
    bias: Tensor | None = None
    """[E, out]."""
    scales: Tensor | None = None
    """[E, out / height, in / width], one for each block of quantised weights."""


class Mixture(NamedTuple):
    """What their experts make of T rows."""

    output: Tensor
    """[T, H], in the dtype of the rows."""
    invalid_ids: Tensor
    """int32 [T]: how many ids of an unpadded row were neither an expert nor -1."""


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


class DetailedSamples(NamedTuple):
    """`Samples`, with all that can be asked of a draw. What was not is None."""

    tokens: Tensor
    status: Tensor
    logprobs: Tensor | None
    top_ids: Tensor | None
    """int64 [T, n]: the best tokens, best first, and 0 where none is left."""
    top_logprobs: Tensor | None
    """float32 [T, n]: their log-probabilities, and -Inf where none is left."""
    kept: Tensor | None
    """int32 [T, ceil(V / 32)]: a bit for each token that was drawn from, as in `allowed`."""


class Verified(NamedTuple):
    """`Samples` of rows that follow drafts."""

    tokens: Tensor
    status: Tensor
    accepted: Tensor
    """bool [T]: a request's new tokens are those of its accepted rows, in order."""


class DetailedVerified(NamedTuple):
    """`Verified`, with the further fields of `DetailedSamples`."""

    tokens: Tensor
    status: Tensor
    accepted: Tensor
    logprobs: Tensor | None
    top_ids: Tensor | None
    top_logprobs: Tensor | None
    kept: Tensor | None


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


class _RoutingFields(NamedTuple):
    ids: Tensor
    """uint8, or int16 past 256 experts, [tokens, MoE layers, k]: sequence after sequence."""
    mask: Tensor
    """bool [batch, length]: the tokens that `ids` describes."""


class _Name(str):
    __slots__ = ()


class Routing(_RoutingFields):
    """The experts that a batch's tokens were given, as `handle.record` returns them.

    It unpacks as `ids, mask`. `tokens` rides along, for `force_routing` to check its input.
    """

    tokens: Tensor | None = None
    """Integers [tokens]: the token id of each row of `ids`. None accepts any."""

    # With plain strings, torch's pytrees would rebuild this from two fields, though registered.
    _fields = _Name("ids"), _Name("mask")

    def __new__(cls, ids: Tensor, mask: Tensor, tokens: Tensor | None = None) -> "Routing":
        routing = super().__new__(cls, ids, mask)
        routing.tokens = tokens
        return routing

    def _asdict(self) -> dict[str, Any]:
        return {"ids": self.ids, "mask": self.mask}

    def _replace(self, **changes: Any) -> "Routing":
        return Routing(**self._parts() | changes)

    __replace__ = _replace

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Routing":
        device = torch.device(device)  # A dtype would spoil the mask.
        parts = self._parts().values()
        return Routing(*(part.to(device, non_blocking=non_blocking) for part in parts))

    def select(self, rows: slice | Sequence[int] | Tensor) -> "Routing":
        """The routing of `sequences[rows]`."""
        if problem := self._inconsistency():
            raise ValueError(f"Routing.select: {problem}")
        # On the host, a row that is not there raises; a GPU would assert.
        wanted = rows if isinstance(rows, slice) else torch.as_tensor(rows, device="cpu")
        index = torch.arange(len(self.mask), device="cpu")[wanted]
        mask = self.mask[index]
        if mask.dim() != 2:
            raise ValueError(
                f"Routing.select: rows is {rows}; accepted is a slice, or a list or 1-D tensor"
            )
        places = (self.mask.flatten().cumsum(0) - 1).view(self.mask.shape)[index][mask]
        tokens = None if self.tokens is None else self.tokens[places.to(self.tokens.device)]
        return Routing(self.ids[places.to(self.ids.device)], mask, tokens)

    def split(self, size: int | Sequence[int]) -> tuple["Routing", ...]:
        """The routing of each micro-batch in `sequences.split(size)`."""
        rows = torch.arange(len(self.mask)).split(size)  # type: ignore[no-untyped-call]
        return tuple(map(self.select, rows))

    def _parts(self) -> dict[str, Tensor]:
        return self._asdict() | ({} if self.tokens is None else {"tokens": self.tokens})

    def _inconsistency(self) -> str | None:
        """Why the parts do not make a routing, for any model."""
        ids, mask, tokens = *self, self.tokens
        if ids.dim() != 3 or ids.dtype not in _INTEGERS or 0 in ids.shape[1:]:
            return f"ids is {_kind(ids)}; accepted are integers [tokens, layers, k]"
        if mask.dim() != 2 or mask.dtype != torch.bool or not mask.numel():
            return f"mask is {_kind(mask)}; accepted is torch.bool [batch, length]"
        if (marked := int(mask.sum())) != len(ids):
            return f"mask marks {marked} tokens, and ids has {len(ids)}"
        if tokens is not None and (tokens.shape != (marked,) or tokens.dtype not in _INTEGERS):
            return f"tokens is {_kind(tokens)}; accepted are integers [{marked}], or None"
        return None


def _kind(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


_pytree.register_pytree_node(
    Routing,
    lambda routing: (list(routing._parts().values()), None),
    lambda parts, _: Routing(*parts),
    serialized_type_name="moegraph.Routing",
    flatten_with_keys_fn=lambda routing: (
        [(_pytree.GetAttrKey(name), part) for name, part in routing._parts().items()],
        None,
    ),
)

# Making one of these runs nothing that a file could steer, so `torch.load` may.
torch.serialization.add_safe_globals(
    [kind for kind in globals().values() if isinstance(kind, type) and kind.__module__ == __name__]
)
