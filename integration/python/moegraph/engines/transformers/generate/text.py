"""The tokens of a call so far, and the stopping criteria and streamer that follow them."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList


class _Triggers(NamedTuple):
    """Short of this length and without one of these tokens, the criteria cannot stop a row."""

    length: int
    tokens: set[int]

    @classmethod
    def of(cls, criteria: StoppingCriteriaList) -> "_Triggers | None":
        length, tokens = sys.maxsize, set()
        for each in criteria:
            if type(each) is MaxLengthCriteria:  # It also warns past the model's positions.
                length = min(length, each.max_length, each.max_position_embeddings or length)
            elif type(each) is EosTokenCriteria:
                tokens.update(each.eos_token_id.flatten().tolist())
            else:
                return None
        return cls(length, tokens)


class Text:
    """Grows by one token in every row at a time, as in transformers' own loop."""

    def __init__(
        self,
        input_ids: Tensor,
        criteria: StoppingCriteriaList,
        streamer: Any,
        pad: Tensor | None,
        scores: list[Tensor] | None,
        *,
        has_users_code: bool,
    ) -> None:
        self._parts, self._length = [input_ids], input_ids.shape[1]  # joined only when asked for
        self.live = torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)
        # On the host: which rows have finished, and each row's newest token.
        self.done = [0] * len(input_ids)
        self.newest: list[int] = []
        # What follows in a row that has finished. Without it, the row goes on drawing.
        self.pad = pad if any(hasattr(each, "eos_token_id") for each in criteria) else None
        self._criteria, self._streamer, self._scores = criteria, streamer, scores
        self._triggers = None if has_users_code else _Triggers.of(criteria)

    @property
    def ids(self) -> Any:  # transformers' annotations want a LongTensor
        if len(self._parts) > 1:
            self._parts = [torch.cat(self._parts, dim=1)]
        return self._parts[0]

    def last_column(self) -> Tensor:
        last = self._parts[-1]
        return last if last.shape[1] == 1 else last[:, -1:].contiguous()

    def append(self, drawn: Tensor) -> None:
        if self.pad is not None and any(self.done):
            drawn = torch.where(self.live, drawn, self.pad)
        self._parts.append(drawn.unsqueeze(1))
        self._length += 1
        if self._triggers:
            self.newest = drawn.tolist()
        may_stop = self._may_stop()
        if may_stop:
            scores: Any = None if self._scores is None else tuple(self._scores)
            self.live = self.live & self._criteria(self.ids, scores).logical_not()
        if self._streamer is not None:
            self._streamer.put(drawn.cpu().contiguous())
        if may_stop:  # From `ids`, which the caller's code may have edited.
            self.done, self.newest = torch.stack([~self.live, self.ids[:, -1]]).tolist()

    def _may_stop(self) -> bool:
        """Asking the criteria takes a dozen operators, which most steps can do without."""
        if not self._triggers or self._length >= self._triggers.length:
            return True
        going_on = (token for token, done in zip(self.newest, self.done, strict=True) if not done)
        return not self._triggers.tokens.isdisjoint(going_on)
