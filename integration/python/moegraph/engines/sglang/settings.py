"""A batch's sampling settings, as moegraph's keywords."""

from typing import Any

from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from torch import Tensor


def filters(batch: SamplingBatchInfo, width: int = 1) -> dict[str, Any]:
    """For `width` rows a request. Repeating is a launch, so unused filters are left out."""
    facts = batch.facts
    settings = [
        ("temperature", batch.temperatures.view(-1), True),
        ("top_k", batch.top_ks, facts.need_top_k),
        ("top_p", batch.top_ps, facts.need_top_p),
        ("min_p", batch.min_ps, facts.need_min_p),
    ]
    used = {name: for_each_row(values, width) for name, values, needed in settings if needed}
    return {**used, "top_p_over": "all"}


def for_each_row(values: Tensor, width: int) -> Tensor:
    return values[:, None].expand(-1, width).flatten()
