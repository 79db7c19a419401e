"""Attention in a break, on transformers' own KV cache and masks."""

from collections import UserDict
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel, masking_utils
from transformers.generation.utils import GenerateDecoderOnlyOutput

from moegraph import capture
from moegraph.engines.transformers.attention.base import Attend, AttentionLayer, Options
from moegraph.engines.transformers.models.parts import CACHE_NAMES
from moegraph.engines.transformers.models.registry import family_of

# What this version of transformers calls the cache in `generate`.
CACHE = "cache" if "cache" in GenerateDecoderOnlyOutput.__annotations__ else "past_key_values"

# The kind of mask for each type of layer. In a graph, the model passes these names on as masks.
_KINDS = {
    "full_attention": "causal",
    "hybrid": "causal",
    "sliding_attention": "sliding",
    "hybrid_sliding": "sliding",
    "chunked_attention": "chunked",
    "deepseek_sparse_attention": "written_out",
    "qwen_sparse_attention": "written_out",
    "linear_attention": "recurrent",
    "conv": "recurrent",
}


def _written_out(**arguments: Any) -> Any:
    return masking_utils.create_causal_mask(**arguments, allow_is_causal_skip=False)


def _padding(inputs_embeds: Tensor, attention_mask: Tensor, **_: Any) -> Tensor:
    return attention_mask[:, -inputs_embeds.shape[1] :].bool()


_MAKERS: dict[str, Any] = {
    "causal": masking_utils.create_causal_mask,
    "sliding": masking_utils.create_sliding_window_causal_mask,
    "chunked": masking_utils.create_chunked_causal_mask,
    "written_out": _written_out,
    "recurrent": masking_utils.create_recurrent_attention_mask,
    "padding": _padding,
}
if hasattr(masking_utils, "create_compression_mask"):  # Later versions give sparse attention this.
    _MAKERS["compression"] = masking_utils.create_compression_mask
    for _type in ("indexed", "compressed_sparse", "heavily_compressed"):
        _KINDS[f"{_type}_attention"] = _KINDS["compression"] = "compression"


class DynamicAttention:
    """Holds the running step's cache and masks: a break's arguments are frozen at capture."""

    def __init__(self, decoder: PreTrainedModel) -> None:
        self._decoder = decoder
        self._family = family = family_of(decoder)
        self._in_break = capture.eager(self._attend)
        self._dtype = decoder.dtype
        self.shape = torch.Size([1, 0])  # [batch, length] of the step's tokens
        self.given_names: frozenset[str] = frozenset()  # Set once, so a graph may depend on it.
        self.is_used_by_modules = False  # one in a break has taken the cache or a mask
        config = decoder.config
        self.kinds = dict(_KINDS)
        if family.slides and config.sliding_window is not None:
            self.kinds["full_attention"] = "sliding"
        if family.attends_by_padding and "compression" not in _MAKERS:
            self.kinds = dict.fromkeys(_KINDS, "padding")
        # For a model that makes one mask for all layers: in a graph it gets, and passes on, None.
        self.default_kind = self.kinds["full_attention"]
        types = getattr(config, "layer_types", None) or ()
        self._needed = {self.default_kind, *(self.kinds[t] for t in types if t in self.kinds)}
        if family.derive:  # It would compute with this mask, so its mixers get it directly.
            self.default_kind = self.kinds.pop("linear_attention")
        self.clear()

    def needs_recurrent_mask(self) -> None:
        self._needed.add("recurrent")

    def prepare(
        self, tokens: Tensor, position_ids: Tensor, padding: Tensor | None, cache: Cache
    ) -> None:
        """`position_ids` are [batch, length], after an axis of their own in multimodal models."""
        self.cache: Any = cache
        self.position_ids = position_ids if position_ids.dim() == 2 else position_ids[0]
        arguments = {
            "config": self._decoder.config,
            # Read for its shape, dtype and device only.
            "inputs_embeds": tokens.new_empty((*tokens.shape, 0), dtype=self._dtype),
            "attention_mask": padding,
            CACHE: cache,
            "position_ids": self.position_ids,
        }
        self.masks = {kind: _MAKERS[kind](**arguments) for kind in self._needed}
        self.given: dict[str, Any] = {  # the mixers' arguments of these names
            **dict.fromkeys(CACHE_NAMES, cache),
            "position_ids": self.position_ids,
            "conv_mask": self.masks.get("recurrent"),
            # What one layer's mixer leaves for a later one's.
            "shared_kv_states": UserDict(),
            "prev_topk_indices": None,
        }
        if derive := self._family.derive:
            self.given |= derive(
                self._decoder, cache, tokens, position_ids, self.masks["recurrent"]
            )
        self.given_names = self.given_names or frozenset(self.given)

    def begin(self, rows: int) -> Attend:
        return self._in_break

    def clear(self) -> None:
        self.cache = None
        self.masks = {}
        self.given = {}

    def mask(self, kind: Any) -> Any:
        """The mask that `kind` stands for."""
        if isinstance(kind, dict):
            return {name: self.masks[each] for name, each in kind.items() if each in self.masks}
        return self.masks[kind or self.default_kind]

    def sequences(self, rows: Tensor) -> Tensor:
        """The live ones of a bucket's rows, as [batch, length, ...]."""
        return torch.unflatten(rows[: self.shape.numel()], 0, self.shape)

    def _attend(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        query, key, value = map(self.sequences, (query, key, value))
        return self.attend_to_sequences(layer, query, key, value, options).flatten(0, 1)

    def attend_to_sequences(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        """On [batch, length, heads, size]."""
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        key, value = self.cache.update(key, value, layer.index)
        if layer.is_latent:
            key, value = layer.module.expand_kv(key, value)
        mask = self.mask(layer.mask_kind)
        output, _ = layer.function(
            layer.module, query, key, value, mask, position_ids=self.position_ids, **options
        )
        return output
