"""The tokens of a call so far, and the stopping criteria and streamer that follow them."""

from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList


class Text:
    """Grows by one token in every row at a time, as in transformers' own loop."""

    def __init__(
        self,
        input_ids: Tensor,
        criteria: StoppingCriteriaList,
        streamer: Any,
        pad: Tensor | None,
        scores: list[Tensor] | None,
    ) -> None:
        self.ids: Any = input_ids  # transformers' annotations want a LongTensor
        self.finished = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        # On the host: which rows have finished, and each row's newest token.
        self.done = [0] * len(input_ids)
        self.newest: list[int] = []
        # What follows in a row that has finished. Without it, the row goes on drawing.
        self.pad = pad if any(hasattr(each, "eos_token_id") for each in criteria) else None
        self._criteria, self._streamer, self._scores = criteria, streamer, scores

    def last_column(self) -> Tensor:
        column: Tensor = self.ids[:, -1:].contiguous()
        return column

    def append(self, drawn: Tensor) -> None:
        if self.pad is not None and any(self.done):
            drawn = torch.where(self.finished, self.pad, drawn)
        self.ids = torch.cat([self.ids, drawn.unsqueeze(1)], dim=1)
        scores: Any = None if self._scores is None else tuple(self._scores)
        self.finished |= self._criteria(self.ids, scores)
        if self._streamer is not None:
            self._streamer.put(drawn.cpu().contiguous())
        # From `ids`, which the caller's code may have edited.
        self.done, self.newest = torch.stack([self.finished, self.ids[:, -1]]).tolist()
