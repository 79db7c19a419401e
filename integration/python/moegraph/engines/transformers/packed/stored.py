"""Finds the quantised weights in a checkpoint, by the names and dtypes of its tensors.

The config's lists of skipped modules are not needed, so they cannot be misread.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional

from moegraph import ops
from moegraph.engines.transformers.packed.methods import COLUMNS, Block

# By safetensors' name, the dtype in which the operation takes such a tensor.
_CODES = {"F8_E4M3": torch.float8_e4m3fn, "U8": torch.uint8, "I8": torch.uint8, "I32": torch.int32}
_SCALES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_SCALES |= {"U8": torch.uint8, "F8_E8M0": torch.uint8}
_WEIGHTS_PER_ELEMENT = {torch.float8_e4m3fn: 1, torch.uint8: 2, torch.int32: 8}

# These repeat a weight's shape, or serve to quantise activations, which moegraph does not do.
UNUSED = re.compile(r"(\.weight_shape|[._]activation_scale|\.(input|output|k|v)_scale)$")
# These change what a weight's codes mean.
_COMPANION = re.compile(r"(_scale_inv|\.weight_(packed|scale|zero_point|g_idx|global_scale))$")


class Header(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Quantised:
    """A matrix, or a stack with one for each expert."""

    name: str  # which it would have unquantised
    codes: str  # the keys of its tensors
    scales: str
    codes_dtype: torch.dtype
    scales_dtype: torch.dtype
    shape: tuple[int, ...]  # in weights
    block: Block

    @property
    def is_in_blocks(self) -> bool:
        """As GPT-OSS has them: [experts, out, in], where its unquantised weights are transposed."""
        return self.codes.endswith("_blocks")

    @property
    def weights_per_element(self) -> int:
        return _WEIGHTS_PER_ELEMENT[self.codes_dtype]

    @property
    def finest_block(self) -> Block:
        """The largest block that divides both the weight and its own blocks."""
        return math.gcd(self.block[0], self.shape[-2]), math.gcd(self.block[1], self.shape[-1])

    def read_codes(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """[matrices, rows, packed columns]"""
        codes = tensors[self.codes]
        # transformers 5.17 widens FP8 to the parameter's dtype, which loses nothing.
        codes = codes.to(self.codes_dtype) if codes.is_floating_point() else codes
        return codes.view(self.codes_dtype).reshape(*self._matrices_and_rows, -1)

    def read_scales(self, tensors: Mapping[str, Tensor], block: Block) -> Tensor:
        """[matrices, rows, columns], repeated for a `block` that divides the weight's own."""
        grid = map(_blocks_in, self.shape[-2:], self.block)
        scales = tensors[self.scales].view(self.scales_dtype).reshape(-1, *grid)
        for dim in (-2, -1):
            if block[dim] != self.block[dim]:
                starts = torch.arange(0, self.shape[dim], block[dim], device=scales.device)
                scales = scales.index_select(dim, starts // self.block[dim])
        return scales.expand(self._matrices_and_rows[0], -1, -1)

    def dequantize(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        codes, columns = self.read_codes(tensors), self.shape[-1]
        if lacking := -columns % COLUMNS:
            lacking_bytes = lacking * codes.itemsize // self.weights_per_element
            codes = functional.pad(codes.view(torch.uint8), (0, lacking_bytes)).view(codes.dtype)
        rows, width = self.finest_block
        scales = self.read_scales(tensors, (rows, COLUMNS if lacking else width))
        weights = ops.dequantize(codes.contiguous(), scales.contiguous(), dtype)
        weights = weights[..., :columns].reshape(self.shape)
        return (weights.mT if self.is_in_blocks else weights).contiguous()

    @property
    def _matrices_and_rows(self) -> tuple[int, int]:
        return math.prod(self.shape[:-2]), self.shape[-2]


def read_headers(files: Iterable[str]) -> dict[str, Header]:
    headers = {}
    for file in files:
        with safe_open(file, framework="pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                view = opened.get_slice(key)
                headers[key] = Header(view.get_dtype(), tuple(view.get_shape()))
    return headers


def find_quantised(
    headers: Mapping[str, Header], block: Block | None, in_model: Callable[[str], str]
) -> list[Quantised]:
    """`in_model` gives the model's name for a weight. Raises if a tensor would be misread."""
    found = []
    for key, header in headers.items():
        name = key.removesuffix("_packed").removesuffix("_blocks")
        if header.dtype not in _CODES or key.endswith(("scale", "scales", "_scale_inv")):
            continue
        stem = name.removesuffix(".weight")
        names = [f"{name}_scale_inv", f"{name}_scale", f"{name}_scales", f"{stem}.scale"]
        names += [f"{stem}.qscale_weight", f"{in_model(name)}_scale_inv"]
        if scales := next((each for each in names if each in headers), None):
            found.append(_quantised(name, key, scales, headers, block))
        elif name != key or name != stem or header.dtype == "F8_E4M3":
            raise ValueError(f"the checkpoint has no scales for {key}")
    paired = {key for each in found for key in (each.codes, each.scales)}
    for key in sorted(headers.keys() - paired):
        if _COMPANION.search(key):
            raise ValueError(f"{key} belongs to no weight in FP8, MXFP4 or symmetric int4")
    return found


def _quantised(
    name: str, codes: str, scales: str, headers: Mapping[str, Header], block: Block | None
) -> Quantised:
    (codes_dtype, shape), (scales_dtype, grid) = headers[codes], headers[scales]
    if scales_dtype not in _SCALES:
        raise ValueError(f"the scales {scales} are {scales_dtype}; accepted are {list(_SCALES)}")
    if codes.endswith("_blocks"):
        shape = (*shape[:-2], math.prod(shape[-2:]))
    dtype = _CODES[codes_dtype]
    shape = (*shape[:-1], shape[-1] * _WEIGHTS_PER_ELEMENT[dtype])
    block = _block_for(shape, grid, block) if len(shape) in (2, 3) else None
    if block is None:
        raise ValueError(f"the scales {scales}, {list(grid)}, do not fit a weight of {list(shape)}")
    return Quantised(name, codes, scales, dtype, _SCALES[scales_dtype], shape, block)


def _block_for(shape: tuple[int, ...], grid: tuple[int, ...], named: Block | None) -> Block | None:
    """The block that the config has `named`, if that gives this grid of scales, or an even one."""
    *matrices, rows, columns = shape
    if math.prod(grid) == 1:
        return rows, columns
    grid += (1,) * (len(shape) - len(grid))  # one scale for each matrix, or for each row
    if list(grid[:-2]) != matrices or 0 in grid:
        return None
    if named and grid[-2:] == tuple(map(_blocks_in, (rows, columns), named)):
        return named
    (height, spare_rows), (width, spare) = map(divmod, (rows, columns), grid[-2:])
    is_even = not (spare_rows or spare) and (width == columns or width % COLUMNS == 0)
    return (height, width) if is_even else None


def _blocks_in(size: int, block: int) -> int:
    return -(-size // block)
