"""Switching the flag on and off, and a model that changes while it is on."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

import moegraph
from tiny_models import build, graph_calls, greedy, prompts

pytestmark = pytest.mark.filterwarnings("error:moegraph cannot serve")


def stock(model, batch):
    return type(model).generate(model, **batch, max_new_tokens=8)


def test_importing_moegraph_leaves_transformers_unloaded():
    check = "import moegraph, sys; moegraph.enable; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_only_generate_changes_and_disable_restores_it(device):
    model, batch = build("deepseek", device), prompts(device, 4, 3)

    def attributes():
        return [(type(m), set(vars(m)), dict(m._modules)) for m in model.modules()]

    logits, before, config = model(**batch).logits, attributes(), model.config.to_dict()
    handle = moegraph.enable(model)
    assert moegraph.enable(model) is handle
    greedy(model, batch)
    assert attributes()[1:] == before[1:]
    assert torch.equal(model(**batch).logits, logits)

    stats = handle.stats()
    handle.disable()
    handle.disable()
    assert (attributes(), model.config.to_dict()) == (before, config)
    greedy(model, batch)
    assert handle.stats() == stats

    second = moegraph.enable(model)
    handle.disable()
    greedy(model, batch)
    assert second.stats()["steps"] == 8


def test_enable_refuses_what_it_does_not_know():
    dense = transformers.LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    model = build("mixtral", "cpu")
    for other in (transformers.LlamaForCausalLM(dense), model.model, "a/name"):
        with pytest.raises(TypeError, match=f"{type(other).__name__}.*MixtralForCausalLM"):
            moegraph.enable(other)
    with pytest.raises(ValueError, match="buckets"):
        moegraph.enable(model, buckets=())

    handle = moegraph.enable(model, buckets=(4,))
    with pytest.raises(ValueError, match="already enabled"):
        moegraph.enable(model, buckets=(8,))
    handle.disable()
    model.generate = lambda: None
    with pytest.raises(ValueError, match="generate was replaced"):
        moegraph.enable(model)


def load_in_place(model):
    model.load_state_dict(build("qwen3", model.device).state_dict())


def load_by_assignment(model):
    model.load_state_dict(build("qwen3", model.device).state_dict(), assign=True)


def replace_a_block(model):
    model.model.layers[0].mlp = build("qwen3", model.device).model.layers[0].mlp


def pick_more_experts(model):
    for layer in model.model.layers:
        layer.mlp.gate.top_k = 5


@pytest.mark.parametrize(
    ("change", "captures"),
    [(load_in_place, 3), (load_by_assignment, 6), (replace_a_block, 6), (pick_more_experts, 6)],
)
def test_graphs_follow_a_changed_model(device, change, captures):
    model, batch = build("qwen3", device), prompts(device, 5, 3)
    handle = moegraph.enable(model)
    before = greedy(model, batch)
    change(model)
    after = greedy(model, batch)
    assert torch.equal(after, stock(model, batch))
    assert not torch.equal(after, before)
    assert graph_calls(handle) == {"captures": captures, "replays": 18 - captures, "eager_runs": 0}


class Adapter(nn.Linear):
    pass


def add_hook(model):
    model.model.norm.register_forward_hook(lambda module, args, output: -output)


def add_adapter(model):
    model.model.layers[1].self_attn.q_proj = Adapter(32, 32, device=model.device)


@pytest.mark.parametrize(
    ("reason", "config", "change"),
    [
        ("a forward hook at model.norm", {}, add_hook),
        ("a module of type Adapter at model.layers.1.self_attn.q_proj", {}, add_adapter),
        ("attention_dropout in training mode", {"attention_dropout": 1.0}, nn.Module.train),
    ],
)
def test_a_module_that_replay_would_get_wrong_is_a_break(device, reason, config, change):
    model, batch = build("qwen3", device, attn_implementation="eager", **config), prompts(device, 5)
    handle = moegraph.enable(model)
    change(model)
    assert torch.equal(greedy(model, batch), stock(model, batch))
    assert f"breaks for {reason}" in handle.parts()["graphs"].detail
    assert graph_calls(handle) == {"captures": 3, "replays": 6, "eager_runs": 0}


def test_a_rope_that_grows_stays_stock(device):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    model, batch = build("qwen3", device, rope_parameters=rope), prompts(device, 5)
    handle = moegraph.enable(model)
    with pytest.warns(match="rope_type='dynamic'"):
        assert torch.equal(greedy(model, batch), stock(model, batch))
    assert handle.stats()["steps"] == 0


def test_a_copy_is_an_independent_stock_model(device):
    model, batch = build("qwen3", device), prompts(device, 5)
    handle = moegraph.enable(model)
    expected = greedy(model, batch)
    twin = copy.deepcopy(model)
    load_in_place(model)
    assert torch.equal(greedy(twin, batch), expected)
    assert handle.stats()["steps"] == 8
    assert moegraph.enable(twin) is not handle
    assert torch.equal(greedy(twin, batch), expected)


def test_calls_in_and_out_of_inference_mode_can_alternate(device):
    model, batch = build("qwen3", device), prompts(device, 5)
    expected = greedy(model, batch)
    moegraph.enable(model)
    for inference in (True, False, True):
        with torch.inference_mode(inference):
            assert torch.equal(greedy(model, batch), expected)


def test_a_call_that_raises_leaves_the_graphs_usable(device):
    def fail_late(input_ids, logits):
        if input_ids.shape[1] == 8:
            raise KeyError("from the processor")
        return logits

    model, batch = build("qwen3", device), prompts(device, 5)
    moegraph.enable(model)
    with pytest.raises(KeyError, match="from the processor"):
        greedy(model, batch, logits_processor=[fail_late])
    assert torch.equal(greedy(model, batch), stock(model, batch))


def test_threads_share_the_graphs(device):
    model = build("qwen3", device)
    batches = [prompts(device, 6, length) for length in range(1, 5)]
    expected = [greedy(model, batch).tolist() for batch in batches]
    handle = moegraph.enable(model)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda batch: greedy(model, batch).tolist(), batches)) == expected
    # One call at a time decodes on the preallocated cache; the others need a graph with breaks.
    assert graph_calls(handle) in [
        {"captures": captures, "replays": 36 - captures, "eager_runs": 0} for captures in (3, 4)
    ]


def test_a_global_forward_hook_stays_stock(device):
    model, batch = build("qwen3", device), prompts(device, 5)
    handle = moegraph.enable(model)
    with (
        nn.modules.module.register_module_forward_hook(lambda *_: None),
        pytest.warns(UserWarning, match="a global forward hook"),
    ):
        model.generate(**batch, max_new_tokens=2)
    assert handle.stats()["steps"] == 0
