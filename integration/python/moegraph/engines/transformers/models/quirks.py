"""What single families do that no other does. The registry says which function is whose."""

from typing import Any

import torch
from torch import Tensor, nn


def qwen4_arguments(
    decoder: Any, cache: Any, tokens: Tensor, position_ids: Tensor, recurrent_mask: Tensor | None
) -> dict[str, Any]:
    """Its indexer rotates all past keys, and its n-grams take padding for an end of sequence."""
    axes = position_ids.expand(4, -1, -1)[1:]
    if "qwen_sparse_attention" in decoder.config.layer_types:  # Later versions cache rotated keys.
        if hasattr(cache, "position_ids"):
            axes = torch.cat([cache.position_ids, axes], dim=-1)
        cache.position_ids = axes
    if decoder.config.ple_layer_ids and recurrent_mask is not None:
        ends = decoder.config.eos_token_id
        tokens = tokens.masked_fill(
            recurrent_mask == 0, ends[0] if isinstance(ends, list) else ends
        )
    rotation = decoder.rotary_emb(decoder.embed_tokens.weight, axes)
    return {"position_embeddings": rotation, "input_ids": tokens}


def gemma4_is_bound(config: Any, path: str) -> bool:
    """From the first layer that shares its keys, a prompt is cut to the tokens that give logits."""
    is_cut = ".layers." in path or path.endswith("model.norm")
    return is_cut and bool(config.num_kv_shared_layers)


def phimoe_adjust(decoder: Any) -> None:
    """It computes its rotary frequencies on the host in every step."""
    rotary = decoder.rotary_emb
    if hasattr(rotary, "rope_init_fn"):
        frequencies, scaling = rotary.rope_init_fn(rotary.config)
        fixed = frequencies.to(decoder.device), scaling
        rotary.rope_init_fn = lambda *_, **__: fixed


def phimoe_unsupported(module: nn.Module) -> str | None:
    if type(module).__name__ == "PhimoeRotaryEmbedding" and module.rope_type != "default":
        return f"rope_type={module.rope_type!r}"  # its scale changes as the sequence grows
    is_random = type(module).__name__ == "PhimoeTopKRouter" and module.training
    return "sparsemixer in training mode" if is_random else None
