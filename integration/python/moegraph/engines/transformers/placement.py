"""Decides which of a model's modules a graph holds, and which run as they are, in a break."""

import enum
import re
from collections.abc import Hashable
from typing import NamedTuple

from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from moegraph.engines.transformers import lora
from moegraph.engines.transformers.edits import (
    edit_of,
    forward_of,
    has_hooks,
    is_training,
    replacement_of,
)
from moegraph.engines.transformers.hub_kernels import FUNCTIONS
from moegraph.engines.transformers.models import registry
from moegraph.engines.transformers.models.parts import ModelParts, parameter_names, towers
from moegraph.engines.transformers.moe.patch import can_run_in_break
from moegraph.engines.transformers.provenance import ModelCode, is_own

# Those of torch's modules that treat each token on its own.
_ROW_WISE = ("activation", "container", "dropout", "linear", "module", "normalization", "sparse")
_ACROSS_TOKENS = {nn.GroupNorm, nn.LocalResponseNorm, nn.MultiheadAttention, nn.PReLU, nn.RReLU}
_ACROSS_TOKENS |= {nn.Softmax, nn.Softmin, nn.LogSoftmax, nn.Softmax2d}
_RANDOM = re.compile(r"dropout$|pdrop$|jitter")
# An attention module's other children may get the heads before the tokens.
_PROJECTION = re.compile(r"proj|Wqkv")


class Way(enum.Enum):
    WHOLE = enum.auto()  # the module, with all within it, runs in a break
    HOOKS = enum.auto()  # only its hooks do
    LORA = enum.auto()  # a layer of peft's, in the graph


class Place(NamedTuple):
    way: Way
    cause: str  # what was found, and where


Places = dict[nn.Module, Place]


class Placement:
    """The modules that a plain copy in a graph would get wrong, and the way that each takes.

    A module that cannot break on its own takes its parent along. If that reaches the decoder, the
    graphs cannot serve the model.
    """

    def __init__(
        self, model: PreTrainedModel, code: ModelCode, packed: bool, assigned: set[str]
    ) -> None:
        """`assigned` are the names of the attributes that a user's code may set within a step."""
        parts = ModelParts.of(model)
        self._assigned = assigned
        self._code, self._decoder = code, parts.decoder
        self._family = registry.family_of(parts.decoder)
        self._frame = {model, *parts}
        self._packages = {registry.package_of(module) for module in self._frame}
        self._mixing = {module for _, module in parts.token_mixing()}
        self._mixers = set(parts.mixers(packed))
        self._towers, self._is_packed = set(towers(model)), packed
        # Graphs give it each request's last token only.
        self._head_gets_all_tokens = "logits_to_keep" not in parameter_names(parts.head)
        self.places = self._visit(model, "")
        # The server has no breaks for modules: it falls back to the model's own forward pass.
        blocked = (p for each, p in self.places.items() if packed or each in self._frame)
        self.obstacle = next((place.cause for place in blocked), None)
        self.whole, self.hooked = self._taking(Way.WHOLE), self._taking(Way.HOOKS)
        self.selection = {layer: lora.applied(layer) for layer in self._taking(Way.LORA)}
        hooks = ((m, bool(m._forward_pre_hooks), bool(m._forward_hooks)) for m in self.hooked)
        # Equal for the placements of a model that the same graphs serve.
        self.key: Hashable = tuple(self.whole), tuple(hooks), tuple(self.selection.items())
        self.as_they_are: set[nn.Module] = set()
        if not packed:
            outermost = (*self.whole, *self._mixers, *self._towers)
            self.as_they_are.update(*(each.modules() for each in outermost))

    def _taking(self, way: Way) -> dict[nn.Module, str]:
        return {module: place.cause for module, place in self.places.items() if place.way is way}

    def _visit(self, module: nn.Module, path: str) -> Places:
        def here(way: Way, cause: str) -> Places:
            return {module: Place(way, f"{cause} at {path or 'the top of the model'}")}

        if module in self._towers:  # Only the model's own forward pass calls them.
            return _whole_if_edited(module, path) if self._is_packed else {}
        if module in self._mixers:
            return _whole_if_edited(module, path)
        if cause := self._cause(module):
            return here(Way.WHOLE, cause)
        places: Places = {}
        for name, child in self._children(module):
            inner = f"{path}.{name}".lstrip(".")
            within = self._visit(child, inner)
            if cause := self._takes_along(module, inner, child, within):
                return {module: Place(Way.WHOLE, cause)}
            places |= within
        if has_hooks(module):
            if not self._can_split_off_hooks(module):
                return here(Way.WHOLE, "a forward hook")
            places |= here(Way.HOOKS, "a forward hook")
        return places | here(Way.LORA, "a LoRA layer") if lora.is_layer(module) else places

    def _children(self, module: nn.Module) -> list[tuple[str, nn.Module]]:
        if not lora.is_layer(module):
            return list(module.named_children())
        called = lora.called_children(module)
        return [(name, child) for name, child in module.named_modules() if child in called]

    def _cause(self, module: nn.Module) -> str | None:
        """Why no graph can hold the module's own work."""
        if cause := replacement_of(module) or _in_training(module):
            return cause
        # Of routers and experts, `Patch` decides. The `generate` is ours.
        replaced = () if can_run_in_break(module) else self._code.replaced(module)
        if name := next((name for name in replaced if name != "generate"), None):
            return f"a replaced {name}"
        if lora.is_layer(module):
            wraps_attention = not self._mixing.isdisjoint(module.modules())
            return "an adapter of a whole layer" if wraps_attention else lora.oddity(module)
        if registry.layout_of(module) and not can_run_in_break(module):
            return "quantised experts"
        if not self._is_row_wise(module):
            return f"a module of type {type(module).__name__}"
        read = self._code[module].names & vars(module).keys()
        settings = getattr(vars(module).get("config"), "__dict__", ())
        read.update(f"config.{name}" for name in settings)
        if names := sorted(read & self._assigned):
            return f"an assignment to {names[0]}"
        for name in self._code[module].names & vars(module).keys() - {"_modules", FUNCTIONS}:
            if any(isinstance(leaf, nn.Module) for leaf in tree_leaves(vars(module)[name])):
                return f"an unregistered module in {name}"  # It would not be copied.
        return None

    def _is_row_wise(self, module: nn.Module) -> bool:
        """Whether it is known to treat each token on its own."""
        home = type(module).__module__
        if home.startswith("transformers.models."):
            return registry.package_of(module) in self._packages
        if home.startswith("torch.nn.modules."):
            return home.rpartition(".")[2] in _ROW_WISE and type(module) not in _ACROSS_TOKENS
        return True  # one of transformers' activations

    def _can_split_off_hooks(self, module: nn.Module) -> bool:
        """That is worth it for a layer or a block, whose routing or attention then replays."""
        if module in self._frame or module in self._mixing or lora.is_layer(module):
            return False
        if module._forward_pre_hooks_with_kwargs or module._forward_hooks_with_kwargs:
            return False  # They may read and replace the cache and the masks.
        if module._forward_hooks_always_called or "prev_topk_indices" in parameter_names(module):
            return False  # No graph has the indices that such a layer returns.
        inner = (each for each in module.modules() if each is not module)
        return not _is_replaced_whole(module) and any(
            each in self._mixing or can_run_in_break(each) for each in inner
        )

    def _takes_along(
        self, parent: nn.Module, path: str, child: nn.Module, within: Places
    ) -> str | None:
        """Why `parent` must run whole for the sake of a child, whose places are `within`."""
        if _is_replaced_whole(parent) or lora.adapts_parameter(parent):
            nested = lora.adapts_parameter(parent)  # one layer for each parameter
            for module, place in within.items():
                if place.way is not Way.LORA or (lora.is_at_work(module) and not nested):
                    return place.cause
        if child not in within or (place := within[child]).way is Way.LORA:
            return None
        is_bound = self._family.is_bound(self._decoder.config, path)
        is_bound |= self._head_gets_all_tokens and "lm_head" in path
        if place.way is Way.WHOLE and not is_bound:
            is_bound = not self._can_break(parent, path.rpartition(".")[2], child)
        return place.cause if is_bound else None

    def _can_break(self, parent: nn.Module, name: str, child: nn.Module) -> bool:
        """Whether all that `parent` does with `child` is to call it on the step's tokens."""
        if child in self._frame or isinstance(child, nn.ModuleList | nn.ModuleDict):
            return False
        if parent in self._mixing and not _PROJECTION.search(name):
            return False
        if child in self._mixers:
            return True
        if self._family.derive and (
            not self._mixers.isdisjoint(child.modules()) or not parameter_names(child)
        ):
            return False  # Only its mixers get what the model derives from the cache.
        used = self._code[parent].attributes_of(name).difference(dir(nn.Module))
        return not any(callable(getattr(child, each, None)) for each in used)


def _whole_if_edited(module: nn.Module, path: str) -> Places:
    """Of a module that no graph holds anyway, so that LoRA within it does not count."""
    for inner, each in module.named_modules(prefix=path):
        is_patched = each is module and not is_own(forward_of(module))
        if cause := edit_of(each) or (is_patched and "a replaced forward"):
            return {module: Place(Way.WHOLE, f"{cause} at {inner}")}
    return {}


def _is_replaced_whole(module: nn.Module) -> bool:
    """Whether it is a router or experts whose stand-in reads its children's weights."""
    return can_run_in_break(module) and not any(
        formula.calls_children for formula in registry.formulas_of(module)
    )


def _in_training(module: nn.Module) -> str | None:
    """Randomness that a copy, which is in evaluation mode, would leave out."""
    if is_training(module):
        for name, value in vars(module).items():
            is_rate = name == "p" or _RANDOM.search(name)
            if is_rate and isinstance(value, int | float) and value:
                return f"{'dropout' if name == 'p' else name} in training mode"
    return None
