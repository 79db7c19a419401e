"""Whole engines with drafts, in float32, where rounding seldom decides a token."""

import pytest
import torch
import transformers
from safetensors.torch import save_file
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from generation import MASKS, ON, generate, worker_of
from launches import launches
from moegraph.engines.vllm.drafter import DraftDraw
from tiny_checkpoint import VOCABULARY

PROMPT = "one two one"
SAMPLED = {"draft_sample_method": "probabilistic"}


def seeded(seed, **settings):
    return SamplingParams(**{"max_tokens": 8, "ignore_eos": True, "seed": seed} | settings)


def mixed_requests():
    """A few tokens are favoured in some, so that the text repeats itself."""
    return [
        seeded(1, temperature=0.6, top_p=0.9, logprobs=2),
        seeded(2, top_k=4, frequency_penalty=0.5, repetition_penalty=1.3, max_tokens=6),
        seeded(3, logit_bias={64: 12.0, 65: 12.0}),
        seeded(4, structured_outputs=StructuredOutputsParams(regex="[ab]{7}"), max_tokens=7),
        seeded(5, temperature=0, max_tokens=5),
    ]


def texts(engine, requests):
    return [output.token_ids for output in generate(engine, [PROMPT] * len(requests), requests)]


def drafts_so_far(engine):
    """How many were accepted, and how many rejected."""
    metrics = {metric.name: metric for metric in engine.get_metrics()}
    accepted, drafted = (
        metrics[f"vllm:spec_decode_num_{kind}_tokens"].value for kind in ("accepted", "draft")
    )
    return accepted, drafted - accepted


@pytest.fixture
def speculating(start, checkpoint):
    def speculating(options=None, **drafts):
        drafts = {
            "method": "draft_model",
            "model": checkpoint,
            "num_speculative_tokens": 2,
        } | drafts
        return start(**ON, **options or {}, speculative_config=drafts, disable_log_stats=False)

    return speculating


@pytest.fixture(scope="module")
def _plain():
    return []


@pytest.fixture
def plain(_plain, start):
    """The outputs for `mixed_requests` without drafts."""
    if not _plain:
        _plain += generate(start(**ON), [PROMPT] * 5, mixed_requests())
    return _plain


@pytest.fixture
def eagle(tmp_path):
    """An untrained EAGLE-3 head that knows only the odd tokens."""
    config = transformers.LlamaConfig(
        architectures=["Eagle3LlamaForCausalLM"],
        vocab_size=VOCABULARY,
        draft_vocab_size=VOCABULARY // 2,
        hidden_size=32,
        intermediate_size=32,
        num_attention_heads=1,
        num_hidden_layers=1,
        max_position_embeddings=64,
        eagle_aux_hidden_state_layer_ids=[0, 1, 2],
    )
    config.save_pretrained(tmp_path)
    shapes = {"fc": (32, 96), "norm": (32,), "lm_head": (VOCABULARY // 2, 32)}
    layer = {f"self_attn.{x}_proj": (32, 64) for x in "qkv"} | {"self_attn.o_proj": (32, 32)}
    layer |= {f"mlp.{x}_proj": (32, 32) for x in ("gate", "up", "down")}
    layer |= dict.fromkeys(("hidden_norm", "input_layernorm", "post_attention_layernorm"), (32,))
    shapes |= {f"midlayer.{name}": shape for name, shape in layer.items()}
    weights = {f"{name}.weight": 0.1 * torch.randn(shape) for name, shape in shapes.items()}
    save_file(weights | {"d2t": torch.arange(VOCABULARY // 2) + 1}, tmp_path / "model.safetensors")
    return str(tmp_path)


@pytest.mark.parametrize(
    "drafts",
    [
        pytest.param({}, id="argmax drafts"),
        pytest.param(SAMPLED, id="sampled drafts"),
        pytest.param({"method": "ngram", "model": None, "prompt_lookup_max": 1}, id="n-grams"),
    ],
)
def test_a_seed_gives_the_same_text_with_drafts_and_without(plain, speculating, drafts, log):
    engine = speculating(**drafts)
    assert "drafts     active" in log.text
    assert ("the drafter shares its seeds" in log.text) == (drafts is SAMPLED)
    outputs = generate(engine, [PROMPT] * 5, mixed_requests())
    assert [x.token_ids for x in outputs] == [x.token_ids for x in plain]
    assert min(drafts_so_far(engine)) > 0
    for actual, expected in zip(outputs[0].logprobs, plain[0].logprobs, strict=True):
        assert list(actual) == list(expected)
        assert [x.logprob for x in actual.values()] == pytest.approx(
            [x.logprob for x in expected.values()], abs=1e-4
        )


def test_a_drafter_with_the_targets_logits_and_seed_is_always_right(speculating):
    engine = speculating(**SAMPLED)
    texts(engine, [seeded(1, temperature=2), seeded(None, temperature=1.5)])
    accepted, rejected = drafts_so_far(engine)
    assert accepted >= 8 and rejected == 0

    # vLLM's own takes as many launches. A slot of -1 is a padded row of its graphs.
    speculator = worker_of(engine).model_runner.speculator
    hidden = torch.randn(2, 32).index_fill(0, torch.tensor(1), torch.nan)
    arguments = hidden, torch.arange(2), torch.tensor([0, -1]), speculator.temperature
    arguments += speculator.seeds, speculator.current_draft_step, speculator.draft_logits
    with torch.inference_mode(), launches() as ours:
        tokens = speculator.sample_draft(*arguments)
    with torch.inference_mode(), launches() as vllms:
        type(speculator).sample_draft(speculator, *arguments)
    assert ours[-2:] == ["_gather", "sample"] and len(ours) <= len(vllms)
    assert tokens[1] == 0


def test_eagle_shares_the_noise_over_a_smaller_vocabulary(start, speculating, eagle):
    """The noise has much of the say. With other noise, one draft in 256 would match."""
    requests = [seeded(seed, temperature=2, top_p=0.999) for seed in range(4)]
    expected = generate(start(**ON, **MASKS), [PROMPT] * 4, requests)
    engine = speculating(MASKS, method="eagle3", model=eagle, **SAMPLED)
    for actual, plain in zip(generate(engine, [PROMPT] * 4, requests), expected, strict=True):
        assert actual.token_ids == plain.token_ids
        assert actual.sampling_mask.token_ids == plain.sampling_mask.token_ids
    assert min(drafts_so_far(engine)) >= 5


def test_another_method_stays_vllms_and_the_table_says_so(plain, speculating, log):
    engine = speculating(rejection_sample_method="block", **SAMPLED)
    assert "inactive  vLLM verifies them: rejection_sample_method is 'block'" in log.text
    runner = worker_of(engine).model_runner
    assert type(runner.rejection_sampler) is RejectionSampler
    assert not isinstance(runner.speculator.sample_draft, DraftDraw)
    assert texts(engine, mixed_requests()[-1:]) == [plain[-1].token_ids]


def test_drafts_stay_with_a_sampler_that_stays_vllms(speculating, log, monkeypatch):
    monkeypatch.setattr(model_runner, "Sampler", type("Own", (model_runner.Sampler,), {}))
    engine = speculating(method="ngram", model=None)
    assert "sampler    inactive  Own draws in a way of its own" in log.text
    assert "drafts     inactive  vLLM verifies them, since it also samples" in log.text
    assert type(worker_of(engine).model_runner.rejection_sampler) is RejectionSampler


def test_parallel_heads_that_sample_are_declined():
    with pytest.raises(ValueError, match="DFlashSpeculator samples them with noise of its own"):
        DraftDraw(DFlashSpeculator.__new__(DFlashSpeculator))
