"""`handle.record` and `moegraph.force_routing`."""

import copy

import pytest
import torch
import transformers

import moegraph
from moegraph import Routing
from tiny_families import build_family
from tiny_models import build, greedy, prompts, stock_choices


def record(model, batch, new_tokens=5, **options):
    handle = moegraph.enable(model)
    try:
        return handle.record(**batch, max_new_tokens=new_tokens, do_sample=False, **options)
    finally:
        handle.disable()


def routers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


def gradients(model, tokens, mask):
    model.zero_grad()
    logits = model(tokens, attention_mask=mask.long(), use_cache=False).logits[mask]
    logits.log_softmax(-1)[:, 3].sum().backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("family", ["qwen3", "deepseek"])
def test_a_recording_has_the_real_tokens_alone_and_holds_for_other_weights(device, family):
    model, batch = build(family, device), prompts(device, 7, 2, 4)
    end = greedy(model, batch)[1, 8].item()
    expected = greedy(model, batch, 6, eos_token_id=end)
    handle = moegraph.enable(model)
    sequences, routing = handle.record(**batch, max_new_tokens=6, eos_token_id=end)
    assert handle.stats()["replays"] > 0
    handle.record(**prompts(device, 7, 7, 7), max_new_tokens=2)  # the same graphs, other ids
    handle.disable()

    assert torch.equal(sequences, expected)
    fed = (sequences[:, 7:] == end).cumsum(1) == 0
    fed[:, -1] = False
    assert not fed[1, 1:].any()
    assert torch.equal(routing.mask, torch.cat([batch["attention_mask"].bool(), fed], dim=1))
    assert routing.ids.dtype == torch.uint8

    def choices(length=None):
        mask = routing.mask[:, :length]
        return stock_choices(model, sequences[:, :length], mask)[mask].sort().values

    recorded = routing.ids.sort().values.long()
    assert torch.equal(choices(), recorded)
    for router in routers(model):
        router.weight.data.normal_()
    drifted = choices()
    assert (drifted != recorded).any(-1).float().mean() > 0.5
    with moegraph.force_routing(model, routing):
        assert torch.equal(choices(), recorded)
        assert torch.equal(choices(-1), recorded)
    assert torch.equal(choices(), drifted)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3", {"norm_topk_prob": False}), ("granite", {}), ("deepseek", {}), ("deepseek_v4", {})],
)
def test_gradients_are_the_model_s_own_while_the_routing_is(device, family, settings):
    if family == "deepseek_v4":
        model = build_family(family, transformers.DeepseekV4ForCausalLM, device)
    else:
        model = build(family, device, **settings)
    sequences, routing = record(model, prompts(device, 6, 6))
    expected = gradients(model, sequences, routing.mask)
    with moegraph.force_routing(model, routing):
        actual = gradients(model, sequences, routing.mask)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert all(router.weight.grad.any() for router in routers(model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_trainer_s_copy_trains_the_forced_experts_under_checkpointing(device, dtype):
    model = build("mixtral", device).to(dtype)
    sequences, routing = record(model, prompts(device, 6, 3))
    ids = torch.tensor([[1, 6], [0, 2]], dtype=torch.uint8).expand_as(routing.ids)
    trainer = copy.deepcopy(model).train()
    trainer.gradient_checkpointing_enable()
    with moegraph.force_routing(torch.nn.Sequential(trainer), Routing(ids, routing.mask.cpu())):
        gradients(trainer, sequences, routing.mask)
    for layer, forced in zip(trainer.model.layers, ids[0].tolist(), strict=True):
        for weight in (layer.mlp.gate.weight, *layer.mlp.experts.parameters()):
            assert weight.grad.flatten(1).any(1).nonzero().flatten().tolist() == forced


def test_a_block_that_routes_by_a_method_gets_weights_of_its_own_type(device):
    model = build_family("dbrx", transformers.DbrxForCausalLM, device)
    sequences, routing = record(model, prompts(device, 4), 2)
    with moegraph.force_routing(model.bfloat16(), routing):
        found = gradients(model, sequences, routing.mask)
    assert [found[name].any().item() for name in found if "router" in name] == [True, True]


@pytest.mark.parametrize("lengths", [(4,), (7, 2, 4)])
def test_a_replayed_prompt_is_recorded_as_the_captured_one_was(device, lengths):
    handle, batch = moegraph.enable(build("mixtral", device)), prompts(device, *lengths)
    _, captured = handle.record(**batch, max_new_tokens=2, do_sample=False)
    captures = handle.stats()["captures"]
    _, replayed = handle.record(**batch, max_new_tokens=2, do_sample=False)
    assert handle.stats()["captures"] == captures
    handle.disable()
    assert torch.equal(replayed.ids, captured.ids)


def test_a_continued_call_records_its_new_tokens(device):
    model, batch = build("mixtral", device), prompts(device, 5)
    _, whole = record(model, batch, 6)
    first, _ = record(model, batch, 3, return_dict_in_generate=True)
    _, rest = record(
        model, {"input_ids": first.sequences}, 3, past_key_values=first.past_key_values
    )
    assert rest.mask.tolist() == [[False] * 7 + [True] * 3 + [False]]
    assert torch.equal(rest.ids, whole.ids[7:])


def test_a_routing_that_does_not_fit_is_refused_and_the_model_left_as_it_was(device):
    model = build("mixtral", device)
    sequences, (ids, mask) = record(model, prompts(device, 4, 2), 2)
    expected = model(sequences).logits
    for routing, tokens, message in [
        (Routing(ids[1:], mask), sequences, "mask marks 8 tokens, and ids has 7"),
        (Routing(ids.float(), mask), sequences, "ids is torch.float32"),
        (Routing(ids, mask.long()), sequences, "mask is torch.int64"),
        (Routing(ids * 0, mask), sequences, "the same one twice"),
        (Routing(ids + 100, mask), sequences, r"expert 10\d in a layer of 8"),
        (Routing(ids[:, :1], mask), sequences, "1 layers, and the model more"),
        (Routing(ids.repeat(1, 2, 1), mask), sequences, "4 layers, and the model 2"),
        (Routing(ids[..., :1], mask), sequences, "1 experts for a token, and the model 2"),
        (Routing(ids, mask), sequences.view(3, 4), r"input has \[3, 4\] tokens"),
        (Routing(ids, mask), sequences[:, :-2], r"input has \[2, 4\] tokens"),
    ]:
        with pytest.raises(ValueError, match=message), moegraph.force_routing(model, routing):
            model(tokens)
    routing = Routing(ids, mask)
    for arguments, message in [((model, ids), "routing is a"), ((len, routing), "model is a")]:
        with pytest.raises(TypeError, match=message), moegraph.force_routing(*arguments):
            pass
    with (
        moegraph.force_routing(model, routing),
        pytest.raises(ValueError, match="replaced already"),
        moegraph.force_routing(model, routing),
    ):
        pass
    assert torch.equal(model(sequences).logits, expected)
    assert torch.equal(record(model, {"input_ids": sequences[:1, :4]}, 2)[0], sequences[:1])


def test_a_call_that_cannot_be_recorded_is_refused(device):
    model, batch = build("mixtral", device), prompts(device, 4)
    with pytest.raises(ValueError, match=r"record: .*num_beams=2"):
        record(model, batch, num_beams=2)
    handle = moegraph.enable(model)
    handle.disable()
    with pytest.raises(ValueError, match="disabled"):
        handle.record(**batch)
    model = build_family("phimoe", transformers.PhimoeForCausalLM, device)
    with pytest.warns(match="keeps its router"), pytest.raises(ValueError, match="Router stays"):
        record(model, batch)
