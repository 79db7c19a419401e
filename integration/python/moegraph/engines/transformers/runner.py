"""A model's steps as graphed functions."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

import moegraph
from moegraph.engines.transformers.families import Family
from moegraph.engines.transformers.network import Network
from moegraph.engines.transformers.preallocated import Slab, Slabs

GRAPH_COUNTERS = ("captures", "replays", "eager_runs", "padded_rows")
_MAX_GRAPHS = 256  # of decoding: one for each bucket and span, with and without processors

Process = Callable[[Tensor], Tensor]


class Runner:
    """Valid while the model's `fingerprint` stays the same. Runs one step at a time."""

    def __init__(self, model: Any, family: Family, buckets: Sequence[int]) -> None:
        self.network = Network(model, family)
        self.slabs = Slabs(buckets)
        self._process: Process | None = None
        self._process_in_break = moegraph.eager(self._process_logits)

        pool = moegraph.Pool()
        self._body = moegraph.graphed(self.network.hidden, buckets, pool=pool, borrow=True)
        self._head = moegraph.graphed(self._run_head, buckets, pool=pool)
        self._decode = moegraph.graphed(self._run_both, buckets, pool=pool, max_graphs=_MAX_GRAPHS)

    def step(
        self,
        tokens: Tensor,
        position_ids: Tensor,
        past: Slab | tuple[Tensor, Cache],
        settings: dict[str, Tensor],
        process: Process | None,
    ) -> moegraph.Samples:
        """Feeds `tokens` [batch, length] to the model, and draws each request's next token.

        `past` is a loaded slab, or the attention mask and the cache. `settings` are the sampler's
        keywords; `process`, if given, rewrites the logits before it.
        """
        slab = past if isinstance(past, Slab) else None
        rows = tokens.flatten(), position_ids.flatten(-2).movedim(-1, 0)
        self._process = process
        try:
            if not isinstance(past, Slab):
                self.network.context.begin(tokens, position_ids, *past)
            if tokens.shape[1] == 1:
                return self._decode(*rows, slab, process is not None, **settings)
            last = torch.unflatten(self._body(*rows), 0, tokens.shape)[:, -1]
            return self._head(last, process is not None, **settings)
        finally:
            self._process = None
            self.network.context.clear()

    def counters(self) -> Counter[str]:
        stats = [step.stats() for step in (self._body, self._head, self._decode)]
        return Counter({name: sum(each[name] for each in stats) for name in GRAPH_COUNTERS})

    def free_graphs(self) -> None:
        for step in (self._body, self._head, self._decode):
            step.reset()
        self.slabs.free()

    def _run_both(
        self,
        tokens: Tensor,
        position_ids: Tensor,
        slab: Slab | None,
        processes: bool,
        **settings: Any,
    ) -> moegraph.Samples:
        hidden = self.network.hidden(tokens, position_ids, slab)
        return self._run_head(hidden, processes, **settings)

    def _run_head(self, hidden: Tensor, processes: bool, **settings: Any) -> moegraph.Samples:
        logits = self.network.logits(hidden)
        if processes:
            logits = self._process_in_break(logits)
        return moegraph.sample(logits, logprobs=None, num_valid=moegraph.live_rows(), **settings)

    def _process_logits(self, logits: Tensor) -> Tensor:
        assert self._process is not None
        # A copy, because a processor may keep its argument, and this one belongs to the graph.
        return self._process(logits[: moegraph.live_count()].to(torch.float32, copy=True))
