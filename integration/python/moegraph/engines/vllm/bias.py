"""The requests' `logit_bias` and `min_tokens` as moegraph's `logit_bias`, which needs no copy."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample.logit_bias import LogitBiasState
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext


def only_adds(state: LogitBiasState, slots: NDArray[np.integer]) -> bool:
    """Not so for a list of allowed tokens, nor where a grammar can overrule `min_tokens`."""
    others = state.num_allowed_token_ids, state.restore_when_all_masked
    return not any(setting.np[slots].any() for setting in others)


def logit_bias(state: LogitBiasState, rows: LogitsContext) -> tuple[Tensor, Tensor]:
    """A row holds its biases, then -Inf for the stop tokens that it may not draw yet."""
    entries = state.num_logit_bias.np + state.num_stop_token_ids.np
    shape = len(rows.pos), int(entries[rows.idx_mapping_np].max())
    ids, values = (rows.pos.new_empty(shape, dtype=kind) for kind in (torch.int32, torch.float32))
    biased, stops = state.logit_bias_token_ids.gpu, state.stop_token_ids.gpu
    _list_biases[shape[:1]](
        *(ids, values, shape[1], rows.expanded_idx_mapping, rows.pos),
        *(state.num_logit_bias.gpu, biased, state.logit_bias.gpu, biased.shape[1]),
        *(state.num_stop_token_ids.gpu, stops, state.min_lens.gpu, stops.shape[1]),
        BLOCK=triton.next_power_of_2(biased.shape[1] + stops.shape[1]),
    )
    return ids, values


@triton.jit(do_not_specialize=["width"])  # type: ignore[untyped-decorator]
def _list_biases(
    ids: tl.tensor,
    values: tl.tensor,
    width: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    num_biases: tl.tensor,
    biased: tl.tensor,
    biases: tl.tensor,
    max_biases: tl.tensor,
    num_stops: tl.tensor,
    stops: tl.tensor,
    min_lengths: tl.tensor,
    max_stops: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, entry = tl.program_id(0), tl.arange(0, BLOCK)
    slot = tl.load(slots + row)
    is_early = tl.load(positions + row) + 1 < tl.load(min_lengths + slot)
    stop = entry - tl.load(num_biases + slot)
    is_bias = stop < 0
    is_ban = is_early & ~is_bias & (stop < tl.load(num_stops + slot))
    token = tl.where(
        is_bias,
        tl.load(biased + slot * max_biases + entry, mask=is_bias),
        tl.load(stops + slot * max_stops + stop, mask=is_ban, other=-1),
    )
    value = tl.load(biases + slot * max_biases + entry, mask=is_bias, other=float("-inf"))
    tl.store(ids + row * width + entry, token, mask=entry < width)
    tl.store(values + row * width + entry, value, mask=entry < width)
