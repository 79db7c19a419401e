"""With the flag, a layer's gate and alignment, and a draw, take no more launches than vLLM's own.

vLLM's gate and alignment cannot run here. Their numbers are read from its source, for an H100 by
default.
"""

import functools
import logging

import pytest
import torch
from vllm.model_executor.layers.fused_moe.fused_moe import _prepare_expert_assignment
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

from batches import FIRST, Batch
from launches import launches
from moe_layers import DEEPSEEK_V4, SHAPES, Shape
from moegraph.engines.monitor import Monitor
from routers import router_for, select, switched_on

GLM = Shape(160, 8, "sigmoid", biased=True, scale=2.5, groups=1, top_groups=1)


def cute_dsl(ids, experts):
    """It sorts inside its own kernels."""


def triton(ids, experts):
    _prepare_expert_assignment(ids, {"BLOCK_SIZE_M": 16}, *ids.shape, experts, None)


def humming(ids, experts):
    moe_align_block_size(ids, 16, experts, None, ignore_invalid_experts=True)


@pytest.mark.parametrize("layer", [0, 1], ids=["first layer", "later layer"])
@pytest.mark.parametrize("dtype", [None, torch.int32, torch.int64, torch.uint32], ids=str)
@pytest.mark.parametrize(
    ("shape", "rows", "backend", "flag_off", "flag_on"),
    [
        pytest.param(SHAPES["Qwen3-MoE"], 32, cute_dsl, 1, ["gate"], id="Qwen3 bfloat16"),
        pytest.param(GLM, 32, cute_dsl, 1, ["gate"], id="GLM bfloat16"),
        pytest.param(SHAPES["Qwen3-MoE"], 4, triton, 1, ["gate"], id="FP8, small batch"),
        pytest.param(SHAPES["Qwen3-MoE"], 64, triton, 3, ["gate", "align"], id="FP8, large batch"),
        pytest.param(SHAPES["Kimi K2"], 32, humming, 3, ["gate", "align"], id="Kimi K2"),
        pytest.param(DEEPSEEK_V4, 32, humming, 3, ["gate", "align"], id="DeepSeek-V4"),
    ],
)
def test_the_flag_costs_no_launch(
    shape, rows, backend, flag_off, flag_on, dtype, layer, aligner, padding
):
    router, logits = switched_on(router_for(shape, shape.bias())), shape.logits(rows)
    monitor = Monitor(2, "cpu", logging.getLogger("engine"))
    monitor.totals_in_engine(0, logits)
    router._compute_routing.totals_for = functools.partial(monitor.totals_in_engine, layer)
    with padding(torch.arange(rows) >= 3), launches() as launched:
        backend(select(router, logits, dtype)[1], shape.experts)
    if backend is triton and not aligner.was_called:
        launched.remove("full")  # vLLM's own stand-in for the total, with the flag off too
    assert launched == flag_on and len(launched) <= flag_off
    assert sum(monitor.read()["tokens_per_expert"][layer]) == 3 * shape.k


def test_a_scatter_index_stays_in_vllms_one_call(aligner, monkeypatch):
    calls = []
    monkeypatch.setattr(torch.ops._moe_C, "moe_align_block_size", lambda *args: calls.append(args))
    ids = torch.zeros(64, 8, dtype=torch.int32)
    with launches() as launched:
        *_, scatter = moe_align_block_size(ids, 16, 384, return_scatter_idx=True)
    assert not launched and len(calls) == 1 and calls[0][-1] is scatter


@pytest.mark.parametrize("drafts", [None, [[1, 2], [3]]], ids=["plain", "with drafts"])
@pytest.mark.parametrize(
    ("settings", "flag_on"),
    [
        ([{"temperature": 0}] * 2, 5),
        ([{"temperature": 0}, {}], 5),
        ([{"temperature": 0.7}, {"min_p": 0.1}], 5),
        ([{"logit_bias": {3: 1.0}}, {}], 6),
        ([{"logprobs": 0}, {}], 6),
        ([{"logprobs": 5}, {}], 6),
        ([{"presence_penalty": 1.0}, {}], 7),
    ],
    ids=str,
)
def test_a_step_costs_no_launch(config, settings, flag_on, drafts, monkeypatch):
    """Top-k and top-p are left out: they add none of ours, and vLLM's run here in torch."""
    monkeypatch.setattr(Monitor, "poll", lambda monitor: None)  # It only reads, on the host.
    counts = []
    for flag in (False, True):
        batch = Batch(config, settings, 100, flag)
        batch.sampler.monitor = Monitor(0, "cpu", logging.getLogger("engine"))
        step, logits = batch.step(drafts, FIRST + 1), torch.randn(5 if drafts else 2, 100)
        with launches() as launched:
            (batch.verifier if drafts else batch.sampler)(logits, step)
        counts.append(len(launched) + launched.count("verify"))  # which may take two
    assert counts[1] == flag_on + (2 if drafts else 0) <= counts[0]
