"""Small quantised checkpoints, and what each format's own library makes of them."""

import json
import shutil

import safetensors.torch
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from moegraph.tools.bench.quantised import EXPERTS, write_quantised
from tiny_models import VOCABULARY, build, prompts

# Several whole blocks of 128, and no square expert that would hide a transposition.
SIZES = {"hidden_size": 384, "intermediate_size": 128, "num_key_value_heads": 4}
SIZES |= {"initializer_range": 0.05}
_FAMILIES = {
    "granite": {"num_local_experts": 3},
    "mixtral": {"num_local_experts": 3},
    "qwen3": {"num_experts": 12, "moe_intermediate_size": 128, "num_hidden_layers": 1},
    "deepseek": {
        "n_routed_experts": 4,
        "n_group": 2,
        "topk_group": 1,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
    },
}
# As DeepSeek and Qwen publish them.
ALL_PROJECTIONS = rf"{EXPERTS}|_proj(_with_mqa)?\.weight$"


def plain_model(family, **overrides):
    if family != "gpt_oss":
        return build(family, "cpu", **SIZES | _FAMILIES[family] | overrides)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 2, "num_hidden_layers": 2}
    config = transformers.GptOssConfig(vocab_size=VOCABULARY, **SIZES | heads | sizes | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, bias in model.named_parameters():
        if name.endswith("proj_bias"):
            bias.detach().normal_(std=0.1)
    return model


def quantise(model, format, folder, matching=EXPERTS, **saving):
    model.save_pretrained(folder / "source", **saving)
    write_quantised(folder / "source", format, folder / format, matching)
    return folder / format


def tensors_of(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {k: v.clone() for file in files for k, v in safetensors.torch.load_file(file).items()}


def rewrite(folder, tensors=None, settings=lambda _: None):
    """Replaces the tensors. `settings` edits the `quantization_config` in place."""
    if tensors is not None:
        for file in folder.glob("model*.safetensors*"):
            file.unlink()
        tensors = {key: each.contiguous() for key, each in tensors.items()}
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    settings(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))


def dequantised(folder, dtype=torch.float32, fp8=None, model_class=None):
    """The model, from a plain checkpoint of the libraries' results. `fp8` stands in for one."""
    config = json.loads((folder / "config.json").read_text())
    settings, tensors = config.pop("quantization_config"), tensors_of(folder)
    fp8 = fp8 or Fp8Dequantize(None)._dequantize_one
    for key in list(tensors):
        if key.endswith("_scale_inv"):
            name = key.removesuffix("_scale_inv")
            tensors[name] = fp8(tensors[name], tensors.pop(key), dtype)
        elif key.endswith("_blocks"):
            name = key.removesuffix("_blocks")
            codes, scales = tensors.pop(key), tensors.pop(f"{name}_scales")
            tensors[name] = convert_moe_packed_tensors(codes, scales, dtype=dtype).contiguous()
        elif key.endswith(".weight_scale"):
            stem = key.removesuffix("weight_scale")
            own = [each for each in tensors if each.startswith(f"{stem}weight")]
            parts = {each.removeprefix(stem): tensors.pop(each) for each in own}
            tensors[f"{stem}weight"] = _decompressed(parts, settings).to(dtype)
    plain = folder.with_name("plain")
    shutil.rmtree(plain, ignore_errors=True)
    plain.mkdir()
    (plain / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, plain / "model.safetensors")
    return (model_class or transformers.AutoModelForCausalLM).from_pretrained(plain, dtype=dtype)


def _decompressed(parts, settings):
    if parts["weight_scale"].ndim == 3:  # Granite's: all experts in one tensor
        shape = {"weight_shape": parts.pop("weight_shape")[1:]} if "weight_shape" in parts else {}
        each = (dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=True))
        return torch.stack([_decompressed(expert | shape, settings) for expert in each])
    scheme = QuantizationScheme(**settings["config_groups"]["group_0"])
    compressor = BaseCompressor.get_value_from_registry(settings["format"])
    return compressor.decompress(parts, scheme)["weight"]


def qwen(format, folder, matching=EXPERTS, **sizes):
    return quantise(plain_model("qwen3", **{"num_experts": 3} | sizes), format, folder, matching)


def packed_layers(model):
    return [each for each in model.modules() if hasattr(each, "down_proj_scales")]


def assert_same_tensors(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@torch.no_grad()
def assert_same_logits(model, expected):
    """Both at a decoding size and at that of a prefill."""
    for lengths in ((1,), (40, 25, 33)):
        batch = prompts("cpu", *lengths)
        logits = model(**{name: each.to(model.device) for name, each in batch.items()}).logits
        live = batch["attention_mask"].bool()
        torch.testing.assert_close(
            logits.cpu()[live], expected(**batch).logits[live], rtol=1e-4, atol=1e-4
        )
