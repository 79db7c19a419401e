"""The flag on a whole server."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import tiny_checkpoint
from moegraph.tools import cli
from servers import ARGUMENTS, PROMPT, serve


def test_the_compare_command(checkpoint, capsys):
    sizes = ["--requests", "4", "--new-tokens", "3"]
    assert cli.main(["compare", "sglang", checkpoint, *sizes, "--server-args", *ARGUMENTS]) == 0
    output = capsys.readouterr().out
    assert "  gate       active    2 of 2 layers" in output
    assert "Greedy tokens agree for 4 of 4 prompts" in output


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log"


@pytest.fixture(scope="module")
def generate(checkpoint, log):
    """Asks a server with the flag and two tensor-parallel ranks."""
    # With the overlap, SGLang's penalties lag a token behind.
    with serve(checkpoint, log, "--tp-size", "2", "--disable-overlap-schedule") as generate:
        yield generate


@pytest.fixture(scope="module")
def logits_before(checkpoint):
    """transformers' logits ahead of each of these new tokens."""
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    return lambda tokens: model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]


def test_the_flag_arrives_in_each_worker(generate, log):
    text = log.read_text()
    for line in (
        "  gate       active    2 of 2 layers (padded rows follow row 0)",
        "  sampler    active    launched directly",
        "  graphs     inactive  SGLang captures no CUDA graphs",
    ):
        assert text.count(line) == 2
    assert sorted(re.findall(r"TP(\d) PID\d+\] moegraph in SGLang", text)) == ["0", "1"]


def test_greedy_tokens_equal_transformers(generate, logits_before):
    tokens = generate(temperature=0)["output_ids"]
    assert len(tokens) == 12 and tokens == logits_before(tokens).argmax(-1).tolist()


def test_ranks_draw_the_same_tokens(generate, logits_before):
    """A rank that went on from another token would spoil every later logprob."""
    requests = [{"temperature": 1.5}, {"temperature": 0.8, "top_k": 20, "top_p": 0.9}] * 3
    with ThreadPoolExecutor(len(requests)) as clients:
        responses = list(clients.map(lambda request: generate(**request), requests))
    assert len({tuple(response["output_ids"]) for response in responses}) == len(requests)
    for request, response in zip(requests, responses, strict=True):
        tokens = response["output_ids"]
        logprobs = (logits_before(tokens) / request["temperature"]).log_softmax(-1)
        expected = logprobs[range(len(tokens)), tokens]
        reported = [entry[0] for entry in response["meta_info"]["output_token_logprobs"]]
        assert reported == pytest.approx(expected.tolist(), abs=1e-3)
        assert ((logprobs > expected[:, None]).sum(-1) < request.get("top_k", 256)).all()


def test_a_penalty_and_a_bias_are_applied(generate, logits_before):
    favourite = 42
    response = generate(temperature=0, frequency_penalty=2, logit_bias={favourite: 12})
    tokens = response["output_ids"]
    seen = torch.nn.functional.one_hot(torch.tensor(tokens), tiny_checkpoint.VOCABULARY)
    logits = logits_before(tokens) - 2 * (seen.cumsum(0) - seen)
    logits[:, favourite] += 12
    assert tokens == logits.argmax(-1).tolist()
    assert 1 < tokens.count(favourite) < len(tokens)


def test_a_grammar_is_obeyed(generate):
    response = generate(temperature=1, regex="[0-9]{40}", max_new_tokens=8, ignore_eos=False)
    assert re.fullmatch("[0-9]{8}", response["text"])


def test_a_sampling_mask_needs_no_top_k(generate, logits_before):
    """Seeded, since some texts have logits so close that SGLang's rounding swaps them."""
    response = generate({"return_sampling_mask": True}, temperature=1.5, top_p=0.8, sampling_seed=0)
    probs, ids = (logits_before(response["output_ids"]) / 1.5).softmax(-1).sort(descending=True)
    expected = [
        row[kept].tolist() for row, kept in zip(ids, probs.cumsum(-1) - probs < 0.8, strict=True)
    ]
    assert response["meta_info"]["output_token_sampling_mask"] == expected
