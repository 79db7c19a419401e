"""Puts a model's routers and experts on moegraph's operations, and takes them off again."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from moegraph._native import MAX_EXPERTS, MAX_PICKS
from moegraph.engines.status import Part
from moegraph.engines.transformers import lora
from moegraph.engines.transformers.edits import edit_of, replacement_of
from moegraph.engines.transformers.hub_kernels import remove_kernel
from moegraph.engines.transformers.models import registry
from moegraph.engines.transformers.models.formulas import Formula
from moegraph.engines.transformers.models.parts import ModelParts
from moegraph.engines.transformers.moe.experts import Matrices, choose_product, looped_product
from moegraph.engines.transformers.moe.probe import disagreement, experts_disagreement
from moegraph.engines.transformers.packed.experts import PackedExperts
from moegraph.engines.transformers.provenance import ModelCode

DTYPES = (torch.float32, torch.float16, torch.bfloat16)

Methods = dict[str, Callable[..., Any]]


class Patch:
    """Probes the routers and experts of a model once. `apply` then patches it, or copies of it.

    A patched module keeps its identity, weights and signatures: it becomes an instance of a
    subclass. It computes no gradients. Within a graphed step, whose rows must be the model's
    tokens, it can be captured, and padded rows wake no expert. Paths start at the decoder.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        routers_only: bool = False,
        whole: Mapping[nn.Module, str] | None = None,
    ) -> None:
        """`whole` are the modules that run as they are, with all within them, and why."""
        self.routers: dict[str, Formula] = {}  # by path
        self.kept: dict[str, str] = {}  # why, by the class of each router that stays
        self.experts: list[Matrices] = []  # of each module of experts that is patched
        self.kept_experts: dict[str, str] = {}  # likewise, of experts in a known layout
        self.for_breaks: list[str] = []  # the paths of those that stay, and that no graph can hold
        parts = ModelParts.of(model)
        left_out = {each for mixer in parts.mixers() for each in mixer.modules()}
        mixing = {each for _, each in parts.token_mixing()}
        for module, cause in (whole or {}).items():
            left_out.update(module.modules())
            if module not in mixing:
                self._note_kept(module, f"of {cause}")
        named = parts.decoder.named_modules(remove_duplicate=False)
        self._modules: dict[str, Any] = {path: each for path, each in named if each not in left_out}
        self._patchable = set(self._modules.values())
        self._picks = set(map(_top_k, self._modules.values()))
        self.top_k = max(self._picks)
        self._code = ModelCode(parts.decoder)
        self._methods: dict[str, Methods] = {}
        self._originals: dict[nn.Module, tuple[type, dict[str, Any]]] = {}
        for path, module in self._modules.items():
            if path.startswith(tuple(f"{outer}." for outer in self.for_breaks)):
                continue  # It runs as it is.
            if type(module).__module__.startswith("transformers.models."):
                methods = self._router_methods(path, module)
                if not routers_only:
                    methods |= self._experts_methods(module, self._block_of(path))
                if "forward" not in methods and self._needs_a_break(module):
                    self.for_breaks.append(path)
                elif methods:
                    self._methods[path] = methods

    def apply(self, model: nn.Module) -> None:
        decoder = ModelParts.of(model).decoder
        for path, methods in self._methods.items():
            if (module := decoder.get_submodule(path)) not in self._originals:
                original: type = type(module)
                self._originals[module] = original, remove_kernel(module)
                module.__class__ = _subclass(original, **methods)

    def restore(self) -> None:
        while self._originals:
            module, (original, kernel) = self._originals.popitem()
            module.__class__ = original
            vars(module).update(kernel)
        self.routers, self.experts = {}, []

    @property
    def layers(self) -> int:
        """No fewer than the MoE layers whose choice of experts passes through moegraph."""
        return len(self.routers) + (len(self.experts) if self.kept or not self.routers else 0)

    def experts_break(self, rows: int) -> bool:
        """Whether some routers or experts run in a break, in a bucket of so many rows."""
        loops = (choose_product(each, rows, self.top_k) is looped_product for each in self.experts)
        return bool(self.for_breaks) or any(loops)

    def still_fits(self) -> bool:
        """Whether the formulas that depend on a router's values suit those that it has now."""
        checks = ((each.objection, self._modules[path]) for path, each in self.routers.items())
        return not any(objection(router) for objection, router in checks if objection)

    def gate_part(self) -> Part:
        """For the table that an adapter logs."""
        formulas = "; ".join(dict.fromkeys(each.description for each in self.routers.values()))
        active = formulas and f"{formulas} ({len(self.routers)} layers)"
        return _part(active, self.kept, "no router that moegraph knows")

    def alignment_part(self) -> Part:
        unknown = "the experts are quantised by another library, or in a layout of their own"
        return _part(
            f"{len(self.experts)} layers" if self.experts else "", self.kept_experts, unknown
        )

    def _note_kept(self, outer: nn.Module, why: str) -> None:
        for module in outer.modules():
            if registry.router_entry(module):
                self.kept.setdefault(type(module).__name__, why)
            if registry.layout_of(module) and not lora.is_layer(module):
                self.kept_experts.setdefault(type(module).__name__, why)

    def _block_of(self, path: str) -> nn.Module:
        """The module that calls the one at `path`, perhaps through peft's layers."""
        outer = path.rpartition(".")[0]
        block: nn.Module = self._modules[outer]
        is_adapter = lora.is_layer(block) or isinstance(block, nn.ModuleDict)
        return self._block_of(outer) if is_adapter else block

    def _needs_a_break(self, kept: nn.Module) -> bool:
        if isinstance(registry.router_entry(kept), registry.Kept):
            return bool(self._code.replaced(kept))
        return can_run_in_break(kept)

    def _router_methods(self, path: str, module: nn.Module) -> Methods:
        name, entry = type(module).__name__, registry.router_entry(module)
        if isinstance(entry, registry.Kept):
            self.kept[name] = entry.reason
        elif entry is None and registry.looks_like_a_router(module):
            self.kept[name] = "moegraph does not know its formula"
        reasons = []
        for formula in registry.formulas_of(module):
            if not (formula.own or hasattr(module, formula.method)):
                continue  # In this version of transformers, the block has a router of its own.
            # A user's code is never probed: it may count its calls, or differ on other rows.
            if not (why := self._replaced_in(module, formula) or disagreement(module, formula)):
                self.routers[path] = formula
                return {formula.method: formula.function}
            reasons.append(why)
        if reasons:
            self.kept.setdefault(name, reasons[0])
        return {}

    def _replaced_in(self, router: nn.Module, formula: Formula) -> str | None:
        """A method of the instance wins over that of a patch, so it does not count."""
        names = [name for name in self._code.replaced(router) if name != formula.method]
        if names:
            return f"{names[0]} has been replaced"
        if formula.method != "forward" or formula.calls_children:
            return None
        return self._edit_in(each for each in router.modules() if each is not router)

    def _edit_in(self, modules: Iterable[nn.Module]) -> str | None:
        for module in modules:
            if edit := edit_of(module):
                return f"of {edit}"
            if lora.is_at_work(module):
                return "of a LoRA layer"
            if names := self._code.replaced(module):
                return f"{names[0]} has been replaced"
        return None

    def _experts_methods(self, module: nn.Module, block: nn.Module) -> Methods:
        layout = registry.layout_of(module)
        if layout is None or not _has_known_weights(module):
            return {}
        why = self._edit_in(module.modules()) or self._edit_between(block)
        why = why or self._past_a_limit(layout.matrices(module))
        if not isinstance(module, PackedExperts):  # whose own `forward` is the layout's
            why = why or experts_disagreement(module, layout)
        if why:
            self.kept_experts.setdefault(type(module).__name__, why)
            return {}
        self.experts.append(layout.matrices(module))
        return {"forward": layout.forward}

    def _edit_between(self, block: nn.Module) -> str | None:
        """One that could change the ids in place, after the gate's launch has aligned them."""
        if edit := replacement_of(block):
            return f"of {edit}"
        if names := self._code.replaced(block):
            return f"{names[0]} has been replaced"
        for module in self._patchable.intersection(block.modules()) - {block}:
            is_router = any(map(registry.formulas_of, module.modules()))  # or peft's layer on one
            if is_router and (edit := edit_of(module)):
                return f"of {edit} on its router"
        return None

    def _past_a_limit(self, matrices: Matrices) -> str | None:
        if matrices.experts > MAX_EXPERTS:
            return f"it has {matrices.experts} experts, and moegraph takes {MAX_EXPERTS}"
        for picks in self._picks:
            if not 1 <= picks <= MAX_PICKS:
                return f"a token picks {picks} experts, and moegraph takes 1 to {MAX_PICKS}"
        return None


def why_kept(kept: dict[str, str]) -> list[str]:
    return [f"{name} stays, because {why}" for name, why in kept.items()]


def _part(active: str, kept: dict[str, str], otherwise: str) -> Part:
    details = [active, *why_kept(kept)]
    return Part(bool(active), "; ".join(filter(None, details)) or otherwise)


def can_run_in_break(module: nn.Module) -> bool:
    """Whether it is a router or experts whose arguments and results `InBreak` can take apart."""
    if registry.layout_of(module) and not lora.is_layer(module):
        return _has_known_weights(module)
    methods = [formula.method for formula in registry.formulas_of(module)]
    return "forward" in methods or isinstance(registry.router_entry(module), registry.Kept)


def _top_k(module: nn.Module) -> int:
    """How many experts a router gives a token. Aria's and Gemma's look that up in their config."""
    settings = getattr(vars(module).get("config"), "__dict__", {})
    found = vars(module).get("top_k"), settings.get("moe_topk"), settings.get("top_k_experts")
    return next((k for k in found if isinstance(k, int)), 1)


def _has_known_weights(experts: nn.Module) -> bool:
    is_packed = isinstance(experts, PackedExperts)
    return all(
        type(each) in (nn.Parameter, Tensor) and (is_packed or each.dtype in DTYPES)
        for each in experts.parameters()
    )


@cache
def _subclass(base: type, **methods: Callable[..., Any]) -> type:
    """`base` with other methods, under its own name."""
    return type(base.__name__, (base,), {"__module__": base.__module__, **methods})
