"""What a source of drafts must do."""

from typing import NamedTuple, Protocol

from torch import Tensor
from transformers import LogitsProcessorList

Column = list[int]  # a token for each row


class Prompt(NamedTuple):
    """How a call begins, and how its model draws."""

    input_ids: Tensor
    padding: Tensor  # its attention mask, which may begin with tokens that only the cache has
    processors: LogitsProcessorList
    seeds: Tensor


class Drafter(Protocol):
    """Serves one call. A wrong guess costs time, and never changes the text."""

    most: int  # drafts for a row in one step
    is_free: bool  # so that it guesses, and is judged, also in a step without drafts
    least_chance: float  # of being accepted, for which a draft is worth its cost
    # The chance of a guess until the call shows better, after 0, 1, 2, 4 and 8 right ones in a row.
    prior: tuple[float, ...]

    def guess(self, input_ids: Tensor, known: list[list[int]], count: int) -> list[Column]:
        """The `count` tokens after `input_ids`, or none. A row's begin with its `known` ones."""

    def follow(self, tokens: Column) -> None:
        """Is told of each token that the text gets."""

    def close(self) -> None:
        """Ends the call."""
