"""`moegraph.align` in the place of SGLang's `moe_align_block_size`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moegraph import ops
from moegraph.results import Alignment

_MOST_EXPERTS = 4096


class Aligner:
    def __init__(self) -> None:
        self.was_called = False

    def __call__(
        self,
        original: Callable[..., tuple[Tensor, Tensor, Tensor]],
        topk_ids: Tensor,
        block_size: int,
        num_experts: int,
        ignore_invalid_expert: bool = False,
        *,
        return_inactive_prefix_count: bool = False,
        pad_expert_ids: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Unused blocks are always labelled -1, which is what `pad_expert_ids` asks for."""
        # LoRA counts each pair of an adapter and an expert as an expert.
        if num_experts >= _MOST_EXPERTS:
            return original(
                topk_ids,
                block_size,
                num_experts,
                ignore_invalid_expert,
                return_inactive_prefix_count=return_inactive_prefix_count,
                pad_expert_ids=pad_expert_ids,
            )
        self.was_called = True
        # As one column, since a rank may hold fewer experts than a row has picks.
        pairs = topk_ids.reshape(-1, 1)
        if return_inactive_prefix_count:
            return _dropped_first(pairs, num_experts, block_size)
        # The blocks of dropped pairs are what zeroes their part of an uninitialised buffer.
        alignment = ops.align(
            pairs, num_experts, block_size, keep_dropped=not ignore_invalid_expert, pad="skip"
        )
        return alignment.sorted_ids, alignment.block_experts, alignment.total


def _dropped_first(
    pairs: Tensor, num_experts: int, block_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Marlin's layout: the blocks labelled -1 lead, and their number follows the total."""
    totals = pairs.new_empty(2, dtype=torch.int32)
    fields: Any = None, None, totals[:1], None, None, None, None
    alignment = ops.align(pairs + 1, num_experts + 1, block_size, out=Alignment(*fields))
    torch.floor_divide(alignment.offsets[1:2], block_size, out=totals[1:])
    return alignment.sorted_ids, alignment.block_experts.sub_(1), totals
