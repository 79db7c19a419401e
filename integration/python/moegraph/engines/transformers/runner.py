"""A model's steps as graphed functions."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

import moegraph
from moegraph.engines.monitor import Monitor
from moegraph.engines.transformers.attention.static import StaticKVCache, StaticKVCaches
from moegraph.engines.transformers.models.registry import Family
from moegraph.engines.transformers.moe.recording import Recording, compact
from moegraph.engines.transformers.moe.routing_hooks import counted
from moegraph.engines.transformers.network import Network
from moegraph.engines.transformers.sampling import sampler_part

GRAPH_COUNTERS = ("captures", "replays", "eager_runs", "padded_rows")
_MAX_GRAPHS = 256  # of decoding: one for each bucket and span, and for each of three endings
_logger = logging.getLogger("moegraph")

Process = Callable[[Tensor], Tensor]


class Runner:
    """Valid while the model stays as it was copied. Runs one step at a time."""

    def __init__(self, model: Any, family: Family, buckets: Sequence[int]) -> None:
        self.network = Network(model, family)
        self.sampler_part = sampler_part(model)
        self.slabs = StaticKVCaches(buckets)
        layers = self.network.patch.layers
        self.monitor = Monitor(layers, model.device, _logger, seconds_between_warnings=0)
        self._buckets = buckets
        self._process: Process | None = None
        self._process_in_break = moegraph.eager(self._process_logits)

        # The steps tell their padded rows by `live`, and so are in charge of them.
        options: dict[str, Any] = {"pool": moegraph.Pool(), "pad_values": {"live": False}}
        self._body = moegraph.graphed(self._run_body, buckets, borrow=True, **options)
        self._head = moegraph.graphed(self._run_head, buckets, **options)
        self._decode = moegraph.graphed(self._run_both, buckets, max_graphs=_MAX_GRAPHS, **options)

    def step(
        self,
        tokens: Tensor,
        position_ids: Tensor,
        live: Tensor,
        past: StaticKVCache | tuple[Tensor | None, Cache],
        settings: dict[str, Tensor],
        process: Process | None,
        recording: Recording | None,
    ) -> Tensor:
        """Feeds `tokens` [batch, length] to the model, and draws each request's next token.

        `live` is false for the tokens that are padding, or of a request that has finished.
        `past` is a loaded slab, or the attention mask and the cache. `settings` are the sampler's
        keywords; `process`, if given, rewrites the logits before it. Without `settings`, nothing
        is drawn, and the result is the logits.
        """
        slab = past if isinstance(past, StaticKVCache) else None
        rows = tokens.flatten(), position_ids.flatten(-2).movedim(-1, 0), live.flatten()
        records, processes = recording is not None, process is not None
        self._process, self.network.context.shape = process, tokens.shape
        try:
            if not isinstance(past, StaticKVCache):
                self.network.context.begin(tokens, position_ids, *past)
            if tokens.shape[1] == 1:
                result, ids = self._decode(*rows, slab, records, processes, **settings)
            else:
                hidden, ids = self._body(*rows, None, records)
                ids = None if ids is None else ids.clone()  # The head may reuse their memory.
                last = torch.unflatten(hidden, 0, tokens.shape)[:, -1]
                result = self._head(last, None, processes, **settings)
            if recording is not None and ids is not None:
                recording.add(ids, live)
            return result
        finally:
            self._process = None
            self.network.context.clear()

    def count_samples(self, status: Tensor, live: Tensor | None) -> None:
        if live is not None:
            status = status.masked_fill(~live, moegraph.Status.PADDED.value)
        self.monitor.count_samples(status)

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
        live: Tensor,
        slab: StaticKVCache | None,
        records: bool,
        processes: bool,
        **settings: Any,
    ) -> tuple[Tensor, Tensor | None]:
        hidden, ids = self._run_body(tokens, position_ids, live, slab, records)
        return self._run_head(hidden, live, processes, **settings), ids

    def _run_body(
        self,
        tokens: Tensor,
        position_ids: Tensor,
        live: Tensor,
        slab: StaticKVCache | None,
        records: bool,
    ) -> tuple[Tensor, Tensor | None]:
        with counted(self.monitor, live, len(live) in self._buckets) as choices:
            hidden = self.network.hidden(tokens, position_ids, slab)
        return hidden, compact(choices) if records else None

    def _run_head(
        self, hidden: Tensor, live: Tensor | None, processes: bool, **settings: Any
    ) -> Tensor:
        logits = self.network.logits(hidden)
        if not settings:
            return logits
        if processes:
            logits = self._process_in_break(logits)
        samples = moegraph.sample(logits, logprobs=None, num_valid=moegraph.live_rows(), **settings)
        self.count_samples(samples.status, live)
        return samples.tokens

    def _process_logits(self, logits: Tensor) -> Tensor:
        assert self._process is not None
        # A copy, because a processor may keep its argument, and this one belongs to the graph.
        return self._process(logits[: moegraph.live_count()].to(torch.float32, copy=True))
