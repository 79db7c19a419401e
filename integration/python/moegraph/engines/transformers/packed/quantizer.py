"""The quantizer that keeps the experts packed, and dequantises all other weights as they load.

A weight's codes and scales are both given the name that it would have unquantised. The model's own
renamings and converters then bring them to its parameter, and `_Decode` runs in their place.
"""

import copy
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    Concatenate,
    ConversionOps,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
)
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moegraph.engines.transformers.hub_kernels import remove_kernel
from moegraph.engines.transformers.packed import experts
from moegraph.engines.transformers.packed.methods import block_of
from moegraph.engines.transformers.packed.plan import UNUSED_KEY, Plan

METHOD = "moegraph"

_logger = logging.getLogger("moegraph")


@register_quantization_config(METHOD)
class PackedConfig(QuantizationConfigMixin):
    def __init__(self, checkpoint: Mapping[str, Any], quant_method: Any = METHOD) -> None:
        """`checkpoint` is the `quantization_config` in its config.json."""
        self.checkpoint, self.quant_method = dict(checkpoint), quant_method


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    requires_calibration = True
    is_trainable = False
    quantization_config: PackedConfig

    _plan: Plan | None = None  # while the model loads

    def preprocess_model(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        super().preprocess_model(model, dtype, **kwargs)
        block = block_of(self.quantization_config.checkpoint)
        self._plan = Plan(model, dtype, kwargs["checkpoint_files"], block)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> Any:
        if (plan := self._plan) is None:  # An adapter is being loaded.
            return weight_conversions
        weight_conversions = [*weight_conversions, *_one_by_one()]
        plan.follow(weight_conversions)
        plan.pack_experts()
        plan.model._keys_to_ignore_on_load_unexpected.add(UNUSED_KEY)

        conversions = [_Rename(plan.names), *copy.deepcopy(weight_conversions)]
        for converter in conversions:
            if isinstance(converter, WeightConverter):
                converter.operations = [_Decode(plan, converter.operations)]
        leaves = {name.rpartition(".")[2] for name, to in plan.targets.items() if not to.converter}
        for leaf in sorted(leaves):
            conversions.append(WeightConverter(rf"\b{leaf}$", leaf, [_Decode(plan, [])]))
        return conversions

    def get_new_dtype(self, converter: Any, param: Any, dtype: Any) -> Any:
        if isinstance(converter, WeightConverter):  # `_Decode` takes tensors as they are stored.
            return None
        return super().get_new_dtype(converter, param, dtype)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        assert self._plan
        self._plan.settle()
        self._plan = model._weight_conversions = None
        for block in model.modules():
            if any(isinstance(child, experts.PackedExperts) for child in block.children()):
                remove_kernel(block)  # It would take the codes for weights.
        for part in _packed_parts(model):  # Each has a `save_pretrained`, which asks this.
            part.hf_quantizer = self
        return model

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        if not getattr(model, "is_quantized", False):  # The model around it would stay so marked.
            raise ValueError("moegraph: call dequantize() on the whole model, not on a part of it")
        packed = [each for each in model.modules() if isinstance(each, experts.PackedExperts)]
        if any(tensor.is_meta for each in packed for tensor in each.parameters()):
            raise ValueError(
                "moegraph: offloaded experts cannot be dequantised; load the model without "
                "offloading them"
            )
        for part in {model, *_packed_parts(model)}:
            self.remove_quantization_config(part)  # type: ignore[no-untyped-call]
        for module in packed:
            experts.unpack(module, dtype or model.dtype)  # The config's dtype misses a cast.
        return model

    def is_serializable(self) -> bool:
        # The weights outside the experts could not be written as the config describes them.
        _logger.warning("moegraph: packed experts cannot be saved; call model.dequantize() first")
        return False


def _packed_parts(model: Any) -> list[Any]:
    """Those of transformers' models within `model` that hold packed experts."""
    parts = (each for each in model.modules() if isinstance(each, PreTrainedModel))
    return [
        part
        for part in parts
        if any(isinstance(each, experts.PackedExperts) for each in part.modules())
    ]


def _one_by_one() -> list[WeightConverter]:
    """Quantising tools write a tensor for each expert, also where the original has them fused."""
    gate, up, down = (rf"\.experts\.\d+\.{name}_proj\.weight$" for name in ("gate", "up", "down"))
    return [
        WeightConverter([gate, up], ".experts.gate_up_proj", [MergeModulelist(0), Concatenate(1)]),
        WeightConverter(down, ".experts.down_proj", [MergeModulelist(0)]),
    ]


class _Rename(WeightRenaming):
    """Looks whole keys up."""

    def __init__(self, names: Mapping[str, str]) -> None:
        super().__init__(UNUSED_KEY, UNUSED_KEY)
        self._names = names

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self._names.get(source_key, source_key), None


class _Decode(ConversionOps):
    """Stacks packed experts. Other weights go dequantised to the model's own `operations`."""

    def __init__(self, plan: Plan, operations: list[ConversionOps]) -> None:
        self._plan, self._operations = plan, operations

    def __deepcopy__(self, memo: object) -> "_Decode":
        return self  # transformers copies a converter for each tensor.

    def convert(
        self, input_dict: Any, source_patterns: list[str], target_patterns: list[str], **kwargs: Any
    ) -> Any:
        name = kwargs["full_layer_name"]
        dtype, target = self._plan.dtype_of(name), self._plan.targets.get(name)
        if target and (stack := self._plan.stacks.get(name)):
            codes, scales = stack.build(target.by_key(input_dict))
            return {name: codes, f"{name}_scales": scales}
        if target:
            input_dict = target.dequantize(input_dict, dtype)
        tensors = {
            pattern: [_cast(each, dtype) for each in part] for pattern, part in input_dict.items()
        }
        if not self._operations:
            return {name: tensors[source_patterns[0]]}
        for operation in self._operations:
            tensors = operation.convert(
                tensors, source_patterns=source_patterns, target_patterns=target_patterns, **kwargs
            )
        return tensors


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
