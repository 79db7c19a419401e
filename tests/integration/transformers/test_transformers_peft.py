"""peft's adapters, on a model that is enabled."""

import copy
import gc
import weakref

import peft
import pytest
import torch
import transformers
from peft.helpers import rescale_adapter_scale

import moegraph
from moegraph.engines.transformers import watch
from moegraph.engines.transformers.generate import runners
from moegraph.engines.transformers.watch import Watch
from tiny_families import build_family
from tiny_models import (
    assert_as_stock,
    breaks_in_decoding,
    build,
    exhaustive,
    graph_calls,
    greedy,
    prompts,
    stock_choices,
)

pytestmark = [
    pytest.mark.filterwarnings("error:moegraph cannot serve"),
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
]

SOFT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
EVERYTHING = {
    "target_modules": ["q_proj", "o_proj", "embed_tokens", "lm_head"],
    "target_parameters": ["gate.weight", *EXPERTS],
}


def lora(**settings):
    defaults = {"task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 3, "init_lora_weights": False}
    return peft.LoraConfig(**defaults | {"target_modules": ["q_proj", "v_proj"]} | settings)


def adapt(model, config=None, **others):
    """Wraps `model`, with further adapters by name."""
    adapted = peft.get_peft_model(model, config or lora())
    for name, other in others.items():
        adapted.add_adapter(name, other)
    return adapted.to(model.device).eval()


def one_layer(device, family="qwen3", **settings):
    return build(family, device, num_hidden_layers=1, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        EVERYTHING,
        exhaustive({"target_modules": "all-linear"}),
        exhaustive({"target_modules": ["k_proj"], "use_rslora": True, "lora_bias": True}),
        exhaustive({"lora_dropout": 0.5}),
        exhaustive({"target_modules": [], "target_parameters": ["q_proj.weight"]}),
    ],
)
def test_a_decoding_step_with_lora_is_one_graph(device, settings):
    # Decoding picks few of so many experts, and the prompt all.
    model, batch = build("qwen3", device, num_experts=32), prompts(device, 5, 3, 4)
    plain = greedy(model, batch, 4)
    adapted = adapt(model, lora(**settings))
    handle = moegraph.enable(adapted)
    assert moegraph.enable(model) is handle
    assert not torch.equal(assert_as_stock(adapted, batch), plain)
    assert_as_stock(adapted, prompts(device, 2, 4, 4, 1))
    assert graph_calls(handle) == {"captures": 3, "replays": 7, "eager_runs": 0}
    assert breaks_in_decoding(handle) == 0
    assert all(part.active for part in handle.parts().values())
    assert "LoRA in" in handle.parts()["graphs"].detail


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("deepseek_v3", "DeepseekV3ForCausalLM"),
        ("qwen2_moe", "Qwen2MoeForCausalLM"),
        ("gpt_oss", "GptOssForCausalLM"),
        ("qwen3_next", "Qwen3NextForCausalLM"),
        ("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration"),
        ("llama4", "Llama4ForCausalLM"),
    ],
)
@pytest.mark.filterwarnings("ignore:moegraph. Llama4ForCausalLM keeps its router")
def test_lora_on_all_projections_and_experts_of_a_family(device, family, kind):
    model = build_family(family, getattr(transformers, kind), device)
    linear = [name for name, each in model.named_modules() if type(each) is torch.nn.Linear]
    adapted = adapt(model, lora(target_modules=linear, target_parameters=EXPERTS))
    handle = moegraph.enable(adapted)
    assert_as_stock(adapted, prompts(device, 5, 3))
    assert_as_stock(adapted, prompts(device, 1))
    assert "breaks for" not in handle.parts()["graphs"].detail


def test_a_switch_counts_at_the_next_call_and_keeps_the_graphs(device):
    settings = {"target_parameters": ["experts.down_proj"], "modules_to_save": ["lm_head"]}
    adapted = adapt(one_layer(device), lora(**settings), other=lora(r=3, target_modules=["o_proj"]))
    adapted.lm_head.modules_to_save["default"].weight.data.neg_()
    handle, batch, results = moegraph.enable(adapted), prompts(device, 1), set()
    for _ in range(8):
        for name in ("default", "other"):
            adapted.set_adapter(name)
            results.add(tuple(assert_as_stock(adapted, batch)[0].tolist()))
        with adapted.disable_adapter():
            results.add(tuple(assert_as_stock(adapted, batch)[0].tolist()))
    assert len(results) == 3
    # For each: the first step, which fills transformers' cache, and the others.
    assert graph_calls(handle) == {"captures": 6, "replays": 90, "eager_runs": 0}
    assert sum(handle.stats()["tokens_per_expert"][0]) == 96 * 2


def test_a_switch_back_does_not_examine_the_model_again(device, monkeypatch):
    adapted, made = adapt(one_layer(device), other=lora()), []
    monkeypatch.setattr(watch, "Watch", lambda model: made.append(model) or Watch(model))
    handle = moegraph.enable(adapted)
    for factor in (1, 2, 3):
        for name in ("other", "default"):
            adapted.set_adapter(name)
            with rescale_adapter_scale(adapted, factor):
                assert "LoRA in 2 modules" in handle.parts()["graphs"].detail
    assert len(made) == 2


def test_a_switch_during_a_call_counts_from_the_next_step(device):
    adapted, batch = adapt(one_layer(device), other=lora()), prompts(device, 1)

    def switch(input_ids, scores):
        adapted.set_adapter("other" if input_ids.shape[1] in (3, 4) else "default")
        return torch.zeros(1, dtype=torch.bool, device=device)

    handle = moegraph.enable(adapted)
    with pytest.warns(match="cannot serve a change of the model .a switch of adapters"):
        assert_as_stock(adapted, batch, stopping_criteria=[switch])
    assert handle.stats()["steps"] == 2


def test_scalings_and_weights_change_without_a_capture(device):
    adapted, batch = adapt(one_layer(device), lora(**EVERYTHING)), prompts(device, 1)
    handle = moegraph.enable(adapted)
    before = assert_as_stock(adapted, batch)
    for factor in (0.0, -0.3, 2):
        with rescale_adapter_scale(adapted, factor):
            assert not torch.equal(assert_as_stock(adapted, batch), before)
    optimizer = torch.optim.SGD([p for p in adapted.parameters() if p.requires_grad], lr=1)
    adapted.train()(before, labels=before).loss.backward()
    optimizer.step()
    assert not torch.equal(assert_as_stock(adapted.eval(), batch), before)
    assert handle.stats()["captures"] == 2


def test_merging_and_unloading(device):
    model, batch = one_layer(device), prompts(device, 1)
    plain, adapted = greedy(model, batch, 4), adapt(model, lora(**EVERYTHING))
    handle = moegraph.enable(adapted)
    expected = assert_as_stock(adapted, batch)
    adapted.merge_adapter()
    assert torch.equal(assert_as_stock(adapted, batch), expected)
    assert "LoRA" not in handle.parts()["graphs"].detail
    with adapted.disable_adapter():  # which unmerges at the next call
        assert torch.equal(greedy(adapted, batch, 4), plain)
    assert not adapted.get_model_status().merged_adapters
    assert torch.equal(assert_as_stock(adapted, batch), expected)

    layer = weakref.ref(model.lm_head)
    assert adapted.merge_and_unload() is model
    assert torch.equal(assert_as_stock(model, batch), expected)
    assert torch.equal(handle.record(**batch, max_new_tokens=4)[0], expected)
    del adapted
    gc.collect()
    assert layer() is None


def test_adapters_that_transformers_loads(device, tmp_path):
    model, batch = one_layer(device), prompts(device, 1)
    adapt(copy.deepcopy(model)).save_pretrained(tmp_path)
    handle = moegraph.enable(model)
    model.load_adapter(str(tmp_path), "loaded")
    model.add_adapter(lora(target_modules=["v_proj", "o_proj"]), "added")
    model.set_adapter(["added", "loaded"])
    both = assert_as_stock(model, batch)
    assert breaks_in_decoding(handle) == 0
    model.disable_adapters()
    assert not torch.equal(assert_as_stock(model, batch), both)
    model.enable_adapters()
    assert torch.equal(assert_as_stock(model, batch), both)
    assert handle.stats()["captures"] == 4


@pytest.mark.exhaustive
def test_two_adapters_on_the_same_parameters(device):
    adapted = adapt(one_layer(device), lora(**EVERYTHING), other=lora(**EVERYTHING, r=3))
    adapted.base_model.set_adapter(["other", "default"])
    handle = moegraph.enable(adapted)
    assert_as_stock(adapted, prompts(device, 6))
    assert breaks_in_decoding(handle) == 0


@pytest.mark.exhaustive
def test_only_so_many_selections_keep_their_graphs(device, monkeypatch):
    monkeypatch.setattr(runners, "MOST_SETTINGS", 2)
    adapted, batch = adapt(one_layer(device), b=lora(), c=lora()), prompts(device, 1)
    handle, made = moegraph.enable(adapted), weakref.WeakSet()
    for name in ("default", "b", "c") * 2:
        adapted.set_adapter(name)
        assert_as_stock(adapted, batch)
        made.add(handle._runner)
    gc.collect()
    assert len(made) == 2
    assert graph_calls(handle) == {"captures": 12, "replays": 12, "eager_runs": 0}


def test_each_row_may_name_its_adapter(device):
    adapted, batch = adapt(one_layer(device), other=lora(r=3)), prompts(device, 4, 4, 3)
    handle = moegraph.enable(adapted)
    first = assert_as_stock(adapted, batch, adapter_names=["other", "__base__", "default"])
    names = ["default", "other", "other"]
    second = assert_as_stock(adapted, batch, adapter_names=names)
    assert not torch.equal(first, second)
    assert (handle.stats()["captures"], breaks_in_decoding(handle)) == (3, 2)
    assert torch.equal(handle.record(**batch, max_new_tokens=4, adapter_names=names)[0], second)


IA3 = {"target_modules": ["v_proj"], "feedforward_modules": [], "init_ia3_weights": False}
LOHA = {"target_modules": ["v_proj"], "r": 2, "init_weights": False}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (lora(use_dora=True), "a LoRA of type DoraLinearVariant"),
        (lora(lora_dropout=0.5), "dropout in training mode"),
        exhaustive(lora(alora_invocation_tokens=[5, 6]), "a LoRA of type ALoraLinearVariant"),
        exhaustive(lora(trainable_token_indices=[5]), "a module of type TrainableTokensWrapper"),
        exhaustive(peft.IA3Config(task_type="CAUSAL_LM", **IA3), "a module of type Linear"),
        exhaustive(peft.LoHaConfig(**LOHA), "a module of type Linear"),
    ],
)
def test_another_kind_of_adapter_costs_breaks(device, config, cause):
    adapted, batch = adapt(one_layer(device), copy.deepcopy(config)).train(), prompts(device, 5, 4)
    batch["input_ids"][0, 2:4] = torch.tensor([5, 6])
    handle = moegraph.enable(adapted)
    assert_as_stock(adapted, batch)
    assert f"breaks for {cause}" in handle.parts()["graphs"].detail
    assert 1 <= breaks_in_decoding(handle) <= 2


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:moegraph. .* keeps its")
def test_lora_on_experts_that_stay_the_model_s(device):
    adapted = adapt(one_layer(device), lora(target_parameters=EXPERTS))
    experts = adapted.get_base_model().model.layers[0].mlp.experts.get_base_layer()
    experts.register_forward_hook(lambda module, args, output: -output)
    handle = moegraph.enable(adapted)
    assert_as_stock(adapted, prompts(device, 5, 3))
    assert breaks_in_decoding(handle) == 1


@pytest.mark.exhaustive
def test_lora_on_a_router_s_projection_keeps_that_router(device):
    model = build_family("hunyuan_v1_moe", transformers.HunYuanMoEV1ForCausalLM, device)
    adapted, batch = adapt(model, lora(target_modules=r".*\.wg")), prompts(device, 5, 3)
    with pytest.warns(match="keeps its router HunYuanMoEV1Gate, because of a LoRA layer"):
        handle = moegraph.enable(adapted)
    assert_as_stock(adapted, batch)
    with adapted.disable_adapter():
        assert_as_stock(adapted, batch)
        assert handle.parts()["gate"].active


def test_a_recorded_routing_is_forced_through_the_adapter(device):
    adapted, batch = adapt(build("qwen3", device), lora(**EVERYTHING)), prompts(device, 4)
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    output, routing = moegraph.enable(adapted).record(**batch, **options)
    tokens, mask = output.sequences[:, :-1], routing.mask[:, :-1]
    own = stock_choices(adapted, tokens, mask)[mask]
    assert torch.equal(routing.ids.long().sort().values, own.sort().values)
    with moegraph.force_routing(adapted, routing):
        logits = adapted(tokens).logits[:, -4:]
    torch.testing.assert_close(logits, torch.stack(output.logits, 1), rtol=1e-4, atol=1e-4)
    logits.square().sum().backward()
    assert adapted.get_base_model().model.layers[0].mlp.gate.lora_B["default"].weight.grad.any()


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(**SOFT),
        peft.PrefixTuningConfig(**SOFT),
        peft.PromptEncoderConfig(encoder_hidden_size=8, **SOFT),
    ],
    ids=lambda config: config.peft_type.name,
)
def test_a_learnt_prompt_is_honoured_and_the_graphs_return_without_it(device, config):
    model, batch = build("qwen3", device), prompts(device, 5, 3)
    plain, adapted = greedy(model, batch, 5), adapt(model, copy.deepcopy(config))
    expected = greedy(adapted, batch, 5)
    assert not torch.equal(expected, plain)

    handle = moegraph.enable(adapted)
    greedy(model, batch, 2)
    with pytest.warns(match="cannot serve a replaced prepare_inputs"):
        assert torch.equal(greedy(adapted, batch, 5), expected)
    with pytest.raises(ValueError, match="cannot serve a replaced prepare_inputs"):
        handle.record(**batch, max_new_tokens=2)
    assert torch.equal(greedy(model, batch, 5), plain)
    assert handle.stats()["stock_calls"] == 1
