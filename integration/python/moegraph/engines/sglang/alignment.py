"""`moegraph.align` in the place of SGLang's `moe_align_block_size`."""

from collections.abc import Callable

from torch import Tensor

from moegraph import ops
from moegraph._native import MAX_EXPERTS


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
        if num_experts > MAX_EXPERTS:
            return original(
                topk_ids,
                block_size,
                num_experts,
                ignore_invalid_expert,
                return_inactive_prefix_count=return_inactive_prefix_count,
                pad_expert_ids=pad_expert_ids,
            )
        self.was_called = True
        alignment = ops.align(
            topk_ids.reshape(-1, 1),  # A rank may hold fewer experts than a row has picks.
            num_experts,
            block_size,
            # The blocks of dropped pairs are what zeroes their part of an uninitialised buffer.
            keep_dropped=not ignore_invalid_expert,
            pad="skip",
            dropped_first=return_inactive_prefix_count,
        )
        return alignment.sorted_ids, alignment.block_experts, alignment.total
