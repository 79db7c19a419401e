"""Follows a checkpoint's quantised weights to the model's parameters, and stacks the experts'."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose

from moegraph.engines.transformers.packed.methods import COLUMNS, Block, NotPackable
from moegraph.engines.transformers.packed.stored import Quantised

# What transformers gives a converter: the tensors that match each of its source patterns.
Loaded = dict[str, list[Tensor]]


@dataclass
class Target:
    """All that the checkpoint has for one parameter."""

    name: str
    converter: Any  # the model's own, which makes the parameter of these weights, or None
    # By the converter's source pattern: the keys in the order of loading, and their weights.
    # An unquantised weight is its key.
    keys: dict[str | None, list[str]] = field(default_factory=dict)
    weights: dict[str | None, list[Quantised | str]] = field(default_factory=dict)

    def add(self, pattern: str | None, key: str, weight: Quantised | None) -> None:
        self.keys.setdefault(pattern, []).append(key)
        if weight is None or key == weight.codes:
            self.weights.setdefault(pattern, []).append(weight or key)

    def by_key(self, loaded: Loaded) -> dict[str, Tensor]:
        parts = ((self.keys[self._own(pattern)], part) for pattern, part in loaded.items())
        return {key: each for part in parts for key, each in zip(*part, strict=True)}

    def dequantize(self, loaded: Loaded, dtype: torch.dtype) -> Loaded:
        """What transformers would have loaded from an unquantised checkpoint."""
        tensors = self.by_key(loaded)

        def plain(weight: Quantised | str) -> Tensor:
            return tensors[weight] if isinstance(weight, str) else weight.dequantize(tensors, dtype)

        return {pattern: list(map(plain, self.weights[self._own(pattern)])) for pattern in loaded}

    def _own(self, pattern: str) -> str | None:
        return pattern if self.converter else None


@dataclass(frozen=True)
class Stack:
    """A projection of a layer's experts, as codes and scales [experts, out, in]."""

    parts: Sequence[Sequence[Quantised]]  # the gates' weights and the ups', or just one kind
    is_transposed: bool  # as stored
    shape: tuple[int, ...]  # in weights
    block: Block  # as stored

    @classmethod
    def of(cls, target: Target | None, experts: Any) -> "Stack":
        """`target` is one of the projections of `experts`, or None if that is not quantised."""
        if target is None:
            raise NotPackable("only some of a layer's projections are quantised")
        parameter = getattr(experts, target.name.rpartition(".")[2])
        patterns = target.converter.source_patterns if target.converter else [None]
        weights = [target.weights.get(pattern, []) for pattern in patterns]
        parts = [[each for each in part if isinstance(each, Quantised)] for part in weights]
        every = [each for part in parts for each in part]
        if parts != weights:
            raise NotPackable("only some of a layer's experts are quantised")
        if len({(each.codes_dtype, each.scales_dtype) for each in every}) > 1:
            raise NotPackable("a layer's experts are in several formats")

        first, shape = every[0], _swapped(parameter.shape, experts.is_transposed)
        is_transposed = _is_transposed(target, first, parameter.shape, experts.is_transposed)
        if len(parts) > 1 and not experts.is_concatenated:
            raise NotPackable("the model interleaves gates and ups, and the checkpoint does not")
        count, rows, columns = shape
        one = _swapped((rows // len(parts), columns), is_transposed)
        for part in parts:
            if [each.shape for each in part] not in ([(count, *one)], [one] * count):
                raise ValueError(
                    f"the checkpoint does not have {count} matrices of {list(one)} for each part "
                    f"of {target.name}"
                )
        if is_transposed and first.weights_per_element > 1:
            raise NotPackable("the experts' codes are packed along their outputs")

        sizes = zip(*{each.finest_block for each in every}, strict=True)
        height, width = _swapped([math.gcd(*each) for each in sizes], is_transposed)
        if width % COLUMNS:
            raise NotPackable(f"the experts have {columns} inputs, not a multiple of {COLUMNS}")
        if target.name.endswith("gate_up_proj"):  # No block may hold both a gate and an up.
            height = math.gcd(height, rows // 2) if experts.is_concatenated else 1
        height, width = _swapped((height, width), is_transposed)
        return cls(parts, is_transposed, shape, (height, width))

    def placeholders(self) -> tuple[nn.Parameter, nn.Parameter]:
        """Like `build`'s results, without memory."""
        first, (count, rows, columns) = self.parts[0][0], self.shape
        height, width = _swapped(self.block, self.is_transposed)
        codes = count, rows, columns // first.weights_per_element
        scales = count, rows // height, columns // width
        return (
            _frozen(torch.empty(codes, dtype=first.codes_dtype, device="meta")),
            _frozen(torch.empty(scales, dtype=first.scales_dtype, device="meta")),
        )

    def build(self, tensors: Mapping[str, Tensor]) -> tuple[nn.Parameter, nn.Parameter]:
        codes = [[each.read_codes(tensors) for each in part] for part in self.parts]
        scales = [[each.read_scales(tensors, self.block) for each in part] for part in self.parts]
        return self._joined(codes), self._joined(scales)

    def _joined(self, parts: list[list[Tensor]]) -> nn.Parameter:
        pieces = [piece for expert in zip(*parts, strict=True) for piece in expert]
        if len(pieces) == 1:  # It stays in the mapped file.
            joined = pieces[0]
        else:
            with torch.autocast("cpu", enabled=False):  # whose `cat` refuses FP8
                joined = torch.cat(pieces, dim=1).view(self.shape[0], -1, pieces[0].shape[-1])
        return _frozen((joined.mT if self.is_transposed else joined).contiguous())


def _is_transposed(target: Target, weight: Quantised, shape: torch.Size, in_model: bool) -> bool:
    """Whether the checkpoint has the matrices as [in, out]. `shape` is the parameter's."""
    match target.converter.operations if target.converter else []:
        case []:
            return in_model and not weight.is_in_blocks
        case [MergeModulelist(dim=0)] | [MergeModulelist(dim=0), Concatenate(dim=1)] if (
            not in_model and len(weight.shape) == 2
        ):
            return False
        case [Transpose(dim0=1, dim1=2) as transpose] if not weight.is_in_blocks:
            is_skipped = transpose.check_dims and weight.shape == shape
            return in_model if is_skipped else not in_model
    raise NotPackable("transformers rearranges the experts as it loads them")


def _swapped(shape: Sequence[int], swap: bool) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2]) if swap else tuple(shape)


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
