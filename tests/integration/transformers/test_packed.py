"""`moegraph.from_pretrained`, against each format's own library."""

import json
import re

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import moegraph
from moegraph.tools.bench.quantised import EXPERTS
from quantised_models import (
    ALL_PROJECTIONS,
    assert_same_logits,
    assert_same_tensors,
    dequantised,
    packed_layers,
    plain_model,
    quantise,
    qwen,
    rewrite,
    tensors_of,
)
from tiny_models import exhaustive, greedy, prompts

pytestmark = pytest.mark.filterwarnings("error:moegraph")

CODES = {"fp8": torch.float8_e4m3fn, "mxfp4": torch.uint8, "int4": torch.int32}
EXPERT = "model.layers.0.mlp.experts.1.up_proj.weight"
stock = transformers.AutoModelForCausalLM.from_pretrained


def assert_loads_as(folder, expected, layers=1, **options):
    model, report = moegraph.from_pretrained(
        folder, dtype=expected.dtype, output_loading_info=True, **options
    )
    assert not any(report.values())
    assert len(packed_layers(model)) == layers
    if expected.dtype == torch.float32:
        assert_same_logits(model, expected)
    assert_same_tensors(model.dequantize(), expected)


def weights_of(settings):
    return settings["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("family", "format", "dtype"),
    [
        ("qwen3", "fp8", torch.float32),
        ("deepseek", "int4", torch.bfloat16),
        ("granite", "int4", torch.float32),
        ("gpt_oss", "mxfp4", torch.float32),
        ("mixtral", "mxfp4", torch.float32),
        exhaustive("deepseek", "fp8", torch.float16),
        exhaustive("deepseek", "mxfp4", torch.bfloat16),
        exhaustive("granite", "fp8", torch.bfloat16),
        exhaustive("granite", "mxfp4", torch.float32),
        exhaustive("gpt_oss", "fp8", torch.float32),
        exhaustive("gpt_oss", "mxfp4", torch.bfloat16),
        exhaustive("mixtral", "fp8", torch.float32),
        exhaustive("qwen3", "int4", torch.float32),
    ],
    ids=str,
)
def test_weights_equal_the_librarys_bit_for_bit(family, format, dtype, tmp_path):
    matching = EXPERTS if family == "gpt_oss" else ALL_PROJECTIONS
    source = plain_model(family).to(dtype)
    folder = quantise(source, format, tmp_path, matching, max_shard_size="2MB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    expected = dequantised(folder, dtype)
    for name, weight in source.state_dict().items():  # The checkpoint still holds that model.
        error = (expected.state_dict()[name] - weight).float().norm()
        assert error <= 0.15 * weight.float().norm()
    assert_loads_as(folder, expected, layers=1 if family == "qwen3" else 2)


@pytest.mark.parametrize(
    ("family", "format"), [("deepseek", "fp8"), ("gpt_oss", "mxfp4"), ("qwen3", "int4")]
)
def test_results_equal_those_of_the_stock_dequantised_load(family, format, device, tmp_path):
    folder = quantise(plain_model(family), format, tmp_path)
    model = moegraph.from_pretrained(folder).to(device)
    assert {each.down_proj.dtype for each in packed_layers(model)} == {CODES[format]}

    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config["dequantize"] = True
    expected = stock(folder, config=config)
    assert not packed_layers(expected)
    expected = torch.nn.Module.float(expected)
    assert_same_logits(model, expected)
    batch = prompts(device, 5, 3)
    tokens = greedy(model, batch, 4).cpu()
    assert tokens.equal(greedy(expected, {name: each.cpu() for name, each in batch.items()}, 4))


def test_any_dtype_is_given_to_all_but_the_packed_tensors(tmp_path):
    """Granite's router is renamed as it loads, and DeepSeek's bias stays in float32."""
    for family in ("granite", "deepseek"):
        folder = quantise(plain_model(family), "fp8", tmp_path / family)
        assert_loads_as(folder, dequantised(folder, torch.bfloat16), layers=2)


def by_blocks_of_128(codes, scales, dtype):
    scales = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)
    return (codes.float() * scales[..., : codes.shape[-2], : codes.shape[-1]]).to(dtype)


@pytest.mark.parametrize("family", ["deepseek", exhaustive("granite")])
def test_the_last_block_may_be_smaller(family, tmp_path):
    """As in DeepSeek-V3's own attention. transformers would make 2 blocks of 96 out of 192."""
    sizes = {"hidden_size": 192, "intermediate_size": 160, "moe_intermediate_size": 160}
    model = plain_model(family, **sizes, q_lora_rank=136, kv_lora_rank=24)
    folder = quantise(model, "fp8", tmp_path, ALL_PROJECTIONS)
    assert_loads_as(folder, dequantised(folder, fp8=by_blocks_of_128), layers=2)


def rescaled(folder, change):
    tensors = tensors_of(folder)
    return tensors | {key: change(each) for key, each in tensors.items() if "_scale" in key}


def as_e8m0(scales):
    return scales.log2().ceil().exp2().to(torch.float8_e8m0fnu)


@pytest.mark.parametrize(
    ("change", "settings"),
    [
        (as_e8m0, {"scale_fmt": "ue8m0"}),
        (torch.max, {"weight_block_size": None, "activation_scheme": "static"}),
        exhaustive(torch.Tensor.bfloat16, {}),
        exhaustive(
            lambda scales: as_e8m0(scales).view(torch.uint8).repeat(128, 4),
            {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        ),
    ],
    ids=["e8m0", "per tensor", "bfloat16", "mxfp8"],
)
def test_other_scales_of_fp8(change, settings, tmp_path):
    folder = qwen("fp8", tmp_path, ALL_PROJECTIONS)
    rewrite(folder, rescaled(folder, change), lambda own: own.update(settings))
    expected = dequantised(folder)
    rewrite(folder, tensors_of(folder) | {EXPERT.replace("weight", "input_scale"): torch.ones(1)})
    assert_loads_as(folder, expected)


def test_fp4_experts_beside_fp8_attention(tmp_path):
    """As DeepSeek-V4 has them, whose scales also have another name."""
    model = plain_model("qwen3", num_experts=3)
    folder = quantise(model, "fp8", tmp_path, ALL_PROJECTIONS)
    tensors = tensors_of(folder)
    for key, each in tensors_of(quantise(model, "mxfp4", tmp_path)).items():
        if key.endswith("_packed"):
            tensors[key.removesuffix("_packed")] = each.view(torch.int8)
        elif key.endswith("_scale"):
            tensors[f"{key}_inv"] = each.view(torch.float8_e8m0fnu)
    rewrite(folder, tensors)
    expected = dequantised(folder)
    rewrite(folder, {key.replace("weight_scale_inv", "scale"): tensors[key] for key in tensors})
    assert_loads_as(folder, expected)


def test_fp8_of_compressed_tensors_with_a_scale_for_each_row(tmp_path):
    folder = qwen("int4", tmp_path, ALL_PROJECTIONS)
    tensors = tensors_of(tmp_path / "source")
    for key in [key for key in tensors if re.search(ALL_PROJECTIONS, key)]:
        scales = tensors[f"{key}_scale"] = tensors[key].abs().amax(1, keepdim=True) / 448
        tensors[key] = (tensors[key] / scales).to(torch.float8_e4m3fn)

    def to_fp8(settings):
        settings["format"] = "float-quantized"
        weights_of(settings).update(type="float", num_bits=8, strategy="channel", group_size=None)

    rewrite(folder, tensors, to_fp8)
    assert_loads_as(folder, dequantised(folder))


def test_a_multimodal_model_with_transposed_experts(tmp_path):
    """As Qwen3-VL is published."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = {"hidden_size": 384, "moe_intermediate_size": 128, "num_experts": 3, "head_dim": 16}
    text |= {"num_hidden_layers": 1, "num_experts_per_tok": 2, "vocab_size": 96}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 384, "deepstack_visual_indexes": []}
    kind = transformers.Qwen3VLMoeForConditionalGeneration
    config = kind.config_class(text_config=text | {"rope_parameters": rope}, vision_config=vision)
    folder = quantise(kind(config), "fp8", tmp_path, save_original_format=False)
    tensors = tensors_of(folder)
    rewrite(folder, tensors | {key: each.mT for key, each in tensors.items() if "experts" in key})
    expected = dequantised(folder, model_class=kind)

    config = json.loads((folder / "config.json").read_text())  # Kimi keeps its settings there.
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    assert_loads_as(folder, expected, model_class=kind)


def test_fused_experts_under_the_names_that_other_tools_give_them(tmp_path):
    folder = quantise(plain_model("granite"), "fp8", tmp_path)
    expected, tensors = dequantised(folder), tensors_of(folder)
    saved, one_by_one = {}, {}
    for key, tensor in tensors.items():
        if not (found := re.fullmatch(r"(.*)\.(in|out)put_linear\.weight(.*)", key)):
            saved[key] = one_by_one[key] = tensor
            continue
        block, side, suffix = found.groups()
        names = ["gate", "up"] if side == "in" else ["down"]
        saved[f"{block}.experts.{'_'.join(names)}_proj{suffix}" if suffix else key] = tensor
        for name, part in zip(names, tensor.chunk(len(names), 1), strict=True):
            for at, each in enumerate(part):
                one_by_one[f"{block}.experts.{at}.{name}_proj.weight{suffix}"] = each.clone()
    for tensors in (saved, one_by_one):  # by transformers itself, and by llm-compressor
        rewrite(folder, tensors)
        assert_loads_as(folder, expected, layers=2)


def test_a_layer_may_be_unquantised(tmp_path):
    folder = qwen("int4", tmp_path, r"layers\.1\.mlp\.experts", num_hidden_layers=2)
    assert_loads_as(folder, dequantised(folder))


@pytest.mark.parametrize("left", [r"experts\.1\.", exhaustive("down_proj"), exhaustive("up_proj")])
def test_a_partly_quantised_layer_is_dequantised(left, tmp_path):
    folder = qwen("fp8", tmp_path, rf"^(?!.*layers\.0\..*{left}).*experts", num_hidden_layers=2)
    with pytest.warns(UserWarning, match=r"layers.0.mlp.experts is dequantised, because only some"):
        assert_loads_as(folder, dequantised(folder))


def test_keywords_reach_the_config_and_the_model(tmp_path):
    folder = qwen("int4", tmp_path, num_hidden_layers=2)
    options = {"num_hidden_layers": 1, "attn_implementation": "eager", "dtype": "float16"}
    model = moegraph.from_pretrained(tmp_path, subfolder="int4", **options)
    assert (len(model.model.layers), len(packed_layers(model))) == (1, 1)
    assert (model.config._attn_implementation, model.dtype) == ("eager", torch.float16)

    config = transformers.AutoConfig.from_pretrained(folder)
    assert len(packed_layers(moegraph.from_pretrained(folder, config=config))) == 2
    assert config.quantization_config["quant_method"] == "compressed-tensors"


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", CODES)
def test_experts_may_be_offloaded(format, tmp_path):
    folder = qwen(format, tmp_path, ALL_PROJECTIONS)
    places = {"model.layers": "disk", "lm_head": "cpu"}
    places |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    model = moegraph.from_pretrained(folder, device_map=places, offload_folder=tmp_path / "disk")
    assert packed_layers(model)[0].down_proj.is_meta
    with pytest.raises(ValueError, match="offloaded experts cannot be dequantised"):
        model.dequantize()
    assert_same_logits(model, dequantised(folder))


class Allocations(TorchDispatchMode):
    """The bytes of all new tensors, freed or not."""

    total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        is_new = not any(each.alias_info for each in operator._schema.returns)
        if is_new and isinstance(result, torch.Tensor) and not result.is_meta:
            self.total += result.nbytes
        return result


@pytest.mark.parametrize("format", ["int4", exhaustive("fp8"), exhaustive("mxfp4")])
def test_loading_allocates_no_more_than_the_packed_experts(format, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # The mode sees its own thread only.
    folder = qwen(format, tmp_path)
    stored = sum(each.nbytes for key, each in tensors_of(folder).items() if "experts" in key)
    with Allocations() as allocations:
        moegraph.from_pretrained(folder)
    assert 0.95 * stored < allocations.total < 1.05 * stored


def test_other_checkpoints_load_as_usual(tmp_path):
    folder = qwen("fp8", tmp_path)
    assert_same_tensors(moegraph.from_pretrained(tmp_path / "source"), stock(tmp_path / "source"))
    asked = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    assert_same_tensors(moegraph.from_pretrained(folder, **asked), stock(folder, **asked))

    rewrite(folder, settings=lambda settings: settings.update(quant_method="awq"))
    assert moegraph.from_pretrained(folder, model_class=Spy) == (folder, {})


class Spy:
    """A class of models whose plain load only says that it was asked for."""

    @staticmethod
    def from_pretrained(name, **options):
        return stock(name, **options) if "config" in options else (name, options)


@pytest.mark.parametrize(
    ("weights", "settings", "why"),
    [
        ({"symmetric": False}, {}, "its weights have zero points"),
        ({"actorder": "group"}, {}, "its groups are in activation order"),
        ({"num_bits": 8}, {}, "it has int8 weights in the format pack-quantized"),
        ({"group_size": 16}, {}, "its groups have 16 columns"),
        ({"group_size": "32"}, {}, "its groups have '32' columns"),
        ({}, {"config_groups": [{}]}, "its config_groups have no names"),
        ({"type": "float"}, {"format": "nvfp4-pack-quantized"}, "it has float4 weights"),
        ({}, {"format": "int-quantized"}, "it has int4 weights in the format int-quantized"),
        ({}, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "its weights are stored sparse"),
        ({}, {"transform_config": {"config_groups": {}}}, "its weights are transformed"),
        ({}, {"quantization_status": "frozen"}, "its weights are not compressed"),
        ({}, {"quant_method": "fp8", "weight_block_size": [16, 16]}, r"its blocks are \[16, 16\]"),
    ],
)
def test_other_schemes_are_left_to_transformers(weights, settings, why, tmp_path):
    folder = qwen("int4", tmp_path, hidden_size=32, moe_intermediate_size=32)
    rewrite(folder, settings=lambda own: (weights_of(own).update(weights), own.update(settings)))
    with pytest.warns(UserWarning, match=f"transformers loads .* its own way, because {why}"):
        loaded = moegraph.from_pretrained(folder, model_class=Spy, dtype="float16")
    assert loaded == (folder, {"dtype": "float16"})


def test_a_checkpoint_without_packable_experts_is_left_to_transformers(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 8}
    dense = transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=32, **sizes))
    for why, folder in {
        "it has no experts": quantise(dense, "fp8", tmp_path / "dense", ALL_PROJECTIONS),
        "its experts are not quantised": qwen("fp8", tmp_path / "attention", "q_proj"),
        "the experts have 48 inputs": qwen("fp8", tmp_path / "narrow", moe_intermediate_size=48),
    }.items():
        with pytest.warns(UserWarning, match=why):
            assert moegraph.from_pretrained(folder, model_class=Spy) == (folder, {})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{EXPERT}_scale": None}, f"has no scales for {EXPERT}_packed"),
        ({f"{EXPERT}_packed": None}, f"{EXPERT}_scale belongs to no weight"),
        ({f"{EXPERT}_packed": None, f"{EXPERT}_scale": None}, r"not have 3 matrices of \[32, 64\]"),
        ({f"{EXPERT}_scale": torch.ones(32, 3)}, r"\[32, 3\], do not fit a weight of \[32, 64\]"),
        ({f"{EXPERT}_scale": torch.ones(32, 2).double()}, "are F64; accepted are"),
        ({f"{EXPERT}_zero_point": torch.ones(4, 2).int()}, "_zero_point belongs to no weight"),
        ({f"{EXPERT}_g_idx": torch.ones(64).int()}, "_g_idx belongs to no weight"),
        ({"model.norm.weight": torch.ones(1)}, "ignore_mismatched_sizes|model.norm.weight is"),
    ],
)
def test_a_damaged_checkpoint_is_refused(changes, message, tmp_path):
    folder = qwen("int4", tmp_path, hidden_size=64, moe_intermediate_size=32)
    rewrite(folder, {k: v for k, v in (tensors_of(folder) | changes).items() if v is not None})
    with pytest.raises((ValueError, RuntimeError), match=message):
        moegraph.from_pretrained(folder)


@pytest.mark.parametrize("lost", ["down_proj", "_proj"])
def test_a_layer_without_its_experts_is_refused(lost, tmp_path):
    folder = qwen("int4", tmp_path, num_hidden_layers=2)
    tensors = tensors_of(folder).items()
    rewrite(folder, {k: v for k, v in tensors if not ("layers.1.mlp.experts" in k and lost in k)})
    with pytest.raises(
        ValueError, match=r"no tensor for model\.layers\.1\.mlp\.experts\.down_proj"
    ):
        moegraph.from_pretrained(folder)


def test_a_name_is_no_model_class(tmp_path):
    with pytest.raises(TypeError, match="model_class is 'Qwen3MoeForCausalLM'"):
        moegraph.from_pretrained(tmp_path, model_class="Qwen3MoeForCausalLM")
