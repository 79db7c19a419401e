"""Makes a plain forward pass take recorded experts, with weights that carry gradients."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

import moegraph
from moegraph import Routing
from moegraph.engines.transformers.families import Anatomy
from moegraph.engines.transformers.formulas import FORMULAS, Formula
from moegraph.engines.transformers.hub_kernels import kernel_of, remove_kernel
from moegraph.engines.transformers.shadow import shadow_tree
from moegraph.engines.transformers.swap import Swap
from moegraph.engines.transformers.tap import tap

_ID_TYPES = (torch.uint8, torch.int16, torch.int32, torch.int64)
_TINY = torch.finfo(torch.float32).tiny
_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    # The root's slope is infinite at 0.
    "sqrtsoftplus": lambda logits: functional.softplus(logits).clamp(min=_TINY).sqrt(),
}


def forcible_routers(operation: str, decoder: Any) -> dict[nn.Module, Formula]:
    """Each router with its formula. Raises ValueError unless all of them have one."""
    shadow = shadow_tree(decoder)
    reasons = [f"{name} stays, because {why}" for name, why in Swap(shadow).kept.items()]
    routers = {}
    for name, swapped in shadow.named_modules():
        for formula in FORMULAS.get(type(swapped).__name__, ()):
            if getattr(type(swapped), formula.method, None) is formula.function:
                router = decoder.get_submodule(name)
                routers[router] = formula
                if not hasattr(router, formula.method):
                    reasons.append(f"{type(router).__name__} also sorts the tokens by expert")
                elif formula.method in vars(router) and not kernel_of(router):
                    reasons.append(f"{name}.{formula.method} has been replaced already")
    if reasons or not routers:
        reason = reasons[0] if reasons else f"{type(decoder).__name__} has none that it knows"
        raise ValueError(f"{operation}: every router must run on moegraph's gate, but {reason}")
    return routers


@contextmanager
def forced(model: nn.Module, routing: Routing) -> Iterator[None]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner = next((each for each in modules if isinstance(each, PreTrainedModel)), None)
    if inner is None:
        raise TypeError(
            f"force_routing: model is a {type(model).__name__}; accepted is a transformers model, "
            "or a module that wraps one"
        )
    decoder, force = Anatomy.of(inner).decoder, _Force(routing)
    with ExitStack() as undo:
        for router, formula in forcible_routers("force_routing", decoder).items():
            undo.callback(vars(router).update, remove_kernel(router))
            vars(router)[formula.method] = partial(force.route, router, formula)
            undo.callback(vars(router).pop, formula.method)
        undo.enter_context(decoder.register_forward_pre_hook(force.check_input, with_kwargs=True))
        undo.enter_context(decoder.register_forward_hook(force.check_layers))
        yield


def _misfit(what: str) -> ValueError:
    return ValueError(f"force_routing: the routing does not fit: {what}")


class _Force:
    def __init__(self, routing: Routing) -> None:
        if not (isinstance(routing, Routing) and all(isinstance(t, Tensor) for t in routing)):
            raise TypeError(
                f"force_routing: routing is a {type(routing).__name__}; accepted is a "
                "moegraph.Routing of two tensors"
            )
        ids, mask = routing
        if ids.dim() != 3 or ids.dtype not in _ID_TYPES or 0 in ids.shape[1:]:
            raise _misfit(f"ids is {_kind(ids)}; accepted are integers [tokens, layers, k]")
        if mask.dim() != 2 or mask.dtype != torch.bool or not mask.numel():
            raise _misfit(f"mask is {_kind(mask)}; accepted is torch.bool [batch, length]")
        if (marked := int(mask.sum())) != len(ids):
            raise _misfit(f"mask marks {marked} tokens, and ids has {len(ids)}")
        if (ids < 0).any() or (ids.sort().values.diff() == 0).any():
            raise _misfit("ids gives some token a negative expert, or the same one twice")
        self._highest = ids.amax(dim=(0, 2)).tolist() if len(ids) else [0] * ids.shape[1]
        self._shortest = int(mask.nonzero()[:, 1].max()) + 1 if len(ids) else 0
        self._mask = mask.to(ids.device)
        self._ids = ids.new_zeros(*mask.shape, *ids.shape[1:])
        self._ids[self._mask] = ids
        # Numbered as they first run. Gradient checkpointing runs them again, in another order.
        self._layers: dict[nn.Module, int] = {}

    def check_input(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        batch, longest = self._mask.shape
        for shape in (list(each.shape[:2]) for each in given if each is not None):
            if shape[0] != batch or not self._shortest <= shape[-1] <= longest:
                raise _misfit(f"the input has {shape} tokens, and mask is {[batch, longest]}")

    def check_layers(self, *_: Any) -> None:
        if len(self._layers) < len(self._highest):
            raise _misfit(f"it has {len(self._highest)} layers, and the model {len(self._layers)}")

    def route(self, router: nn.Module, formula: Formula, *args: Any, **kwargs: Any) -> Any:
        layer = self._layers.setdefault(router, len(self._layers))
        if layer >= len(self._highest):
            raise _misfit(f"it has {len(self._highest)} layers, and the model more")
        tap.overrule = partial(self._pick, layer)
        try:
            return formula.function(router, *args, *kwargs.values())
        finally:
            tap.overrule = None

    def _pick(self, layer: int, logits: Tensor, k: int, **options: Any) -> tuple[Tensor, Tensor]:
        """`options` are keywords of `moegraph.gate`, whose weights have no backward."""
        rows, experts = logits.shape
        if k != self._ids.shape[-1]:
            raise _misfit(f"it has {self._ids.shape[-1]} experts for a token, and the model {k}")
        if self._highest[layer] >= experts:
            raise _misfit(f"it has expert {self._highest[layer]} in a layer of {experts}")
        length = rows // len(self._mask)
        if rows % len(self._mask) or length < self._shortest:
            raise _misfit(f"a router sees {rows} tokens, and mask is {list(self._mask.shape)}")
        with torch.no_grad():
            own = moegraph.gate(logits, k, index_dtype=torch.int64, **options).ids
        recorded = self._ids[:, :length, layer].reshape(rows, k).to(own)
        ids = recorded.where(self._mask[:, :length].reshape(rows, 1).to(own.device), own)

        scoring, picked = options.get("scoring", "softmax"), logits.float()
        if not options.get("renormalize", True):
            weights = _SCORES[scoring](picked).gather(1, ids)
        elif scoring == "softmax":  # Forced experts can all score 0 beside the router's favourite.
            weights = picked.gather(1, ids).softmax(1)
        else:
            weights = _SCORES[scoring](picked.gather(1, ids))
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return (weights * options.get("scale", 1.0)).to(logits.dtype), ids


def _kind(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"
