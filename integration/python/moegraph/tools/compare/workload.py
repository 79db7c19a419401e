"""What both servers are asked."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import cycle, islice
from statistics import median

from moegraph.tools.compare.engines import Request
from moegraph.tools.compare.server import Server

_PROMPTS = (
    "The sky is blue because",
    "A short history of the bicycle:",
    "def is_prime(n):",
    "To bake bread, first",
)
_ROUNDS = 3


@dataclass(frozen=True)
class Measurement:
    greedy_tokens: list[list[int]]
    tokens_per_second: dict[str, float]


def greedy_tokens(server: Server, new_tokens: int) -> list[list[int]]:
    """One prompt at a time: the batch that a request lands in can change its rounding."""
    return [server.generate(Request(prompt, new_tokens)) for prompt in _PROMPTS]


def measure(server: Server, requests: int, new_tokens: int) -> Measurement:
    tokens = greedy_tokens(server, new_tokens)
    greedy = [Request(prompt, new_tokens) for prompt in islice(cycle(_PROMPTS), requests)]
    sampled = [replace(request, temperature=0.8, top_k=50, top_p=0.9) for request in greedy]
    mixed = [
        (sampled[n], replace(sampled[n], seed=n), greedy[n], replace(sampled[n], top_k=-1))[n % 4]
        for n in range(requests)
    ]
    batches = {"greedy": greedy, "top-k and top-p": sampled, "mixed and seeded": mixed}
    # The median leaves out a first round that still had kernels to compile.
    rates = {
        name: median(_rate(server, batch) for _ in range(_ROUNDS))
        for name, batch in batches.items()
    }
    return Measurement(tokens, rates)


def _rate(server: Server, batch: list[Request]) -> float:
    with ThreadPoolExecutor(len(batch)) as clients:
        start = time.perf_counter()
        tokens = sum(map(len, clients.map(server.generate, batch)))
        return tokens / (time.perf_counter() - start)
