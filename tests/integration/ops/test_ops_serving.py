"""What a serving step needs around the draw: penalties, a token mask and log-probabilities."""

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

import moegraph

ROWS, VOCABULARY = 4, 100


def remembered(prompt, output):
    history = moegraph.History.zeros(ROWS, VOCABULARY, prompt.device)
    for tokens in (prompt, output):
        owners = torch.arange(ROWS, device=tokens.device).repeat_interleave(tokens.shape[1])
        moegraph.remember(history, tokens.flatten(), requests=owners, prompt=tokens is prompt)
    return history


@pytest.fixture
def logits(device):
    return torch.randn(ROWS, VOCABULARY, device=device) * 3


@pytest.fixture
def past(device):
    return torch.randint(VOCABULARY, (2, ROWS, 40), device=device).unbind()


def test_repetition_penalty_agrees_with_transformers(logits, past):
    expected = RepetitionPenaltyLogitsProcessor(1.3)(torch.cat(past, 1), logits.clone())
    ours = moegraph.filter_logits(logits, history=remembered(*past), repetition_penalty=1.3)
    torch.testing.assert_close(ours, expected)


def test_frequency_and_presence_count_the_output_alone(logits, past):
    counts = torch.nn.functional.one_hot(past[1], VOCABULARY).sum(1)
    frequency = torch.tensor([0.0, 0.5, -1.0, 2.0], device=logits.device)
    ours = moegraph.filter_logits(
        logits, history=remembered(*past), frequency_penalty=frequency, presence_penalty=0.25
    )
    torch.testing.assert_close(ours, logits - frequency[:, None] * counts - 0.25 * (counts > 0))


def test_bit_i_of_word_w_allows_token_32w_plus_i(logits):
    words = [[1, 0, 0, 0], [-(2**31), 0, 0, 0], [0, 0, 0, 8 + 16], [0, 0, 0, 0]]
    allowed = torch.tensor(words, dtype=torch.int32, device=logits.device)
    tokens, status = moegraph.sample(logits, allowed=allowed)
    assert tokens.tolist() == [0, 31, 99, 0]
    assert status.tolist() == [0, 0, 0, moegraph.Status.EMPTY]


@pytest.mark.parametrize("kind", ["raw", "processed"])
def test_logprobs(logits, past, kind):
    settings = {
        "temperature": 0.7,
        "top_p": 0.8,
        "history": remembered(*past),
        "presence_penalty": 1,
    }
    tokens, _, logprobs = moegraph.sample(logits, logprobs=kind, **settings)
    scores = logits if kind == "raw" else moegraph.filter_logits(logits, **settings) / 0.7
    torch.testing.assert_close(logprobs, scores.log_softmax(-1).gather(1, tokens[:, None])[:, 0])


def test_a_replayed_step_keeps_its_history_and_padding_adds_nothing(device):
    history = moegraph.History.zeros(ROWS, VOCABULARY, device)

    @moegraph.graphed(buckets=(4,))
    def step(logits, requests):
        rows = {"requests": requests, "num_valid": moegraph.live_rows()}
        drawn = moegraph.sample(
            logits, temperature=0, history=history, presence_penalty=1e3, **rows
        )
        moegraph.remember(history, drawn.tokens, **rows)
        return drawn.tokens

    logits = torch.arange(VOCABULARY, device=device).float().repeat(2, 1)
    requests = torch.tensor([3, 1], device=device)
    assert [step(logits, requests).tolist() for _ in range(3)] == [[99, 99], [98, 98], [97, 97]]
    history.forget(1)
    assert step(logits, requests).tolist() == [96, 99]
    assert history.counts.sum(1).tolist() == [0, 1, 0, 4]
    assert step.stats()["replays"] == 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"repetition_penalty": 1.2},
            ValueError,
            "repetition_penalty is set, but there is no history",
        ),
        ({"history": (1, 2)}, TypeError, "history is .* expected a moegraph.History"),
        ({"logprobs": "all"}, ValueError, "logprobs is 'all'"),
        ({"logprobs": True}, TypeError, "logprobs is True"),
    ],
)
def test_refusals(logits, options, error, message):
    with pytest.raises(error, match=message):
        moegraph.sample(logits, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_penalised_logit_stays_finite_in_its_dtype(dtype, device):
    limit = torch.finfo(dtype).max
    history = moegraph.History.zeros(1, 1, device)
    moegraph.remember(history, torch.tensor([0], device=device))
    logits = torch.tensor([[-limit]], dtype=dtype, device=device)
    assert moegraph.filter_logits(logits, history=history, repetition_penalty=2).item() == -limit
