"""Small random models of the supported families, and ways to drive them."""

from types import MethodType
from unittest import mock

import pytest
import tokenizers
import torch
import transformers

from moegraph.engines.transformers import provenance

VOCABULARY = 96
PAD = 0

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 128,
    # Large weights, so that a fault in routing or attention changes the tokens.
    "initializer_range": 0.3,
    "pad_token_id": PAD,
    "bos_token_id": 1,
    "eos_token_id": None,
}
FAMILIES = {
    "qwen3": (
        transformers.Qwen3MoeConfig,
        {"num_experts": 8, "moe_intermediate_size": 16, "norm_topk_prob": True},
    ),
    "mixtral": (transformers.MixtralConfig, {"num_local_experts": 8}),
    "deepseek": (
        transformers.DeepseekV3Config,
        {
            "num_hidden_layers": 3,
            "first_k_dense_replace": 1,
            "num_key_value_heads": 4,
            "n_routed_experts": 8,
            "n_group": 4,
            "topk_group": 2,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 16,
            "q_lora_rank": 16,
            "kv_lora_rank": 16,
            "qk_rope_head_dim": 8,
            "qk_nope_head_dim": 8,
            "v_head_dim": 8,
        },
    ),
    "granite": (
        transformers.GraniteMoeConfig,
        {
            "num_local_experts": 8,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.5,
            "attention_multiplier": 0.2,
            "logits_scaling": 2.0,
        },
    ),
}


def build(family, device, **overrides):
    config_class, settings = FAMILIES[family]
    config = config_class(**(_COMMON | settings | overrides))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.3)
    return model.to(device).eval()


def prompts(device, *lengths):
    """Random prompts, padded on the left."""
    longest = max(lengths)
    mask = (torch.arange(longest, 0, -1) <= torch.tensor(lengths)[:, None]).long()
    tokens = torch.randint(2, VOCABULARY, mask.shape).masked_fill(mask == 0, PAD)
    return {"input_ids": tokens.to(device), "attention_mask": mask.to(device)}


def greedy(model, batch, new_tokens=8, **options):
    return model.generate(**batch, max_new_tokens=new_tokens, do_sample=False, **options)


def with_the_flag_off(model):
    """A context in which an enabled model, perhaps within a wrapper, has its own `generate`."""
    inner = next(each for each in model.modules() if "generate" in vars(each))
    return mock.patch.dict(vars(inner), generate=MethodType(type(inner).generate, inner))


def assert_as_stock(model, batch, **options):
    """Holds four tokens and their logits against the flag off, and returns the sequences."""

    def run():
        torch.manual_seed(1)  # for dropout
        return greedy(model, batch, 4, return_dict_in_generate=True, output_logits=True, **options)

    with torch.random.fork_rng():
        with with_the_flag_off(model):
            expected = run()
        actual = run()
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)
    return actual.sequences


def breaks_in_decoding(handle):
    """Besides the one that keeps the logits for `assert_as_stock`."""
    stats = handle._runner.decode.stats()
    return stats["segments"] // stats["graphs"] - 2


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@torch.no_grad()
def stock_choices(model, tokens, mask):
    """The ids [batch, length, layers, k] that a plain forward pass hands to its experts."""
    choices = []
    hooks = [
        module.register_forward_pre_hook(lambda _, arguments: choices.append(arguments[1]))
        for module in model.modules()
        if type(module).__name__.endswith("Experts")
    ]
    model(tokens, attention_mask=mask.long(), position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    for hook in hooks:
        hook.remove()
    return torch.stack(choices, dim=1).unflatten(0, tokens.shape)


def graph_calls(handle):
    stats = handle.stats()
    return {name: stats[name] for name in ("captures", "replays", "eager_runs")}


def as_if_released(monkeypatch, home):
    """Has the functions of the Python module `home` pass for a later release of transformers."""
    monkeypatch.setattr(provenance, "_LIBRARIES", {*provenance._LIBRARIES, home})


def word_tokenizer():
    """Token i is the word `w<i>`."""
    words = {f"w{index}": index for index in range(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w1"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
