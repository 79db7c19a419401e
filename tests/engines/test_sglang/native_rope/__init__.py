"""Lets SGLang's GPU wheel build a model on a CPU: name this as SGLANG_EXTERNAL_MODEL_PACKAGE.

On a platform that it does not know, SGLang runs the torch form of every layer. Its rotary
embedding still imports a kernel of vLLM's there, which that form never calls. Its own
seeded draws want a hash kernel of the CPU wheel, and get the GPU's under Triton's interpreter.
For trees of drafts it gets the Triton kernels that it keeps for Intel's GPUs.
"""

from unittest.mock import patch

import torch
from sglang.kernels.ops.sampling.murmur_hash import murmur_hash32_kernel
from sglang.kernels.ops.speculative import cache_locs, spec_tree
from sglang.srt.layers import sampler
from sglang.srt.layers.rotary_embedding import base

with patch("sglang.srt.utils.is_xpu", lambda: True):
    from sglang.kernels.ops.speculative import reconstruct_tree  # noqa: F401


def _hashes(seeds, positions, columns):
    shape = len(seeds), len(columns)
    hashes, width = torch.empty(shape, dtype=torch.uint32), 1 << len(columns).bit_length()
    murmur_hash32_kernel[len(seeds), 1](seeds, positions, columns, hashes, *shape, BLOCK_SIZE=width)
    return hashes


base._is_cpu = cache_locs._is_xpu = spec_tree._is_xpu = True
sampler.murmur_hash32 = _hashes
