"""What a serving step needs around the draw: penalties, biases, masks and log-probabilities."""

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


@pytest.mark.parametrize("kind", ["raw", "processed"])
def test_top_logprobs(logits, kind):
    scores = logits if kind == "raw" else moegraph.filter_logits(logits, top_k=3) / 0.5
    logprobs, ids = scores.log_softmax(-1).topk(5)
    drawn = moegraph.sample(logits, temperature=0.5, top_k=3, logprobs=kind, top_logprobs=5)
    torch.testing.assert_close(drawn.top_logprobs, logprobs)
    assert drawn.top_ids.equal(ids * logprobs.isfinite())
    assert drawn.kept is None


def test_a_bias_comes_before_the_penalties(logits, past):
    ids = torch.tensor([[7, -1, 7, VOCABULARY, 9]], device=logits.device).expand(ROWS, -1)
    values = torch.tensor([[2, 5, -30, 5, -torch.inf]], device=logits.device).expand(ROWS, -1)
    penalty = {"history": remembered(ids, past[1]), "repetition_penalty": 2.0}
    biased = logits.clone()
    biased[:, 7] = biased[:, 7] + 2 - 30
    biased[:, 9] = -torch.inf
    ours = moegraph.filter_logits(logits, logit_bias=(ids, values), **penalty)
    assert ours.equal(moegraph.filter_logits(biased, **penalty))


def test_kept_serves_as_a_mask_that_gives_the_same_distribution(logits):
    filters = {"top_p": 0.9, "min_p": 0.01, "vocab_size": 90}
    drawn = moegraph.sample(logits, logprobs="processed", kept=True, **filters)
    masked = moegraph.filter_logits(logits, allowed=drawn.kept, vocab_size=90)
    assert masked.equal(moegraph.filter_logits(logits, **filters))
    trained_on = masked.log_softmax(-1).gather(1, drawn.tokens[:, None])[:, 0]
    torch.testing.assert_close(drawn.logprobs, trained_on)


@pytest.mark.parametrize("observed", [False, True])
def test_out_must_fit_what_is_asked(logits, observed, monkeypatch):
    monkeypatch.setattr(moegraph.ops.operation, "is_observed", lambda: observed)
    first = moegraph.sample(logits, logprobs="raw", top_logprobs=3, kept=True)
    again = moegraph.sample(-logits, logprobs="raw", top_logprobs=3, kept=True, out=first)
    assert all(a is b for a, b in zip(first, again, strict=True))
    assert first.top_ids[:, 0].equal(logits.argmin(1))
    with pytest.raises(ValueError, match="top_ids has 3 columns; expected top_logprobs=2"):
        moegraph.sample(logits, logprobs="raw", top_logprobs=2, kept=True, out=first)
    with pytest.raises(ValueError, match="kept is given, but not asked for"):
        moegraph.sample(logits, logprobs="raw", top_logprobs=3, out=first)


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
        ({"top_logprobs": 3}, ValueError, "top_logprobs is set, but logprobs is not"),
        ({"top_logprobs": 33, "logprobs": "raw"}, ValueError, "is 33; expected 0 to 32"),
        ({"top_logprobs": -1, "logprobs": "raw"}, ValueError, "is -1; expected 0 to 32"),
        ({"kept": 1}, TypeError, "kept is 1 .* expected True or False"),
        ({"logit_bias": {5: 1.0}}, TypeError, "logit_bias is .* expected a pair"),
        ({"logit_bias": ([5], [1.0])}, TypeError, "logit_bias.ids is .* expected a tensor"),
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
