"""Writes a GraniteMoE as a GGUF file, so that llama.cpp reads the same weights in the same type."""

import os
import tempfile
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, Any

import torch
from torch import Tensor

from moegraph.tools.bench.cases import Missing

_TYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


@lru_cache(1)
def of_granite(model: Any) -> IO[bytes]:
    """A temporary file, which later cases share. It has no tokenizer: the benchmark passes ids."""
    import gguf

    config = model.config
    if config.model_type != "granitemoe" or config.attention_bias:
        raise Missing("only a GraniteMoE without biases can be written as GGUF")
    file = tempfile.NamedTemporaryFile(suffix=".gguf")  # noqa: SIM115
    writer = gguf.GGUFWriter(file.name, "granitemoe")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)
    for name, weight in _weights(model):
        data = weight.detach().contiguous().view(torch.uint8).numpy()
        kind = gguf.GGMLQuantizationType[_TYPES[weight.dtype]]
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    os.fsync(file.fileno())  # else the disk would be busy with it during the timing
    return file


def _weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Norms and routers are in float32, as llama.cpp's own converter leaves them."""
    trunk = model.model
    yield "token_embd", trunk.embed_tokens.weight
    yield "output_norm", trunk.norm.weight.float()
    if not model.config.tie_word_embeddings:
        yield "output", model.lm_head.weight
    for index, layer in enumerate(trunk.layers):
        attention, moe = layer.self_attn, layer.block_sparse_moe
        gate, up = moe.experts.gate_up_proj.chunk(2, dim=1)
        weights = {
            "attn_norm": layer.input_layernorm.weight.float(),
            "attn_q": _in_pairs(attention.q_proj.weight, attention.head_dim),
            "attn_k": _in_pairs(attention.k_proj.weight, attention.head_dim),
            "attn_v": attention.v_proj.weight,
            "attn_output": attention.o_proj.weight,
            "ffn_norm": layer.post_attention_layernorm.weight.float(),
            "ffn_gate_inp": moe.router.weight.float(),
            "ffn_gate_exps": gate,
            "ffn_up_exps": up,
            "ffn_down_exps": moe.experts.down_proj,
        }
        yield from ((f"blk.{index}.{name}", weight) for name, weight in weights.items())


def _in_pairs(weight: Tensor, head_size: int) -> Tensor:
    """transformers rotates a head's two halves against each other, and llama.cpp its neighbours."""
    return torch.unflatten(weight, 0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
