"""vLLM's alignment wrapper on moegraph's alignment, and vLLM's Triton experts on that."""

import pytest
import torch
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import (
    FUSED_MOE_UNQUANTIZED_CONFIG,
    FusedMoEConfig,
    FusedMoEParallelConfig,
    RoutingMethodType,
)
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

import moegraph
from moe_layers import SHAPES, Shape, expert_layer, expert_weights
from routers import router_for, select, switched_on

pytestmark = pytest.mark.usefixtures("config", "poisoned_buffers")


def every_other_expert(experts):
    ids = torch.arange(experts, dtype=torch.int32)
    return (ids // 2).where(ids % 2 == 1, -1)


@pytest.mark.parametrize("name", ["Mixtral", "Qwen3-MoE", "Kimi K2"])
@pytest.mark.parametrize(("rows", "block"), [(0, 16), (1, 16), (33, 8), (33, 48), (2048, 128)])
@pytest.mark.parametrize(
    ("mapped", "options"),
    [
        (False, {}),
        (False, {"pad_sorted_ids": True}),
        (True, {}),
        (True, {"ignore_invalid_experts": True}),
        (True, {"ignore_invalid_experts": True, "return_scatter_idx": True}),
    ],
)
def test_the_wrapper_fills_every_buffer_as_a_stable_sort_does(
    request, name, rows, block, mapped, options
):
    shape = SHAPES[name]
    ids = torch.rand(rows, shape.experts).topk(shape.k).indices.int()
    ids[rows - rows // 4 :] = -1
    expert_map = every_other_expert(shape.experts) if mapped else None
    expected = moe_align_block_size(ids, block, shape.experts, expert_map, **options)
    aligner = request.getfixturevalue("aligner")
    actual = moe_align_block_size(ids, block, shape.experts, expert_map, **options)
    assert aligner.was_called != ("return_scatter_idx" in options)
    torch.testing.assert_close(actual, expected)


def test_the_wrapper_takes_flat_ids_and_a_longer_map(aligner):
    ids, expert_map = torch.tensor([2, 0, 2, 1, 2]), torch.tensor([-1, 0, 1, 2, -1])
    sorted_ids, experts, total = moe_align_block_size(ids, 2, 3, expert_map, False, True)
    assert sorted_ids.tolist() == [3, 5, 0, 2, 4, 5, 5, 5]
    assert (experts.tolist(), total.item()) == ([0, 1, 1, -1], 6)


def modular_experts(x, gate_up, down, weights, ids, global_num_experts, expert_map):
    layer = FusedMoEConfig(
        num_experts=global_num_experts,
        experts_per_token=ids.shape[1],
        hidden_dim=x.shape[1],
        intermediate_size=down.shape[2],
        num_local_experts=len(down),
        num_logical_experts=global_num_experts,
        activation=MoEActivation.SILU,
        device="cpu",
        routing_method=RoutingMethodType.Default,
        moe_parallel_config=FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=x.dtype,
    )
    output, workspaces = torch.empty_like(x), torch.empty(2, *ids.shape, x.shape[1])
    TritonExperts(layer, FUSED_MOE_UNQUANTIZED_CONFIG).apply(
        *(output, x, gate_up, down, weights, ids, MoEActivation.SILU),
        *(global_num_experts, expert_map, None, None, *workspaces, None, False),
    )
    return output


@pytest.mark.parametrize("experts", [modular_experts, fused_experts])
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("on_cpu", [False, True], ids=["minus one", "mirrored"])
def test_triton_experts_give_the_layers_output(experts, mapped, on_cpu, aligner, padding):
    shape, rows, live = Shape(16, 4, "sigmoid", True, scale=2.5, groups=4, top_groups=2), 24, 19
    bias, logits, x = shape.bias(), shape.logits(rows), torch.randn(rows, 32)
    bias[5] = 10  # more pairs than a block holds
    logits[live:], x[live:] = torch.nan, torch.nan
    expert_map = every_other_expert(shape.experts) if mapped else None
    matrices = expert_weights(shape.experts // 2 if mapped else shape.experts)

    with padding(torch.arange(rows) >= live):
        routing = select(switched_on(router_for(shape, bias, on_cpu=on_cpu)), logits)
    output = experts(x, *matrices, *routing, global_num_experts=16, expert_map=expert_map)

    weights, ids = select(router_for(shape, bias, on_cpu=True), logits[:live])
    expected = expert_layer(x[:live], *matrices, weights, expert_map[ids] if mapped else ids)
    assert aligner.was_called
    torch.testing.assert_close(output[:live], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["Qwen3-MoE", "DeepSeek-V3", "Kimi K2"])
@pytest.mark.parametrize("on_cpu", [False, True], ids=["minus one", "mirrored"])
def test_what_vllm_captures_passes_the_check(name, on_cpu, aligner, padding):
    shape = SHAPES[name]
    router = switched_on(router_for(shape, shape.bias(), on_cpu=on_cpu))
    expert_map = every_other_expert(shape.experts)

    def step(logits, is_padding):
        with padding(is_padding):
            weights, ids = select(router, logits)
        blocks = moe_align_block_size(
            ids, 16, shape.experts, expert_map, ignore_invalid_experts=True
        )
        return weights, ids, *map(moegraph.whole, blocks)

    unpadded = torch.zeros(5, dtype=torch.bool)
    report = moegraph.check(step, shape.logits(5), unpadded, pad_values={"is_padding": True})
    assert report.ok, str(report)
