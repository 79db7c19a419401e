"""Gathers the experts that each token of a `generate` call was given."""

import torch
from torch import Tensor
from torch.nn import functional

from moegraph.engines.transformers.moe.routing_hooks import Choice
from moegraph.results import Routing


def compact(choices: list[Choice]) -> Tensor:
    """A pass's ids as [rows, layers, k], in the smallest type that holds them."""
    if len(picks := {choice.ids.shape[1] for choice in choices}) != 1:
        raise ValueError(
            f"record: the layers pick {sorted(picks)} experts; accepted is one number for all"
        )
    fits_a_byte = all(choice.experts <= 256 for choice in choices)
    ids = torch.stack([choice.ids for choice in choices], dim=1)
    return ids.to(torch.uint8 if fits_a_byte else torch.int16)


class Recording:
    """One call's. Its steps only keep tensors, so none of them waits for the device."""

    def __init__(self) -> None:
        self._ids: list[Tensor] = []
        self._live: list[Tensor] = []

    def add(self, ids: Tensor, live: Tensor) -> None:
        """Keeps `ids`, from `compact`, of the tokens [batch, length] that `live` describes."""
        self._ids.append(torch.unflatten(ids, 0, live.shape))
        self._live.append(live)

    def rewind(self, count: int) -> None:
        """Drops the last step's last tokens, which were rejected drafts."""
        for steps in (self._ids, self._live):
            steps[-1] = steps[-1][:, : steps[-1].shape[1] - count]

    def finish(self, sequences: Tensor) -> Routing:
        """For the call's `sequences`, which may start with cached tokens."""
        live = torch.cat(self._live, dim=1)
        # The token that was drawn last has not been through the model.
        mask = functional.pad(live, (sequences.shape[1] - live.shape[1] - 1, 1))
        return Routing(torch.cat(self._ids, dim=1)[live], mask, sequences[mask].int())
