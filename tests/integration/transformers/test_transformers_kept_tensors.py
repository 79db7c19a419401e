"""A tensor that a hook has kept is the model's own, as it is in transformers."""

import numpy
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
from transformers.modeling_layers import GradientCheckpointingLayer

import moegraph
from moegraph.capture.operators import storage_id, tensors_in
from moegraph.engines.transformers.kept_tensors import KeptTensors
from moegraph.engines.transformers.models.parts import ModelParts
from moegraph.engines.transformers.models.registry import FAMILIES
from tiny_families import build_family, build_for_hooks, generating_classes
from tiny_models import (
    assert_as_stock,
    build,
    exhaustive,
    graph_calls,
    greedy,
    prompts,
    with_the_flag_off,
)

WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}
pytestmark = [
    pytest.mark.filterwarnings("error:moegraph cannot serve"),
    pytest.mark.filterwarnings("ignore:moegraph. .* keeps its"),
]


@pytest.mark.parametrize(
    ("kept_at", "written_at"),
    [
        ("layers.0", "layers.1.self_attn.o_proj"),  # a residual, which is still to be added
        exhaustive("layers.0.self_attn.v_proj", "layers.0.self_attn.o_proj"),
        ("layers.0.self_attn.q_proj", "layers.0.self_attn.v_proj"),  # of which a view is held
        exhaustive("embed_tokens", "layers.0.input_layernorm"),
        exhaustive("layers.0", "layers.1.mlp"),  # which nothing reads again
        exhaustive("layers.0.post_attention_layernorm", "layers.0.mlp.gate"),
    ],
)
def test_a_hook_may_write_to_what_an_earlier_one_has_kept(device, kept_at, written_at):
    model, kept = build("mixtral", device), []

    def keep(module, args, output):
        kept.append(output.data[:, -1])

    def write(module, args, output):
        kept.pop().mul_(-2)

    model.model.get_submodule(kept_at).register_forward_hook(keep)
    model.model.get_submodule(written_at).register_forward_hook(write)
    handle = moegraph.enable(model)
    assert_as_stock(model, prompts(device, 5, 3, 4))
    with torch.inference_mode():
        assert_as_stock(model, prompts(device, 4, 4, 1, 2))
    assert graph_calls(handle) == {"captures": 3, "replays": 7, "eager_runs": 0}


@pytest.mark.parametrize("through_its_argument", [False, True])
def test_a_kept_tensor_and_a_later_hook_s_argument_are_one(device, through_its_argument):
    model, kept = build("qwen3", device), {}
    first, second = model.model.layers[:2]

    def write(module, args):
        (args[0] if through_its_argument else kept["residual"])[..., :16] *= -3

    first.register_forward_hook(lambda module, args, output: kept.update(residual=output))
    second.input_layernorm.register_forward_pre_hook(write)
    second.self_attn.o_proj.register_forward_hook(
        lambda module, args, output: output + kept["residual"].add_(0.5)
    )
    moegraph.enable(model)
    assert_as_stock(model, prompts(device, 5, 3, 4))


def logits_of(model, batch):
    return torch.stack(greedy(model, batch, 3, **WITH_LOGITS).logits)


def assert_a_write_counts(model, device, keep, write_at, write=lambda each: each.mul_(-2)):
    """`keep` registers a hook that appends to a list. The pre-hook at `write_at` writes to that."""
    batch, kept = prompts(device, 5, 3, 4), []
    plain = logits_of(model, batch)
    keep(kept)

    def hook(module, args):
        write(kept[-1])

    model.get_submodule(write_at).register_forward_pre_hook(hook)
    expected = logits_of(model, batch)
    assert not torch.allclose(expected, plain, rtol=1e-3, atol=1e-3)
    handle = moegraph.enable(model)
    for _ in range(2):
        torch.testing.assert_close(logits_of(model, batch), expected, rtol=1e-4, atol=1e-4)
    assert graph_calls(handle) == {"captures": 3, "replays": 5, "eager_runs": 0}


def keeping(module, pick=lambda output: output):
    return lambda kept: module.register_forward_hook(lambda *given: kept.append(pick(given[2])))


def test_a_write_reaches_the_input_of_the_head(device):
    model = build("qwen3", device, num_hidden_layers=1)
    assert_a_write_counts(model, device, keeping(model.model.norm), "lm_head")


@pytest.mark.parametrize("passed_on", [torch.clone, torch.detach], ids=["a copy", "a view"])
def test_a_break_s_number_does_not_depend_on_what_a_layer_passes_on(passed_on):
    """That may differ among buckets, and one head serves them all."""
    kept, numbers = KeptTensors(), []

    def layer():
        kept.add_originals([made := torch.ones(1, 2)], [None])
        return passed_on(made)

    def body():
        numbers.append(kept.add_originals([hidden := kept.run_layer(layer)], [None]))
        return hidden

    kept.run_head(lambda hidden: numbers.extend(kept.originals()), kept.run_body(body))
    assert numbers == [1, 1]


def test_a_write_reaches_the_view_that_a_module_is_about_to_read(device):
    model = build("qwen3", device, num_hidden_layers=1)
    keep = keeping(model.model.layers[0].post_attention_layernorm)
    assert_a_write_counts(model, device, keep, "model.layers.0.mlp.experts")


def test_a_write_reaches_the_ids_of_a_router(device):
    model = build("qwen3", device, num_hidden_layers=1, initializer_range=0.2)
    keep = keeping(model.model.layers[0].mlp.gate, lambda output: output[2])
    assert_a_write_counts(model, device, keep, "model.layers.0.mlp.experts", torch.Tensor.zero_)


@pytest.mark.parametrize(
    ("family", "kept_at", "index", "written_at"),
    [
        ("zaya", "layers.0.mlp.gate", -1, "layers.1.input_layernorm"),  # the router's state
        ("granitemoe_swa", "rotary_embs.0", 0, "layers.1.input_layernorm"),
    ],
)
def test_a_write_reaches_a_later_layer(device, family, kept_at, index, written_at):
    model = build_family(family, generating_classes(family)[0], device)
    keep = keeping(model.model.get_submodule(kept_at), lambda output: output[index])
    for layer in model.model.layers:  # so that the kept one is not a layer's last
        layer.register_forward_hook(lambda *_: None)
    assert_a_write_counts(model, device, keep, f"model.{written_at}", lambda each: each.mul_(-30))


def logged_with_numpy(output):
    output.cpu().numpy()
    return output, output


def in_numpy_s_memory(output):
    result = torch.from_numpy(output.cpu().numpy().copy()).to(output.device)
    return result, result


def expanded(output):
    mean = output.mean(1, keepdim=True)
    return mean, mean.expand_as(output)


@pytest.mark.parametrize("make", [logged_with_numpy, in_numpy_s_memory, expanded])
def test_a_write_reaches_whatever_a_hook_has_returned(device, make):
    model, kept = build("qwen3", device), []

    def keep(module, args, output):
        mine, result = make(output)
        kept.append(mine)
        return result

    def write(module, args, output):
        kept.pop().mul_(-2)

    # The layer reads its norm's output again after the first of the projections.
    model.model.layers[1].input_layernorm.register_forward_hook(keep)
    model.model.layers[1].self_attn.q_proj.register_forward_hook(write)
    moegraph.enable(model)
    assert_as_stock(model, prompts(device, 5, 3, 4))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_hook_may_return_memory_that_is_mapped_for_reading(tmp_path):
    model, batch = build("qwen3", "cpu"), prompts("cpu", 5, 3)
    numpy.save(tmp_path / "states.npy", torch.randn(2 * 5 * 32).numpy())
    states = torch.from_numpy(numpy.load(tmp_path / "states.npy", mmap_mode="r"))
    first, second = model.model.layers[:2]
    first.register_forward_hook(lambda _, args, output: states[: output.numel()].view_as(output))
    second.input_layernorm.register_forward_hook(lambda *_: None)
    moegraph.enable(model)
    assert_as_stock(model, batch)


def test_an_assignment_to_a_kept_tensor_s_data_is_refused_unless_it_only_moves_it(device):
    model, kept, factor = build("qwen3", device), [], 1

    def assign(module, args, output):
        kept[-1].data = (factor * kept[-1]).double().cpu().to(device)

    model.model.layers[1].mlp.register_forward_pre_hook(lambda module, args: kept.append(args[0]))
    model.model.layers[1].mlp.register_forward_hook(assign)
    moegraph.enable(model)
    greedy(model, prompts(device, 5, 3), 2)
    factor = -2
    with pytest.raises(RuntimeError, match="write to it in place"):
        greedy(model, prompts(device, 5, 3), 2)


def test_a_hook_may_reshape_in_place_what_the_model_is_done_with(device):
    model, kept = build("qwen3", device), []
    for layer in model.model.layers:
        layer.register_forward_hook(lambda module, args, output: kept.append(args[0].squeeze_(1)))
    moegraph.enable(model)
    assert_as_stock(model, prompts(device, 5, 3))


def test_a_write_to_the_positions_lasts_as_long_as_in_transformers(device):
    def stretch(module, args, kwargs):
        kwargs["position_ids"].mul_(2)

    model = build("qwen3", device, num_hidden_layers=1)
    model.model.rotary_emb.register_forward_pre_hook(stretch, with_kwargs=True)
    moegraph.enable(model)
    batch = prompts(device, 5, 4)
    assert_as_stock(model, batch)

    def after_a_cached_start():
        with torch.no_grad():
            cache = transformers.DynamicCache()
            model(**{name: each[:, :3] for name, each in batch.items()}, past_key_values=cache)
        return greedy(model, batch, 3, past_key_values=cache, **WITH_LOGITS).logits

    with with_the_flag_off(model):
        expected = after_a_cached_start()
    torch.testing.assert_close(after_a_cached_start(), expected, rtol=1e-4, atol=1e-4)


def test_an_attention_function_may_write_to_what_a_hook_has_kept(device):
    kept = []

    def attend(*args, **kwargs):
        kept.pop().mul_(-2)
        return sdpa_attention_forward(*args, **kwargs)

    transformers.AttentionInterface.register("writes_to_the_residual", attend)
    AttentionMaskInterface.register("writes_to_the_residual", sdpa_mask)
    model = build("qwen3", device, attn_implementation="writes_to_the_residual")
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda module, args: kept.append(args[0]))
    handle = moegraph.enable(model)
    assert_as_stock(model, prompts(device, 5, 3, 4))
    assert handle.stats()["stock_calls"] == 0


def test_a_hook_on_the_embedding_leaves_the_caller_s_tokens_alone(device):
    model = build("qwen3", device, num_hidden_layers=1)
    model.model.embed_tokens.register_forward_pre_hook(lambda module, args: args[0].clamp_(max=9))
    batch = prompts(device, 7)
    before = batch["input_ids"].clone()
    moegraph.enable(model, buckets=[1, 2])  # The prompt runs eagerly, on the tensors it is given.
    assert_as_stock(model, batch)
    assert torch.equal(batch["input_ids"], before)


class Reads(TorchDispatchMode):
    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view:
            self.note(tensors_in(args, kwargs or {}))
        return op(*args, **(kwargs or {}))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_reads_nothing_that_its_layers_have_stopped_passing_on(family):
    """`KeptTensors` lets go of such a tensor, so a write to it would be lost."""
    model, seen, gone = build_for_hooks(family), [], {}
    parts = ModelParts.of(model)
    layers = [m for m in parts.decoder.modules() if isinstance(m, GradientCheckpointingLayer)]
    in_one_break = {inner for mixer in parts.mixers() for inner in list(mixer.modules())[1:]}
    for module in {inner for layer in layers for inner in layer.modules()} - in_one_break:
        module.register_forward_hook(lambda _, args, output: seen.extend(tensors_in(output)))

    def let_go(layer, args, kwargs, output):
        passed_on = set(map(storage_id, tensors_in(args, kwargs, output)))
        gone.update({storage_id(each): each for each in seen if storage_id(each) not in passed_on})

    def check(tensors):
        assert gone.keys().isdisjoint(map(storage_id, tensors))

    for layer in layers:
        layer.register_forward_hook(let_go, with_kwargs=True)
    with torch.no_grad(), Reads(check):
        model(**prompts("cpu", 5, 3), use_cache=False)
    assert gone
