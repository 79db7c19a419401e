"""A model's step as two graphed functions: the body over tokens, the head over requests."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

import moegraph
from moegraph.engines.transformers.attention import Context, make_context
from moegraph.engines.transformers.families import Family
from moegraph.engines.transformers.shadow import shadow_layer
from moegraph.engines.transformers.swap import Swap

GRAPH_COUNTERS = ("captures", "replays", "eager_runs", "padded_rows")


class Runner:
    """Valid while the model's `fingerprint` stays the same. Runs one step at a time."""

    def __init__(self, model: Any, family: Family, buckets: Sequence[int]) -> None:
        self._model = model
        self._family = family
        self._layers = [
            shadow_layer(layer, family, self._current_context)
            for layer in model.model.layers[: model.config.num_hidden_layers]
        ]
        for layer in self._layers:
            Swap(getattr(layer, family.moe_name))
        # A break's arguments are frozen at capture, so the state of the moment waits here.
        self._context: Context | None = None
        self._process: Callable[[Tensor], Tensor] | None = None
        self._process_in_break = moegraph.eager(self._process_logits)

        pool = moegraph.Pool()
        self._body = moegraph.graphed(self._run_body, buckets=buckets, pool=pool, borrow=True)
        self._head = moegraph.graphed(self._run_head, buckets=buckets, pool=pool)

    def step(
        self,
        tokens: Tensor,
        position_ids: Tensor,
        padding_mask: Tensor,
        cache: Cache,
        settings: dict[str, Tensor],
        process: Callable[[Tensor], Tensor] | None,
    ) -> moegraph.Samples:
        """Feeds `tokens` [batch, length] to the model, and draws each request's next token.

        `settings` are the sampler's keywords; `process`, if given, rewrites the logits before it.
        """
        self._context = make_context(self._model, self._family, cache, position_ids, padding_mask)
        self._process = process
        try:
            hidden = self._body(tokens.flatten(), position_ids.flatten())
            last = torch.unflatten(hidden, 0, tokens.shape)[:, -1]
            return self._head(last, settings, process is not None)
        finally:
            self._context = self._process = None

    def counters(self) -> Counter[str]:
        body, head = self._body.stats(), self._head.stats()
        return Counter({name: body[name] + head[name] for name in GRAPH_COUNTERS})

    def free_graphs(self) -> None:
        self._body.reset()
        self._head.reset()

    def _run_body(self, tokens: Tensor, position_ids: Tensor) -> Tensor:
        decoder = self._model.model
        hidden: Tensor = decoder.embed_tokens(tokens.unsqueeze(0))
        if self._family.scales_ends:
            hidden = hidden * decoder.embedding_multiplier
        rotation = decoder.rotary_emb(hidden, position_ids.unsqueeze(0))
        for layer in self._layers:
            hidden = layer(hidden, position_embeddings=rotation)
        return hidden[0]

    def _run_head(
        self, hidden: Tensor, settings: dict[str, Any], has_processors: bool
    ) -> moegraph.Samples:
        logits = self._model.lm_head(self._model.model.norm(hidden))
        if self._family.scales_ends:
            logits = logits / self._model.config.logits_scaling
        if has_processors:
            logits = self._process_in_break(logits)
        return moegraph.sample(logits, logprobs=None, num_valid=moegraph.live_rows(), **settings)

    def _current_context(self) -> Context:
        assert self._context is not None
        return self._context

    def _process_logits(self, logits: Tensor) -> Tensor:
        assert self._process is not None
        # A copy, because a processor may keep its argument, and this one belongs to the graph.
        return self._process(logits[: moegraph.live_count()].to(torch.float32, copy=True))
