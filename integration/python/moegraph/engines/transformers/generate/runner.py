"""Turns a batch of `generate`, [batch, length], into calls of the runner's graphs."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from moegraph.engines.monitor import Monitor
from moegraph.engines.transformers.attention.static import StaticAttention, StaticKVCaches
from moegraph.engines.transformers.lora import Scratch
from moegraph.engines.transformers.moe.patch import Patch
from moegraph.engines.transformers.moe.recording import Recording
from moegraph.engines.transformers.network import Network
from moegraph.engines.transformers.placement import Placement
from moegraph.engines.transformers.runner import Runner
from moegraph.engines.transformers.sampling import Sampler, sampler_part
from moegraph.results import Verified


class GenerateRunner(Runner):
    """The runner of one model, with the static KV caches that its calls of `generate` share."""

    packs_tokens = False

    def __init__(
        self,
        model: PreTrainedModel,
        buckets: Sequence[int],
        placement: Placement,
        sibling: "GenerateRunner | None",
    ) -> None:
        """A `sibling` serves another placement of the same model, and shares its memory."""
        patch, logger = Patch(model, whole=placement.whole), logging.getLogger("moegraph")
        if sibling and sibling.monitor.layers == patch.layers:
            monitor = sibling.monitor
        else:
            monitor = Monitor(patch.layers, model.device, logger, seconds_between_warnings=0)
        self._scratch: Scratch = sibling._scratch if sibling else {}
        self.static_caches: StaticKVCaches = (
            sibling.static_caches if sibling else StaticKVCaches(buckets)
        )
        network = Network(model, patch, placement=placement, scratch=self._scratch)
        pool = sibling.pool if sibling else None
        super().__init__(network, monitor, Sampler(), buckets, buckets, pool)
        self.sampler_part = sampler_part(model)

    def step(
        self,
        tokens: Tensor,
        position_ids: Tensor,
        live: Tensor,
        past: StaticAttention | tuple[Tensor | None, Cache],
        settings: dict[str, Tensor],
        process: Callable[[Tensor], Tensor] | None,
        recording: Recording | None,
        *,
        is_prompt: bool,
    ) -> Tensor | Verified:
        """Feeds `tokens` to the model, and gives what follows each, or the last of a prompt.

        That is logits, unless there are `settings`, the sampler's keywords. `process`, if given,
        rewrites the logits before the sampler. `past` is a loaded static cache, or the attention
        mask and transformers' cache.
        """
        dynamic = self.network.dynamic
        kv = past if isinstance(past, StaticAttention) else dynamic
        rows = tokens.flatten(), position_ids.flatten(-2).movedim(-1, 0), live.flatten()
        records, processes = recording is not None, process is not None
        self.sampler.process, dynamic.shape = process, tokens.shape
        try:
            if not isinstance(past, StaticAttention):
                dynamic.prepare(tokens, position_ids, *past)
            if tokens.shape[1] == 1 or not is_prompt:
                result, ids = self.decode(*rows, kv, records, processes, **settings)
            else:
                hidden, ids = self.body(*rows, kv, records)
                ids = None if ids is None else ids.clone()  # The head may reuse their memory.
                last = torch.unflatten(hidden, 0, tokens.shape)[:, -1]
                dynamic.shape = torch.Size([len(last), 1])
                result = self.counted_tokens(self.head(last, processes, **settings), None)
            self.network.watch.end_step()
            if recording is not None and ids is not None:
                recording.add(ids, live)
            return result
        finally:
            self.sampler.process = None
            dynamic.clear()

    def free_graphs(self) -> None:
        super().free_graphs()
        self.static_caches.free()
