"""Draws the next token of each request in a step, with that request's own settings."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moegraph import ops
from moegraph.engines.transformers.sampling import Sampler
from moegraph.engines.transformers.serve.settings import Fractions, Settings
from moegraph.results import History, Samples

_FIRST_HISTORY_ROWS = 16
_INTEGERS = ("seeds", "positions", "top_k", "requests")


class Draw(NamedTuple):
    """A request whose next token is due."""

    settings: Settings
    # Its prompt and its answer so far. They are only joined for the few that need it.
    parts: tuple[list[int], list[int]]

    @property
    def tokens(self) -> list[int]:
        return self.parts[0] + self.parts[1]

    @property
    def position(self) -> int:
        return len(self.parts[0]) + len(self.parts[1]) - self.settings.prompt_length


class BatchSampler:
    """Gives `sampler` each step's settings, processors and history."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._history = History.zeros(_FIRST_HISTORY_ROWS, vocab_size, device)
        self._history_rows: dict[Settings, int] = {}
        self._device = device
        self.sampler = Sampler()
        self.sampler.history = self._history

    def example_settings(self) -> dict[str, Tensor]:
        return self._on_device([(0,) * len(_INTEGERS)], [(0,) * len(Fractions._fields)])

    def draw(
        self, sample: Callable[..., Samples], draws: Sequence[Draw]
    ) -> tuple[Samples, dict[int, str]]:
        """Returns the samples, and by row what a request's own logits processors raised."""
        self._assign_history(draws)
        errors: dict[int, str] = {}
        self.sampler.process = partial(_process, draws, errors)
        integers = [
            (d.settings.seed, d.position, d.settings.top_k, self._history_rows.get(d.settings, -1))
            for d in draws
        ]
        settings = self._on_device(integers, [draw.settings.fractions for draw in draws])
        return sample(any(draw.settings.processors for draw in draws), **settings), errors

    def _on_device(self, integers: object, fractions: object) -> dict[str, Tensor]:
        """As tensors, so that one graph serves any mix, and in only two copies."""
        columns = torch.tensor(integers, dtype=torch.int64, device=self._device).unbind(1)
        columns += torch.tensor(fractions, dtype=torch.float32, device=self._device).unbind(1)
        return dict(zip(_INTEGERS + Fractions._fields, columns, strict=True))

    def _assign_history(self, draws: Sequence[Draw]) -> None:
        """A request with penalties holds a row while it draws in every step.

        One that was paused or evicted gets a row again from its tokens, so nothing has to watch
        for requests that end.
        """
        penalized = [draw for draw in draws if draw.settings.has_penalties]
        capacity, vocab_size = self._history.counts.shape
        if len(penalized) > capacity:
            capacity = max(len(penalized), 2 * capacity)
            self.sampler.history = self._history = History.zeros(capacity, vocab_size, self._device)
            self._history_rows = {}
        held = self._history_rows
        held = {d.settings: held[d.settings] for d in penalized if d.settings in held}
        free = set(range(capacity)) - set(held.values())
        for draw in penalized:
            if draw.settings not in held:
                row = held[draw.settings] = free.pop()
                self._history.forget(row)
                tokens = torch.tensor(draw.tokens, device=self._device)
                prompt, answer = tokens.tensor_split([draw.settings.prompt_length])
                for part in (prompt, answer):
                    requests = torch.full_like(part, row)
                    ops.remember(self._history, part, requests=requests, prompt=part is prompt)
        self._history_rows = held


def _process(draws: Sequence[Draw], errors: dict[int, str], logits: Tensor) -> Tensor:
    for row, draw in enumerate(draws):
        if draw.settings.processors:
            tokens: Any = torch.tensor([draw.tokens], device=logits.device)
            try:
                logits[row] = draw.settings.processors(tokens, logits[row : row + 1])[0]
            except Exception as error:  # One request's must not end the batching loop.
                errors[row] = f"{type(error).__name__}: {error}"
    return logits
