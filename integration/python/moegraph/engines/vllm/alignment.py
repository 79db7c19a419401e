"""`moegraph.align` in the place of `vllm._custom_ops.moe_align_block_size`."""

from typing import Any

import torch
from torch import Tensor

from moegraph import ops
from moegraph.results import Alignment


class Aligner:
    """Fills the buffers that vLLM's wrapper allocates, which are never shorter than moegraph's."""

    def __init__(self) -> None:
        self.was_called = False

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
        self.was_called = True
        fields: Any = sorted_token_ids, experts_ids, num_tokens_post_pad, None, None, None, None
        alignment = ops.align(
            topk_ids if topk_ids.dim() == 2 else topk_ids.reshape(-1, 1),
            num_experts,
            block_size,
            # With fused shared experts, vLLM's map has entries past the last expert.
            expert_map=None if expert_map is None else expert_map[:num_experts],
            pad="skip",
            out=Alignment(*fields),
        )
        if scatter_idx is not None:
            pairs = scatter_idx.view(-1)
            torch.arange(pairs.shape[0], out=pairs)
            pairs.masked_fill_(alignment.slots.view(-1) < 0, -1)
