"""With the flag, a layer's gate and alignment take no more launches than SGLang's own.

Its CUDA kernels cannot run here, so the numbers for default settings are read from its source, for
an H100. In the other tests its Triton gate runs in their place, and both sides are counted.
"""

import contextlib
import functools
import inspect
import logging

import pytest
import torch
from sglang.kernels.ops.moe.router import fused_moe_router_shim
from sglang.srt.layers.moe import fused_moe_triton, route_quant_handoff, topk
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe

from launches import launches
from moe_layers import DEEPSEEK_V4, SHAPES, Shape
from moegraph.engines.monitor import Monitor
from routers import expert_parallelism, forward_pass, router_for, select


@pytest.fixture(autouse=True)
def _cuda_branches(monkeypatch):
    monkeypatch.setattr(topk, "_is_cuda", True)
    monkeypatch.setattr(topk, "fused_topk_deepseek", None, raising=False)  # as without FlashInfer


def marlin(ids, experts):
    fused_moe_triton.moe_align_block_size(ids, 8, experts, return_inactive_prefix_count=True)


def triton(ids, experts):
    fused_moe.moe_align_block_size(ids, 16, experts)


@pytest.mark.parametrize("layer", [0, 1], ids=["first layer", "later layer"])
@pytest.mark.parametrize(
    ("shape", "shared", "backend", "flag_off", "flag_on"),
    [
        pytest.param(SHAPES["Kimi K2"], 0, marlin, 2, ["gate", "align"], id="Kimi K2"),
        pytest.param(Shape(128, 4), 0, marlin, 2, ["gate", "align"], id="GPT-OSS"),
        # SGLang joins the shared column to the routed ones again, with the flag off too.
        pytest.param(SHAPES["DeepSeek-V3"], 1, triton, 3, ["gate", "cat", "align"], id="V3"),
        pytest.param(SHAPES["Qwen3-MoE"], 0, triton, 2, ["gate", "align"], id="Qwen3"),
    ],
)
def test_the_flag_costs_no_launch(shape, shared, backend, flag_off, flag_on, layer):
    router, logits, hidden = router_for(shape, shared), shape.logits(16), torch.zeros(16, 1)
    monitor = Monitor(2, "cpu", logging.getLogger("engine"))
    monitor.totals_in_engine(0, logits)
    router.topk_config.moegraph_totals_for = functools.partial(monitor.totals_in_engine, layer)
    with forward_pass(11), launches() as launched:
        backend(select(router, logits, hidden)[1], shape.experts + shared)
    assert launched == flag_on and len(launched) <= flag_off
    assert sum(monitor.read()["tokens_per_expert"][layer]) == 11 * shape.k


def off_and_on(router, logits, hidden, **options):
    """The launches and the results of `select_experts`."""
    for function in (inspect.unwrap(topk.select_experts), topk.select_experts):
        function(hidden, logits, router.topk_config, **options)  # The first call fills caches.
        with launches() as launched:
            output = function(hidden, logits, router.topk_config, **options)
        yield launched, output


@pytest.mark.parametrize("shape", [DEEPSEEK_V4, SHAPES["Kimi K2"], SHAPES["Qwen3-MoE"]])
def test_under_expert_parallelism_the_gate_marks_the_padding(shape):
    router, count = router_for(shape), torch.tensor(3, dtype=torch.int32)
    with expert_parallelism(2):
        (off, theirs), (on, ours) = off_and_on(
            router, shape.logits(4), torch.zeros(4, 1), num_token_non_padded=count
        )
    assert on == ["gate"] and off[0] == "_router_triton_kernel"
    assert torch.equal(ours.topk_ids.sort().values, theirs.topk_ids.sort().values)
    assert (ours.topk_ids[3] == -1).all()


@contextlib.contextmanager
def staged(batch, hidden):
    """As Kimi K3 asks for its fused route, pack and quantisation."""
    route_quant_handoff.stage(hidden)
    yield
    route_quant_handoff.clear()


def gathered(batch, hidden):
    batch.dp_real_rows_gpu = torch.tensor([1, 2])
    return contextlib.nullcontext()


GROK = {"custom_routing_function": functools.partial(fused_moe_router_shim, 30.0)}


@pytest.mark.parametrize(
    ("shape", "options", "setting", "reason"),
    [
        (SHAPES["Kimi K2"], {}, staged, "quantises the activations"),
        (SHAPES["Kimi K2"], {}, gathered, "each data-parallel rank"),
        (DEEPSEEK_V4, {"fused_gate_packed_ids": True}, None, "packs the ids"),
        (Shape(8, 2, renormalize=False), GROK, None, "routing function of its own"),
        (Shape(128, 65), {}, None, "more than 64 experts"),
    ],
)
def test_what_we_cannot_match_stays_as_it_is(shape, options, setting, reason):
    router, hidden = router_for(shape, **options), torch.randn(4, 32)
    logits = torch.randn(8, 32) if options is GROK else shape.logits(4)
    with forward_pass(3) as batch, setting(batch, hidden) if setting else contextlib.nullcontext():
        (off, theirs), (on, ours) = off_and_on(router, logits, hidden)
    assert on == off and "gate" not in on
    assert type(ours) is type(theirs)
    torch.testing.assert_close(tuple(ours), tuple(theirs))
    assert reason in router.topk_config.moegraph_obstacle
