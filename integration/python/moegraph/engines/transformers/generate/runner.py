"""Turns a batch of `generate`, [batch, length], into calls of the runner's graphs."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from moegraph.engines.monitor import Monitor
from moegraph.engines.transformers.attention.static import StaticKVCache, StaticKVCaches
from moegraph.engines.transformers.moe.patch import Patch
from moegraph.engines.transformers.moe.recording import Recording
from moegraph.engines.transformers.network import Network
from moegraph.engines.transformers.runner import Runner
from moegraph.engines.transformers.sampling import Sampler, sampler_part


class GenerateRunner(Runner):
    """The runner of one model, with the static KV caches that its calls of `generate` share."""

    packs_tokens = False

    def __init__(self, model: PreTrainedModel, buckets: Sequence[int]) -> None:
        patch, logger = Patch(model), logging.getLogger("moegraph")
        monitor = Monitor(patch.layers, model.device, logger, seconds_between_warnings=0)
        super().__init__(Network(model, patch), monitor, Sampler(), buckets, buckets)
        self.sampler_part = sampler_part(model)
        self.static_caches = StaticKVCaches(buckets)

    def step(
        self,
        tokens: Tensor,
        position_ids: Tensor,
        live: Tensor,
        past: StaticKVCache | tuple[Tensor | None, Cache],
        settings: dict[str, Tensor],
        process: Callable[[Tensor], Tensor] | None,
        recording: Recording | None,
    ) -> Tensor:
        """Feeds `tokens` to the model, and gives each request's next token, or else its logits.

        `past` is a loaded static cache, or the attention mask and transformers' cache. `process`,
        if given, rewrites the logits before the sampler, whose keywords are `settings`.
        """
        dynamic = self.network.dynamic
        kv = past if isinstance(past, StaticKVCache) else dynamic
        rows = tokens.flatten(), position_ids.flatten(-2).movedim(-1, 0), live.flatten()
        records, processes = recording is not None, process is not None
        self.sampler.process, dynamic.shape = process, tokens.shape
        try:
            if not isinstance(past, StaticKVCache):
                dynamic.prepare(tokens, position_ids, *past)
            if tokens.shape[1] == 1:
                result, ids = self.decode(*rows, kv, records, processes, **settings)
            else:
                hidden, ids = self.body(*rows, kv, records)
                ids = None if ids is None else ids.clone()  # The head may reuse their memory.
                last = torch.unflatten(hidden, 0, tokens.shape)[:, -1]
                result = self.counted_tokens(self.head(last, processes, **settings), None)
            if recording is not None and ids is not None:
                recording.add(ids, live)
            return result
        finally:
            self.sampler.process = None
            dynamic.clear()

    def free_graphs(self) -> None:
        super().free_graphs()
        self.static_caches.free()
