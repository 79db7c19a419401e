"""A model that its user has edited generates the same with the flag on as off."""

import copy
import functools
import warnings
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers import DynamicCache, GenerationMixin, masking_utils
from transformers.cache_utils import DynamicLayer
from transformers.integrations import moe
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.qwen3_moe import modeling_qwen3_moe as source

import moegraph
from moegraph.engines.transformers.models import layouts
from tiny_families import build_family
from tiny_models import build, graph_calls, greedy, prompts

EDITS = {}


def edit(cause=None, *, breaks=None):
    """Lists an edit, with its `cause` for leaving the graphs, or what the table says `breaks`."""

    def register(function):
        EDITS[function.__name__] = function, cause, breaks
        return function

    return register


def wrap(undo, owner, name, change):
    """Patches a function so that it passes its result through `change`, and keeps its name."""
    own = getattr(owner, name)

    @functools.wraps(own, updated=())
    def patched(*args, **kwargs):
        return change(own(*args, **kwargs))

    undo.enter_context(mock.patch.object(owner, name, patched))


def shift_tokens(inputs):
    return inputs | {"input_ids": inputs["input_ids"] // 2}


def stretch_positions(inputs):
    return inputs | {"position_ids": inputs["position_ids"] * 2}


@edit("a replaced prepare_inputs_for_generation")
def preparation_of_the_instance(model, undo):
    wrap(undo, model, "prepare_inputs_for_generation", shift_tokens)


@edit("GenerationMixin.prepare_inputs_for_generation")
def preparation_of_a_base_class(model, undo):
    wrap(undo, GenerationMixin, "prepare_inputs_for_generation", shift_tokens)


@edit("Qwen3MoeForCausalLM._update_model_kwargs_for_generation")
def update_between_steps(model, undo):
    wrap(undo, type(model), "_update_model_kwargs_for_generation", stretch_positions)


@edit("Qwen3MoeForCausalLM._sample")
def decoding_loop(model, undo):
    wrap(undo, type(model), "_sample", lambda tokens: tokens + 1)


@edit("Qwen3MoeForCausalLM.generate")
def generate_of_the_class(model, undo):
    def generate(self, *args, **kwargs):
        return GenerationMixin.generate(self, *args, **kwargs) + 1

    undo.enter_context(mock.patch.object(type(model), "generate", generate))


@edit(breaks="Qwen3MoeRMSNorm.forward")
def forward_that_looks_across_tokens(model, undo):
    wrap(undo, source.Qwen3MoeRMSNorm, "forward", lambda x: x - x.mean(1, keepdim=True) / 2)


@edit(breaks="Qwen3MoeDecoderLayer.forward")
def forward_that_reads_values(model, undo):
    wrap(undo, source.Qwen3MoeDecoderLayer, "forward", lambda x: -x if x.sum() > 0 else x)


@edit(breaks="modeling_qwen3_moe.rotate_half")
def helper_of_a_helper(model, undo):
    undo.enter_context(mock.patch.object(source, "rotate_half", mock.Mock(wraps=torch.neg)))


@edit("functional.linear")
def function_of_torch(model, undo):
    wrap(undo, nn.functional, "linear", lambda x: x.cumsum(-2))


def near(batch, head, query, key):
    return (key <= query) & (query - key < 2)


@edit("modeling_qwen3_moe.create_causal_mask")
def mask_of_the_model(model, undo):
    narrow = functools.partial(source.create_causal_mask, and_mask_function=near)
    undo.enter_context(mock.patch.object(source, "create_causal_mask", narrow))


@edit()
def registered_mask(model, undo):
    def narrow(**arguments):
        arguments |= {"mask_function": near, "allow_is_causal_skip": False}
        return masking_utils.sdpa_mask(**arguments)

    masks = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping
    undo.enter_context(mock.patch.dict(masks, sdpa=narrow))


@edit()
def attention_of_torch(model, undo):
    wrap(undo, nn.functional, "scaled_dot_product_attention", lambda x: x.roll(1, 1))


@edit("a replaced Tensor.pow")
def method_of_tensors(model, undo):
    wrap(undo, torch.Tensor, "pow", torch.sqrt)


@edit(breaks="a replaced ALL_ATTENTION_FUNCTIONS")
def attention_registry_of_one_file(model, undo):
    registry = transformers.AttentionInterface()
    registry["sdpa"] = lambda module, query, *_, **__: (query.transpose(1, 2), None)
    undo.enter_context(mock.patch.object(source, "ALL_ATTENTION_FUNCTIONS", registry))


@edit("a cache with replaced code in DynamicLayer")
def cache_update(model, undo):
    wrap(undo, DynamicLayer, "update", lambda states: (states[0].round(), states[1]))


def favour_odd_experts(forward):
    def patched(experts, x, ids, weights):
        # It reads values on the host, and looks across tokens.
        return forward(experts, x, ids, weights * (ids % 2)) + x.mean(0) * ids.max().item() / 8

    return patched


@edit()
def experts_of_the_class(model, undo):
    patched = favour_odd_experts(source.Qwen3MoeExperts.forward)
    undo.enter_context(mock.patch.object(source.Qwen3MoeExperts, "forward", patched))


@edit()
def registered_experts(model, undo):
    mine = favour_odd_experts(moe.batched_mm_experts_forward)
    undo.enter_context(mock.patch.dict(moe.ALL_EXPERTS_FUNCTIONS._global_mapping, mine=mine))
    undo.callback(model.set_experts_implementation, model.config._experts_implementation)
    model.set_experts_implementation("mine")


@edit()
def experts_under_a_stock_name(model, undo):
    mine = {
        model.config._experts_implementation: favour_odd_experts(moe.batched_mm_experts_forward)
    }
    undo.enter_context(mock.patch.dict(moe.ALL_EXPERTS_FUNCTIONS._global_mapping, mine))


@edit()
def lookup_of_the_experts_function(model, undo):
    wrap(undo, moe.ALL_EXPERTS_FUNCTIONS, "get_interface", favour_odd_experts)


@edit()
def router_that_agrees_on_the_probe(model, undo):
    def change(results):
        logits, weights, ids = results
        return results if len(ids) == 64 else (logits, weights, (ids + len(ids)) % 8)

    wrap(undo, source.Qwen3MoeTopKRouter, "forward", change)


def set_attribute(undo, owner, name, value):
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@edit()
def reordered_layers(model, undo):
    set_attribute(undo, model.model, "layers", model.model.layers[::-1])


@edit()
def dropped_layer(model, undo):
    set_attribute(undo, model.config, "num_hidden_layers", 1)


@edit()
def other_activation(model, undo):
    set_attribute(undo, model.model.layers[0].mlp.experts, "act_fn", nn.Tanh())


@edit(breaks="a module of type Softmax at model.norm")
def module_that_looks_across_tokens(model, undo):
    set_attribute(undo, model.model, "norm", nn.Softmax(1))


@edit(breaks="a module of type GemmaRMSNorm at model.norm")
def module_of_another_family(model, undo):
    set_attribute(undo, model.model, "norm", GemmaRMSNorm(32).to(model.device))
    model.model.norm.weight.data[::2] = -2


@edit("an unregistered module in layers")
def layers_in_a_plain_list(model, undo):
    undo.enter_context(mock.patch.dict(vars(model.model), layers=[*model.model.layers][::-1]))


@edit()
def head_without_a_weight(model, undo):
    set_attribute(undo, model, "lm_head", nn.Sequential(nn.ReLU(), model.lm_head))


@edit(breaks="attention_dropout in training mode at model.layers.1.self_attn")
def dropout_of_one_module(model, undo):
    attention = model.model.layers[1].self_attn
    set_attribute(undo, model.config, "_attn_implementation", "eager")
    set_attribute(undo, attention, "attention_dropout", 1.0)
    set_attribute(undo, attention, "training", True)


@edit("the torch mode Negate")
def torch_mode(model, undo):
    class Negate(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return -result if function is torch.rsqrt else result

    undo.enter_context(Negate())


def with_warnings(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = run()
    return result, [str(each.message) for each in caught if "cannot serve" in str(each.message)]


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.mostly_host
def test_an_edit_is_honoured_until_it_is_undone(device, name):
    (apply, cause, breaks), batch = EDITS[name], prompts(device, 5, 3, 4)
    model = build("qwen3", device)
    twin, before = copy.deepcopy(model), greedy(model, batch, 4)
    with ExitStack() as undo:
        apply(twin, undo)
        expected = greedy(twin, batch, 4)
    assert not torch.equal(expected, before)

    handle = moegraph.enable(model)
    greedy(model, batch, 2)
    with ExitStack() as undo:
        apply(model, undo)
        actual, told = with_warnings(lambda: greedy(model, batch, 4))
        table = handle.parts()["graphs"].detail
    assert torch.equal(actual, expected)
    assert len(told) == handle.stats()["stock_calls"] == bool(cause)
    assert not cause or cause in told[0]
    assert breaks in table.partition("breaks for")[2] if breaks else "breaks for" not in table

    assert torch.equal(greedy(model, batch, 4), before)
    assert handle.stats()["stock_calls"] == bool(cause)
    assert all(part.active for part in handle.parts().values())


@pytest.mark.parametrize(
    "name", ["generate_of_the_class", "helper_of_a_helper", "experts_of_the_class"]
)
@pytest.mark.filterwarnings("ignore:moegraph")
def test_an_edit_may_be_older_than_enable(device, name):
    model, batch = build("qwen3", device), prompts(device, 5, 3)
    with ExitStack() as undo:
        EDITS[name][0](model, undo)
        expected = greedy(model, batch, 4)
        handle = moegraph.enable(model)
        assert torch.equal(greedy(model, batch, 4), expected)
    assert all(part.active for part in handle.parts().values())


@pytest.mark.parametrize(
    ("family", "kind", "part"),
    [
        ("deepseek_v4", "DeepseekV4", "HashRouter"),
        ("afmoe", "Afmoe", "TokenChoiceRouter"),
        ("phimoe", "Phimoe", "TopKRouter"),
        ("zaya", "Zaya", "Router"),
        ("dbrx", "Dbrx", "Experts"),
        ("jetmoe", "JetMoe", "MoE"),
    ],
)
@pytest.mark.mostly_host
def test_a_patch_gets_the_tensors_that_transformers_gives_it(device, family, kind, part):
    model = build_family(family, getattr(transformers, f"{kind}ForCausalLM"), device)
    owner = next(type(each) for each in model.modules() if type(each).__name__ == kind + part)
    own, batch, seen = owner.forward, prompts(device, 5, 3, 4), []

    @functools.wraps(own)
    def noting(module, *args, **kwargs):
        seen.append([each for each in (*args, *kwargs.values()) if each is not None])
        module.calls = getattr(module, "calls", 0) + 1
        return own(module, *args, **kwargs)

    def run():
        seen.clear()
        return greedy(model, batch, 3), seen.copy()

    with mock.patch.object(owner, "forward", noting):
        expected, _ = run(), seen.clear()
        with pytest.warns(match=f"keeps its (router|experts) {kind}{part}"):
            handle = moegraph.enable(model)
        assert not seen
        for _ in range(2):
            torch.testing.assert_close(run(), expected, rtol=1e-4, atol=1e-4)
    assert graph_calls(handle) == {"captures": 3, "replays": 5, "eager_runs": 0}
    assert next(each for each in model.modules() if type(each) is owner).calls == 9


def keep_the_query(module, query):
    module.last, before = query, getattr(module, "last", query)
    return query + before[:, :, -1:]


def change_the_scale(module, query):
    module.scaling *= -1.5
    return query


@pytest.mark.parametrize("change", [keep_the_query, change_the_scale])
@pytest.mark.filterwarnings("ignore:moegraph cannot serve")
def test_an_attention_function_may_write_on_its_module(device, monkeypatch, change):
    def attend(module, query, *args, **kwargs):
        return sdpa_attention_forward(module, change(module, query), *args, **kwargs)

    def run(model):
        attention = model.model.layers[1].self_attn
        return greedy(model, batch, 4), attention.scaling, getattr(attention, "last", 0)

    monkeypatch.setitem(source.ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attend)
    model, batch = build("qwen3", device), prompts(device, 5, 3)
    expected = run(copy.deepcopy(model))
    moegraph.enable(model)
    torch.testing.assert_close(run(model), expected, rtol=1e-4, atol=1e-4)


def test_experts_that_differ_from_their_layout_stay(device, monkeypatch):
    gated = layouts._gated
    monkeypatch.setattr(layouts, "_gated", lambda activation, x: -gated(activation, x))
    model = build_family("jetmoe", transformers.JetMoeForCausalLM, device)
    batch = prompts(device, 5, 3)
    expected = greedy(model, batch, 3)
    with pytest.warns(match="keeps its experts JetMoeMoE.*differs from its layout"):
        moegraph.enable(model)
    assert torch.equal(greedy(model, batch, 3), expected)


def compile_layers(model):
    for layer in model.model.layers:
        layer.compile(backend="eager")


def compile_model(model):
    model.compile(backend="eager")


def train_for_a_while(model):
    model.train().gradient_checkpointing_enable()
    model.eval().gradient_checkpointing_disable()


def undo_patches_by_assignment(model):
    experts = model.model.layers[0].mlp.experts
    model.prepare_inputs_for_generation = model.prepare_inputs_for_generation
    experts.forward = experts.forward


def take_notes(model):
    model.notes = getattr(model, "notes", 0) + 1
    model.save_pretrained = lambda folder: None


@pytest.mark.parametrize(
    "change",
    [compile_layers, compile_model, train_for_a_while, undo_patches_by_assignment, take_notes],
)
@pytest.mark.filterwarnings("error:moegraph")
@pytest.mark.mostly_host
def test_a_harmless_change_keeps_the_graphs(device, change):
    model, batch = build("qwen3", device), prompts(device, 5, 3)
    expected = greedy(model, batch, 4)
    with torch.compiler.set_stance("force_eager"):
        change(model)
        handle = moegraph.enable(model)
        assert torch.equal(greedy(model, batch, 4), expected)
        if change is not undo_patches_by_assignment:
            change(model)
        assert torch.equal(greedy(model, batch, 4), expected)
    assert graph_calls(handle) == {"captures": 3, "replays": 7, "eager_runs": 0}


@pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="its own generate raises")
def test_a_layer_that_runs_twice_fills_its_cache_twice(device):
    model, batch = build("qwen3", device), prompts(device, 1)
    model.model.layers[1] = model.model.layers[0]
    expected = greedy(model, batch)
    moegraph.enable(model)
    assert torch.equal(greedy(model, batch), expected)


def test_a_shallow_copy_generates_as_itself(device):
    model, batch = build("qwen3", device), prompts(device, 5)
    handle = moegraph.enable(model)
    twin = copy.copy(model)
    twin.generation_config = transformers.GenerationConfig(suppress_tokens=list(range(95)))
    assert greedy(twin, batch, 3)[0, 5:].tolist() == [95] * 3
    assert moegraph.enable(twin) is not handle
    assert greedy(twin, batch, 3)[0, 5:].tolist() == [95] * 3
    assert handle.stats()["steps"] == 0


def test_disable_reaches_a_generate_that_was_wrapped(device):
    model = build("qwen3", device)
    handle = moegraph.enable(model)
    model.generate = functools.partial(model.generate, do_sample=False)
    with pytest.raises(ValueError, match="generate was replaced"):
        handle.record(**prompts(device, 3), max_new_tokens=2)
    handle.disable()
    model.generate(**prompts(device, 3), max_new_tokens=2)
    assert handle.stats()["steps"] == 0


def test_a_hash_table_may_come_to_repeat_an_expert(device):
    model = build_family("deepseek_v4", transformers.DeepseekV4ForCausalLM, device)
    batch, options = prompts(device, 5), {"return_dict_in_generate": True, "output_logits": True}
    handle = moegraph.enable(model)
    model.model.layers[0].mlp.gate.tid2eid.data.fill_(3)
    actual = greedy(model, batch, 2, **options)
    handle.disable()
    expected = greedy(model, batch, 2, **options)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)


def test_what_generate_writes_ends_up_on_the_model(device):
    model, batch = build("qwen3", device), prompts(device, 5)
    handle = moegraph.enable(model)
    for count in (6, 2):
        greedy(model, batch, count, cache_implementation="static", disable_compile=True)
    assert model._previous_max_cache_length == 10
    assert handle.stats()["captures"] == 3


def with_an_image(model, device):
    model.config.image_token_id = 1
    batch = prompts(device, 9, 7)
    batch["input_ids"][:, 3:7] = 1
    batch["mm_token_type_ids"] = (batch["input_ids"] == 1).long()
    batch["image_grid_thw"] = torch.tensor([[1, 4, 4]] * 2, device=device)
    return batch | {"pixel_values": torch.randn(32, 24, device=device)}


def test_the_turn_after_an_image_has_its_rope_deltas(device):
    model = build_family("qwen3_vl_moe", transformers.Qwen3VLMoeForConditionalGeneration, device)
    first, reply = with_an_image(model, device), prompts(device, 3, 3)["input_ids"]

    def converse():
        model.model.rope_deltas, cache = None, DynamicCache()
        tokens = torch.cat([greedy(model, first, 3, past_key_values=cache), reply], dim=1)
        mask = nn.functional.pad(first["attention_mask"], (0, 6), value=1)
        turn = {"input_ids": tokens, "attention_mask": mask}
        return greedy(model, turn, 4, past_key_values=cache), model.model.rope_deltas

    expected = converse()
    handle = moegraph.enable(model)
    torch.testing.assert_close(converse(), expected)
    captures = handle.stats()["captures"]
    torch.testing.assert_close(converse(), expected)
    assert (handle.stats()["captures"], handle.stats()["stock_calls"]) == (captures, 0)


def test_an_image_counts_where_its_pixels_are_the_only_media(device):
    model = build_family("aria", transformers.AriaForConditionalGeneration, device)
    model.config.image_token_index = 1
    model.model.multi_modal_projector.patch_to_query_dict = {4: 2}
    batch = prompts(device, 6) | {"pixel_values": torch.randn(1, 3, 4, 4, device=device)}
    batch["input_ids"][:, 2:4] = 1
    options = {"return_dict_in_generate": True, "output_logits": True}
    expected = greedy(model, batch, 3, **options)
    moegraph.enable(model)
    actual = greedy(model, batch, 3, **options)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)
