"""Has an EAGLE drafter that samples draw with the target's noise, so that the two agree more."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moegraph import ops
from moegraph.results import Samples


class Drafter:
    def __init__(self, worker: Any) -> None:
        """`worker` is an `EagleDraftWorker`."""
        self._target_ids = worker.hot_token_id if worker.draft_probs_need_vocab_scatter else None
        if self._target_ids is not None:
            ids = self._target_ids
            self._columns: Tensor = ids.new_zeros(worker.target_vocab_size, dtype=torch.int64)
            self._columns[ids] = torch.arange(len(ids), device=ids.device)

    def propose(
        self,
        original: Callable[..., Any],
        logits: Tensor,
        temperatures: Tensor,
        top_ks: Tensor | None = None,
        *,
        sampling_seeds: Tensor | None = None,
        positions: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Around `sample_draft_proposal`, whose positions are those of the target's draw."""
        if sampling_seeds is None:  # No request samples.
            return original(logits, temperatures, top_ks, **options)
        columns = self._draw(
            logits,
            seeds=sampling_seeds,
            positions=positions,
            temperature=temperatures.view(-1),
            top_k=0 if top_ks is None else top_ks,
        )
        # SGLang carries the probabilities along, but the verifier reads none.
        ones = logits.new_ones((len(logits), 1), dtype=torch.float32)
        return ones.expand_as(logits), ones, columns[:, None]

    def _draw(self, logits: Tensor, **settings: Any) -> Tensor:
        if self._target_ids is None:
            drawn: Samples = ops.sample(logits, **settings)
            return drawn.tokens
        # A token's noise goes by its id, so a reduced vocabulary is spread over the target's.
        spread = logits.new_full((len(logits), len(self._columns)), -math.inf)
        spread[:, self._target_ids] = logits
        drawn = ops.sample(spread, **settings)
        return self._columns[drawn.tokens]

    def capture(self, original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
        """Around the capture of a draft graph, which reads seeds if it has a buffer for them."""
        if runner.buffers.sampling_seeds is None:
            runner.buffers.sampling_seeds = torch.zeros_like(runner.top_ks, dtype=torch.int64)
        return original(runner, *args, **kwargs)
