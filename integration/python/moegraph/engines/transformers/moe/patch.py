"""Swaps a model's routers and experts for moegraph's, and back."""

import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from moegraph._native import MAX_EXPERTS, MAX_PICKS
from moegraph.engines.status import Part
from moegraph.engines.transformers.edits import edit_of
from moegraph.engines.transformers.hub_kernels import remove_kernel
from moegraph.engines.transformers.models.formulas import FORMULAS, Formula, Objection
from moegraph.engines.transformers.models.layouts import layout_of
from moegraph.engines.transformers.moe.experts import Matrices, choose_product, looped_product
from moegraph.engines.transformers.moe.probe import disagreement, experts_disagreement
from moegraph.engines.transformers.provenance import ModelCode

DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_ROUTER_NAME = re.compile(r"(Router|Gating|CDMoE)$")
# The formulas of the others read a child's weights, and would skip an adapter or a hook on it.
_CALL_THEIR_CHILDREN = ("Gemma4TextRouter", "ZayaRouter")
# These have no formula, and a graph can hold their own code.
_CAPTURABLE_ROUTERS = ("Kolibri1TopKRouter", "Llama4Router", "PhimoeTopKRouter")
_WHY_KEPT = {
    "DogeCDMoE": "it retrieves experts by product keys",
    "Kolibri1TopKRouter": "it adds its bias to the logits, not to the scores",
    "Llama4Router": "its weights scale the experts' input",
    "NllbMoeTop2Router": "it drops tokens past an expert's capacity",
    "PhimoeTopKRouter": "sparsemixer takes a masked softmax for each pick",
    "SwitchTransformersTop1Router": "it drops tokens past an expert's capacity",
}


class Patch:
    """Puts the routers and experts in `model` on moegraph's operations, until `restore`.

    Modules keep their identity, weights and signatures: each becomes an instance of a subclass.
    They compute no gradients. Within a graphed step, whose rows must be the model's tokens, they
    can be captured, and padded rows wake no expert. To leave a model as it is, swap its
    `copy_tree`.
    """

    def __init__(self, model: nn.Module) -> None:
        self.formulas: list[str] = []  # the description of each swapped router
        self.kept: dict[str, str] = {}  # why, by the class of each router that stays
        self.experts: list[Matrices] = []  # of each module of experts that was swapped
        self.kept_experts: dict[str, str] = {}  # likewise, of experts in a known layout
        self.for_breaks: list[str] = []  # the paths of those that stay, and that no graph can hold
        self._picks = set(map(_top_k, model.modules()))
        self.top_k = max(self._picks)
        self._code = ModelCode(model)
        self._objections: list[tuple[Objection, nn.Module]] = []
        self._originals: list[tuple[nn.Module, type, dict[str, Any]]] = []
        modules = dict(model.named_modules(remove_duplicate=False))
        swaps = {}  # All are judged before any is changed.
        for path, module in modules.items():
            if type(module).__module__.startswith("transformers.models."):
                block = modules[path.rpartition(".")[0]]
                methods = self._router_methods(module) | self._experts_methods(module, block)
                if "forward" not in methods and self._needs_a_break(module):
                    self.for_breaks.append(path)
                elif methods:
                    swaps[module] = methods
        for module, methods in swaps.items():
            original: type = type(module)
            self._originals.append((module, original, remove_kernel(module)))
            module.__class__ = subclass(original, **methods)

    @property
    def layers(self) -> int:
        """No fewer than the MoE layers whose choice of experts passes through moegraph."""
        return len(self.formulas) + (len(self.experts) if self.kept or not self.formulas else 0)

    def experts_break(self, rows: int) -> bool:
        """Whether some routers or experts run in a break, in a bucket of so many rows."""
        picks = rows * self.top_k
        loops = (choose_product(each, picks) is looped_product for each in self.experts)
        return bool(self.for_breaks) or any(loops)

    def still_fits(self) -> bool:
        """Whether the formulas that depend on a router's values suit those that it has now."""
        return not any(objection(router) for objection, router in self._objections)

    def restore(self) -> None:
        while self._originals:
            module, original, kernel = self._originals.pop()
            module.__class__ = original
            vars(module).update(kernel)
        self.formulas, self.experts = [], []

    def gate_part(self) -> Part:
        """For the table that an adapter logs."""
        details = [f"{name} stays, because {why}" for name, why in self.kept.items()]
        if self.formulas:
            formulas = "; ".join(dict.fromkeys(self.formulas))
            details.insert(0, f"{formulas} ({len(self.formulas)} layers)")
        return Part(bool(self.formulas), "; ".join(details) or "no router that moegraph knows")

    def alignment_part(self) -> Part:
        details = [f"{name} stays, because {why}" for name, why in self.kept_experts.items()]
        if self.experts:
            details.insert(0, f"{len(self.experts)} layers")
        unknown = "the experts are quantised, or in a layout of their own"
        return Part(bool(self.experts), "; ".join(details) or unknown)

    def _needs_a_break(self, kept: nn.Module) -> bool:
        if type(kept).__name__ in _CAPTURABLE_ROUTERS:
            return bool(self._code.replaced(kept))
        return can_run_in_break(kept)

    def _router_methods(self, module: nn.Module) -> dict[str, Callable[..., Any]]:
        name = type(module).__name__
        reasons = []
        for formula in FORMULAS.get(name, ()):
            if formula.method == "route_tokens_to_experts" and not hasattr(module, formula.method):
                continue  # In later versions this block has a router of its own.
            # A user's code is never probed: it may count its calls, or differ on other rows.
            if not (why := self._replaced_in(module, formula) or disagreement(module, formula)):
                self.formulas.append(formula.description)
                if formula.objection:
                    self._objections.append((formula.objection, module))
                return {formula.method: formula.function}
            reasons.append(why)
        if reasons:
            self.kept.setdefault(name, reasons[0])
        elif _ROUTER_NAME.search(name) and name != "DbrxRouter":  # which is only a projection
            self.kept[name] = _WHY_KEPT.get(name, "moegraph does not know its formula")
        return {}

    def _replaced_in(self, router: nn.Module, formula: Formula) -> str | None:
        """A method of the instance wins over that of a swap, so it does not count."""
        names = [name for name in self._code.replaced(router) if name != formula.method]
        if names:
            return f"{names[0]} has been replaced"
        if formula.method != "forward" or type(router).__name__ in _CALL_THEIR_CHILDREN:
            return None
        return self._edit_in(each for each in router.modules() if each is not router)

    def _edit_in(self, modules: Iterable[nn.Module]) -> str | None:
        for module in modules:
            if edit := edit_of(module):
                return f"of {edit}"
            if names := self._code.replaced(module):
                return f"{names[0]} has been replaced"
        return None

    def _experts_methods(
        self, module: nn.Module, block: nn.Module
    ) -> dict[str, Callable[..., Any]]:
        layout = layout_of(module)
        if layout is None or not all(map(_is_plain, module.parameters())):
            return {}
        # The block's code could edit the ids in place, after the gate's launch has aligned them.
        why = self._edit_in([*module.modules(), block])
        why = why or next(filter(None, map(_hook_on_router, block.children())), None)
        why = why or self._past_a_limit(layout.matrices(module))
        if why := why or experts_disagreement(module, layout):
            self.kept_experts.setdefault(type(module).__name__, why)
            return {}
        self.experts.append(layout.matrices(module))
        return {"forward": layout.forward}

    def _past_a_limit(self, matrices: Matrices) -> str | None:
        if len(matrices.down) > MAX_EXPERTS:
            return f"it has {len(matrices.down)} experts, and moegraph takes {MAX_EXPERTS}"
        for picks in self._picks:
            if not 1 <= picks <= MAX_PICKS:
                return f"a token picks {picks} experts, and moegraph takes 1 to {MAX_PICKS}"
        return None


def _hook_on_router(module: nn.Module) -> str | None:
    edit = type(module).__name__ in FORMULAS and edit_of(module)
    return f"of {edit} on its router" if edit else None


def can_run_in_break(module: nn.Module) -> bool:
    """Whether it is a router or experts whose arguments and results `InBreak` can take apart."""
    if layout_of(module):
        return all(map(_is_plain, module.parameters()))
    name = type(module).__name__
    methods = [formula.method for formula in FORMULAS.get(name, ())]
    return "forward" in methods or name in _CAPTURABLE_ROUTERS


def is_mixture(model: nn.Module) -> bool:
    names = {type(module).__name__ for module in model.modules()}
    return any(name.endswith("Experts") or _ROUTER_NAME.search(name) for name in names)


def _top_k(module: nn.Module) -> int:
    """How many experts a router gives a token. Aria's and Gemma's look that up in their config."""
    settings = getattr(vars(module).get("config"), "__dict__", {})
    found = vars(module).get("top_k"), settings.get("moe_topk"), settings.get("top_k_experts")
    return next((k for k in found if isinstance(k, int)), 1)


def _is_plain(weights: Tensor) -> bool:
    return type(weights) in (nn.Parameter, Tensor) and weights.dtype in DTYPES


@cache
def subclass(base: type, **methods: Callable[..., Any]) -> type:
    """`base` with other methods, under its own name."""
    return type(base.__name__, (base,), {"__module__": base.__module__, **methods})
