"""SGLang's routers, and the forward pass of a padded bucket."""

import contextlib
import inspect

import torch
from sglang.srt.configs.shared_experts import SharedExpertsConfig
from sglang.srt.layers.moe import topk
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.runtime_context import get_parallel


def router_for(shape, shared=0, **options):
    grouped = {"num_expert_group": shape.groups, "topk_group": shape.top_groups}
    bias = shape.bias()
    router = topk.TopK(
        shape.k,
        **{
            "layer_id": 0,
            "renormalize": shape.renormalize,
            # DeepSeek-V3 and Kimi K2 leave it at "softmax", and still get a sigmoid.
            "scoring_func": "softmax" if shape.groups else shape.scoring,
            "correction_bias": None if bias is None else torch.nn.Parameter(bias),
            "routed_scaling_factor": shape.scale,
            "use_grouped_topk": shape.groups is not None,
            "output_format": topk.TopKOutputFormat.STANDARD,
            **grouped,
            **options,
        },
    )
    router.topk_config.top_k += shared
    router.topk_config.shared_experts = SharedExpertsConfig(num_fused_shared_experts=shared)
    return router


def select(router, logits, hidden=None, **options):
    """The method that runs on a GPU. Returns (weights, ids)."""
    hidden = torch.zeros(len(logits), 1) if hidden is None else hidden
    return tuple(router.forward_cuda(hidden, logits, **options)[:2])


def select_without_moegraph(router, logits, hidden=None, **options):
    """SGLang's torch implementations."""
    hidden = torch.zeros(len(logits), 1) if hidden is None else hidden
    router.topk_config.torch_native = True
    original = inspect.unwrap(topk.select_experts)
    return tuple(original(hidden, logits, router.topk_config, layer_id=0, **options)[:2])


def batch_of(rows, mode=ForwardMode.DECODE):
    numbers = torch.arange(rows)
    return ForwardBatch(
        forward_mode=mode,
        batch_size=rows,
        input_ids=numbers,
        req_pool_indices=numbers,
        seq_lens=numbers + 1,
        out_cache_loc=numbers,
        seq_lens_sum=rows * (rows + 1) // 2,
    )


@contextlib.contextmanager
def forward_pass(live_rows):
    """As SGLang's graph runners set it up, with the count in a tensor."""
    batch = batch_of(1)
    batch.num_token_non_padded = torch.as_tensor(live_rows, dtype=torch.int32)
    with forward_context(ForwardContext(attn_backend=None), forward_batch=batch):
        yield batch


def expert_parallelism(ranks):
    """Only the widths: this process stays alone."""
    if ranks == 1:
        return contextlib.nullcontext()
    widths = ("tp_size", "attn_tp_size", "ep_size", "moe_ep_size")
    groups = ("tp_group", "attn_tp_group", "moe_ep_group")
    return get_parallel().override(**dict.fromkeys(widths, ranks), **dict.fromkeys(groups))
