"""Prompt lookup: guesses that a row goes on as it did the last time that it ended alike."""

import sys
from collections.abc import Iterable
from itertools import cycle, islice

from torch import Tensor

from moegraph.engines.transformers.generate.drafts.drafter import Column

LONGEST_MATCH = 8
# What a draft adds to a step's time, mostly by waking more experts. docs/performance.md has the
# CPU's measurement. The GPU's is reasoned.
_DRAFT_COST = {"cpu": 0.4, "cuda": 0.2}


class Lookup:
    is_free = True
    prior: tuple[float, ...] = (0.45, 0.5, 0.7, 0.85, 0.95)

    def __init__(self, input_ids: Tensor, vocabulary: int, most: int, longest_match: int) -> None:
        self.most, self.least_chance = most, _DRAFT_COST[input_ids.device.type]
        self._longest_match = longest_match
        self._vocabulary = min(vocabulary, sys.maxunicode + 1)
        self._texts = [self._as_string(row) for row in input_ids.tolist()]

    def guess(self, input_ids: Tensor, known: list[list[int]], count: int) -> list[Column]:
        rows = []
        for text, start in zip(self._texts, known, strict=True):
            row = start[:count]
            if missing := count - len(row):
                row += self._sequel(text + self._as_string(row), missing) or row[-1:] * missing
            if not row:  # The batch moves on together, so the others' drafts would be in vain.
                return []
            rows.append(row)
        return [list(column) for column in zip(*rows, strict=True)]

    def follow(self, tokens: Column) -> None:
        pairs = zip(self._texts, self._as_string(tokens), strict=True)
        self._texts = [text + token for text, token in pairs]

    def close(self) -> None:
        self._texts = []

    def _as_string(self, tokens: Iterable[int]) -> str:
        """Python searches these fast. An image's placeholder may be no token to embed."""
        return "".join(chr(token if 0 <= token < self._vocabulary else 0) for token in tokens)

    def _sequel(self, text: str, count: int) -> list[int]:
        """What followed the latest of the longest matches of the end of `text`."""
        end = None
        for size in range(1, min(self._longest_match, len(text)) + 1):
            if (start := text.rfind(text[-size:], 0, end or len(text) - 1)) < 0:
                break
            end = start + size
        # A sequel that reaches the end of the text repeats.
        return [*map(ord, islice(cycle(text[end : end + count]), count))] if end else []
