"""SGLang's alignment wrapper on moegraph's alignment, and SGLang's Triton experts on that."""

import math

import pytest
import torch
from sglang.kernels.ops.moe.moe_align_small_numel import moe_align_small_numel
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe, override_config
from sglang.srt.layers.moe.token_dispatcher.standard import _map_topk_ids_to_local_experts

import moegraph
from moe_layers import SHAPES, expert_layer, expert_weights
from routers import (
    expert_parallelism,
    forward_pass,
    router_for,
    select,
    select_without_moegraph,
)

pytestmark = pytest.mark.usefixtures("poisoned_buffers")


def blocks_of(ids, block, labels):
    """(label, pairs) of each block, for experts in the order of `labels`."""
    flat, blocks = ids.flatten(), []
    for label in labels:
        pairs = (flat == label).nonzero().flatten().tolist()
        pairs += [len(flat)] * (-len(pairs) % block)
        blocks += [(label, pairs[at : at + block]) for at in range(0, len(pairs), block)]
    return blocks


@pytest.mark.parametrize(("experts", "k"), [(384, 8), (257, 9), (128, 8), (4, 8)])
@pytest.mark.parametrize(("rows", "block"), [(0, 16), (1, 16), (33, 8), (33, 48), (600, 128)])
@pytest.mark.parametrize(
    "option", [None, "ignore_invalid_expert", "return_inactive_prefix_count", "pad_expert_ids"]
)
def test_the_wrapper_sorts_stably_and_writes_everything(experts, k, rows, block, option):
    ids = torch.randint(-experts // 2, experts, (rows, k), dtype=torch.int32).clamp_min(-1)
    options = {option: True} if option else {}
    sorted_ids, labels, total = fused_moe.moe_align_block_size(ids, block, experts, **options)

    live, dropped = blocks_of(ids, block, range(experts)), blocks_of(ids, block, [-1])
    if option == "return_inactive_prefix_count":
        expected = dropped + live
        assert total.tolist() == [len(expected) * block, len(dropped)]
    else:
        expected = live if option == "ignore_invalid_expert" else live + dropped
        assert total.tolist() == [len(expected) * block]
    expected += [(-1, [ids.numel()] * block)] * (len(labels) - len(expected))
    assert list(zip(labels.tolist(), sorted_ids.view(-1, block).tolist(), strict=True)) == expected


@pytest.mark.parametrize("marlin", [False, True])
def test_the_blocks_are_those_of_sglangs_triton_alignment(marlin):
    ids = torch.randint(-4, 12, (4, 8), dtype=torch.int32).clamp_min(-1)
    actual = fused_moe.moe_align_block_size(ids, 4, 384, return_inactive_prefix_count=marlin)
    expected = [torch.zeros_like(part) for part in actual]
    moe_align_small_numel(ids, 385, 4, *expected, write_inactive_prefix_count=marlin)

    def blocks(sorted_ids, labels, total):
        used = int(total[0]) // 4
        found = list(zip(labels[:used].tolist(), sorted_ids.view(-1, 4).tolist(), strict=False))
        return found if marlin else sorted(found)

    assert blocks(*actual) == blocks(*expected)
    assert torch.equal(actual[2], expected[2])


def triton_experts(x, gate_up, down, weights, ids, remote):
    tiles = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 1}
    with override_config(tiles):
        return fused_moe.fused_experts_impl(x, gate_up, down, weights, ids, filter_expert=remote)


@pytest.mark.parametrize(("name", "shared"), [("Kimi K2", 0), ("DeepSeek-V3", 1), ("Qwen3-MoE", 0)])
@pytest.mark.parametrize("remote", [False, True])
def test_the_founding_fault(name, shared, remote):
    """A bucket whose padded rows are NaN, with garbage in the id buffer and NaN in all others."""
    shape, live, bucket = SHAPES[name], 3, 4
    router, experts = router_for(shape, shared), shape.experts + shared
    assert torch.empty(1, dtype=torch.int32) > experts

    # This rank holds the second half of the experts, or all of them.
    first = shape.experts // 2 if remote else 0
    local = (torch.arange(experts, dtype=torch.int32) - first).clamp_min(-1)
    gate_up, down = (matrices.half() for matrices in expert_weights(experts - first))

    def layer(x, logits):
        with expert_parallelism(2 if remote else 1), forward_pass(live):
            weights, ids = select(router, logits)
        ids = _map_topk_ids_to_local_experts(ids, local)
        return triton_experts(x, gate_up, down, weights, ids, remote), ids

    x, logits = torch.randn(bucket, 32).half(), shape.logits(bucket)
    x[live:], logits[live:] = math.nan, math.nan
    output, ids = layer(x, logits)
    unpadded, live_ids = layer(x[:live], logits[:live])
    assert torch.equal(output[:live], unpadded)
    assert set(ids.flatten().tolist()) == set(live_ids.flatten().tolist())
    assert (live_ids == -1).any() == remote

    weights, ids = select_without_moegraph(router, logits[:live])
    expected = expert_layer(x[:live].float(), gate_up.float(), down.float(), weights, local[ids])
    torch.testing.assert_close(output[:live].float(), expected, rtol=1e-2, atol=1e-2)


def test_remote_experts_need_their_blocks(monkeypatch):
    """Without them the same layer gives NaN, so the test above can fail."""
    align = fused_moe.moe_align_block_size
    monkeypatch.setattr(fused_moe, "moe_align_block_size", lambda *args: align(*args, True))
    gate_up, down = (matrices.half() for matrices in expert_weights(2))
    ids = torch.tensor([[1, -1]], dtype=torch.int32)
    output = triton_experts(torch.randn(1, 32).half(), gate_up, down, torch.ones(1, 2), ids, True)
    assert output.isnan().all()


@pytest.mark.parametrize("marlin", [False, True])
def test_gate_and_alignment_replay(marlin):
    shape = SHAPES["Kimi K2"]
    router = router_for(shape)
    select(router, shape.logits(1))

    def step(logits):
        live = moegraph.live_rows()
        with forward_pass(len(logits) if live is None else live):
            _, ids = select(router, logits)
        sorted_ids, labels, _ = fused_moe.moe_align_block_size(
            ids, 16, shape.experts, return_inactive_prefix_count=marlin
        )
        # The expert that each pair is handed to.
        found = ids.new_zeros(ids.numel() + 1)
        found.scatter_(0, sorted_ids.long(), labels[:, None].expand(-1, 16).flatten())
        return found[:-1].view_as(ids)

    report = moegraph.check(step, shape.logits(3), buckets=(4, 8))
    assert report.ok and report.buckets, report
