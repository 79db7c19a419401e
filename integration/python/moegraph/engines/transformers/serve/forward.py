"""A model's forward pass over a packed batch, in two halves.

`rows` turns the batch's tokens into one row for each request that draws, and `logits` those rows
into logits. The sampler's graph holds the second half.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import moegraph
from moegraph.engines.monitor import Monitor
from moegraph.engines.transformers.models.registry import Family
from moegraph.engines.transformers.moe.routing_hooks import counted
from moegraph.engines.transformers.network import Network

# The keywords that continuous batching prepares for the model: tokens, masks and cache indices.
Batch = dict[str, Any]


class OwnForward:
    """The model's own, for one that graphs would get wrong."""

    def __init__(self, model: Any, monitor: Monitor) -> None:
        self._model = model
        self._monitor = monitor

    def rows(self, batch: Batch, count: int) -> Tensor:
        with counted(self._monitor, _all_live(batch), graphed=False):
            logits: Tensor = self._model(**batch).logits[0]
        return (logits if "logits_to_keep" in batch else logits[batch["logits_indices"]])[:count]

    def logits(self, rows: Tensor) -> Tensor:
        return rows


class GraphedForward(Network):
    """Replays the decoder, with a break for the attention function that the server has chosen."""

    def __init__(
        self, model: Any, buckets: Sequence[int], pool: moegraph.Pool, monitor: Monitor
    ) -> None:
        # A break's arguments are frozen at capture, so the batch of the moment waits here.
        self._batch: Batch | None = None
        super().__init__(model, Family())
        self._buckets = buckets
        self._monitor = monitor
        self.body = moegraph.graphed(
            self._run_body, buckets, pad_values={"live": False}, pool=pool, borrow=True
        )

    def rows(self, batch: Batch, count: int) -> Tensor:
        self._batch = batch
        try:
            hidden = self.body(batch["input_ids"][0], batch["position_ids"][0], _all_live(batch))
        finally:
            self._batch = None
        return hidden.index_select(0, batch["logits_indices"][:count])

    def _run_body(self, tokens: Tensor, position_ids: Tensor, live: Tensor) -> Tensor:
        with counted(self._monitor, live, len(live) in self._buckets):
            return self.hidden(tokens, position_ids)

    def _sequences(self, rows: Tensor) -> Tensor:
        return rows[None, : moegraph.live_count()]

    def _rearrange(self, module: nn.Module, shadow: Any) -> None:
        """The paged cache is the attention function's business, so only that call is taken out."""
        shadow.attend = partial(_enter, moegraph.eager(partial(self._attend, module)))
        for name, child in module._modules.items():
            if child is not None:
                self._rearrange(child, shadow._modules[name])

    def _attend(self, module: Any, *rows: Tensor, options: dict[str, Any]) -> Tensor:
        query, _, value = rows
        if self._batch is None:  # Captured ahead of time, with nothing to attend to.
            return value.new_zeros(len(query), query.shape[1], value.shape[2])
        batch = dict(self._batch)
        mask = batch.pop("attention_mask")
        if isinstance(mask, dict):
            mask = mask[module.config.layer_types[module.layer_idx]]
        live = batch.pop("input_ids").shape[1]
        states = (each[None, :live].transpose(1, 2) for each in rows)
        function = ALL_ATTENTION_FUNCTIONS[module.config._attn_implementation]
        output, _ = function(module, *states, mask, **(options | batch))
        return torch.reshape(output, (live, query.shape[1], -1))


def _all_live(batch: Batch) -> Tensor:
    """A packed batch has no padding. The rows that a bucket adds to this are false."""
    return torch.ones_like(batch["input_ids"][0], dtype=torch.bool)


def _enter(
    in_break: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask_kind: str | None,
    options: dict[str, Any],
) -> Tensor:
    """From [1, heads, rows, size] to [rows, heads, size]."""
    rows = (states[0].transpose(0, 1) for states in (query, key, value))
    options = {
        name: moegraph.whole(option) if isinstance(option, Tensor) else option
        for name, option in options.items()
    }
    return in_break(*rows, options=options)
