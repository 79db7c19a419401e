"""Writes a checkpoint with quantised experts, in the tensors and config of the published ones.

Each weight is rounded to the nearest code, without calibration. That suits tests and timings.
"""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

FORMATS = ("fp8", "mxfp4", "int4")
EXPERTS = r"\.experts\.(\d+\.\w+\.weight|\w+_proj)$|\.(input|output)_linear\.weight$"

_BLOCK, _GROUP = 128, 32
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_TINY = torch.finfo(torch.float16).tiny  # the scale of a group of zeros
_WEIGHTS, _INDEX = "model*.safetensors", "model.safetensors.index.json"
_OTHER_FILES = (".json", ".jinja", ".model", ".txt")


def write_quantised(source: Path, format: str, folder: Path, matching: str = EXPERTS) -> None:
    """Copies the checkpoint in `source` to `folder`, and quantises the `matching` tensors.

    "fp8" is DeepSeek's format, and "int4" that of compressed-tensors. "mxfp4" is GPT-OSS's for
    that family, and that of compressed-tensors for any other.
    """
    if format not in FORMATS:
        raise ValueError(f"the format is {format!r}; accepted are {', '.join(FORMATS)}")
    config = json.loads((source / "config.json").read_text(encoding="utf-8"))
    is_gpt_oss = config["model_type"] == "gpt_oss"
    if "quantization_config" in config:
        raise ValueError(f"{str(source)!r} is quantised already")
    if folder.resolve() == source.resolve():
        raise ValueError("the copy needs a folder of its own")
    quantise = {"fp8": _fp8, "int4": _int4, "mxfp4": _blocks if is_gpt_oss else _mxfp4}[format]

    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, str] = {}  # by tensor
    skipped, count = {"lm_head"}, 0
    for shard in sorted(source.glob(_WEIGHTS)):
        tensors: dict[str, Tensor] = {}
        for name, weight in safetensors.torch.load_file(shard).items():
            if re.search(matching, name):
                if quantise in (_int4, _mxfp4) and not name.endswith(".weight"):
                    raise ValueError(f"compressed-tensors has no layout for {name}")
                tensors |= {name + suffix: part for suffix, part in quantise(weight).items()}
                count += 1
            else:
                tensors[name] = weight
                if weight.ndim > 1:
                    skipped.add(name.removesuffix(".weight"))
        safetensors.torch.save_file(tensors, folder / shard.name, metadata={"format": "pt"})
        files |= dict.fromkeys(tensors, shard.name)
    if not count:
        raise ValueError(f"{str(source)!r} has no experts in safetensors files")

    for file in source.iterdir():
        if file.suffix in _OTHER_FILES:
            shutil.copyfile(file, folder / file.name)
    config["quantization_config"] = _settings(format, is_gpt_oss, sorted(skipped))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if (folder / _INDEX).exists():
        (folder / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=2))


def _settings(format: str, is_gpt_oss: bool, skipped: list[str]) -> dict[str, Any]:
    if format == "fp8":
        blocks = {"activation_scheme": "dynamic", "weight_block_size": [_BLOCK, _BLOCK]}
        return {"quant_method": "fp8", "fmt": "e4m3", **blocks, "modules_to_not_convert": skipped}
    if is_gpt_oss:
        return {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    weights = {"num_bits": 4, "strategy": "group", "group_size": _GROUP, "symmetric": True}
    if format == "int4":
        weights |= {"type": "int"}
    else:
        weights |= {"type": "float", "scale_dtype": "torch.uint8"}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized" if format == "int4" else "mxfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": skipped,
    }


# Each of these gives a weight's tensors by the suffixes of their names.


def _fp8(weight: Tensor) -> dict[str, Tensor]:
    rows, columns = weight.shape[-2:]
    padded = functional.pad(weight.float(), (0, -columns % _BLOCK, 0, -rows % _BLOCK))
    blocks = torch.unflatten(torch.unflatten(padded, -1, (-1, _BLOCK)), -3, (-1, _BLOCK))
    most = torch.finfo(torch.float8_e4m3fn).max
    scales = blocks.abs().amax((-3, -1), keepdim=True).clamp(min=_TINY) / most
    codes = (blocks / scales).clamp(-most, most).reshape_as(padded)[..., :rows, :columns]
    return {"": codes.to(torch.float8_e4m3fn).contiguous(), "_scale_inv": scales.squeeze((-3, -1))}


def _int4(weight: Tensor) -> dict[str, Tensor]:
    groups = _groups(weight)
    scales = (groups.abs().amax(-1) / 7.5).clamp(min=_TINY).to(weight.dtype)
    codes = (groups / scales[..., None]).round().clamp(-8, 7) + 8
    packed = _nibbles(codes).view(torch.int32)
    return {"_packed": packed, "_scale": scales, "_shape": torch.tensor(weight.shape)}


def _mxfp4(weight: Tensor) -> dict[str, Tensor]:
    groups = _groups(weight)
    exponents = (groups.abs().amax(-1).clamp(min=_TINY) / _E2M1[-1]).log2().ceil()
    scaled = groups / exponents.exp2()[..., None]
    codes = torch.bucketize(scaled.abs(), (_E2M1[1:] + _E2M1[:-1]) / 2) + 8 * (scaled < 0)
    return {"_packed": _nibbles(codes), "_scale": (exponents + 127).to(torch.uint8)}


def _blocks(weight: Tensor) -> dict[str, Tensor]:
    codes, scales = _mxfp4(weight.mT.contiguous()).values()
    return {"_blocks": codes.view(*scales.shape, -1), "_scales": scales}


def _groups(weight: Tensor) -> Tensor:
    if weight.shape[-1] % _GROUP:
        raise ValueError(f"a weight has {weight.shape[-1]} columns, not a multiple of {_GROUP}")
    return torch.unflatten(weight.float(), -1, (-1, _GROUP))


def _nibbles(groups: Tensor) -> Tensor:
    codes = groups.flatten(-2).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4
