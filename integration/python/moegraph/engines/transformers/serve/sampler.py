"""Draws the next token of each request in a step, with that request's own settings."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import moegraph
from moegraph.engines.transformers.serve.settings import Fractions, Settings

Graphs = moegraph.Step[..., moegraph.Samples]

_FIRST_HISTORY_ROWS = 16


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


class Sampler:
    """The model's head and `moegraph.sample`, as one step."""

    def __init__(
        self, head: Callable[[Tensor], Tensor], vocab_size: int, device: torch.device
    ) -> None:
        self._graphs: Graphs | None = None
        self._head = head
        self._history = moegraph.History.zeros(_FIRST_HISTORY_ROWS, vocab_size, device)
        self._history_rows: dict[Settings, int] = {}
        self._draws: Sequence[Draw] = ()
        self._errors: dict[int, Exception] = {}
        self._process_in_break = moegraph.eager(self._process)

    def capture(self, row: Tensor, buckets: Sequence[int], pool: moegraph.Pool) -> Graphs:
        """From now on replays graphs, for rows of the head's input that are like `row`."""
        self._graphs = moegraph.graphed(self._run, buckets, pool=pool)
        integers = row.new_zeros(1, 4, dtype=torch.int64)
        fractions = row.new_zeros(1, len(Fractions._fields), dtype=torch.float32)
        self._graphs.capture(row[None], integers, fractions, False, progress=False)
        return self._graphs

    def draw(
        self, rows: Tensor, draws: Sequence[Draw]
    ) -> tuple[moegraph.Samples, dict[int, Exception]]:
        """Returns the samples, and by row what a request's own logits processors raised."""
        self._assign_history(draws)
        self._draws, self._errors = draws, {}
        # The settings reach the device in two tensors, so that one graph serves any mix.
        integers = [
            (d.settings.seed, d.position, d.settings.top_k, self._history_rows.get(d.settings, -1))
            for d in draws
        ]
        fractions = [draw.settings.fractions for draw in draws]
        samples = (self._graphs or self._run)(
            rows,
            torch.tensor(integers, dtype=torch.int64, device=rows.device),
            torch.tensor(fractions, dtype=torch.float32, device=rows.device),
            any(draw.settings.processors for draw in draws),
        )
        return samples, self._errors

    def _run(
        self, rows: Tensor, integers: Tensor, fractions: Tensor, has_processors: bool
    ) -> moegraph.Samples:
        logits = self._head(rows)
        if has_processors:
            logits = self._process_in_break(logits)
        seeds, positions, top_k, requests = integers.unbind(1)
        live = moegraph.live_rows()
        samples: moegraph.Samples = moegraph.sample(  # type: ignore[call-overload]
            logits,
            seeds=seeds,
            positions=positions,
            top_k=top_k,
            history=self._history,
            requests=requests,
            num_valid=live,
            **dict(zip(Fractions._fields, fractions.unbind(1), strict=True)),
        )
        moegraph.remember(self._history, samples.tokens, requests=requests, num_valid=live)
        return samples

    def _process(self, logits: Tensor) -> Tensor:
        logits = logits[: len(self._draws)].to(torch.float32, copy=True)
        for row, draw in enumerate(self._draws):
            if draw.settings.processors:
                tokens = torch.tensor([draw.tokens], device=logits.device)
                try:
                    logits[row] = draw.settings.processors(tokens, logits[row : row + 1])[0]
                except Exception as error:  # One request's must not end the batching loop.
                    self._errors[row] = error
        return logits

    def _assign_history(self, draws: Sequence[Draw]) -> None:
        """A request with penalties holds a row while it draws in every step.

        One that was paused or evicted gets a row again from its tokens, so nothing has to watch
        for requests that end.
        """
        penalized = [draw for draw in draws if draw.settings.has_penalties]
        capacity, vocab_size = self._history.counts.shape
        device = self._history.counts.device
        if len(penalized) > capacity:
            if self._graphs:
                self._graphs.reset()
            capacity = max(len(penalized), 2 * capacity)
            self._history = moegraph.History.zeros(capacity, vocab_size, device)
            self._history_rows = {}
        held = self._history_rows
        held = {d.settings: held[d.settings] for d in penalized if d.settings in held}
        free = set(range(capacity)) - set(held.values())
        for draw in penalized:
            if draw.settings not in held:
                row = held[draw.settings] = free.pop()
                self._history.forget(row)
                tokens = torch.tensor(draw.tokens, device=device)
                prompt, answer = tokens.tensor_split([draw.settings.prompt_length])
                for part in (prompt, answer):
                    requests = torch.full_like(part, row)
                    moegraph.remember(self._history, part, requests=requests, prompt=part is prompt)
        self._history_rows = held
