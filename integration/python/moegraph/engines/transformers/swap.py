"""Swaps a model's routers and experts for moegraph's, and back."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from moegraph.engines.status import Part
from moegraph.engines.transformers.experts import Matrices, choose_product, looped_product
from moegraph.engines.transformers.formulas import FORMULAS
from moegraph.engines.transformers.hub_kernels import remove_kernel
from moegraph.engines.transformers.layouts import layout_of
from moegraph.engines.transformers.probe import disagreement

DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_ROUTER_NAME = re.compile(r"(Router|Gating|CDMoE)$")
_WHY_KEPT = {
    "DogeCDMoE": "it retrieves experts by product keys",
    "Kolibri1TopKRouter": "it adds its bias to the logits, not to the scores",
    "Llama4Router": "its weights scale the experts' input",
    "NllbMoeTop2Router": "it drops tokens past an expert's capacity",
    "PhimoeTopKRouter": "sparsemixer takes a masked softmax for each pick",
    "SwitchTransformersTop1Router": "it drops tokens past an expert's capacity",
}


class Swap:
    """Puts the routers and experts in `model` on moegraph's operations, until `restore`.

    Modules keep their identity, weights and signatures: each becomes an instance of a subclass.
    They compute no gradients. Within a graphed step, whose rows must be the model's tokens, they
    can be captured, and padded rows wake no expert. To leave a model as it is, swap its
    `shadow_tree`.
    """

    def __init__(self, model: nn.Module) -> None:
        self.formulas: list[str] = []  # the description of each swapped router
        self.kept: dict[str, str] = {}  # why, by the class of each router that stays
        self.experts: list[Matrices] = []  # of each module of experts that was swapped
        self.top_k = max(map(_top_k, model.modules()))
        self._originals: list[tuple[nn.Module, type, dict[str, Any]]] = []
        for module in model.modules():
            if not type(module).__module__.startswith("transformers.models."):
                continue
            methods = self._router_methods(module) | self._experts_methods(module)
            if methods:
                original: type = type(module)
                self._originals.append((module, original, remove_kernel(module)))
                module.__class__ = subclass(original, **methods)

    @property
    def layers(self) -> int:
        """No fewer than the MoE layers whose choice of experts passes through moegraph."""
        return len(self.formulas) + (len(self.experts) if self.kept or not self.formulas else 0)

    def experts_break(self, rows: int) -> bool:
        """Whether some experts run in a break, in a bucket of so many rows."""
        picks = rows * self.top_k
        return any(choose_product(each, picks) is looped_product for each in self.experts)

    def restore(self) -> None:
        while self._originals:
            module, original, kernel = self._originals.pop()
            module.__class__ = original
            vars(module).update(kernel)

    def gate_part(self) -> Part:
        """For the table that an adapter logs."""
        details = [f"{name} stays, because {why}" for name, why in self.kept.items()]
        if self.formulas:
            formulas = "; ".join(dict.fromkeys(self.formulas))
            details.insert(0, f"{formulas} ({len(self.formulas)} layers)")
        return Part(bool(self.formulas), "; ".join(details) or "no router that moegraph knows")

    def alignment_part(self) -> Part:
        if not self.experts:
            return Part(False, "the experts are quantised, or in a layout of their own")
        return Part(True, f"{len(self.experts)} layers")

    def _router_methods(self, module: nn.Module) -> dict[str, Callable[..., Any]]:
        name = type(module).__name__
        reasons = []
        for formula in FORMULAS.get(name, ()):
            if formula.method == "route_tokens_to_experts" and not hasattr(module, formula.method):
                continue  # In later versions this block has a router of its own.
            if not (why := disagreement(module, formula)):
                self.formulas.append(formula.description)
                return {formula.method: formula.function}
            reasons.append(why)
        if reasons:
            self.kept.setdefault(name, reasons[0])
        elif _ROUTER_NAME.search(name) and name != "DbrxRouter":  # which is only a projection
            self.kept[name] = _WHY_KEPT.get(name, "moegraph does not know its formula")
        return {}

    def _experts_methods(self, module: nn.Module) -> dict[str, Callable[..., Any]]:
        layout = layout_of(module)
        if layout is None or not all(map(_is_plain, module.parameters())):
            return {}
        self.experts.append(layout.matrices(module))
        return {"forward": layout.forward}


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
