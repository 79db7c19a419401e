"""A step in transformers' own CUDA graphs, which hold all of it, with its attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moegraph.engines.monitor import Monitor
from moegraph.engines.status import Part
from moegraph.engines.transformers.attention.paged import Batch
from moegraph.engines.transformers.models.parts import vocabulary_of
from moegraph.engines.transformers.moe.patch import Patch
from moegraph.engines.transformers.moe.routing_hooks import counted
from moegraph.engines.transformers.serve.sampler import (
    Draw,
    Drawn,
    StaticSampler,
    draw_now,
    hand_over,
)


class WholeSteps:
    """The graphs hold the patched routers and experts, and the sampler.

    A step that the sampler's static buffers cannot describe draws behind its graph, from a copy of
    the logits. So no request takes another graph, and a grammar's mask is made meanwhile.
    """

    def __init__(self, model: Any, processor: Any, patch: Patch, monitor: Monitor) -> None:
        self._model, self._patch, self._monitor = model, patch, monitor
        self._exchange, runner = processor.inputs_and_outputs, processor.model_runner
        self._is_async, self._most_tokens = processor.use_async_batching, processor.max_batch_tokens
        requests, vocab_size = processor.cb_config.max_requests_per_batch, vocabulary_of(model)
        self._sampler = StaticSampler(vocab_size, model.device, requests)
        # Where some heads widen their logits, the others lose nothing by it.
        self._logits = torch.empty(requests, vocab_size, dtype=torch.float32, device=model.device)
        self._compute, self._choose = runner.compute_batch, runner._get_forward_fn
        self._rows = 0
        runner.compute_batch, runner._get_forward_fn = self._compute_batch, self._get_forward_fn

    def __call__(self, batch: Batch, draws: Sequence[Draw], tokens: Tensor) -> Drawn | None:
        """Writes the drawn tokens to `tokens`, the tensor that the loop also gives `_forward`."""
        is_staged = self._sampler.stage(draws)
        self._compute_batch(self._model, batch)
        if is_staged:
            return self._sampler.result(draws)
        return draw_now(self._sampler, self._logits[: len(draws)], draws, tokens, self._monitor)

    def part(self) -> Part:
        detail = "transformers' own, of whole steps"
        if self._is_async:
            detail += ", with asynchronous batching"
        if self._patch.experts_break(self._most_tokens):
            detail += "; a step whose experts read from the GPU runs without them"
        return Part(True, detail)

    def counters(self) -> dict[str, int]:
        return {}

    def leave_graphs(self, reason: str) -> None:
        """They are captured again, from the model as it is now."""
        self._exchange.clear_graphs()

    def _compute_batch(self, model: Any, batch: Batch) -> None:
        self._rows = batch["input_ids"].shape[1]
        self._compute(model, batch)

    def _get_forward_fn(self, is_varlen_batch: bool) -> tuple[Any, bool]:
        _, is_graphed = self._choose(is_varlen_batch)
        return self._forward, is_graphed and not self._patch.experts_break(self._rows)

    def _forward(
        self, model: Any, batch: Batch, carried: Tensor, previous: Tensor, tokens: Tensor
    ) -> None:
        self._exchange.carry_over_tokens(batch["input_ids"], carried, previous)
        count = batch["cu_seq_lens_q"][-1:]  # The tokens past it are the graph's padding.
        live = torch.arange(self._rows, device=count.device) < count
        with counted(self._monitor, live, graphed=True, is_packed=True, count=count):
            logits = logits_of(model, batch)
        self._logits[: len(logits)] = logits
        hand_over(self._sampler.launch(logits), tokens, self._monitor)


def logits_of(model: Any, batch: Batch) -> Tensor:
    """By the model's own `forward`, for each of the batch's requests."""
    if model._supports_logits_to_keep():
        batch = batch | {"logits_to_keep": batch["logits_indices"]}
    logits: Tensor = model(**batch).logits[0]
    return logits if "logits_to_keep" in batch else logits[batch["logits_indices"]]
