"""Makes a plain forward pass take recorded experts, with weights that carry gradients."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from moegraph import ops
from moegraph.engines.transformers.hub_kernels import kernel_of, remove_kernel
from moegraph.engines.transformers.models.formulas import Formula
from moegraph.engines.transformers.models.parts import ModelParts
from moegraph.engines.transformers.models.registry import formulas_of
from moegraph.engines.transformers.module_copy import copy_tree
from moegraph.engines.transformers.moe.patch import Patch, why_kept
from moegraph.engines.transformers.moe.recomputation import (
    Checkpoints,
    Moment,
    current_backward,
    repeat_within,
)
from moegraph.engines.transformers.moe.routing_hooks import hooks
from moegraph.results import Routing

_TINY = torch.finfo(torch.float32).tiny
_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    # The root's slope is infinite at 0.
    "sqrtsoftplus": lambda logits: functional.softplus(logits).clamp(min=_TINY).sqrt(),
}


def check_routers_are_whole(operation: str, model: nn.Module) -> None:
    for name, module in ModelParts.of(model).decoder.named_modules():
        matrices = (each for each in module.parameters() if each.dim() > 1 and not each.is_meta)
        if formulas_of(module) and not any(map(Tensor.numel, matrices)):
            raise ValueError(
                f"{operation}: the weights of {name} are sharded or offloaded; accepted are whole "
                "ones, since each router is probed first"
            )


def forcible_routers(operation: str, model: nn.Module, patch: Patch) -> dict[nn.Module, Formula]:
    """Each router with its formula. Raises ValueError unless all of them have one."""
    decoder = ModelParts.of(model).decoder
    reasons = why_kept(patch.kept)
    for path, formula in patch.routers.items():
        router = decoder.get_submodule(path)
        if not hasattr(router, formula.method):
            reasons.append(f"{type(router).__name__} also sorts the tokens by expert")
        elif formula.method in vars(router) and not kernel_of(router):
            reasons.append(f"{path}.{formula.method} has been replaced already")
    if reasons or not patch.routers:
        reason = reasons[0] if reasons else f"{type(decoder).__name__} has none that it knows"
        raise ValueError(f"{operation}: every router must run on moegraph's gate, but {reason}")
    return {decoder.get_submodule(path): formula for path, formula in patch.routers.items()}


@contextmanager
def forced(model: nn.Module, routing: Routing) -> Iterator[None]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner = next((each for each in modules if isinstance(each, PreTrainedModel)), None)
    if inner is None:
        raise TypeError(
            f"force_routing: model is a {type(model).__name__}; accepted is a transformers model, "
            "or a module that wraps one"
        )
    parts = ModelParts.of(inner)
    check_routers_are_whole("force_routing", inner)
    patch = Patch(copy_tree(inner), routers_only=True)  # a copy, since hooks are no hindrance here
    force = _Force(routing, forcible_routers("force_routing", inner, patch))
    with ExitStack() as undo:
        undo.enter_context(force.applied(force.formulas))
        # An outer module may hand the inner ones embeddings, and a wrapper may pass by the outer.
        for module in dict.fromkeys((inner, *parts)):
            check = partial(force.check_input, parts.decoder)
            undo.enter_context(module.register_forward_pre_hook(check, with_kwargs=True))
        undo.enter_context(parts.decoder.register_forward_hook(force.check_layers))
        yield


def _misfit(what: str) -> ValueError:
    return ValueError(f"force_routing: the routing does not fit: {what}")


class _Force:
    """One block's. The autograd graphs that may run its routers again keep it alive."""

    def __init__(self, routing: Routing, formulas: dict[nn.Module, Formula]) -> None:
        parts = routing._parts().values() if isinstance(routing, Routing) else [None]
        if not all(isinstance(part, Tensor) for part in parts):
            raise TypeError(
                f"force_routing: routing is a {type(routing).__name__}; accepted is a "
                "moegraph.Routing of two tensors"
            )
        if problem := routing._inconsistency():
            raise _misfit(problem)
        ids, mask = routing
        if (ids < 0).any() or (ids.sort().values.diff() == 0).any():
            raise _misfit("ids gives some token a negative expert, or the same one twice")
        self.formulas = formulas
        self._highest = ids.amax(dim=(0, 2)).tolist() if len(ids) else [0] * ids.shape[1]
        self._shortest = int(mask.nonzero()[:, 1].max()) + 1 if len(ids) else 0
        # Copies, since the caller may refill its tensors before `backward`.
        self._mask = mask.to(ids.device, copy=True)
        self._ids = ids.new_zeros(*mask.shape, *ids.shape[1:])
        self._ids[self._mask] = ids
        self._tokens = None if routing.tokens is None else routing.tokens.long().clone()
        # Numbered as they first run. Gradient checkpointing runs them again, in another order.
        self._layers: dict[nn.Module, int] = {}
        self._backward = current_backward()
        self._outside = Checkpoints()
        self._is_suspended = False

    @contextmanager
    def applied(self, routers: Iterable[nn.Module]) -> Iterator[None]:
        """Forces these routers, over whatever another block has done to them."""
        with ExitStack() as undo:
            for router in routers:
                method, attributes = self.formulas[router].method, vars(router)
                own = getattr(router, method)
                undo.callback(attributes.update, remove_kernel(router))
                if method in attributes:
                    undo.callback(attributes.update, {method: own})
                attributes[method] = partial(self._route, router, own, Moment())
                undo.callback(attributes.pop, method)
            yield

    @contextmanager
    def _suspended(self, _: Iterable[nn.Module]) -> Iterator[None]:
        before, self._is_suspended = self._is_suspended, True
        try:
            yield
        finally:
            self._is_suspended = before

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def check_input(
        self, decoder: PreTrainedModel, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if current_backward() != self._backward:
            return
        batch, longest = self._mask.shape
        for given in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")):
            if not isinstance(given, Tensor):
                continue
            shape = list(given.shape[:2])
            if len(shape) < 2 or shape[0] != batch or not self._shortest <= shape[1] <= longest:
                raise _misfit(f"the input has {shape} tokens, and mask is {[batch, longest]}")
            if self._tokens is not None:
                self._check_tokens(given.detach(), self._tokens.to(given.device), decoder)

    def _check_tokens(self, given: Tensor, recorded: Tensor, decoder: PreTrainedModel) -> None:
        mask = self._mask[:, : given.shape[1]].to(given.device)
        found = given[mask]
        if found.dim() > 1:
            found = _tokens_of(
                found, recorded, cast(Tensor, decoder.get_input_embeddings().weight).detach()
            )
        if len(others := (found != recorded).nonzero()):
            at = int(others[0])
            raise _misfit(
                f"it was recorded for other tokens: at {mask.nonzero()[at].tolist()} for token "
                f"{int(recorded[at])}, and the input has {int(found[at])}"
            )

    def check_layers(self, *_: Any) -> None:
        if current_backward() == self._backward and len(self._layers) < len(self._highest):
            raise _misfit(f"it has {len(self._highest)} layers, and the model {len(self._layers)}")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _route(
        self,
        router: nn.Module,
        own: Callable[..., Any],
        start: Moment,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if current_backward() != start.backward and (
            self._is_suspended or not start.made_the_running_node()
        ):
            # This repeats an earlier pass. So will the checkpoints in it, though they are new.
            repeat_within(self._suspended, router, self._outside)
            return own(*args, **kwargs)
        layer = self._layers.setdefault(router, len(self._layers))
        if layer >= len(self._highest):
            raise _misfit(f"it has {len(self._highest)} layers, and the model more")
        repeat_within(self.applied, router, self._outside)
        hooks.overrule = partial(self._pick, layer)
        try:
            return self.formulas[router].function(router, *args, *kwargs.values())
        finally:
            hooks.overrule = None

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
            own = ops.gate(logits, k, index_dtype=torch.int64, **options).ids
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


def _tokens_of(embeddings: Tensor, recorded: Tensor, table: Tensor) -> Tensor:
    """`recorded`, but for the first embedding that differs, if that is exactly another token's.

    Any other may be the recorded token's with noise, or a learnt one.
    """
    if table.is_meta or table.shape[1:] != embeddings.shape[1:] or (recorded >= len(table)).any():
        return recorded
    table, found = table.to(embeddings.device), recorded.clone()
    for at in (embeddings != table[recorded].to(embeddings)).any(1).nonzero()[:1, 0]:
        alike = (table[:, 0].to(embeddings) == embeddings[at, 0]).nonzero()[:, 0]
        for token in alike[(table[alike].to(embeddings) == embeddings[at]).all(1)][:1]:
            found[at] = token
    return found
