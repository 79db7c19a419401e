"""Lets vLLM's GPU wheel generate on a CPU, given the engine options in `OPTIONS`.

That wheel lacks the C++ kernels of vLLM's CPU backend. This worker takes the Triton attention and
expert kernels of the GPU backend instead, which Triton's interpreter runs. The few CUDA kernels
between them are written here in torch. All else is vLLM's own.
"""

import os
import sys
from pathlib import Path

import torch
from torch.nn.functional import silu
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker

OPTIONS = {
    "worker_cls": "interpreted_worker.Worker",
    "moe_backend": "triton",
    "compilation_config": {"custom_ops": ["none"]},
    "enforce_eager": True,
    "dtype": "float32",
    "block_size": 32,
    "kv_cache_memory_bytes": 2**20,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 64,
}


def silu_and_mul(output, input):
    gate, up = input.chunk(2, dim=-1)
    output.copy_(silu(gate) * up)


def moe_sum(input, output, topk_ids, expert_map):
    if expert_map is not None:
        local = (topk_ids >= 0) & (expert_map[topk_ids] >= 0)
        input = input.where(local[..., None], 0)
    torch.sum(input, dim=1, out=output)


def moe_align_block_size(ids, experts, block, sorted_ids, labels, total, expert_map, scatter_idx):
    ids = ids.flatten().long()
    live = (ids >= 0) & (ids < experts)
    ids = (ids if expert_map is None else expert_map[ids.where(live, 0)]).where(live, -1)
    sorted_ids.fill_(len(ids))
    labels.fill_(-1)
    start = 0
    for expert in ids[ids >= 0].unique():
        pairs = (ids == expert).nonzero().flatten()
        end = start + -(-len(pairs) // block) * block
        sorted_ids[start : start + len(pairs)] = pairs
        labels[start // block : end // block] = expert
        start = end
    total.fill_(start)
    if scatter_idx is not None:
        scatter_idx[:, 0] = torch.arange(len(ids)).where(ids >= 0, -1)


torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.silu_and_mul = silu_and_mul
torch.ops._moe_C.moe_sum = moe_sum
torch.ops._moe_C.moe_align_block_size = moe_align_block_size
# The interpreter cannot run vLLM's top-p kernel. This selects its torch form.
topk_topp_sampler.HAS_TRITON = False
topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
torch.cuda.get_device_capability = lambda device=None: (9, 0)
TritonExperts._supports_current_device = staticmethod(lambda: True)
type(current_platform).get_attn_backend_cls = classmethod(
    lambda *args, **kwargs: AttentionBackendEnum.TRITON_ATTN.get_path()
)


class Worker(CPUWorker):
    def _should_warm_up_model(self):
        """As on a GPU."""
        return True

    def traces_of_moegraph(self):
        modules = {name.partition(".")[0] for name in sys.modules if name.startswith("moegraph")}
        return os.getpid(), modules, "moegraph/_native" in Path("/proc/self/maps").read_text()
