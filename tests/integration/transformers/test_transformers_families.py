"""Every MoE family of the installed transformers, and the patch of routers and experts."""

import copy
import functools
import logging

import pytest
import torch
import transformers

import moegraph
from family_walk import documented_rows, walk
from moegraph.engines.transformers.moe.patch import Patch
from tiny_families import build_family, build_untrained, moe_families
from tiny_models import as_if_released, build, greedy, prompts


def families():
    """The first family with each formula is always walked. The others are `exhaustive`."""
    gates = {row.split("`")[1]: row.split("|")[2] for row in documented_rows()}
    firsts = {gates.get(family): family for family in reversed(moe_families())}.values()
    return [
        pytest.param(family, marks=() if family in firsts else pytest.mark.exhaustive)
        for family in moe_families()
    ]


@pytest.mark.parametrize("family", families())
def test_a_family_replays_stock_s_tokens_as_the_docs_say(device, family):
    assert walk(family, device) in documented_rows(), "`python family_walk.py` rewrites the table"


def test_the_docs_list_no_other_family():
    if transformers.__version__.startswith("5.17."):
        pytest.skip("the table also has the families of later releases")
    assert [row.split("`")[1] for row in documented_rows()] == moe_families()


def assert_stock_tokens_by_replay(model, batch):
    expected = greedy(model, batch)
    handle = moegraph.enable(model)
    assert torch.equal(greedy(model, batch), expected)
    assert handle.stats()["replays"] > 0
    return handle


def test_a_router_that_fails_its_probe_stays(device, monkeypatch):
    model = build("mixtral", device)
    router = type(model.model.layers[0].mlp.gate)
    forward = router.forward

    def halved(self, hidden_states):
        logits, weights, ids = forward(self, hidden_states)
        return logits, weights / 2, ids

    monkeypatch.setattr(router, "forward", halved)
    as_if_released(monkeypatch, __name__)  # A user's code is not probed.
    with pytest.warns(match="keeps its router MixtralTopKRouter.*64 of 64 probe rows") as caught:
        parts = assert_stock_tokens_by_replay(model, prompts(device, 5, 3)).parts()
    assert caught[0].filename == __file__
    assert [name for name, part in parts.items() if not part.active] == ["gate"]


UNTRAINED = {
    "afmoe": transformers.AfmoeForCausalLM,
    "ernie4_5_moe": transformers.Ernie4_5_MoeForCausalLM,
    "deepseek_v4": transformers.DeepseekV4ForCausalLM,
}


def assert_stock_logits(model, batch):
    options = {"return_dict_in_generate": True, "output_logits": True}
    expected = type(model).generate(model, **batch, max_new_tokens=3, **options)
    actual = greedy(model, batch, 3, **options)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("error:moegraph")
@pytest.mark.parametrize("family", UNTRAINED)
def test_a_router_that_starts_at_zero_is_swapped_and_follows_loaded_weights(device, family):
    model = build_untrained(family, UNTRAINED[family], device, initializer_range=0.3)
    handle = moegraph.enable(model)
    assert_stock_logits(model, prompts(device, 5, 3))
    model.load_state_dict(build_family(family, UNTRAINED[family], device).state_dict())
    assert_stock_logits(model, prompts(device, 5, 3))
    assert handle.stats()["captures"] == 3


@pytest.mark.filterwarnings("error:moegraph")
def test_a_hash_table_may_repeat_an_expert_for_a_token_that_is_not_probed(device):
    model = build_family("deepseek_v4", transformers.DeepseekV4ForCausalLM, device)
    model.model.layers[0].mlp.gate.tid2eid[90] = 3
    batch = prompts(device, 5, 3)
    batch["input_ids"][:, -1] = 90
    moegraph.enable(model)
    assert_stock_logits(model, batch)


def test_experts_that_tie_do_not_fail_the_probe(device):
    model = build("mixtral", device)
    zeros, copies = (layer.mlp.gate.weight.data for layer in model.model.layers)
    zeros.zero_()
    copies[1:] = copies[0]
    assert [each.description for each in Patch(model).routers.values()] == [
        "renormalised softmax"
    ] * 2


def scale_weights(router):
    router.weight.mul_(2)


def drop_bias(router):
    router.moe_statics.e_score_correction_bias.zero_()


def shift_table(router):
    router.tid2eid.copy_(router.tid2eid.roll(1, 0))


@pytest.mark.parametrize(
    ("family", "fault"),
    [("ernie4_5_moe", scale_weights), ("ernie4_5_moe", drop_bias), ("deepseek_v4", shift_table)],
)
def test_zeros_do_not_hide_a_wrong_formula(device, monkeypatch, family, fault):
    model = build_untrained(family, UNTRAINED[family], device)
    kind = next(type(module) for module in model.modules() if "Router" in type(module).__name__)
    forward = kind.forward

    @functools.wraps(forward)
    def other(router, *args):
        router = copy.deepcopy(router)
        fault(router)
        return forward(router, *args)

    monkeypatch.setattr(kind, "forward", other)
    as_if_released(monkeypatch, __name__)
    assert "differs from its formula" in Patch(model).kept[kind.__name__]


def test_a_family_that_is_not_listed_is_told_so_and_generates(device, monkeypatch):
    monkeypatch.delitem(moegraph.engines.transformers.models.registry.FAMILIES, "mixtral")
    model, batch = build("mixtral", device), prompts(device, 5)
    expected = greedy(model, batch)
    with pytest.warns(match="keeps its router"):
        handle = moegraph.enable(model)
    with pytest.warns(match="cannot serve the architecture"):
        assert torch.equal(greedy(model, batch), expected)
    assert handle.stats()["stock_calls"] == 1


def test_an_image_prompt_is_the_model_s_and_decoding_replays(device):
    model = build_family("qwen3_vl_moe", transformers.Qwen3VLMoeForConditionalGeneration, device)
    model.config.image_token_id = 1
    batch = prompts(device, 9, 7)
    batch["input_ids"][:, 3:7] = 1
    batch["mm_token_type_ids"] = (batch["input_ids"] == 1).long()
    batch["image_grid_thw"] = torch.tensor([[1, 4, 4]] * 2, device=device)
    batch["pixel_values"] = torch.randn(32, 24, device=device)
    handle = assert_stock_tokens_by_replay(model, batch)
    assert handle.stats()["steps"] == 7
    options = {"suppress_tokens": [0, 1, *range(5, 96)], "new_tokens": 16}
    with_drafts = greedy(model, batch, prompt_lookup_num_tokens=1, **options)
    assert torch.equal(with_drafts, greedy(model, batch, **options))
    assert handle.stats()["accepted_tokens"] > 0


def test_enable_logs_one_table_and_leaves_the_generator_alone(device, caplog):
    model, state = build("deepseek", device), torch.get_rng_state()
    with caplog.at_level(logging.INFO, "moegraph"):
        moegraph.enable(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert caplog.messages == [
        "moegraph in transformers, for DeepseekV3ForCausalLM:\n"
        "  gate       active    sigmoid with bias, groups by their two best (2 layers)\n"
        "  alignment  active    2 layers\n"
        "  sampler    active    in the graph\n"
        "  graphs     active    breaks: 3 attention"
    ]


@torch.no_grad()
def test_a_patch_in_place_keeps_the_logits_and_is_undone(device):
    model, batch = build("deepseek", device), prompts(device, 5, 5)
    expected, classes = model(**batch).logits, [type(module) for module in model.modules()]
    patch = Patch(model)
    patch.apply(model)
    assert sum(type(m) is not kind for m, kind in zip(model.modules(), classes, strict=True)) == 4
    torch.testing.assert_close(model(**batch).logits, expected, rtol=1e-4, atol=1e-4)
    patch.restore()
    assert [type(module) for module in model.modules()] == classes
