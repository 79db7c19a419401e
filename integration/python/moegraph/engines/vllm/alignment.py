"""`moegraph.align` in the place of `vllm._custom_ops.moe_align_block_size`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from moegraph import ops
from moegraph._native import MAX_EXPERTS
from moegraph.results import Alignment


class Aligner:
    """Fills the buffers that vLLM's wrapper allocates, which are never shorter than moegraph's."""

    def __init__(self, original: Callable[..., None]) -> None:
        self.was_called = False
        self._original = original

    def __call__(
        self,
        topk_ids: Tensor,
        num_experts: int,
        block_size: int,
        sorted_token_ids: Tensor,
        experts_ids: Tensor,
        num_tokens_post_pad: Tensor,
        expert_map: Tensor | None = None,
        scatter_idx: Tensor | None = None,
    ) -> None:
        blocks = sorted_token_ids, experts_ids, num_tokens_post_pad
        # vLLM's kernel writes the scatter index in the same launch.
        if scatter_idx is not None or num_experts > MAX_EXPERTS:
            self._original(topk_ids, num_experts, block_size, *blocks, expert_map, scatter_idx)
            return
        self.was_called = True
        fields: Any = *blocks, None, None, None, None
        ops.align(
            topk_ids if topk_ids.dim() == 2 else topk_ids.reshape(-1, 1),
            num_experts,
            block_size,
            # With fused shared experts, vLLM's map has entries past the last expert.
            expert_map=None if expert_map is None else expert_map[:num_experts],
            pad="skip",
            out=Alignment(*fields),
        )
