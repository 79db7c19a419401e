"""Draws the next token of each request in a step, with that request's own settings."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from moegraph import ops
from moegraph.engines.monitor import Monitor
from moegraph.engines.transformers.serve.job import Token
from moegraph.engines.transformers.serve.request import Fractions, Request
from moegraph.results import History, Samples, Status

NO_TOKEN = "the model gave this request NaN, or no token to choose"
_FIRST_HISTORY_ROWS = 16
_STATIC_HISTORY_ROWS = 64  # 40 MB for a vocabulary of 150,000
_INTEGERS = ("seeds", "positions", "top_k", "requests")


class Draw(NamedTuple):
    """A request whose next token is due."""

    request: Request
    position: int  # in its answer
    # The answer so far. Its last token may still be on the GPU, so few draws ask for it.
    answer: Callable[[], list[int]]


class Download:
    """Tensors on their way to the host. Reading them waits for no work that was queued later."""

    def __init__(self, **tensors: Tensor) -> None:
        self._copies = {
            name: t.to("cpu", non_blocking=True, copy=True) for name, t in tensors.items()
        }
        device = next(iter(tensors.values())).device
        is_gpu = device.type == "cuda"
        self._arrival = torch.cuda.current_stream(device).record_event() if is_gpu else None

    def read(self) -> dict[str, Any]:
        if self._arrival:
            self._arrival.synchronize()
        return {name: copy.tolist() for name, copy in self._copies.items()}


class Drawn:
    """The result of a step's draws."""

    def __init__(self, draws: Sequence[Draw], samples: Any, errors: dict[int, str]) -> None:
        self.samples = Samples(samples.tokens, samples.status)
        self._requests, self._errors = [draw.request for draw in draws], errors
        self._download = Download(**{n: t for n, t in samples._asdict().items() if t is not None})

    @cached_property
    def outcomes(self) -> dict[Request, Token | str]:
        """Each request's token, or why it fails."""
        fields = self._download.read()
        return {each: self._outcome(fields, row) for row, each in enumerate(self._requests)}

    def _outcome(self, fields: dict[str, Any], row: int) -> Token | str:
        if row in self._errors or fields["status"][row] == Status.EMPTY:
            return self._errors.get(row, NO_TOKEN)
        if (count := self._requests[row].job.top_logprobs) is None:
            return Token(fields["tokens"][row])
        best = (
            zip(fields["top_ids"][row], fields["top_logprobs"][row], strict=True) if count else ()
        )
        top = tuple(pair for pair in best if pair[1] > -math.inf)[:count]
        return Token(fields["tokens"][row], fields["logprobs"][row], top)


class BatchSampler:
    """One launch for any mix of settings. It waits for the GPU only where a draw must."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._device = device
        self._history = History.zeros(_FIRST_HISTORY_ROWS, vocab_size, device)
        # Of those that drew with penalties last: the history's row, and how much answer it holds.
        self._held: dict[Request, tuple[int, int]] = {}

    def __call__(self, logits: Tensor, draws: Sequence[Draw]) -> Drawn:
        requests = [draw.request for draw in draws]
        logits, errors = _processed(logits, draws)
        settings = _keywords(*map(self._upload, self._settings(draws)))
        if any(each.job.logit_bias for each in requests):
            ids = pad_sequence([each.bias_ids for each in requests], True, -1)
            values = pad_sequence([each.bias_values for each in requests], True)
            settings["logit_bias"] = self._upload(ids), self._upload(values)
        if any(each.matcher for each in requests):
            settings["allowed"] = self._upload(_masks(draws, logits.shape[1]))
        if counts := [r.job.top_logprobs for r in requests if r.job.top_logprobs is not None]:
            settings |= {"logprobs": "raw", "top_logprobs": max(counts)}

        samples = ops.sample(logits, history=self._history, **settings)
        if self._held:
            ops.remember(self._history, samples.tokens, requests=settings["requests"])
        return Drawn(draws, samples, errors)

    def _settings(self, draws: Sequence[Draw]) -> tuple[Tensor, Tensor]:
        """The integers and the fractions on the host, with a row for each draw."""
        rows = self._assign_history(draws)
        integers = [(r.seed, at, r.top_k, rows.get(r, -1)) for r, at, _ in draws]
        return torch.tensor(integers), torch.tensor([draw.request.fractions for draw in draws])

    def _upload(self, tensor: Tensor) -> Tensor:
        """From pageable memory, a copy would wait for the forward pass."""
        is_gpu = self._device.type == "cuda"
        return tensor.pin_memory().to(self._device, non_blocking=True) if is_gpu else tensor

    def _assign_history(self, draws: Sequence[Draw]) -> dict[Request, int]:
        """A request with penalties holds a row while it draws in every step.

        One that was paused or evicted gets a row again from its tokens, so nothing has to watch
        for requests that end.
        """
        penalized = [draw for draw in draws if draw.request.has_penalties]
        capacity, vocab_size = self._history.counts.shape
        if len(penalized) > capacity:
            capacity = max(len(penalized), 2 * capacity)
            self._history, self._held = History.zeros(capacity, vocab_size, self._device), {}
        held = self._held
        rows = {r: held[r][0] for r, at, _ in penalized if r in held and held[r][1] == at}
        taken = set(rows.values())
        free = (row for row in range(capacity) if row not in taken)
        for request, _, answer in penalized:
            if request not in rows:
                rows[request] = next(free)
                self._fill_history(rows[request], request.prompt, answer())
        self._held = {request: (rows[request], at + 1) for request, at, _ in penalized}
        return rows

    def _fill_history(self, row: int, prompt: list[int], answer: list[int]) -> None:
        self._history.forget(row)
        for part in (prompt, answer):
            tokens = self._upload(torch.tensor(part, dtype=torch.int64))
            requests = torch.full_like(tokens, row)
            ops.remember(self._history, tokens, requests=requests, prompt=part is prompt)


class StaticSampler(BatchSampler):
    """Can also draw from static buffers, in launches that a graph holds.

    Those take every setting that costs the other rows nothing. A bias or logprobs would slow each
    step, and a mask or a logits processor needs the host between two steps.
    """

    def __init__(self, vocab_size: int, device: torch.device, requests: int) -> None:
        super().__init__(vocab_size, device)
        # The graphs keep this history, also when a larger one has taken its place.
        self._static_history = History.zeros(_STATIC_HISTORY_ROWS, vocab_size, device)
        self._history = self._static_history
        self._integers = torch.zeros(requests, len(_INTEGERS), dtype=torch.int64, device=device)
        self._fractions = torch.zeros(requests, len(Fractions._fields), device=device)
        self._count = torch.zeros(1, dtype=torch.int32, device=device)
        self._samples = Samples(
            self._integers.new_zeros(requests), self._count.new_zeros(requests, dtype=torch.uint8)
        )

    def stage(self, draws: Sequence[Draw]) -> bool:
        """Whether `launch` will make these draws. If not, all its rows are padding."""
        if not (draws and self._fit([draw.request for draw in draws])):
            self._count.zero_()
            return False
        buffers = self._integers, self._fractions
        for buffer, values in zip(buffers, self._settings(draws), strict=True):
            buffer[: len(draws)].copy_(values.pin_memory(), non_blocking=True)
        self._count.fill_(len(draws))
        return True

    def launch(self, logits: Tensor) -> Samples:
        rows, history = len(logits), self._static_history
        settings = _keywords(self._integers[:rows], self._fractions[:rows])
        out = self._first(rows)
        ops.sample(logits, history=history, num_valid=self._count, out=out, **settings)
        ops.remember(history, out.tokens, requests=settings["requests"], num_valid=self._count)
        return out

    def result(self, draws: Sequence[Draw]) -> Drawn:
        return Drawn(draws, self._first(len(draws)), {})

    def _fit(self, requests: list[Request]) -> bool:
        room = _STATIC_HISTORY_ROWS if self._history is self._static_history else 0
        return sum(each.has_penalties for each in requests) <= room and not any(
            each.processors or each.matcher or each.job.logit_bias or each.wants_logprobs
            for each in requests
        )

    def _first(self, rows: int) -> Samples:
        return Samples(self._samples.tokens[:rows], self._samples.status[:rows])


def draw_now(
    sampler: BatchSampler, logits: Tensor, draws: Sequence[Draw], tokens: Tensor, monitor: Monitor
) -> Drawn | None:
    """Outside a graph. A step draws nothing if all its requests are halfway through a prompt."""
    if not draws:
        return None
    drawn = sampler(logits, draws)
    hand_over(drawn.samples, tokens, monitor)
    return drawn


def hand_over(samples: Samples, tokens: Tensor, monitor: Monitor) -> None:
    """To the loop, whose next step may read them on the device."""
    tokens[0, : len(samples.tokens)] = samples.tokens
    monitor.count_samples(samples.status)


def _keywords(integers: Tensor, fractions: Tensor) -> dict[str, Any]:
    columns = integers.unbind(1) + fractions.unbind(1)
    return dict(zip(_INTEGERS + Fractions._fields, columns, strict=True))


def _masks(draws: Sequence[Draw], vocab_size: int) -> Tensor:
    masks = torch.full((len(draws), (vocab_size + 31) // 32), -1, dtype=torch.int32)
    for row, (request, _, answer) in enumerate(draws):
        if request.matcher:
            request.matcher.fill_mask(answer(), masks, row)
    return masks


def _processed(logits: Tensor, draws: Sequence[Draw]) -> tuple[Tensor, dict[int, str]]:
    """After the requests' own logits processors; and by row, what those raised."""
    errors: dict[int, str] = {}
    if any(draw.request.processors for draw in draws):
        logits = logits.to(torch.float32, copy=True)
    for row, (request, _, answer) in enumerate(draws):
        if request.processors:
            tokens: Any = torch.tensor([request.prompt + answer()])
            scores: Any = logits[row : row + 1].cpu()
            try:
                logits[row] = request.processors(tokens, scores)[0]
            except Exception as error:  # One request's must not end the batching loop.
                errors[row] = f"{type(error).__name__}: {error}"
    return logits, errors
