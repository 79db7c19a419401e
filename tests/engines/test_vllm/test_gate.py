from dataclasses import replace

import pytest
import torch
from vllm.model_executor.layers.fused_moe.router import fused_topk_bias_router

from moe_layers import DEEPSEEK_V4, SHAPES, Shape, assert_same_routing
from moegraph.engines.vllm.gate import Gate
from routers import router_for, select, switched_on

pytestmark = pytest.mark.usefixtures("config", "poisoned_buffers")
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def test_the_shapes_reach_each_of_the_gpus_router_classes():
    classes = {type(router_for(shape, shape.bias())).__name__ for shape in SHAPES.values()}
    assert classes == {"FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter"}


@each_shape
@pytest.mark.parametrize("on_cpu", [False, True])
@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.float32), (300, torch.bfloat16)])
def test_routing_equals_vllms_torch_router(shape, on_cpu, rows, dtype):
    bias, logits = shape.bias(), shape.logits(rows, dtype)
    expected = select(router_for(shape, bias, on_cpu=True), logits.float())
    router = switched_on(router_for(shape, bias, on_cpu=on_cpu))
    assert_same_routing(select(router, logits), expected)


@pytest.mark.parametrize(
    "shape",
    [
        SHAPES["DeepSeek-V2"],
        SHAPES["DeepSeek-V3"],
        replace(SHAPES["DeepSeek-V3"], scoring="softmax"),
        replace(SHAPES["DeepSeek-V3"], biased=False),
    ],
)
def test_marked_padding_equals_the_grouped_routers_own(shape, padding):
    bias, logits = shape.bias(), shape.logits(16)
    logits[11:] = torch.nan
    with padding(torch.arange(32) >= 11):
        expected = select(router_for(shape, bias), logits)
        assert_same_routing(select(switched_on(router_for(shape, bias)), logits), expected)
    assert (expected[1][11:] == -1).all()


def test_sqrtsoftplus_follows_its_formula():
    """vLLM has this router as GPU and AVX-512 kernels only."""
    shape = DEEPSEEK_V4
    bias, logits = shape.bias(), shape.logits(4)
    scores = torch.nn.functional.softplus(logits).sqrt()
    ids = (scores + bias).topk(shape.k).indices
    expected = shape.scale * torch.nn.functional.normalize(scores.gather(1, ids), p=1), ids
    assert_same_routing(select(switched_on(router_for(shape, bias)), logits), expected)


@each_shape
@pytest.mark.parametrize("on_cpu", [False, True])
def test_padded_and_nan_rows_get_no_weight_and_minus_one_as_from_vllm(shape, on_cpu, padding):
    bias, logits = shape.bias(), shape.logits(8)
    expected = select(router_for(shape, bias, on_cpu=True), logits[:3])
    logits[3], logits[4], logits[5] = torch.nan, torch.nan, torch.inf
    with padding(torch.arange(8) >= 4):
        weights, ids = select(switched_on(router_for(shape, bias, on_cpu=on_cpu)), logits)
    assert_same_routing((weights[:3], ids[:3]), expected)
    assert ids[3].tolist() == list(range(shape.k))
    assert (ids[4:] == (ids[0] if on_cpu else -1)).all()
    assert (weights[3:] == 0).all()


def test_fused_shared_experts_are_appended_as_by_vllm(monkeypatch):
    shape = SHAPES["MiniMax-M2"]
    bias, logits = shape.bias(), shape.logits(4)
    router = router_for(shape, bias, num_fused_shared_experts=2, shared_expert_weight=0.4)
    # The router's own code appends them to what its GPU kernel gives.
    routed = select(router_for(shape, bias, on_cpu=True), logits)
    monkeypatch.setattr(fused_topk_bias_router, "fused_topk_bias", lambda **_: routed)
    expected = select(router, logits)
    assert expected[1].shape == (4, shape.k + 2)
    assert_same_routing(select(switched_on(router), logits), expected)


def test_a_mask_that_vllm_does_not_keep_up_is_ignored(padding, monkeypatch):
    """Without this setting the mask stays as the capture left it: all true."""
    monkeypatch.setenv("VLLM_MOE_SKIP_PADDING", "0")
    shape = SHAPES["Qwen3-MoE"]
    logits = shape.logits(4)
    with padding(torch.ones(4, dtype=torch.bool)):
        actual = select(switched_on(router_for(shape, None)), logits)
    assert_same_routing(actual, select(router_for(shape, None, on_cpu=True), logits))


@pytest.mark.parametrize("on_cpu", [False, True])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint32])
def test_ids_have_the_backends_type_and_are_recorded(on_cpu, dtype):
    shape = SHAPES["Mixtral"]
    logits, recorded = shape.logits(4), []
    router = switched_on(router_for(shape, None, on_cpu=on_cpu))
    router.set_capture_fn(recorded.append)
    _, ids = select(router, logits, dtype)
    assert ids.dtype == dtype
    assert ids.tolist() == recorded[0].tolist() == logits.topk(2).indices.tolist()
    assert select(router, logits[:0], dtype)[1].shape == (0, 2)


def test_the_gate_traces_whole_as_vllms_cpu_backend_needs(padding):
    shape = SHAPES["DeepSeek-V3"]
    router, logits = switched_on(router_for(shape, shape.bias(), on_cpu=True)), shape.logits(4)
    with padding(torch.arange(4) >= 3), torch.compiler.set_stance("default"):
        traced = torch.compile(select, backend="eager", fullgraph=True)(router, logits)
        assert router._compute_routing.was_called
        torch.testing.assert_close(traced, select(router, logits))


def test_redundant_experts_need_not_fit_the_groups():
    shape = SHAPES["DeepSeek-V3"]
    bias, logits = shape.bias(), shape.logits(4)
    router = router_for(replace(shape, experts=shape.experts + 4), bias)
    router._compute_routing = Gate(router, num_experts=shape.experts)
    expected = select(router_for(shape, bias, on_cpu=True), logits)
    assert_same_routing(select(router, logits), expected)


def test_a_bias_that_is_loaded_later_is_used():
    shape = SHAPES["Kimi K2"]
    router = switched_on(router_for(shape, torch.nn.Parameter(shape.bias())))
    router.e_score_correction_bias.data = torch.arange(384.0)
    assert select(router, shape.logits(1))[1].tolist() == [list(range(383, 375, -1))]


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        (Shape(8, 2), {"custom_routing_function": max}, "CustomRoutingRouter has a formula"),
        (Shape(8, 2), {"custom_routing_function": max, "on_cpu": True}, "routing function"),
        (Shape(8, 2), {"hash_indices_table": torch.zeros(4, 2)}, "token ids"),
        (Shape(8, 2, biased=True), {"bias_vl": torch.zeros(8)}, "token ids"),
        (Shape(8, 2, groups=2, top_groups=1), {"num_fused_shared_experts": 1}, "shared experts"),
        (Shape(8, 2, groups=8, top_groups=4), {}, "no more than one expert"),
        (Shape(8, 2, groups=3, top_groups=2), {}, "groups is 3"),
        (Shape(128, 65), {}, "k is 65"),
    ],
)
def test_other_formulas_are_declined_with_the_reason(shape, options, reason):
    with pytest.raises(ValueError, match=reason):
        Gate(router_for(shape, shape.bias(), **options))
