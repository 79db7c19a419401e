"""`check` on the decode step of a real model."""

import pytest
import torch
import transformers

import moegraph
from tiny_models import VOCABULARY

ROWS, PROMPT = 2, 3


@pytest.fixture
def model(device):
    config = transformers.Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        initializer_range=0.3,
    )
    return transformers.Qwen3ForCausalLM(config).to(device).eval()


@torch.no_grad()
def check_decoding(model, cache):
    prompts = torch.randint(VOCABULARY, (ROWS, PROMPT), device=model.device)
    model(prompts, past_key_values=cache)
    keys = cache.layers[0].keys
    before = keys.clone()

    def decode(tokens):
        return model(tokens, past_key_values=cache).logits[:, -1]

    report = moegraph.check(decode, prompts[:, -1:], buckets=(ROWS,))
    assert cache.get_seq_length() == PROMPT
    assert cache.layers[0].keys is keys
    assert torch.equal(keys, before)
    return report


def test_a_step_over_a_dynamic_cache_is_caught(model):
    report = check_decoding(model, transformers.DynamicCache(config=model.config))
    assert [finding.kind for finding in report.findings] == ["stale address"], report
    assert "cache_utils.py" in report.findings[0].line
    assert "replaces cache.layers[0].keys" in report.findings[0].cause
    assert __file__ in report.findings[0].cause


def test_a_step_over_a_static_cache_passes(model):
    report = check_decoding(model, transformers.StaticCache(model.config, max_cache_len=8))
    assert report.ok, report
    assert (report.buckets, report.notes) == ([ROWS], [])
