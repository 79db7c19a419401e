"""Whole servers give the same seeded text with drafts and without.

NGRAM proposes trees, on two ranks. EAGLE samples chains from a reduced vocabulary.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import save_file

from servers import serve
from tiny_checkpoint import VOCABULARY

# SGLang's torch attention cannot verify drafts.
EAGER = [
    *("--attention-backend", "triton"),
    *("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"),
]
# With three tokens to choose from, a text repeats itself enough for NGRAM.
FEW = {"logit_bias": dict.fromkeys((40, 41, 42), 60)}
PENALTIES = {"frequency_penalty": 0.7, "presence_penalty": 0.5, "repetition_penalty": 1.1}
REQUESTS = [
    {"temperature": 0},
    {"temperature": 4},
    {"temperature": 3, "top_k": 100, "top_p": 0.95},
    {"temperature": 2} | FEW,
    {"temperature": 2} | FEW | PENALTIES,
    {"temperature": 3} | PENALTIES,
    {"temperature": 2, "regex": "[01]{40}", "ignore_eos": False},
]
TOP = {"top_logprobs_num": 2}


def ask(generate, number):
    return generate(TOP, **REQUESTS[number], sampling_seed=number, max_new_tokens=16)


@pytest.fixture(scope="module")
def without_drafts(checkpoint, tmp_path_factory):
    with serve(checkpoint, tmp_path_factory.mktemp("plain") / "log") as generate:
        return [ask(generate, number) for number in range(len(REQUESTS))]


def ngram(_):
    return [
        "--speculative-algorithm",
        "NGRAM",
        "--speculative-num-draft-tokens",
        "6",
        "--tp-size",
        "2",
    ]


def eagle(folder):
    """An untrained drafter, which agrees with the target only through their noise."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=1, max_position_embeddings=64, **sizes
    )
    weights = transformers.LlamaModel(config).state_dict()
    del weights["norm.weight"], weights["layers.0.input_layernorm.weight"]
    weights |= {f"fc.{name}": value for name, value in torch.nn.Linear(64, 32).state_dict().items()}
    save_file(weights, folder / "model.safetensors")
    config.architectures = ["LlamaForCausalLMEagle"]
    config.save_pretrained(folder)
    torch.save(torch.randperm(VOCABULARY)[:224].tolist(), folder / "tokens")
    return [
        *("--speculative-algorithm", "EAGLE", "--speculative-draft-model-path", str(folder)),
        *("--speculative-num-steps", "3", "--speculative-num-draft-tokens", "4"),
        *("--speculative-eagle-topk", "1", "--speculative-token-map", str(folder / "tokens")),
        "--speculative-use-rejection-sampling",
    ]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("drafts") / "log"


@pytest.fixture(scope="module", params=[ngram, eagle])
def generate(request, without_drafts, checkpoint, log):
    with serve(checkpoint, log, *EAGER, *request.param(log.parent)) as generate:
        yield generate


def logprobs(response):
    """Each token's, then those of the best two."""
    info = response["meta_info"]
    rows = zip(info["output_token_logprobs"], info["output_top_logprobs"], strict=True)
    return [entry[0] for drawn, top in rows for entry in (drawn, *top)]


def assert_same(actual, expected):
    assert actual["output_ids"] == expected["output_ids"]
    assert logprobs(actual) == pytest.approx(logprobs(expected), abs=1e-3)


def accepted_in_a_step(*responses):
    """The numbers of accepted drafts that occurred."""
    histograms = [response["meta_info"]["spec_correct_drafts_histogram"] for response in responses]
    return {count for steps in histograms for count, seen in enumerate(steps) if seen}


def test_the_table_has_the_drafts(generate, log):
    assert "  drafts     active    " in log.read_text()


def test_a_batch_gets_the_text_that_it_gets_without_drafts(generate, without_drafts):
    with ThreadPoolExecutor(len(REQUESTS)) as clients:
        responses = list(clients.map(lambda n: ask(generate, n), range(len(REQUESTS))))
    for actual, expected in zip(responses, without_drafts, strict=True):
        assert_same(actual, expected)
    assert {0, 1} <= accepted_in_a_step(*responses[1:4])
    assert {0, 1} <= accepted_in_a_step(*responses[4:6])  # with penalties


@pytest.mark.parametrize("number", [1, 4])
def test_so_does_a_request_on_its_own(generate, without_drafts, number):
    """Without filters in the batch, the logprobs come from the verifier's launch."""
    assert_same(ask(generate, number), without_drafts[number])


@pytest.mark.parametrize("generate", [eagle], indirect=True)
@pytest.mark.parametrize("seed", [None, 3])
def test_the_drafter_shares_the_noise(generate, seed):
    """At this temperature the noise decides. With its own, a draft would match once in 256."""
    response = generate(temperature=100, sampling_seed=seed, max_new_tokens=45)
    assert 3 in accepted_in_a_step(response)
