"""Says from a checkpoint's `quantization_config` whether its weights are codes times scales."""

from collections.abc import Mapping
from typing import Any

METHODS = ("fp8", "mxfp8", "mxfp4", "compressed-tensors")

# The rows and columns that share a scale.
Block = tuple[int, int]

# The formats of compressed-tensors, by the type and the bits of a code.
_FORMATS = {
    ("int", 4): ("pack-quantized",),
    ("float", 4): ("mxfp4-pack-quantized",),
    ("float", 8): ("float-quantized", "naive-quantized", "mxfp8-quantized"),
}
# The operation's blocks are a multiple of so many columns wide.
COLUMNS = 32


class NotPackable(Exception):
    """The checkpoint is left to transformers. The message completes "because"."""


def block_of(settings: Mapping[str, Any]) -> Block | None:
    """The size of a block, if the config has one. A weight's last blocks may be smaller."""
    if settings["quant_method"] == "compressed-tensors":
        _check_compression(settings)
        groups = settings["config_groups"].values()
        sizes = [_check_scheme(group, settings.get("format")) for group in groups]
    else:
        sizes = [settings.get("weight_block_size", (128, 128))]
    blocks = {_as_block(size) for size in sizes if size}
    if len(blocks) > 1:
        raise NotPackable("its blocks have several sizes")
    return next(iter(blocks), None)


def _as_block(size: Any) -> Block:
    match size:
        case [int(rows), int(columns)] if rows > 0 and columns > 0 and columns % COLUMNS == 0:
            return rows, columns
    raise NotPackable(f"its blocks are {size}, not a multiple of {COLUMNS} columns wide")


def _check_compression(settings: Mapping[str, Any]) -> None:
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise NotPackable("its weights are stored sparse")
    if settings.get("transform_config"):
        raise NotPackable("its weights are transformed")
    if not settings.get("config_groups") or settings.get("quantization_status") != "compressed":
        raise NotPackable("its weights are not compressed")
    if not isinstance(settings["config_groups"], Mapping):
        raise NotPackable("its config_groups have no names")


def _check_scheme(scheme: Any, format: str | None) -> Any:
    """Returns the size of its blocks, if it has any."""
    if not isinstance(scheme, Mapping):
        raise NotPackable("it only names a preset")
    if not (weights := scheme.get("weights")):
        return None
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    format = scheme.get("format") or format
    if format not in _FORMATS.get((kind, bits), ()):
        raise NotPackable(f"it has {kind}{bits} weights in the format {format}")
    if not weights.get("symmetric", True):
        raise NotPackable("its weights have zero points")
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise NotPackable("its groups are in activation order")
    group = weights.get("group_size") or -1
    if not isinstance(group, int) or (group > 0 and group % COLUMNS):
        raise NotPackable(f"its groups have {group!r} columns, not a multiple of {COLUMNS}")
    return weights.get("block_structure")
