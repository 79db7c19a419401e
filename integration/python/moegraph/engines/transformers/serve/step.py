"""Stands in for the forward pass and the sampling of transformers' batching loop.

On a GPU that loop may launch a step before it has read the tokens of the one before. So a step has
two halves: `_launch`, and `_settle` when the loop reads its tokens.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation.continuous_batching.requests import RequestStatus

from moegraph.engines.monitor import Monitor
from moegraph.engines.transformers.attention.paged import Batch
from moegraph.engines.transformers.serve.job import Token
from moegraph.engines.transformers.serve.nan_isolation import NanIsolation
from moegraph.engines.transformers.serve.request import Request
from moegraph.engines.transformers.serve.sampler import NO_TOKEN, Download, Draw, Drawn

# Where a `Request` rides among the loop's keywords for the logits processors.
REQUEST_KEY = "moegraph"

_RUNNING = (RequestStatus.PREFILLING, RequestStatus.DECODING)
_logger = logging.getLogger("moegraph")


class _Launched(NamedTuple):
    drawn: Drawn | None  # None if all its requests are halfway through a prompt
    soundness: Download | None


class BatchStep:
    """Runs on the batching thread."""

    def __init__(
        self,
        processor: Any,
        compute: Callable[[Batch, list[Draw], Tensor], Drawn | None],
        monitor: Monitor,
        nan_isolation: NanIsolation | None,
    ) -> None:
        """`compute` runs the model on a batch, and writes its draws to the loop's tokens."""
        self.counts: Counter[str] = Counter(steps=0, failed_requests=0)
        self.on_tokens: Callable[[dict[Request, Token]], None] = lambda _: None
        self._processor, self._exchange = processor, processor.inputs_and_outputs
        self._compute, self._monitor = compute, monitor
        self._nan_isolation = nan_isolation
        self._launched: deque[_Launched] = deque()
        self._read_tokens = self._exchange.prepare_batch_update
        self._exchange.prepare_batch_update = self._settle
        processor.model_runner.compute_batch = self._launch

    def _launch(self, model: object, batch: Batch) -> None:
        self.counts["steps"] += 1
        host = self._exchange
        if self._processor.use_async_batching:
            host = host.io_pairs[host.current_pair].host_io
        entries = host.requests_in_batch
        draws = [self._draw_of(entry.state) for entry in entries if entry.has_new_token]
        with _on_stream(self._exchange.compute_stream):
            drawn = self._compute(batch, draws, self._exchange.output_ids)
            isolation, tokens = self._nan_isolation, batch["input_ids"].shape[1]
            self._launched.append(
                _Launched(drawn, isolation.collect(tokens) if isolation else None)
            )
            self._monitor.poll()

    def _draw_of(self, state: Any) -> Draw:
        request = _request_of(state)
        position = state.position_offset - len(request.prompt)
        return Draw(request, position, partial(self._answer_of, request, position))

    def _answer_of(self, request: Request, length: int) -> list[int]:
        if len(request.answer) == length:
            return request.answer
        assert self._launched[-1].drawn
        last = self._launched[-1].drawn.outcomes[request]
        return [*request.answer, last.id if isinstance(last, Token) else 0]

    def _settle(self) -> tuple[list[Any], list[int], None]:
        """Gives the loop the requests that go on, and the tokens of those that were due one."""
        entries = self._read_tokens()[0]
        drawn, soundness = self._launched.popleft()
        sound = soundness.read()["sound"] if soundness else []
        ends = accumulate(entry.query_length for entry in entries)
        going_on, tokens = [], {}
        for entry, end in zip(entries, ends, strict=True):
            state, request = entry.state, _request_of(entry.state)
            is_active = self._processor.scheduler.active_requests.get(state.request_id) is state
            if not is_active or state.status not in _RUNNING:  # It has ended or been evicted since.
                continue
            outcome = drawn.outcomes.get(request) if drawn else None
            if not all(sound[end - entry.query_length : end]):
                outcome = NO_TOKEN
            if isinstance(outcome, str):
                self._fail(state, outcome)
                continue
            going_on.append(entry)
            if outcome:
                request.answer.append(outcome.id)
                tokens[request] = outcome
        if tokens:
            self.on_tokens(tokens)
        return going_on, [token.id for token in tokens.values()], None

    def _fail(self, state: Any, reason: str) -> None:
        """Takes the request out before the loop's update would share its blocks of the cache."""
        self.counts["failed_requests"] += 1
        _logger.warning("moegraph: request %s ends: %s", state.request_id, reason)
        self._processor._handle_request_error(RuntimeError(reason), state)
        self._processor.scheduler.finish_request(state.request_id)


@contextmanager
def _on_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """The loop may fill a batch and read its tokens on the default stream, but steps on another."""
    if stream is None:
        yield
        return
    loop = torch.cuda.default_stream(stream.device)
    stream.wait_stream(loop)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        loop.wait_stream(stream)


def _request_of(state: Any) -> Request:
    request: Request = state.logit_processor_kwargs[REQUEST_KEY]
    return request
