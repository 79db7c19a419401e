"""Attention in a break, on the paged KV cache of transformers' continuous batching."""

from typing import Any

from torch import Tensor

from moegraph import capture
from moegraph.engines.transformers.attention.base import Attend, AttentionLayer, Options

# The keywords that continuous batching prepares for the model: tokens, masks and cache indices.
Batch = dict[str, Any]


class PagedAttention:
    """Updates the cache, and calls the attention function that the server has chosen."""

    def __init__(self) -> None:
        self.batch: Batch | None = None  # of the moment: a break's arguments are frozen at capture
        self._in_break = capture.eager(self._attend)

    def begin(self, rows: int) -> Attend:
        return self._in_break

    def _attend(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        if self.batch is None:  # Captured ahead of time, with nothing to attend to.
            size = layer.module.v_head_dim if layer.is_latent else value.shape[2]
            return value.new_zeros(len(query), query.shape[1], size)
        batch, config = dict(self.batch), layer.module.config
        mask = batch.pop("attention_mask")
        if isinstance(mask, dict):
            mask = mask[config.layer_types[layer.index]]
        live = batch.pop("input_ids").shape[1]
        query, key, value = (each[None, :live].transpose(1, 2) for each in (query, key, value))
        cache, keywords = batch.pop("cache"), options | batch  # The cache picks its layer's.
        key, value = cache.update(key, value, layer.index, kwargs=keywords)
        if layer.is_latent:
            key, value = layer.module.expand_kv(key, value)
        output: Tensor = layer.function(layer.module, query, key, value, mask, **keywords)[0]
        return output.reshape(live, query.shape[1], -1)
