"""Decides from a checkpoint's headers which experts stay packed, before any weight is read."""

import copy
import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from moegraph.capture.errors import users_level
from moegraph.engines.transformers.packed import experts
from moegraph.engines.transformers.packed.methods import Block, NotPackable
from moegraph.engines.transformers.packed.stored import UNUSED, find_quantised, read_headers
from moegraph.engines.transformers.packed.targets import Stack, Target

UNUSED_KEY = "unused_by_moegraph"


class Plan:
    def __init__(
        self, model: Any, dtype: torch.dtype, files: Sequence[str], block: Block | None
    ) -> None:
        if not any(map(experts.projections_of, model.modules())):
            raise NotPackable("it has no experts in transformers' common layout")
        if not all(str(file).endswith(".safetensors") for file in files):
            raise NotPackable("its weights are not in safetensors files")
        self.model = model
        self.names: dict[str, str] = {}  # by key, the name under which a tensor loads
        self.targets: dict[str, Target] = {}  # the parameters that get quantised weights
        self.stacks: dict[str, Stack] = {}  # those of them that stay packed
        self._stored: dict[str, Target] = {}  # all parameters that the checkpoint has
        self._headers, self._block = read_headers(files), block
        self._expected = model.state_dict()  # without memory
        self._kept_wide: dict[str, torch.dtype] = model._get_dtype_plan(dtype)

    def follow(self, conversions: list[Any]) -> None:
        """Finds the parameter of each quantised weight, as transformers' loader will."""
        conversions = copy.deepcopy(conversions)  # Some renamings have a state.
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        prefix = self.model.base_model_prefix

        def place(name: str) -> tuple[str, str | None]:
            return rename_source_key(name, renamings, converters, prefix, self._expected)

        weights = find_quantised(self._headers, self._block, lambda name: place(name)[0])
        by_key = {key: each for each in weights for key in (each.codes, each.scales)}
        self.names = {key: each.name for key, each in by_key.items()}
        for key in sorted(self._headers, key=dot_natural_key):
            name, pattern = place(self.names.get(key, key))
            if name in self._expected:
                converter = by_pattern[pattern] if pattern else None
                target = self._stored.setdefault(name, Target(name, converter))
                target.add(pattern, key, by_key.get(key))
                if key in by_key:
                    self.targets[name] = target
            elif key in by_key and key in self._expected:  # It would load without its scales.
                raise NotPackable(f"transformers' own renaming does not fit {key}")
            elif UNUSED.search(key):
                self.names[key] = UNUSED_KEY

    def pack_experts(self) -> None:
        """Puts placeholders into each module of experts that can stay packed."""
        reasons: dict[str, str] = {}  # by path
        projections = {
            f"{path}.{name}"
            for path, module in self.model.named_modules()
            for name in experts.projections_of(module)
        }
        if projections & self.targets.keys() and (missing := projections - self._stored.keys()):
            raise ValueError(f"the checkpoint has no tensor for {min(missing)}")
        for path, module in self.model.named_modules():
            names = experts.projections_of(module)
            if not any(f"{path}.{name}" in self.targets for name in names):
                continue
            try:
                stacks = {
                    name: Stack.of(self.targets.get(f"{path}.{name}"), module) for name in names
                }
            except NotPackable as reason:
                reasons[path] = str(reason)
            else:
                experts.pack(module, {name: each.placeholders() for name, each in stacks.items()})
                self.stacks |= {f"{path}.{name}": each for name, each in stacks.items()}
        if not self.stacks:
            raise NotPackable(next(iter(reasons.values()), "its experts are not quantised"))
        for path, why in reasons.items():
            message = f"moegraph: {path} is dequantised, because {why}"
            warnings.warn(message, stacklevel=users_level(*transformers.__path__))
        self._expected = self.model.state_dict()

    def dtype_of(self, name: str) -> torch.dtype:
        """That which a tensor outside the packed ones would get from an unquantised checkpoint."""
        for glob, dtype in self._kept_wide.items():
            if re.search(glob.replace("*", ".*"), name):
                return dtype
        return self._expected[name].dtype  # type: ignore[no-any-return]

    def settle(self) -> None:
        """Under a quantizer, transformers 5.17 checks no shape, and casts no renamed tensor."""
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if tensor.shape != (shape := self._expected[name].shape):
                raise ValueError(
                    f"{name} is {list(tensor.shape)} in the checkpoint, not {list(shape)}"
                )
            if tensor.is_floating_point() and name.removesuffix("_scales") not in self.stacks:
                tensor.data = tensor.data.to(self.dtype_of(name))
