"""Models that transformers has given kernels from the hub. Nothing here reaches the hub."""

import functools
from contextlib import contextmanager
from types import MethodType
from typing import NamedTuple

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations import hub_kernels

import moegraph
from moegraph.engines.transformers.module_copy import copy_tree
from moegraph.engines.transformers.moe.patch import Patch
from moegraph.tools.cli import main
from moegraph.tools.demo import comparison
from tiny_families import build_family
from tiny_models import build, graph_calls, greedy, prompts, word_tokenizer

pytestmark = [
    pytest.mark.skipif(
        not transformers.utils.is_kernels_available(), reason="this transformers has no kernels"
    ),
    pytest.mark.filterwarnings("error:moegraph cannot serve"),
]

CALLS = []  # the name of each kernel whose Python has run


@contextmanager
def launch(name):
    """Like Triton or an extension, what runs within passes no operator that Python could see."""
    CALLS.append(name)
    with torch.no_grad(), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


class Norm(nn.Module):
    can_torch_compile = True

    def forward(self, hidden_states):
        result, size = torch.empty_like(hidden_states), self.weight.shape
        with launch("RMSNorm"):
            result.copy_(torch.rms_norm(hidden_states, size, self.weight, self.variance_epsilon))
        return result


class Silu(nn.Module):
    can_torch_compile = True

    def forward(self, input):
        result = torch.empty_like(input)
        with launch("SiLU"):
            torch.mul(input, input.sigmoid(), out=result)
        return result


class Rotary(nn.Module):
    can_torch_compile = True

    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        q, k = q.clone(), k.clone()
        with launch("rotary_pos_emb"):
            for states in (q, k):
                first, second = states.chunk(2, -1)
                turned = torch.cat([-second, first], -1) * sin.unsqueeze(unsqueeze_dim)
                states.mul_(cos.unsqueeze(unsqueeze_dim)).add_(turned)
        return q, k


class SiluThatWaits(nn.Module):
    def forward(self, input):
        return input * input.sigmoid() if input.any() else input


class Repository(NamedTuple):
    layer: type

    def load(self):
        return self.layer


USUAL = {"RMSNorm": Norm, "SiLU": Silu, "rotary_pos_emb": Rotary}


@pytest.fixture
def offer(device, monkeypatch):
    """Puts layers, by their names, in the place of the kernels that transformers would fetch."""
    import kernels

    def offer(layers):
        mapping = {name: {device.type: Repository(layer)} for name, layer in layers.items()}
        monkeypatch.setattr(hub_kernels, "get_kernel_mapping_transformers", lambda: mapping)

    offer(USUAL)
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        yield offer


@pytest.fixture
def loaded(device, offer, tmp_path):
    def loaded(model):
        model.save_pretrained(tmp_path)
        return type(model).from_pretrained(tmp_path, device_map=device)

    return loaded


def assert_stock_logits_by_replay(model, device):
    options = {"return_dict_in_generate": True, "output_logits": True}
    batch = prompts(device, 7, 3, 5)
    expected = greedy(model, batch, 6, **options)
    handle = moegraph.enable(model)
    greedy(model, prompts(device, 4, 6, 2, 6), 2, **options)
    CALLS.clear()
    actual = greedy(model, batch, 6, **options)
    assert graph_calls(handle) == {"captures": 3, "replays": 7, "eager_runs": 0}
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)
    return handle.parts()["graphs"].detail


@pytest.mark.usefixtures("torch_products")  # `moegraph.experts` has its own SiLU
def test_a_model_with_kernels_replays_and_keeps_them(device, loaded):
    model = loaded(build("granite", "cpu"))
    detail = assert_stock_logits_by_replay(model, device)
    assert not CALLS
    how = "with" if device.type == "cuda" else "without"
    assert detail.endswith(f"; {how} the hub's RMSNorm, SiLU, rotary_pos_emb")

    moegraph.enable(model).disable()
    moegraph.enable(model)
    greedy(model, prompts(device, 3), 2)
    assert set(CALLS) == (set(USUAL) if device.type == "cuda" else set()), "what a capture runs"
    CALLS.clear()
    model(**prompts(device, 3))
    assert set(CALLS) == set(USUAL)


def test_a_kernel_within_a_break_runs_there(device, loaded):
    model = loaded(build_family("jamba", transformers.JambaForCausalLM, "cpu"))
    assert_stock_logits_by_replay(model, device)
    assert CALLS.count("RMSNorm") == 3 * 6, "the mixer has three norms"


def test_a_kernel_that_does_not_compile_stays_out_of_the_graphs(device, offer, loaded):
    offer({"SiLU": SiluThatWaits})
    detail = assert_stock_logits_by_replay(loaded(build("mixtral", "cpu")), device)
    assert detail.endswith("; without the hub's SiLU")


@pytest.mark.parametrize("part", ["mlp", "mlp.gate"])
def test_a_kernel_does_not_pass_the_gate_by(device, offer, loaded, monkeypatch, part):
    class Fused(nn.Module):
        can_torch_compile = True

        def forward(self, hidden_states):
            CALLS.append(part)
            return kind.forward(self, hidden_states)

    model = build("mixtral", "cpu")
    kind = type(model.model.layers[0].get_submodule(part))
    monkeypatch.setattr(kind, "kernel_layer_name", "Fused", raising=False)
    offer({"Fused": Fused})
    model, batch = loaded(model), prompts(device, 5)
    CALLS.clear()
    tokens, routing = moegraph.enable(model).record(**batch, max_new_tokens=3)
    assert routing.ids.shape == (7, 2, 2)
    assert not CALLS

    # Neither of these may cost the model its kernels.
    with moegraph.force_routing(model, routing):
        model(tokens)
    patch = Patch(model)
    patch.apply(model)
    patch.restore()
    CALLS.clear()
    model(tokens)
    assert [part] * 2 == CALLS


def test_a_copy_s_kernel_reads_the_copy(device, loaded):
    norm, x = loaded(build("mixtral", "cpu")).model.norm, torch.randn(2, 32, device=device)
    shadow = copy_tree(norm)
    shadow.variance_epsilon = torch.inf
    assert norm(x).all()
    assert not shadow(x).any()


def test_graphs_follow_a_change_of_kernels(device, loaded):
    model, batch = loaded(build("mixtral", "cpu")), prompts(device, 5)
    handle = moegraph.enable(model)
    expected = greedy(model, batch)
    model.use_kernels = False
    assert torch.equal(greedy(model, batch), expected)
    assert "hub" not in handle.parts()["graphs"].detail
    assert handle.stats()["captures"] == 6


def wrap(norm):
    @functools.wraps(Norm.forward)
    def negated(self, hidden_states):
        return -Norm.forward(self, hidden_states)

    norm.forward = MethodType(negated, norm)


def borrow(norm):
    other = type(norm)(32).to(norm.weight.device)
    other.weight.data.neg_()
    norm.forward = MethodType(Norm.forward, other)


@pytest.mark.parametrize("patch", [wrap, borrow])
def test_a_patch_over_a_kernel_is_honoured(device, loaded, patch):
    model, batch = loaded(build("mixtral", "cpu")), prompts(device, 5)
    before = greedy(model, batch)
    patch(model.model.norm)
    expected = greedy(model, batch)
    assert not torch.equal(expected, before)
    handle = moegraph.enable(model)
    assert torch.equal(greedy(model, batch), expected)
    assert "breaks for a replaced forward at model.norm" in handle.parts()["graphs"].detail


def test_a_patch_over_a_function_s_kernel_is_honoured(device, loaded):
    model = loaded(build("mixtral", "cpu"))
    (rotary,) = model.model.layers[1].self_attn._kernel_funcs.values()
    rotary.forward = MethodType(lambda _, q, k, *angles: (q, k), rotary)
    assert (
        "breaks for a replaced forward at model.layers.1"
        in moegraph.enable(model).parts()["graphs"].detail
    )


def run_demo(device, folder, capsys):
    build("granite", "cpu").save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    options = ["--model", str(folder), "--prompt", "w5 w6", "--new-tokens", "4"]
    assert main(["demo", "--device", device.type, *options]) == 0
    printed = capsys.readouterr()
    assert "5 replays, 0 captures, 0 eager runs" in printed.out
    return printed


def test_the_demo_has_the_kernels_that_users_get(device, offer, tmp_path, capsys):
    assert "the hub's RMSNorm" in run_demo(device, tmp_path, capsys).out


def test_the_demo_goes_on_if_a_kernel_cannot_be_fetched(
    device, offer, tmp_path, capsys, monkeypatch
):
    class Refused(Repository):
        def load(self):
            raise ValueError("no answer")

    def refuse_from_now_on(*arguments):
        subject = load(*arguments)
        hub_kernels.get_kernel_mapping_transformers()["SiLU"] = {device.type: Refused(None)}
        return subject

    load = comparison._checkpoint
    monkeypatch.setattr(comparison, "_checkpoint", refuse_from_now_on)
    printed = run_demo(device, tmp_path, capsys)
    assert "going on without the hub's kernels: no answer" in printed.err
    assert "the hub's" not in printed.out
