"""The caller's processors and stopping criteria may do whatever transformers lets them do."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import TopKLogitsWarper

import moegraph
from tiny_models import build, greedy, prompts

pytestmark = pytest.mark.filterwarnings("error:moegraph cannot serve")

KEEP = {"return_dict_in_generate": True, "output_logits": True}
PROCESSORS = {
    "half": lambda ids, x: x.half(),
    "closer than float32 tells": lambda ids, x: x.double() + 1e12,
    "integers": lambda ids, x: (x * 100).long(),
    "a dtype for each step": lambda ids, x: x.bfloat16() if ids.shape[1] % 2 else x,
    "fewer tokens": lambda ids, x: x[:, : ids.shape[1]],
    "column by column": lambda ids, x: x.T.contiguous().T,
}


def test_a_processor_may_return_any_kind_of_scores(device):
    model, batch = build("qwen3", device), prompts(device, 5, 3, 4)

    def run():
        options = {"return_dict_in_generate": True, "output_scores": True}
        results = {
            name: greedy(model, batch, 4, logits_processor=[processor], **options)
            for name, processor in PROCESSORS.items()
        }
        return {
            name: (result.sequences.tolist(), [each.dtype for each in result.scores])
            for name, result in results.items()
        }

    expected = run()
    handle = moegraph.enable(model)
    assert run() == expected
    assert handle.stats()["captures"] == 3


@pytest.mark.parametrize("on_another_thread", [False, True])
def test_a_processor_may_call_generate(device, on_another_thread):
    model, batch = build("qwen3", device), prompts(device, 5, 3)

    def look_ahead(input_ids, logits):
        arguments = model, {"input_ids": input_ids[:, -2:]}, 3
        with ThreadPoolExecutor(1) as thread:
            if on_another_thread:
                ahead = thread.submit(greedy, *arguments).result(timeout=60)
            else:
                ahead = greedy(*arguments)
        return logits.scatter(1, ahead[:, -1:], 100.0)

    expected = greedy(model, batch, 3, logits_processor=[look_ahead])
    moegraph.enable(model)
    assert torch.equal(greedy(model, batch, 3, logits_processor=[look_ahead]), expected)


def add_hook(model):
    model.model.norm.register_forward_hook(lambda module, args, output: -output)


def pick_more_experts(model):
    model.model.layers[0].mlp.gate.top_k = 7


@pytest.mark.parametrize("change", [add_hook, pick_more_experts])
def test_a_callback_may_edit_the_model_between_steps(device, change):
    model, batch = build("qwen3", device), prompts(device, 5, 3)

    def run(model):
        def edit(input_ids, scores):
            if input_ids.shape[1] == 8:
                change(model)
            return torch.zeros(2, dtype=torch.bool, device=device)

        return greedy(model, batch, stopping_criteria=[edit])

    expected = run(copy.deepcopy(model))
    assert not torch.equal(expected, greedy(model, batch))
    handle = moegraph.enable(model)
    with pytest.warns(match="cannot serve a change of the model"):
        assert torch.equal(run(model), expected)
    assert handle.stats()["steps"] == 3


def test_a_callback_may_edit_the_tokens_or_a_warper(device):
    model, batch = build("qwen3", device), prompts(device, 5, 3)

    def run():
        warper = TopKLogitsWarper(1)

        def edit(input_ids, scores):
            input_ids[:, -1] = input_ids.shape[1] * 7
            return torch.zeros(2, dtype=torch.bool, device=device)

        def narrow(input_ids, logits):
            warper.top_k = 1
            return logits

        options = {"max_new_tokens": 4, "do_sample": True, "top_k": 0}
        scored = greedy(model, batch, 3, stopping_criteria=[edit], **KEEP).logits
        warper.top_k = 90
        return scored, model.generate(**batch, logits_processor=[narrow, warper], **options)

    expected = run()
    moegraph.enable(model)
    torch.testing.assert_close(run(), expected, rtol=1e-4, atol=1e-4)


def test_a_patched_warper_is_not_taken_over(device, monkeypatch):
    monkeypatch.setattr(TopKLogitsWarper, "__call__", lambda _, ids, x: x.index_fill(1, nine, 1e4))
    model, nine = build("qwen3", device), torch.tensor([9], device=device)
    moegraph.enable(model)
    tokens = model.generate(**prompts(device, 2), max_new_tokens=3, do_sample=True, top_k=5)
    assert tokens[0, 2:].tolist() == [9] * 3
