"""The drafts of one call, from their proposal to their acceptance."""

from collections import Counter
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from moegraph.engines.transformers.generate.drafts.drafter import Column, Drafter
from moegraph.engines.transformers.generate.drafts.pace import Pace
from moegraph.engines.transformers.generate.text import Text
from moegraph.results import Verified


class Speculation:
    """A batch accepts a draft only if it is right in every row.

    So the cache, the processors, the stopping criteria and the streamer get just what they would
    without drafts. What a row has verified beyond the others is its next drafts.
    """

    def __init__(self, drafter: Drafter, text: Text, max_length: int, most_rows: int) -> None:
        """A step may have `most_rows`, with the newest tokens."""
        self.most = min(drafter.most, most_rows // len(text.ids) - 1)  # drafts in a step
        self._drafter = drafter
        self._counts: Counter[str] = Counter()
        self._text, self._max_length = text, max_length
        self._pad = None if text.pad is None else int(text.pad)
        self._pace = Pace(drafter, self.most)
        self._known: list[list[int]] = [[] for _ in text.done]  # each row's coming tokens
        self._guesses: list[Column] = []  # of the coming tokens
        self._unjudged = 0  # how many of them are drafts of this step
        self._live = 0

    def propose(self) -> Tensor:
        """The next step's tokens, [batch, 1 + drafts]."""
        text = self._text
        count = self._pace.count(self._max_length - text.ids.shape[1] - 1)
        wanted = count + self._drafter.is_free
        known = [
            [self._pad] * wanted if is_done and self._pad is not None else tokens
            for tokens, is_done in zip(self._known, text.done, strict=True)
        ]
        self._guesses = self._drafter.guess(text.ids, known, wanted) if wanted else []
        drafts = self._guesses[:count]
        self._unjudged, self._live = len(drafts), text.done.count(0)
        self._counts["drafted_tokens"] += self._live * len(drafts)
        if not drafts:
            return text.last_column()
        return torch.tensor([*zip(text.newest, *drafts, strict=True)], device=text.ids.device)

    def learn(self, result: Tensor | Verified) -> None:
        """Notes how far each row got in a step. One alone is never ahead of its batch."""
        if isinstance(result, Verified) and len(self._known) > 1:
            tokens = result.tokens.masked_fill(~result.accepted, -1).view(len(self._known), -1)
            for known, row in zip(self._known, tokens.tolist(), strict=True):
                known += [token for token in row[len(known) :] if token >= 0]

    def accepts(self, is_current: bool) -> bool:
        """Whether the text's newest tokens were the drafts, so that the step has what follows.

        A step that is not current has run on weights that have changed since.
        """
        newest = self._text.newest
        self._drafter.follow(newest)
        self._known = [
            known[1:] if known[:1] == [token] else []
            for known, token in zip(self._known, newest, strict=True)
        ]
        was_right = self._guesses.pop(0) == newest if self._guesses else None
        self._pace.note(was_right)
        if not is_current:
            return False
        # The token that ends a row went in as a live one, which it is not.
        if not (was_right and self._unjudged and self._text.done.count(0) == self._live):
            return False
        self._unjudged -= 1
        self._counts["accepted_tokens"] += self._live
        return True

    def close(self, count: Callable[[Mapping[str, int]], None]) -> None:
        count(self._counts)
        self._drafter.close()
