"""Keeps one request's NaN from the rest of its batch.

Without flash attention, transformers attends over all requests of a step in one masked product.
No mask hides a NaN key or value there, so it would reach every request.
"""

from typing import Any

import torch
from torch import Tensor

from moegraph.engines.transformers.serve.sampler import Download

# Far above any sound key, and too small for a score to overflow float32 and undo its mask.
_LARGEST_NORM = 1e15


class NanIsolation:
    """Makes a paged cache take zeros for keys and values that are not finite, and notes whose."""

    def __init__(self, cache: Any) -> None:
        self._update = cache.update
        self._sound = torch.ones(cache.max_batch_tokens, dtype=torch.bool, device=cache.device)
        cache.update = self._update_with_sound_states

    def collect(self, tokens: int) -> Download:
        """Its "sound" is false for each token of the step whose states were replaced."""
        download = Download(sound=self._sound[:tokens])
        self._sound.fill_(True)
        return download

    def _update_with_sound_states(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        keys, values = (  # Both are [1, heads, tokens, size].
            torch.linalg.vector_norm(states, dim=(1, 3), keepdim=True, dtype=torch.float32)
            for states in (key_states, value_states)
        )
        sound = keys + values < _LARGEST_NORM
        self._sound[: sound.numel()] &= sound.flatten()
        key_states, value_states = key_states.where(sound, 0), value_states.where(sound, 0)
        return self._update(key_states, value_states, *args, **kwargs)
