"""A hook that edits the model has the effect that it has in transformers, or the call raises."""

import copy
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from transformers.models.granitemoe import modeling_granitemoe as source

import moegraph
from tiny_models import assert_as_stock, build, graph_calls, greedy, prompts

WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}
pytestmark = pytest.mark.filterwarnings("ignore:moegraph. .* keeps its")


def assert_as_a_copy(model, batch, add_hooks):
    """For hooks that leave the model changed. Gives the handle."""
    other, plain = copy.deepcopy(model), greedy(model, batch, 4, **WITH_LOGITS).logits
    handle = moegraph.enable(model)
    results = []
    for each in (other, model):
        add_hooks(each.model)
        results.append(greedy(each, batch, 4, **WITH_LOGITS).logits)
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)
    assert not torch.allclose(results[0][-1], plain[-1], atol=1e-2)
    return handle


def scale_later_attention(decoder):
    def hook(*_):
        decoder.layers[1].self_attn.scaling *= -1.5

    decoder.layers[0].register_forward_hook(hook)


def pick_one_expert_for_a_while(decoder):
    def narrow(block, args):
        block.router.top_k = 1

    def restore(block, args, output):
        block.router.top_k = 2

    decoder.layers[0].block_sparse_moe.register_forward_pre_hook(narrow)
    decoder.layers[0].block_sparse_moe.register_forward_hook(restore)


def scale_its_own_layer(decoder):
    def hook(self, args):
        self.residual_multiplier = self.residual_multiplier + 1

    decoder.layers[1].register_forward_pre_hook(hook)


@pytest.mark.filterwarnings("error:moegraph cannot serve")
@pytest.mark.parametrize(
    ("add_hooks", "name"),
    [
        (scale_later_attention, "scaling"),
        (pick_one_expert_for_a_while, "top_k"),
        (scale_its_own_layer, "residual_multiplier"),
    ],
)
def test_an_attribute_that_a_hook_assigns_is_read_in_a_break(device, add_hooks, name):
    handle = assert_as_a_copy(build("granite", device), prompts(device, 5, 3), add_hooks)
    assert f"breaks for an assignment to {name}" in handle.parts()["graphs"].detail
    assert graph_calls(handle) == {"captures": 3, "replays": 2, "eager_runs": 0}


def test_a_hook_that_assigns_to_the_config_stays_stock(device):
    def add_hooks(decoder):
        def hook(*_):
            decoder.config.logits_scaling *= 2

        decoder.layers[0].register_forward_hook(hook)

    with pytest.warns(match="cannot serve an assignment to config.logits_scaling"):
        assert_as_a_copy(build("granite", device), prompts(device, 5, 3), add_hooks)


@pytest.mark.filterwarnings("error:moegraph cannot serve")
def test_attributes_of_other_objects_cost_no_break(device):
    config = SimpleNamespace()

    class Counter:
        def __call__(self, module, args, output):
            self.scaling = module.steps = getattr(module, "steps", 0) + 1
            self.scaling += 1
            record = SimpleNamespace()
            record.layer_idx = config.hidden_size = 0

    model = build("granite", device)
    model.model.layers[0].register_forward_hook(Counter())
    handle = moegraph.enable(model)
    assert_as_stock(model, prompts(device, 5, 3))
    assert handle.parts()["graphs"].detail.endswith("a forward hook at model.layers.0")


@pytest.mark.filterwarnings("ignore:moegraph cannot serve a change")
def test_a_note_that_the_model_never_reads_raises_nothing(device):
    def stash(layer, args):
        layer.last_input = args[0]

    def stamp(layer, args):
        setattr(layer, f"seen_{len(vars(layer))}", True)

    model, batch = build("granite", device), prompts(device, 5, 3)
    expected = greedy(model, batch, 3)
    moegraph.enable(model)
    for hook in (lambda *_: None, stash, stamp):
        with model.model.layers[0].register_forward_pre_hook(hook):
            assert torch.equal(greedy(model, batch, 3), expected)


# These edit in ways that no reading of the hook foresees.
def an_attribute(layer):
    return mock.patch.object(layer.self_attn, "scaling", -1.0)


def a_hook(layer):
    return layer.input_layernorm.register_forward_hook(lambda module, args, output: -output)


def a_child(layer):
    return mock.patch.dict(layer._modules, input_layernorm=nn.Identity())


def a_function(layer):
    return mock.patch.object(source, "rotate_half", torch.neg)


def autocast(layer):
    return torch.autocast(layer.input_layernorm.weight.device.type)


def edit_in_step(step, edit, layer, undo):
    """A hook that makes the edit in its call of this number."""
    steps = iter(range(99))

    def hook(*_):
        if next(steps) == step:
            undo.enter_context(edit(layer))

    return hook


@pytest.mark.parametrize("step", [0, 3], ids=["capture", "replay"])
@pytest.mark.parametrize("is_undone", [False, True])
@pytest.mark.parametrize("edit", [an_attribute, a_hook, a_child, a_function, autocast])
def test_an_edit_that_the_rest_of_the_step_would_miss_raises(device, edit, is_undone, step):
    model, batch = build("granite", device), prompts(device, 5, 3)
    layers = model.model.layers
    moegraph.enable(model)
    with ExitStack() as undo:
        layers[0].register_forward_hook(edit_in_step(step, edit, layers[1], undo))
        if is_undone:
            layers[1].register_forward_hook(lambda *_: undo.close())
        with pytest.raises(moegraph.CaptureError, match=r"changed what the rest|break replaced"):
            greedy(model, batch, 4)
    assert_as_stock(model, batch)


def test_an_edit_that_is_undone_within_its_module_raises(device):
    model = build("granite", device)
    layer = model.model.layers[1]
    moegraph.enable(model)
    with ExitStack() as undo:
        layer.self_attn.q_proj.register_forward_hook(edit_in_step(2, an_attribute, layer, undo))
        layer.self_attn.o_proj.register_forward_hook(lambda *_: undo.close())
        with pytest.raises(moegraph.CaptureError, match=r"`GraniteMoeAttention\.scaling`"):
            greedy(model, prompts(device, 5, 3), 4)


@pytest.mark.parametrize("step", [0, 2], ids=["capture", "replay"])
@pytest.mark.parametrize("edit", [an_attribute, a_hook, a_child])
@pytest.mark.parametrize("hooked", ["model.layers.1", "lm_head"])
def test_an_edit_of_what_the_step_has_run_counts_from_the_next(device, hooked, edit, step):
    def run(model):
        layers = model.model.layers
        layers[0].register_forward_hook(lambda *_: None)
        with ExitStack() as undo:
            hook = edit_in_step(step, edit, layers[1], undo)
            model.get_submodule(hooked).register_forward_hook(hook)
            return greedy(model, batch, 4, **WITH_LOGITS).logits

    model, batch = build("granite", device), prompts(device, 5, 3)
    expected = run(copy.deepcopy(model))
    moegraph.enable(model)
    with pytest.warns(match="cannot serve a change of the model"):
        torch.testing.assert_close(run(model), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("error:moegraph cannot serve")
@pytest.mark.parametrize("wraps", [False, True])
def test_a_compiler_of_the_user_s_runs_in_each_step(wraps):
    def negating(graph, inputs):
        return lambda *args: [-each for each in graph(*args)]

    model, batch = build("granite", "cpu"), prompts("cpu", 5, 3)
    plain = greedy(model, batch, 4)
    if wraps:
        model.model.norm = torch.compile(model.model.norm, backend=negating)
    else:
        model.model.norm.compile(backend=negating)
    moegraph.enable(model)
    assert not torch.equal(assert_as_stock(model, batch), plain)
