import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import moegraph

EXAMPLES = Path(__file__).parents[2] / "integration" / "examples"


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / "paged_engine.py")))


def continuation(model, request, width):
    """The request's tokens from the plain model: alone, with no cache, padding or graph."""
    tokens = list(request.tokens)
    for _ in range(request.new_tokens):
        x = model.embed(torch.tensor(tokens, device=model.experts.device))
        query, key, value = model.qkv(x).split(width, dim=1)
        x = x + torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        weights, ids = model.router(x[-1]).topk(2)
        mixed = weights.softmax(0) @ (x[-1] @ model.experts[ids]).tanh()
        drawn = moegraph.sample(
            model.unembed(x[-1:] + mixed),
            seeds=request.seed,
            positions=len(tokens),
            temperature=request.temperature,
            top_p=0.9,
        )
        tokens.append(drawn.tokens.item())
    return tokens


@torch.no_grad()
def test_the_paged_engine_serves_each_request_as_if_alone(example, device):
    model = example.Model().to(device)
    # Together they need more pages than there are, so some wait for pages that others have used.
    requests = [
        example.Request(torch.randint(256, (1 + 5 * i % 13,)).tolist(), 4 + 2 * i, i, 0.8 * (i % 2))
        for i in range(10)
    ]
    expected = [continuation(model, request, example.WIDTH) for request in requests]

    engine = example.Engine(model)
    engine.generate(requests)

    assert [request.tokens for request in requests] == expected
    assert sorted(engine.free_pages) == list(range(example.PAGES))
    for step in engine.body, engine.head:
        stats = step.stats()
        assert stats["replays"] > stats["captures"] > 1
        assert stats["padded_rows"] > 0
        assert stats["eager_runs"] == 0


def test_the_paged_engine_runs_as_a_script(example, capsys):
    example.main()
    *answers, body, head = capsys.readouterr().out.splitlines()
    assert [len(answer.split()) for answer in answers] == [8 + 5 * i for i in range(8)]
    assert body.startswith("body: 3 captures")
    assert head.startswith("head: 3 captures")
