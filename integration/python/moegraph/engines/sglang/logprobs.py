"""SGLang's logprobs, from the draw's own launch where that can give them."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.layers import sampler as sglang_sampler
from sglang.srt.runtime_context import get_exec
from sglang.srt.sampling.sampling_batch_info import SamplingFacts
from torch import Tensor

from moegraph._native import MAX_TOP_LOGPROBS

_FLOOR = torch.finfo(torch.float32).min  # JSON has no -Inf.


def are_raw(facts: SamplingFacts) -> bool:
    """Otherwise they follow the temperature. They never follow the filters."""
    return bool(facts.all_greedy or sglang_sampler.SGLANG_RETURN_ORIGINAL_LOGPROB)


def keywords(
    facts: SamplingFacts, top_nums: Sequence[int] | None, token_ids: Sequence[Any] | None
) -> dict[str, Any]:
    """Empty if SGLang has to compute them."""
    top = max(top_nums or [0])
    if (
        (facts.truncates and not are_raw(facts))
        or facts.watermark
        or any(ids is not None for ids in token_ids or [])
        or top > MAX_TOP_LOGPROBS
        # These may leave fewer tokens than places, which moegraph would all give to token 0.
        or (top and (facts.grammar or facts.custom_logit_processor))
        # There they must equal the logprobs of a prefill, bit for bit.
        or get_exec().deterministic.enable_deterministic_inference
    ):
        return {}
    return {"logprobs": "raw" if are_raw(facts) else "processed", "top_logprobs": top}


def write(output: Any, drawn: Any, top_nums: Sequence[int]) -> None:
    """After a plain step."""
    output.next_token_logprobs = drawn.logprobs
    if any(top_nums):
        values = drawn.top_logprobs.clamp_(min=_FLOOR)
        output.next_token_top_logprobs_val = _cut(values, top_nums)
        output.next_token_top_logprobs_idx = _cut(drawn.top_ids, top_nums)


def write_accepted(output: Any, drawn: Any, top_nums: Sequence[int] | None, rows: Tensor) -> None:
    """After a step with drafts. `rows` is [requests, width], and names each token's row."""
    output.next_token_logprobs = drawn.logprobs[rows]
    if not top_nums or not any(top_nums):
        return
    top: list[Any] = [drawn.top_logprobs.clamp_(min=_FLOOR), drawn.top_ids]
    top = [each[rows.flatten()] for each in top]
    if len(set(top_nums)) > 1:  # Else the whole tensors go to the host, in one copy each.
        top = [_cut(each, [n for n in top_nums for _ in range(rows.shape[1])]) for each in top]
    output.next_token_top_logprobs_val, output.next_token_top_logprobs_idx = top


def _cut(rows: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    return [row[:length] for row, length in zip(rows, lengths, strict=True)]
