"""The operations against the code of transformers that they stand in for."""

import pytest
import torch
import transformers
from torch.nn.functional import grouped_mm, silu
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2TopkRouter
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.deepseek_v4.modeling_deepseek_v4 import (
    DeepseekV4HashRouter,
    DeepseekV4TopKRouter,
)
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssTopKRouter
from transformers.models.minimax_m2.modeling_minimax_m2 import MiniMaxM2TopKRouter
from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import (
    Qwen3MoeSparseMoeBlock,
    Qwen3MoeTopKRouter,
)

import moegraph

HIDDEN = 64


def randomized(module, device):
    for tensor in module.requires_grad_(False).state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(std=0.1)
    return module.to(device)


def assert_routes_alike(router, device, *router_arguments, **options):
    logits, weights, ids = router(torch.randn(200, HIDDEN, device=device), *router_arguments)
    ours = moegraph.gate(logits, router.top_k, index_dtype=torch.int64, **options)

    # Some routers leave their picks unsorted.
    torch.testing.assert_close(ours.ids.sort().values, ids.sort().values)
    torch.testing.assert_close(
        ours.weights.gather(1, ours.ids.argsort()), weights.gather(1, ids.argsort())
    )


@pytest.mark.parametrize("renormalize", [False, True])
def test_qwen3_router(renormalize, device):
    config = transformers.Qwen3MoeConfig(hidden_size=HIDDEN, norm_topk_prob=renormalize)
    router = randomized(Qwen3MoeTopKRouter(config), device)
    assert_routes_alike(router, device, renormalize=renormalize)


def test_mixtral_router(device):
    config = transformers.MixtralConfig(hidden_size=HIDDEN)
    assert_routes_alike(randomized(MixtralTopKRouter(config), device), device)


def test_gpt_oss_router(device):
    config = transformers.GptOssConfig(hidden_size=HIDDEN)
    assert_routes_alike(randomized(GptOssTopKRouter(config), device), device)


def test_minimax_m2_router(device):
    router = randomized(
        MiniMaxM2TopKRouter(transformers.MiniMaxM2Config(hidden_size=HIDDEN)), device
    )
    bias = torch.randn(router.num_experts, device=device) / 10
    assert_routes_alike(router, device, bias, scoring="sigmoid", bias=bias)


def test_deepseek_v2_router(device):
    config = transformers.DeepseekV2Config(
        n_routed_experts=160,
        num_experts_per_tok=6,
        n_group=8,
        topk_group=3,
        topk_method="group_limited_greedy",
        routed_scaling_factor=16.0,
    )
    config.hidden_size = HIDDEN
    router = randomized(DeepseekV2TopkRouter(config), device)
    groups = {"groups": 8, "top_groups": 3, "group_score": "max"}
    assert_routes_alike(router, device, renormalize=False, scale=16.0, **groups)


def test_deepseek_v4_routers(device):
    config = transformers.DeepseekV4Config(hidden_size=HIDDEN, vocab_size=50)
    options = {"scoring": "sqrtsoftplus", "scale": config.routed_scaling_factor}
    learned = randomized(DeepseekV4TopKRouter(config), device)
    assert_routes_alike(learned, device, bias=learned.e_score_correction_bias, **options)

    hashed = randomized(DeepseekV4HashRouter(config), device)
    hashed.tid2eid.copy_(torch.rand(50, hashed.num_experts).topk(hashed.top_k).indices)
    tokens = torch.randint(50, (200,), device=device)
    assert_routes_alike(hashed, device, tokens, forced_ids=hashed.tid2eid[tokens], **options)


@pytest.mark.parametrize(("experts", "groups", "top_groups"), [(256, 8, 4), (384, 1, 1)])
def test_deepseek_v3_router(experts, groups, top_groups, device):
    config = transformers.DeepseekV3Config(
        n_routed_experts=experts, n_group=groups, topk_group=top_groups
    )
    config.hidden_size = HIDDEN
    router = randomized(DeepseekV3TopkRouter(config), device)
    assert_routes_alike(
        router,
        device,
        scoring="sigmoid",
        bias=router.e_score_correction_bias,
        scale=config.routed_scaling_factor,
        groups=groups,
        top_groups=top_groups,
    )


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1.0, 50, 1.0, 0.0),
        (0.7, 0, 0.9, 0.0),
        (1.3, 0, 1.0, 0.05),
        (0.6, 20, 0.95, 0.0),
        (1.5, 200, 0.8, 0.02),
    ],
)
def test_the_sampler_keeps_what_the_warpers_keep(temperature, top_k, top_p, min_p, device):
    logits = 3 * torch.randn(16, 5000, device=device)
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or logits.shape[1]),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    warped = warpers(None, logits.double())
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    wanted = logits.masked_fill(warped.isinf(), -torch.inf)
    assert torch.equal(moegraph.filter_logits(logits, **filters), wanted)

    draws = 4000
    positions = torch.arange(draws, device=device)
    tokens = moegraph.sample(logits[0].expand(draws, -1), seeds=3, positions=positions, **filters)[
        0
    ]
    expected = warped[0].softmax(-1) * draws
    seen = tokens.bincount(minlength=logits.shape[1])
    assert seen[expected == 0].sum() == 0
    assert ((seen - expected).abs() <= 5 * expected.sqrt() + 2).all()


@pytest.mark.parametrize(("rows", "block_size"), [(1, 1), (7, 16), (300, 8)])
def test_a_moe_layer_through_grouped_mm(rows, block_size, device):
    config = transformers.Qwen3MoeConfig(
        hidden_size=HIDDEN, moe_intermediate_size=32, num_experts=16, num_experts_per_tok=4
    )
    layer = randomized(Qwen3MoeSparseMoeBlock(config), device)
    x = torch.randn(rows, HIDDEN, device=device)
    padded = torch.cat([x, x.new_full((2, HIDDEN), torch.nan)])

    gating, alignment = moegraph.route(
        padded @ layer.gate.weight.T, 4, block_size, renormalize=False, num_valid=rows
    )
    ends = alignment.offsets[1:]
    y = moegraph.dispatch(padded, alignment)
    gate, up = grouped_mm(y, layer.experts.gate_up_proj.mT, offs=ends).chunk(2, dim=-1)
    y = grouped_mm(silu(gate) * up, layer.experts.down_proj.mT, offs=ends)
    result = moegraph.combine(y, alignment, gating.weights)

    torch.testing.assert_close(result[:rows], layer(x[None])[0])
    assert (result[rows:] == 0).all()
