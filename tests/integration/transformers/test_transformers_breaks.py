"""A hook, or a module that no graph can hold, costs a break and not the whole call."""

import copy
import re
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune
from torch.utils._pytree import tree_leaves, tree_map_only

import moegraph
from moegraph.engines.transformers.models.parts import ModelParts
from moegraph.engines.transformers.models.registry import FAMILIES
from tiny_families import build_family, build_for_hooks
from tiny_models import (
    assert_as_stock,
    breaks_in_decoding,
    build,
    exhaustive,
    graph_calls,
    greedy,
    prompts,
    with_the_flag_off,
)

pytestmark = [
    pytest.mark.filterwarnings("error:moegraph cannot serve"),
    pytest.mark.filterwarnings("ignore:moegraph. .* keeps its"),
]


def assert_hooks_see_the_same(model, paths, batches, with_kwargs=False):
    """Hooks before and after each module keep what they get, uncopied, until the calls are over."""
    seen = []

    def note(module, *given):
        seen.append((names[module], [t for t in tree_leaves(given) if torch.is_tensor(t)]))

    def run():
        seen.clear()
        sequences = [greedy(model, batch, 3) for batch in batches]
        return [name for name, _ in seen], ([tensors for _, tensors in seen], sequences)

    names = {model.get_submodule(path): path for path in paths}
    hooks = [each.register_forward_pre_hook(note, with_kwargs=with_kwargs) for each in names]
    hooks += [each.register_forward_hook(note, with_kwargs=with_kwargs) for each in names]
    with with_the_flag_off(model):
        order, expected = run()
    actual_order, actual = run()
    assert actual_order == order
    assert order or not paths
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    for hook in hooks:
        hook.remove()


@pytest.mark.parametrize(
    ("paths", "with_kwargs"),
    [
        (["embed_tokens", "rotary_emb", "layers.0", "layers.0.mlp", "layers.1.mlp.gate"], False),
        (["layers.0.self_attn.k_norm", "layers.0.mlp.experts", "layers.1", "norm"], True),
    ],
)
def test_hooks_see_what_transformers_gives_them(device, paths, with_kwargs):
    model = build("qwen3", device, pad_token_id=None)  # A padding of zeros makes all experts tie.
    handle = moegraph.enable(model)
    batches = [prompts(device, 5, 3, 4), prompts(device, 4, 4, 1, 2)]  # in the same buckets
    paths = ["lm_head", *(f"model.{path}" for path in paths)]
    assert_hooks_see_the_same(model, paths, batches, with_kwargs)
    assert graph_calls(handle) == {"captures": 3, "replays": 5, "eager_runs": 0}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_hooks_on_every_module_of_a_family(family):
    model = build_for_hooks(family)
    parts, by_depth = ModelParts.of(model), {}
    inner = {*parts.decoder.modules(), parts.head.lm_head} - {parts.decoder}
    unserved = {"qwen3_omni_moe": "lm_head", "qwen4_exp": "rotary_emb", "qwen4_moe": "rotary_emb"}
    for path, module in model.named_modules():
        if module in inner and not path.endswith(unserved.get(family, " ")):
            within_layer = re.split(r"\.(?:layers|blocks)\.\d+", path)[1:]
            by_depth.setdefault(within_layer[0].count(".") if within_layer else 0, []).append(path)
    handle = moegraph.enable(model)
    for depth in range(3):
        assert_hooks_see_the_same(model, by_depth[depth], [prompts("cpu", 7, 3, 5)])
    assert handle.stats()["steps"] == 9


def add_in_place(vector):
    def hook(module, args, output):
        output.data[:, -1] += vector

    return hook


def ablate(vector):
    return lambda module, args, output: vector[None, None]


def average_the_requests(vector):
    return lambda module, args, output: output.mean(0) * vector


def scale_the_input(vector):
    return lambda module, args: args[0] * vector


def write_to_the_residual(vector):
    def hook(module, args):
        args[0][:, -1] += vector

    return hook


@pytest.mark.parametrize(
    ("path", "register", "make"),
    [
        ("layers.0", nn.Module.register_forward_hook, add_in_place),
        ("layers.0.mlp", nn.Module.register_forward_hook, ablate),
        ("layers.0.input_layernorm", nn.Module.register_forward_pre_hook, write_to_the_residual),
        ("layers.0.mlp", nn.Module.register_forward_hook, average_the_requests),
        exhaustive("layers.0", nn.Module.register_forward_pre_hook, scale_the_input),
    ],
)
def test_steering_costs_one_break(device, path, register, make):
    model, batch = build("qwen3", device, num_hidden_layers=1), prompts(device, 5, 3, 4)
    plain = greedy(model, batch, 4)
    handle = moegraph.enable(model)
    register(model.model.get_submodule(path), make(5 * torch.randn(32, device=device)))
    assert not torch.equal(assert_as_stock(model, batch), plain)
    assert breaks_in_decoding(handle) == 1
    assert all(part.active for part in handle.parts().values())
    assert f"breaks for a forward hook at model.{path}" in handle.parts()["graphs"].detail


def test_hooks_come_and_go_without_a_capture(device):
    model, batch = build("qwen3", device, num_hidden_layers=1), prompts(device, 1)
    handle, results = moegraph.enable(model), set()
    for _ in range(8):
        hook = add_in_place(9 * torch.randn(32, device=device))
        with model.model.layers[0].register_forward_hook(hook):
            results.add(tuple((steered := assert_as_stock(model, batch))[0].tolist()))
        assert_as_stock(model, batch)
    assert len(results) > 2
    assert graph_calls(handle) == {"captures": 4, "replays": 60, "eager_runs": 0}
    with model.model.layers[0].register_forward_hook(hook):
        sequences, routing = handle.record(**batch, max_new_tokens=4)
    assert torch.equal(sequences, steered)
    assert routing.ids.shape == (4, 1, 2)


def test_a_hook_may_replace_the_mask_and_read_the_weights_of_attention(device):
    model, weights = build("qwen3", device, attn_implementation="eager"), []

    def hide_the_first_token(module, args, kwargs):
        mask = kwargs["attention_mask"].clone()
        mask[..., 0] -= 3
        return args, kwargs | {"attention_mask": mask}

    attention = model.model.layers[1].self_attn
    attention.register_forward_pre_hook(hide_the_first_token, with_kwargs=True)
    attention.register_forward_hook(lambda module, args, output: weights.append(output[1]))
    handle = moegraph.enable(model)
    assert_as_stock(model, prompts(device, 5, 3))
    torch.testing.assert_close(weights[4:], weights[:4], rtol=1e-4, atol=1e-4)
    assert all(part.active for part in handle.parts().values())


class Int8Linear(nn.Module):
    """Scales by all that it is given, which it reads on the host, and counts its calls."""

    def __init__(self, linear):
        super().__init__()
        self.scale, self.calls = linear.weight.abs().max().item() / 127, 0
        self.register_buffer("weight", (linear.weight / self.scale).round().to(torch.int8))

    def forward(self, x):
        self.calls += 1
        step = x.abs().max().item() / 127
        return x @ self.weight.to(x).T * self.scale + step


class Halved(torch.Tensor):
    """A weight that is stored at half its value."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            return function(args[0], 2 * args[1].as_subclass(torch.Tensor), *args[2:])
        return super().__torch_function__(function, types, args, kwargs)


class Centred(nn.Module):
    """Wraps any module, and looks across tokens."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        results = self.inner(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda x: x - x.mean(-2, keepdim=True) / 2, results)


def with_a_halved_weight(linear):
    linear.weight = nn.Parameter(linear.weight.detach().as_subclass(Halved), requires_grad=False)
    return linear


def with_another_forward(module):
    module.forward = Centred(module.forward).forward
    return module


def scripted(module):
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        return torch.jit.script(module)


def frozen(module):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.freeze(scripted(module))


def pruned(linear):
    return prune.l1_unstructured(linear, "weight", 0.5)


@pytest.mark.parametrize(
    ("path", "change", "cause"),
    [
        ("model.layers.1.self_attn.v_proj", Int8Linear, "a module of type Int8Linear"),
        ("lm_head", with_a_halved_weight, "weights of type Halved"),
        ("model.layers.1", Centred, "a module of type Centred"),
        ("model.layers.0.self_attn.o_proj", scripted, "a module of type RecursiveScriptModule"),
        exhaustive("model.layers.0.self_attn.o_proj", frozen, "a module of type Recursive"),
        exhaustive("model.layers.0.mlp.experts.act_fn", scripted, "a module of type Recursive"),
        exhaustive("model.layers.0.self_attn", Centred, "a module of type Centred"),
        exhaustive("model.layers.0.mlp.experts", Centred, "a module of type Centred"),
        exhaustive("model.layers.0.mlp", with_another_forward, "a replaced forward"),
        exhaustive("model.layers.0.self_attn", with_another_forward, "a replaced forward"),
        exhaustive("model.layers.0", with_another_forward, "a replaced forward"),
        exhaustive("model.layers.0.self_attn.o_proj", pruned, "a forward hook"),
        exhaustive(
            "lm_head", nn.utils.parametrizations.weight_norm, "a module of type Parametrized"
        ),
    ],
)
def test_an_unknown_module_runs_as_it_is(device, path, change, cause):
    model = build("qwen3", device)
    model.set_submodule(path, change(model.get_submodule(path)))
    handle = moegraph.enable(model)
    for batch in (prompts(device, 5, 3, 4), prompts(device, 4, 4, 1, 2)):
        assert_as_stock(model, batch)
    assert graph_calls(handle) == {"captures": 3, "replays": 7, "eager_runs": 0}
    assert re.search(f"breaks for {cause}\\w* at {path}($|;)", handle.parts()["graphs"].detail)
    assert getattr(model.get_submodule(path), "calls", 16) == 16


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:torch.ao.quantization is deprecated", "ignore:torch.quantize")
def test_a_model_that_torch_has_quantised():
    model = torch.ao.quantization.quantize_dynamic(build("qwen3", "cpu"), {nn.Linear})
    handle = moegraph.enable(model)
    assert_as_stock(model, prompts("cpu", 5, 5, 5))
    # Four projections in each layer, and the head.
    assert "q_proj and 8 more" in handle.parts()["graphs"].detail
    assert graph_calls(handle) == {"captures": 3, "replays": 2, "eager_runs": 0}
    assert all(part.active for part in handle.parts().values())


def test_record_refuses_a_router_within_a_break(device):
    model = build("qwen3", device)
    with_another_forward(model.model.layers[1].mlp)
    with pytest.raises(ValueError, match=r"because of a replaced forward at model\.layers\.1\.mlp"):
        moegraph.enable(model).record(**prompts(device, 3), max_new_tokens=2)


def test_a_hook_may_take_notes_generate_and_remove_itself(device):
    model, batch = build("qwen3", device, num_hidden_layers=1), prompts(device, 3)

    def run(model):
        def look_ahead(layer, args, output):
            layer.steps_seen = getattr(layer, "steps_seen", 0) + 1
            if layer.steps_seen == 3:
                hook.remove()
                return output * greedy(model, batch, 2)[0, -1] / -50
            return None

        hook = model.model.layers[0].register_forward_hook(look_ahead)
        return greedy(model, batch, 5)

    expected = run(copy.deepcopy(model))
    handle = moegraph.enable(model)
    with pytest.warns(match="cannot serve (a call from within a step|a change of the model)"):
        assert torch.equal(run(model), expected)
    assert (handle.stats()["steps"], handle.stats()["stock_calls"]) == (3, 2)


@pytest.mark.parametrize(
    ("family", "kind", "path"),
    [
        ("qwen3_moe", "Qwen3MoeForCausalLM", ""),
        ("qwen3_moe", "Qwen3MoeForCausalLM", "model"),
        ("gemma4", "Gemma4ForCausalLM", "model.layers.2"),
        ("qwen3_omni_moe", "Qwen3OmniMoeThinkerForConditionalGeneration", "lm_head"),
    ],
)
def test_a_hook_that_no_break_can_serve_stays_stock(device, family, kind, path):
    model = build_family(family, getattr(transformers, kind), device)
    handle = moegraph.enable(model)
    with pytest.warns(match=f"cannot serve a forward hook at {path or 'the top'}"):
        assert_hooks_see_the_same(model, [path], [prompts(device, 3)])
    assert handle.stats()["steps"] == 0
