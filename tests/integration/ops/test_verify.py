"""Whatever the drafter, decoding with `verify` gives the tokens of decoding with `sample`."""

import random
from itertools import compress

import pytest
import torch

import moegraph
from moegraph import Status

REQUESTS, VOCABULARY, LENGTH = 3, 50, 24
WILD = [-1, -2, VOCABULARY, 2**32, 2**63 - 1, -(2**63)]
SETTINGS = [
    {"temperature": 0.0},
    {},
    {"temperature": 0.7, "top_k": 8, "top_p": 0.9},
    {"top_p": 0.6, "min_p": 0.05, "frequency_penalty": 0.8, "presence_penalty": 0.5},
    {"temperature": 0.0, "repetition_penalty": 1.7},
]


class Decoder:
    """A model whose logits follow from the last two tokens, and the requests that it serves."""

    def __init__(self, settings, device):
        generator = torch.Generator().manual_seed(0)
        self.table = torch.randn(VOCABULARY, VOCABULARY, VOCABULARY, generator=generator) * 2
        self.table[:, ::3, 4] = torch.nan
        self.settings, self.device = settings, device
        self.texts = [[1, request] for request in range(REQUESTS)]
        self.history = moegraph.History.zeros(REQUESTS, VOCABULARY, device)

    def draw(self, operation, owners, contexts, *drafts_and_parents):
        """Returns the rows' result."""
        before, last = torch.tensor([[t % VOCABULARY for t in c[-2:]] for c in contexts]).T
        requests = self.tensor(owners)
        return operation(
            self.table[before, last].to(self.device),
            *map(self.tensor, drafts_and_parents),
            seeds=requests + 100,
            positions=self.tensor([len(context) for context in contexts]),
            history=self.history,
            requests=requests,
            allowed=(~(1 << requests)).int()[:, None].expand(-1, 2),
            logit_bias=(requests[:, None] + 10, requests[:, None] * 1.5),
            logprobs="processed",
            **self.settings,
        )

    def extend(self, owners, tokens):
        moegraph.remember(self.history, self.tensor(tokens), requests=self.tensor(owners))
        for owner, token in zip(owners, tokens, strict=True):
            self.texts[owner].append(token)

    def tensor(self, values):
        return torch.tensor(values, device=self.device)


def propose(texts, truth, rng):
    """Interleaved trees, in which right drafts stand among wrong, repeated and wild ones."""
    rows = [(owner, text, rng.choice(WILD), -1) for owner, text in enumerate(texts)]
    for _ in range(rng.randrange(24)):
        parent = rng.randrange(len(rows))
        owner, context = rows[parent][:2]
        right = truth[owner][min(len(context), len(truth[owner]) - 1)]
        draft = rng.choice([right] * 4 + [rng.randrange(VOCABULARY), rng.choice(WILD)])
        if rng.random() < 0.1:
            parent = rng.choice([len(rows), len(rows) + 1, *WILD[1:2], *WILD[3:]])
        rows.append((owner, [*context, draft], draft, parent))
    return zip(*rows, strict=True)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_any_drafts_give_the_text_of_plain_decoding(settings, device):
    plain, everyone = Decoder(settings, device), range(REQUESTS)
    logprobs = []
    for _ in range(LENGTH):
        drawn = plain.draw(moegraph.sample, everyone, plain.texts)
        plain.extend(everyone, drawn.tokens.tolist())
        logprobs.append(drawn.logprobs.tolist())

    decoder, rng, steps = Decoder(settings, device), random.Random(str(settings)), 0
    while min(map(len, decoder.texts)) < 2 + LENGTH:
        owners, contexts, drafts, parents = propose(decoder.texts, plain.texts, rng)
        result = decoder.draw(moegraph.verify, owners, contexts, drafts, parents)
        accepted = result.accepted.tolist()
        for row in compress(range(len(owners)), accepted):
            if (place := len(contexts[row]) - 2) < LENGTH:
                assert result.logprobs[row] == logprobs[place][owners[row]]
        decoder.extend(list(compress(owners, accepted)), result.tokens[result.accepted].tolist())
        steps += 1
    assert [text[: 2 + LENGTH] for text in decoder.texts] == plain.texts
    assert steps < LENGTH * 0.8


def test_a_step_verifies_any_number_of_rows_on_one_graph(device):
    def verify(logits, drafts, parents):
        return moegraph.verify(logits, drafts, parents, temperature=0, kept=True)

    step = moegraph.graphed(verify, buckets=(8,))
    for rows in (8, 3, 5, 1):
        logits = torch.randn(rows, 40, device=device)
        drafts = logits.argmax(1).roll(1)
        drafts[3:4] = -1
        arguments = logits, drafts, torch.arange(rows, device=device) - 1
        result = step(*arguments)
        assert result.accepted.tolist() == [row < 3 for row in range(rows)]
        assert result.kept.equal(verify(*arguments).kept)
    assert (step.stats()["captures"], step.stats()["replays"]) == (1, 3)


def test_a_row_of_nans_ends_its_request_and_no_other(device):
    logits = torch.tensor([[0, 1], [torch.nan] * 2, [0, 1], [1, 0], [0, 1]], device=device)
    drafts, parents = torch.tensor([[0, 1, 0, 0, 0], [-1, 0, 1, -1, 3]], device=device).int()
    tokens, status, accepted = moegraph.verify(logits, drafts, parents, temperature=0)
    assert tokens.tolist() == [1, 0, 1, 0, 1]
    assert status.tolist() == [0, Status.EMPTY, 0, 0, 0]
    assert accepted.tolist() == [True, True, False, True, True]
