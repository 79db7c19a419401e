"""peft's adapters, on a model that is enabled."""

import copy

import peft
import pytest
import torch

import moegraph
from tiny_models import build, greedy, prompts

pytestmark = pytest.mark.filterwarnings("error:moegraph cannot serve")

SOFT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
LORA = {"task_type": "CAUSAL_LM", "r": 2, "init_lora_weights": False}
ADAPTERS = {
    "prompt tuning": lambda: peft.PromptTuningConfig(**SOFT),
    "prefix tuning": lambda: peft.PrefixTuningConfig(**SOFT),
    "p-tuning": lambda: peft.PromptEncoderConfig(encoder_hidden_size=8, **SOFT),
    "lora": lambda: peft.LoraConfig(target_modules=["q_proj", "v_proj"], **LORA),
    "lora on the experts": lambda: peft.LoraConfig(
        target_modules=[], target_parameters=["experts.down_proj"], **LORA
    ),
}


def adapt(model, name):
    torch.manual_seed(1)
    return peft.get_peft_model(model, ADAPTERS[name]()).to(model.device).eval()


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_honoured_and_the_graphs_return_without_it(device, name):
    model, batch = build("qwen3", device), prompts(device, 5, 3)
    plain, twin = greedy(model, batch, 5), adapt(copy.deepcopy(model), name)
    expected = greedy(twin, batch, 5)
    assert not torch.equal(expected, plain)

    handle = moegraph.enable(model)
    greedy(model, batch, 2)
    adapted = adapt(model, name)
    with pytest.warns(match="cannot serve a (replaced prepare_inputs|module of type)"):
        assert torch.equal(greedy(adapted, batch, 5), expected)
    if "lora" in name:
        plain = greedy(twin.merge_and_unload(), batch, 5)
        assert adapted.merge_and_unload() is model
    assert torch.equal(greedy(model, batch, 5), plain)
    assert handle.stats()["stock_calls"] == 1
