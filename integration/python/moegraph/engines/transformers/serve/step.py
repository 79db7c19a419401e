"""The step that stands in for the forward pass and the sampling of transformers' batching loop."""

import logging
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moegraph.engines.monitor import Monitor
from moegraph.engines.transformers.attention.paged import Batch
from moegraph.engines.transformers.serve.forward import Forward
from moegraph.engines.transformers.serve.nan_isolation import NanIsolation
from moegraph.engines.transformers.serve.sampler import BatchSampler, Draw
from moegraph.results import Status

# Where a request's `Settings` ride among its keywords for the logits processors.
SETTINGS_KEY = "moegraph"

_NOT_FINITE = "the model gave this request NaN, or no token to choose"
_logger = logging.getLogger("moegraph")


class BatchStep:
    """Runs on the batching thread."""

    def __init__(
        self,
        model: PreTrainedModel,
        processor: Any,
        tokenizer: PreTrainedTokenizerBase,
        monitor: Monitor,
    ) -> None:
        self.counts: Counter[str] = Counter(steps=0, failed_requests=0)
        self.sampler = BatchSampler(model.config.get_text_config().vocab_size, model.device)
        self.forward = Forward(model, monitor, self.sampler.sampler)
        self._monitor = monitor
        self._processor = processor
        self._tokenizer = tokenizer
        is_masked = processor.inputs_and_outputs.attention_mask is not None
        self.nan_isolation = NanIsolation(processor.cache) if is_masked else None

    def __call__(
        self, model: object, batch: Batch, carried: Tensor, previous: Tensor, output_ids: Tensor
    ) -> None:
        """Writes a token to `output_ids` for each request that is due one and has not failed."""
        with _in_order_with_the_loop(output_ids.device):
            self._run(batch, output_ids)

    def _run(self, batch: Batch, output_ids: Tensor) -> None:
        self.counts["steps"] += 1
        entries = self._processor.inputs_and_outputs.requests_in_batch
        due = [entry for entry in entries if entry.has_new_token]  # Not halfway through a prompt.
        draws = [_draw_of(entry.state) for entry in due]
        sample = self.forward(batch, len(due))
        samples, errors = self.sampler.draw(sample, draws) if due else (None, {})

        failures = {due[row]: error for row, error in errors.items()}
        if self.nan_isolation and (places := self.nan_isolation.collect()):
            ends = list(accumulate(entry.query_length for entry in entries))
            failures |= {entries[bisect_right(ends, place)]: _NOT_FINITE for place in places}
        if samples is not None:
            tokens, status = samples.tokens.tolist(), samples.status.cpu()
            kept = []
            for row, (entry, code) in enumerate(zip(due, status.tolist(), strict=True)):
                if code == Status.EMPTY or failures.get(entry) == _NOT_FINITE:
                    failures[entry], status[row] = _NOT_FINITE, Status.EMPTY
                elif entry not in failures:
                    kept.append(tokens[row])
                    self._end_at_stop_string(entry.state, draws[row], tokens[row])
            self._monitor.count_samples(status.to(output_ids.device))
            output_ids[0, : len(kept)] = output_ids.new_tensor(kept)
        for entry, reason in failures.items():
            self._fail(entry, reason)
        self._monitor.poll()

    def _end_at_stop_string(self, state: Any, draw: Draw, token: int) -> None:
        if stops := draw.settings.stop_strings:
            # A token has at least one byte, and the one before may decide on a leading space.
            reach = max(len(stop.encode()) for stop in stops)
            recent = draw.tokens[draw.settings.prompt_length :][-reach:]
            text = self._tokenizer.decode([*recent, token])
            if any(stop in text for stop in stops):
                state._eos_token_ids.add(token)

    def _fail(self, entry: Any, reason: str) -> None:
        """Takes the request out before the loop's update would share its blocks of the cache."""
        self.counts["failed_requests"] += 1
        _logger.warning("moegraph: request %s ends: %s", entry.state.request_id, reason)
        self._processor.inputs_and_outputs.requests_in_batch.remove(entry)
        # The server puts the message into a stream's JSON as it is.
        error = RuntimeError(" ".join(reason.replace('"', "'").replace("\\", "/").split()))
        self._processor._handle_request_error(error, entry.state)
        self._processor.scheduler.finish_request(entry.state.request_id)


@contextmanager
def _in_order_with_the_loop(device: torch.device) -> Iterator[None]:
    """The loop fills a batch and reads its tokens on the default stream, but steps on another."""
    if device.type != "cuda":
        yield
        return
    loop, ours = torch.cuda.default_stream(device), torch.cuda.current_stream(device)
    ours.wait_stream(loop)
    try:
        yield
    finally:
        loop.wait_stream(ours)


def _draw_of(state: Any) -> Draw:
    parts = state.initial_tokens, state.generated_tokens
    return Draw(state.logit_processor_kwargs[SETTINGS_KEY], parts)
