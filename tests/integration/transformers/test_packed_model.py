"""A model whose experts are packed: running, casting, adapting and saving it."""

import copy
import warnings
from functools import partial

import peft
import pytest
import torch
import transformers

import moegraph
from moegraph.engines.transformers import checkpoints
from moegraph.engines.transformers.moe import experts
from moegraph.tools.bench.quantised import write_quantised
from quantised_models import (
    assert_same_logits,
    assert_same_tensors,
    dequantised,
    packed_layers,
    plain_model,
    quantise,
    qwen,
)
from tiny_models import exhaustive, greedy, prompts, word_tokenizer

pytestmark = pytest.mark.filterwarnings("error:moegraph")

stock = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def fp8_folder(tmp_path_factory):
    torch.manual_seed(0)
    folder = qwen("fp8", tmp_path_factory.mktemp("checkpoint"))
    word_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def model(fp8_folder):
    return moegraph.from_pretrained(fp8_folder)


@pytest.mark.parametrize(
    ("family", "format"), [("qwen3", "fp8"), ("gpt_oss", "mxfp4"), exhaustive("granite", "int4")]
)
def test_packed_experts_decode_in_one_graph(family, format, device, tmp_path):
    folder = quantise(plain_model(family), format, tmp_path)
    model, batch = moegraph.from_pretrained(folder).to(device), prompts(device, 4, 2)
    expected = greedy(copy.deepcopy(model).dequantize(), batch, 5)
    handle = moegraph.enable(model)
    assert torch.equal(greedy(model, batch, 5), expected)
    assert all(part.active for part in handle.parts().values())
    assert handle._runner.decode.stats()["segments"] == 1
    assert handle.stats()["replays"] > 0
    if format == "int4":
        assert torch.equal(greedy(model, batch, 5, assistant_model=model), expected)
        assert handle.stats()["accepted_tokens"] > 0


def test_many_rows_unpack_one_matrix_at_a_time(device, tmp_path, monkeypatch):
    monkeypatch.setattr(experts, "MAX_EXPERT_PAIRS", 0)
    model, batch = moegraph.from_pretrained(qwen("int4", tmp_path)).to(device), prompts(device, 4)
    expected = greedy(copy.deepcopy(model).dequantize(), batch, 3)
    handle = moegraph.enable(model)
    assert torch.equal(greedy(model, batch, 3), expected)
    assert "the experts break in every step" in handle.parts()["graphs"].detail


@torch.no_grad()
def test_packed_experts_do_not_take_another_step_s_rows_for_theirs(model):
    block, tokens = model.model.layers[-1].mlp, prompts("cpu", 6)["input_ids"]

    @moegraph.eager
    def whole_model(x):
        return x + model(tokens).logits[0, -1, 0]

    def function(x):
        return whole_model(block(x))

    x = torch.randn(3, 5, model.config.hidden_size)
    step = moegraph.graphed(function, buckets=(4,))
    for _ in range(2):
        torch.testing.assert_close(step(x), function(x))


def test_guidance_and_hooks_work_as_on_the_dequantised_model(model):
    options = {"guidance_scale": 3.0, "negative_prompt_ids": prompts("cpu", 6)["input_ids"]}
    batch, results = prompts("cpu", 3), []
    for each in (copy.deepcopy(model).dequantize(), model):
        each.model.layers[0].mlp.register_forward_hook(lambda *_: None, with_kwargs=True)
        with warnings.catch_warnings(action="ignore"):  # of the block that stays the model's
            handle = moegraph.enable(each, buckets=(2,))
        results.append((greedy(each, batch, 4, **options), handle.stats()["tokens_per_expert"]))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_plain_weights_are_not_loaded_as_codes(model):
    plain = copy.deepcopy(model).dequantize().state_dict()
    with pytest.raises(RuntimeError, match=r"gate_up_proj is torch.float32.*model.dequantize"):
        model.load_state_dict(plain, strict=False)
    model.load_state_dict(model.state_dict())


def test_casts_and_copies_leave_the_packed_tensors_as_they_are(model, device, tmp_path):
    def stored(model):
        tensors = packed_layers(model)[0].state_dict()
        return {
            name: (t.dtype, t.cpu().view(torch.uint8).numpy().tobytes())
            for name, t in tensors.items()
        }

    before = stored(model)
    torch.save(model, tmp_path / "model.pt")
    for twin in (
        model,
        copy.deepcopy(model),
        torch.load(tmp_path / "model.pt", weights_only=False),
    ):
        twin.model.half()
        twin.to(device, torch.bfloat16).type(torch.float32)
        assert stored(twin) == before
        assert {each.device for each in twin.parameters()} == {device}
        assert twin(**prompts(device, 3)).logits.isfinite().all()
    with pytest.raises(ValueError, match="not supported for quantized"):
        model.half()


def test_no_other_implementation_gets_the_codes(model, fp8_folder):
    model.set_experts_implementation("grouped_mm")
    assert_same_logits(model, dequantised(fp8_folder))


def test_backward_raises_until_the_model_is_dequantised(model):
    tokens = prompts("cpu", 4)["input_ids"]
    with pytest.raises(RuntimeError, match="packed experts, which compute no gradients"):
        model(tokens, labels=tokens).loss.backward()
    model.dequantize()(tokens, labels=tokens).loss.backward()
    assert model.model.layers[0].mlp.experts.down_proj.grad.any()


def test_an_adapter_may_change_all_but_the_packed_experts(model, fp8_folder, tmp_path):
    lora = partial(peft.LoraConfig, init_lora_weights=False)
    expected = peft.get_peft_model(dequantised(fp8_folder), lora(target_modules=["q_proj"]))
    expected.save_pretrained(tmp_path)
    model.load_adapter(tmp_path)
    assert_same_logits(model, expected)


@pytest.mark.parametrize("format", ["int4", exhaustive("fp8"), exhaustive("mxfp4")])
def test_an_adapter_on_packed_experts_is_refused_as_it_is_added(format, tmp_path):
    """A merge calls no forward pass, and would add to the codes."""
    folder, saved = qwen(format, tmp_path), tmp_path / "adapter"
    config = peft.LoraConfig(
        target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False
    )
    expected = peft.get_peft_model(dequantised(folder), copy.copy(config))
    expected.save_pretrained(saved)
    for add in (
        lambda model: model.load_adapter(saved),
        lambda model: peft.get_peft_model(model, copy.copy(config)),
        lambda model: peft.PeftModel.from_pretrained(model, saved),
    ):
        model = moegraph.from_pretrained(folder)
        with pytest.raises(RuntimeError, match=r"take no adapter; call model\.dequantize"):
            add(model)
        assert_same_logits(model, dequantised(folder))
    assert_same_logits(peft.PeftModel.from_pretrained(model.dequantize(), saved), expected)


def test_dequantised_experts_get_the_dtype_that_the_model_was_cast_to(fp8_folder):
    model = moegraph.from_pretrained(fp8_folder, dtype=torch.bfloat16).to(torch.float32)
    assert {each.dtype for each in model.dequantize().parameters()} == {torch.float32}


def test_a_part_is_not_dequantised_alone(model):
    with pytest.raises(ValueError, match="on the whole model"):
        model.model.dequantize()
    assert packed_layers(model)


def test_autocast_leaves_the_loading_alone(model, fp8_folder):
    with torch.autocast("cpu"):
        other = moegraph.from_pretrained(fp8_folder)
    assert_same_tensors(other, model)


def test_the_config_of_a_packed_model_loads_another(model, fp8_folder):
    assert_same_tensors(moegraph.from_pretrained(fp8_folder, config=model.config), model)


def test_saving_is_refused_until_the_model_is_dequantised(model, fp8_folder, tmp_path, caplog):
    for each in (model, model.model):
        with pytest.raises(ValueError, match="is not serializable"):
            each.save_pretrained(tmp_path)
    assert "call model.dequantize() first" in caplog.text
    assert not any(tmp_path.iterdir())
    model.dequantize().model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    with warnings.catch_warnings(action="error"):
        assert_same_tensors(stock(tmp_path), dequantised(fp8_folder))


def test_the_commands_load_as_the_manual_does(fp8_folder):
    folder = str(fp8_folder)
    model = moegraph.from_pretrained(folder, dtype="bfloat16")
    assert len(packed_layers(model)) == 1
    assert_same_tensors(checkpoints.load(folder, torch.bfloat16)[0], model)


def test_the_writer_refuses_what_it_cannot_write(fp8_folder, tmp_path):
    source = fp8_folder.with_name("source")
    plain_model("gpt_oss", hidden_size=32).save_pretrained(tmp_path / "fused")
    for arguments, message in {
        (source, "int8", tmp_path): "accepted are fp8, mxfp4, int4",
        (fp8_folder, "int4", tmp_path): "is quantised already",
        (tmp_path / "fused", "int4", tmp_path): "has no layout for",
        (source, "int4", source): "a folder of its own",
        (source, "int4", tmp_path, "no such name"): "has no experts",
    }.items():
        with pytest.raises(ValueError, match=message):
            write_quantised(*arguments)
