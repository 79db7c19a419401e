"""SGLang's sampling masks, from the draw's `kept`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers import sampler as sglang_sampler
from sglang.srt.runtime_context import get_exec
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from torch import Tensor


def capture(logits: Tensor, batch: SamplingBatchInfo, kept: Tensor) -> Any:
    """The distribution that each request that asks was drawn from."""
    rows = batch.sampling_mask_batch_indices
    logits, temperatures, kept = (
        sglang_sampler._select_sampling_mask_rows(each, rows)
        for each in (logits, batch.temperatures, kept)
    )
    bits = kept.view(torch.uint8)[..., None] & _bits(kept.device)
    cut_off = (bits == 0).flatten(1)[:, : logits.shape[1]]
    weights = (logits / temperatures).masked_fill_(cut_off, -math.inf).softmax(-1)
    return sglang_sampler._SamplingMaskCapture(weights, None, None, rows)


@functools.cache
def _bits(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def admit(
    original: Callable[..., None], scheduler: Any, request: Any, *args: Any, **kwargs: Any
) -> None:
    """Around `Scheduler._handle_generate_request`, which wants a finite top-k with a mask.

    `kept` needs none, so the check is shown the largest that it takes.
    """
    settings, top_k = request.sampling_params, request.sampling_params.top_k
    if request.return_sampling_mask:
        settings.top_k = min(top_k, get_exec().features.sampling_mask_max_tokens)
    try:
        original(scheduler, request, *args, **kwargs)
    finally:
        settings.top_k = top_k
