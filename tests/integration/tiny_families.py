"""Finds transformers' MoE families, and builds a small random model of each from its config."""

import importlib
import re
import typing
from pathlib import Path

import torch
import transformers

from tiny_models import PAD, VOCABULARY

# Each config gets those of these settings that it has.
_SMALL = {
    "vocab_size vocab_size_per_layer_input": VOCABULARY,
    "hidden_size d_model out_hidden_size text_hidden_size": 32,
    """intermediate_size moe_intermediate_size shared_intermediate_size dense_intermediate_size
    shared_expert_intermediate_size moe_shared_expert_intermediate_size intermediate_size_mlp
    ffn_hidden_size expert_ffn_hidden_size share_expert_dim d_ff encoder_ffn_dim decoder_ffn_dim
    projection_intermediate_size projector_hidden_size router_hidden_size kv_lora_rank q_lora_rank
    o_lora_rank hc_lowrank ngram_vocab_size_base index_head_dim""": 16,
    """head_dim swa_head_dim global_head_dim kv_channels d_kv qk_rope_head_dim qk_nope_head_dim
    v_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state
    ssm_state_size mamba_head_dim mamba_chunk_size chunk_size hidden_size_per_layer_input
    num_experts num_local_experts n_routed_experts moe_num_experts""": 8,
    """num_attention_heads swa_num_attention_heads n_heads num_heads linear_num_heads rotary_dim
    linear_num_value_heads mamba_n_heads mamba_num_heads encoder_attention_heads
    decoder_attention_heads sliding_window sliding_window_size attention_chunk_size index_topk
    block_size zero_expert_num""": 4,
    """num_hidden_layers n_layers num_key_value_heads swa_num_key_value_heads kv_n_heads
    linear_num_key_heads num_experts_per_tok moe_topk moe_top_k moe_k top_k_experts index_n_heads
    o_groups n_groups hc_mult hc_count hc_sinkhorn_iters index_kpool index_block_size
    index_topk_blocks heads_per_ngram n_group""": 2,
    "depth first_k_dense_replace num_dense_layers topk_group": 1,
    "max_position_embeddings max_seq_len rel_extent": 128,
    "tie_word_embeddings": False,
    "pad_token_id": PAD,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_SMALL = {name: value for names, value in _SMALL.items() for name in names.split()}
_LATENT = {"num_key_value_heads": 4}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_SHARED_INDEX = {**_LATENT, "indexer_types": ["full", "shared"], **_SPARSE}


def _axes(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}
    return {"rope_parameters": rope}


_QWEN4 = {
    **_axes(1, 1, 0, partial_rotary_factor=0.5),
    "ple_layer_ids": [1],
    "eos_token_id": 1,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}
# What a family's text config needs besides, to be valid and to have each kind of layer.
_SETTINGS = {
    **dict.fromkeys(
        ["axk1", "axk2", "deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "mistral4"],
        _LATENT,
    ),
    **dict.fromkeys(
        ["afmoe", "cohere2_moe", "exaone_moe", "laguna", "mellum", "granitemoe_swa"], _WINDOWS
    ),
    "bailing_hybrid": {**_LATENT, **_LINEAR},
    "beam": {**_WINDOWS, **_SPARSE},
    "deepseek_v4": {
        "head_dim": 16,
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.5,
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["hash_moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    },
    "deepseek_ocr2": {**_SPARSE, "topk_method": "group_limited_greedy"},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {
        **_LATENT,
        "per_layer_config": {0: {"kv_lora_rank": 8}},
        "head_dim": 16,
        "layer_types": ["sliding_attention", "indexed_attention"],
    },
    "doge": {"is_moe": True, "num_experts": 16},
    "ernie4_5_vl_moe": {**_axes(1, 1, 2), "moe_intermediate_size": [16, 16]},
    "flint": {**_WINDOWS, "mlp_only_layers": [0]},
    "gemma4": {
        "enable_moe_block": True,
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 1,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
        "final_logit_softcapping": 3.0,
    },
    "glm4v_moe": _axes(1, 1, 0, partial_rotary_factor=0.5),
    "glm5_next": {
        **_LATENT,
        **_SPARSE,
        "qk_rope_head_dim": 0,
        "layer_types": ["linear_attention", "deepseek_sparse_attention"],
    },
    "glm_moe_dsa": _SHARED_INDEX,
    "granitemoehybrid": {**_LINEAR, "position_embedding_type": "rope"},
    "hy_v4": _SHARED_INDEX,
    "hy_v4_vl": {**_SHARED_INDEX, **_axes(2, 1, 1)},
    "inkling": {"layer_types": ["hybrid_sliding", "hybrid"], "unpadded_vocab_size": 90},
    "inkling2": {"unpadded_vocab_size": 90},
    "inkling2_loop": {"unpadded_vocab_size": 90},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": {**_LATENT, **_LINEAR},
    "kolibri1": _WINDOWS,
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2, "mlp_only_layers": []},
    "lara_mini": {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "sliding_attention", "full_attention"],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4": {"no_rope_layer_interval": 2, "floor_scale": 4},
    "longcat_flash": {**_LATENT, "num_layers": 1},
    "mimo_v2_flash": {**_WINDOWS, "head_dim": 12},
    "minimax_m3_vl": {"layer_types": ["full_attention", "minimax_m3_sparse"]},
    "mistral_large4": {**_SHARED_INDEX, "kv_source_layers": [0, 0], "no_rope_layers": [1, 1]},
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention"], "moe_latent_size": 16},
    "nllb_moe": {
        **dict.fromkeys(("encoder_layers", "decoder_layers"), 2),
        **dict.fromkeys(("encoder_sparse_step", "decoder_sparse_step"), 2),
    },
    "qwen3_5_moe": {**_LINEAR, **_axes(1, 1, 0, partial_rotary_factor=0.5)},
    "qwen3_next": _LINEAR,
    "qwen3_omni_moe": {**_axes(2, 1, 1), "sliding_window": None},
    "qwen3_vl_moe": _axes(2, 1, 1),
    "qwen4_exp": {**_QWEN4, "layer_types": ["linear_attention", "qwen_sparse_attention"]},
    "qwen4_moe": {**_QWEN4, "layer_types": ["linear_attention", "indexed_attention"]},
    "step3p7": {**_WINDOWS, **_SPARSE},
    "switch_transformers": {
        **dict.fromkeys(("num_layers", "num_decoder_layers"), 2),
        **dict.fromkeys(("num_sparse_encoder_layers", "num_sparse_decoder_layers"), 1),
        "decoder_start_token_id": 1,
    },
    "zaya": {"layer_types": ["hybrid_sliding", "hybrid"], "num_experts_per_tok": 1},
}
# What a model reads of a config that declares no usable default for it.
_NO_DEFAULT = {
    "DbrxAttentionConfig": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "Dots3NoteVisionConfig": {
        "mlp_layer_types": ["dense"],
        "adapter_in_dim": 32,
        "adapter_out_dim": 32,
    },
    "Dots3NoteAudioConfig": {
        "adapter_input_size": 32,
        "adapter_out_dim": 32,
        "num_key_value_heads": 4,
    },
    "MuseSparkAudioConfig": {"patch_sizes": [4], "hidden_sizes": [16], "depths": [1]},
    "Qwen3OmniMoeThinkerConfig": {"vision_start_token_id": VOCABULARY},
}
_TOWERS = {"projector_patch_to_query_dict": {4: 2}, "num_position_embeddings": 16, "patch_size": 2}
_TOWERS |= {"image_size": 8, "encoder_layers": 1, "num_hidden_layers": 1}
_TOWERS |= dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16)
_TOWERS |= dict.fromkeys(("downsample_hidden_size", "output_dim", "output_channels"), 16)
_TOWERS |= {"downsample_channels": [16, 32]}
_TOWERS |= {"deepstack_visual_indexes": [0], "position_embedding_size": 16}


def moe_families():
    """The packages of transformers whose models have a router or experts."""
    declares = re.compile(r"^class \w*(Experts|Router|Mo[eE])\w*\(", re.MULTILINE)
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    return sorted({file.parent.name for file in files if declares.search(file.read_text())})


def generating_classes(family):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    exported = (getattr(module, name) for name in module.__all__)
    classes = [kind for kind in exported if isinstance(kind, type)]
    return [kind for kind in classes if issubclass(kind, transformers.GenerationMixin)]


def _config(kind, settings, is_tower=False):
    fields = kind.__dataclass_fields__
    values = {
        name: value
        for name, value in (_SMALL | (_TOWERS if is_tower else {})).items()
        if name in fields
    }
    values |= _NO_DEFAULT.get(kind.__name__, {})
    for name, part in kind.sub_configs.items():
        if part is transformers.AutoConfig:
            part = type(getattr(kind(), name))
        if part is not type(None):
            is_text = name in ("text_config", "attn_config", "ffn_config")
            values[name] = _config(part, settings if name == "text_config" else {}, not is_text)
    return kind(**values | ({} if "text_config" in values else settings))


def build_untrained(family, model_class, device, **overrides):
    kind = model_class.config_class or typing.get_type_hints(model_class)["config"]
    model = model_class(_config(kind, _SETTINGS.get(family, {}) | overrides))
    model.generation_config.eos_token_id = None
    return model.to(device).eval()


def build_family(family, model_class, device, **overrides):
    model = build_untrained(family, model_class, "cpu", **overrides)
    # transformers starts many routers, biases and sinks at zero, which would hide their faults.
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("tid2eid"):
                tensor.copy_(torch.rand(len(tensor), 8).argsort()[:, : tensor.shape[1]])
            elif tensor.is_floating_point():
                is_matrix = tensor.dim() > 1 and "correction" not in name
                tensor.add_(torch.randn_like(tensor), alpha=0.2 if is_matrix else 0.05)
    return model.to(device).eval()


def build_for_hooks(family):
    """The family's model for text, on the CPU, set so that a hook in a layer costs only a break."""
    settings = {"num_kv_shared_layers": 0} if family == "gemma4" else {}
    classes = generating_classes(family)
    for_text = (each for each in classes if re.search("CausalLM|Thinker", each.__name__))
    return build_family(family, next(for_text, classes[0]), "cpu", **settings)
