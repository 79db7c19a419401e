"""A small serving engine with a paged cache, on moegraph's graphs.

A batch holds whole prompts beside single new tokens, so it is two steps: `body` has a row for each
token, and `head` a row for each request. They share a pool. Run it: python paged_engine.py
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

import moegraph

VOCABULARY, WIDTH, EXPERTS, PICKS = 256, 32, 8, 2
PAGES, PAGE_SIZE = 32, 4
SPARE_SLOT = PAGES * PAGE_SIZE  # where padded rows write; no request reads it


@dataclass
class Request:
    tokens: list[int]
    new_tokens: int
    seed: int = 0
    temperature: float = 0.0
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # how many of its tokens have their keys and values in the cache

    def slots(self) -> list[int]:
        return [
            self.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
            for position in range(len(self.tokens))
        ]


class Model(nn.Module):
    """One layer of attention and experts, with random weights."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH**0.5)
        self.unembed = nn.Linear(WIDTH, VOCABULARY)

    def mix(self, x: Tensor) -> Tensor:
        gating, alignment = moegraph.route(
            self.router(x), PICKS, block_size=1, num_valid=moegraph.live_rows()
        )
        # With blocks of one, each slot has its own expert's matrix.
        matrices = self.experts[alignment.block_experts]
        y = torch.bmm(moegraph.dispatch(x, alignment).unsqueeze(1), matrices).squeeze(1)
        return moegraph.combine(y.tanh(), alignment, gating.weights)


class Engine:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.device = model.experts.device
        self.cache = torch.zeros(SPARE_SLOT + 1, 2, WIDTH, device=self.device)
        self.free_pages = list(range(PAGES))
        self.batch: list[Request] = []  # state of the moment: only the break may read it
        pool = moegraph.Pool()
        self.body = moegraph.graphed(
            self._body, buckets=(4, 16, 64), pad_values={"slots": SPARE_SLOT}, pool=pool
        )
        self.head = moegraph.graphed(self._head, buckets=(2, 4, 8), pool=pool)

    def generate(self, requests: list[Request]) -> None:
        """Appends each request's new tokens to it. A request waits until its pages are free."""
        waiting = list(requests)
        if any(self._pages_needed(request) > PAGES for request in waiting):
            raise ValueError(f"a request needs more than the cache's {SPARE_SLOT} tokens")
        while waiting or self.batch:
            while waiting and self._pages_needed(waiting[0]) <= len(self.free_pages):
                request = waiting.pop(0)
                request.pages = [self.free_pages.pop() for _ in range(self._pages_needed(request))]
                self.batch.append(request)
            self._advance()
            for request in self.batch:
                if request.new_tokens == 0:
                    self.free_pages += request.pages
            self.batch = [request for request in self.batch if request.new_tokens > 0]

    def _advance(self) -> None:
        """Draws one token for each request of the batch."""
        tokens, slots, last_rows = [], [], []
        for request in self.batch:
            tokens += request.tokens[request.cached :]
            slots += request.slots()[request.cached :]
            last_rows.append(len(tokens) - 1)
        hidden = self.body(self._tensor(tokens), self._tensor(slots))
        drawn = self.head(
            hidden[last_rows],
            self._tensor([request.seed for request in self.batch]),
            self._tensor([len(request.tokens) for request in self.batch]),
            self._tensor([request.temperature for request in self.batch]),
        )
        for request, token in zip(self.batch, drawn.tolist(), strict=True):
            request.cached = len(request.tokens)
            request.tokens.append(token)
            request.new_tokens -= 1

    def _body(self, tokens: Tensor, slots: Tensor) -> Tensor:
        x: Tensor = self.model.embed(tokens)
        qkv = self.model.qkv(x).unflatten(1, (3, WIDTH))
        self.cache[slots] = qkv[:, 1:]
        x = x + self._attend(qkv[:, 0])
        return x + self.model.mix(x)

    @moegraph.eager
    def _attend(self, queries: Tensor) -> Tensor:
        """A break, since the lengths differ from call to call. It returns the live rows only."""
        counts = [len(request.tokens) - request.cached for request in self.batch]
        attended = []
        by_request = torch.split(queries[: sum(counts)], counts)
        for request, rows in zip(self.batch, by_request, strict=True):
            keys, values = self.cache[request.slots()].unbind(1)
            visible = torch.ones(len(rows), len(keys), dtype=torch.bool, device=self.device)
            scores = (rows @ keys.T).masked_fill(~visible.tril(request.cached), -torch.inf)
            attended.append((scores / WIDTH**0.5).softmax(1) @ values)
        return torch.cat(attended)

    def _head(self, x: Tensor, seeds: Tensor, positions: Tensor, temperature: Tensor) -> Tensor:
        return moegraph.sample(
            self.model.unembed(x),
            seeds=seeds,
            positions=positions,
            temperature=temperature,
            top_p=0.9,
            num_valid=moegraph.live_rows(),
        ).tokens

    def _tensor(self, values: list[int] | list[float]) -> Tensor:
        return torch.tensor(values, device=self.device)

    @staticmethod
    def _pages_needed(request: Request) -> int:
        return -(-(len(request.tokens) + request.new_tokens) // PAGE_SIZE)


def main() -> None:
    torch.manual_seed(0)
    engine = Engine(Model().to("cuda" if torch.cuda.is_available() else "cpu"))
    requests = [
        Request(list(range(1, 3 + 2 * i)), new_tokens=6 + 3 * i, seed=i, temperature=0.7 * (i % 2))
        for i in range(8)
    ]
    engine.generate(requests)
    for request in requests:
        print(*request.tokens)
    for name, step in (("body", engine.body), ("head", engine.head)):
        stats = step.stats()
        print(f"{name}: {stats['captures']} captures, {stats['replays']} replays")


if __name__ == "__main__":
    main()
