"""Code that no graph can hold, called in a break on the tensors that transformers would give it.

A graph has a step's tokens as rows, or as one sequence [1, rows, ...], and has no mask or cache.
"""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from moegraph import capture
from moegraph.engines.transformers.attention.base import AttentionLayer, Options
from moegraph.engines.transformers.attention.dynamic import DynamicAttention
from moegraph.engines.transformers.kept_tensors import KeptTensors
from moegraph.engines.transformers.models.parts import CACHE_NAMES, parameter_names
from moegraph.engines.transformers.step_watch import Runs, StepWatch

_MASK = "attention_mask"
_ACROSS_TOKENS = {_MASK, *CACHE_NAMES}


class _Form(enum.Enum):
    """Where a tensor has its tokens: the dimensions of the batch and of the length."""

    NOWHERE = ()  # a router's bias
    ROWS = (0,)  # both in one
    SEQUENCES = (0, 1)
    AFTER_HEADS = (0, 2)
    AFTER_AXES = (1, 2)  # a multimodal model's positions


class SideEffects(NamedTuple):
    """Follows what a user's code does in a break, besides returning its results."""

    kept: KeptTensors
    watch: StepWatch


class InBreak(nn.Module):
    """Stands in for one of the model's modules, and calls that in each step, with its hooks."""

    def __init__(
        self, module: nn.Module, context: DynamicAttention, effects: SideEffects | None
    ) -> None:
        """A stock module has no `effects`."""
        super().__init__()
        vars(self)["_module"] = module  # not a child: it is the model's, and is left as it is
        self._names = parameter_names(module)
        self._context = context
        # The graph's positions have all their axes, which no stock mixer reads.
        self._from_graph = {"position_ids"} if effects else set()
        self._call = _OnSequences(context, effects)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A parent may choose its way by `isinstance`."""
        return type(self._module)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_module"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        names = {*self._names[: len(args)], *kwargs}
        if names.isdisjoint(_ACROSS_TOKENS):
            return self._call(self._module, *args, **kwargs)
        self._context.is_used_by_modules = True
        given = tuple(sorted(names & self._context.given_names - self._from_graph))
        indices = {at for at, name in enumerate(self._names) if name in given}
        args = tuple(None if at in indices else each for at, each in enumerate(args))
        kwargs = {name: None if name in given else each for name, each in kwargs.items()}
        return self._call(partial(self._mix, given), *args, **kwargs)

    def _mix(self, given: tuple[str, ...], /, *args: Any, **kwargs: Any) -> Any:
        """Adds the cache and the masks of the moment."""
        context = self._context

        def now(name: str | None, value: Any) -> Any:
            if name in given:
                return context.given[name]
            return context.mask(value) if name == _MASK else name == "use_cache" or value

        names = iter(self._names)
        results = self._module(
            *(now(next(names, None), each) for each in args),
            **{name: now(name, each) for name, each in kwargs.items()},
        )
        if not isinstance(results, tuple | list):
            return results
        output, *others = results
        if "prev_topk_indices" in given:
            context.given["prev_topk_indices"] = others[-1]
        # Attention weights and indices grow with the cache, and no graph reads them.
        return output, *(each if _are_states(each, output) else None for each in others)


class Hooked:
    """The `forward` of a module's copy: its work stays in the graph, and its hooks are breaks."""

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        context: DynamicAttention,
        effects: SideEffects,
    ) -> None:
        self._module, self._forward = module, forward
        self._has_before = bool(module._forward_pre_hooks)
        self._has_after = bool(module._forward_hooks)
        self._names = parameter_names(module)
        self._call = _OnSequences(context, effects)
        self._whole = InBreak(module, context, effects)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _ACROSS_TOKENS.isdisjoint(self._names[: len(args)]):  # The hooks would see those.
            return self._whole(*args, **kwargs)
        if self._has_before and args:
            args = self._call(self._before, *args)
        elif self._has_before:
            return self._whole(**kwargs)
        output = self._forward(*args, **kwargs)
        return self._call(self._after, args, output) if self._has_after else output

    def _before(self, *args: Any) -> tuple[Any, ...]:
        for hook in tuple(self._module._forward_pre_hooks.values()):
            if (result := hook(self._module, args)) is not None:
                args = result if isinstance(result, tuple) else (result,)
        return args

    def _after(self, args: tuple[Any, ...], output: Any) -> Any:
        for hook in tuple(self._module._forward_hooks.values()):
            if (result := hook(self._module, args, output)) is not None:
                output = result
        return output


class UsersAttention:
    """The backend for an attention function of the user's, which may do all that a hook may."""

    def __init__(self, context: DynamicAttention, effects: SideEffects) -> None:
        self._attend = context.attend_to_sequences
        self._call = _OnSequences(context, effects)

    def __call__(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        output: Tensor = self._call(
            self._attend, layer, query[None], key[None], value[None], options
        )
        return output[0]


class _OnSequences:
    """Calls a function in a break, on the step's live tokens in the shape of their batch."""

    def __init__(self, context: DynamicAttention, effects: SideEffects | None) -> None:
        self._context, self._effects = context, effects
        run: Callable[..., Any] = self._run_users if effects else self._run_stock
        self._run_in_break = capture.eager(run)

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tensors = _tensors_in((args, kwargs))
        first = tensors[0]  # hidden states, or else tokens
        rows = first.shape[1 if first.dim() > 2 or not first.is_floating_point() else 0]
        forms = tuple(_form_in_graph(each, rows) for each in tensors)
        arguments = _convert(_to_rows, (args, kwargs), forms)
        if not self._effects:
            return _convert(_from_rows, *self._run_in_break(function, arguments, forms))
        kept, watch = self._effects
        earlier = kept.originals().items()
        held = {number: (_to_rows(each, form), form) for number, (each, form) in earlier}
        first_number = kept.add_originals(tensors, forms)
        since = watch.reach_break()
        results, forms = self._run_in_break(function, arguments, forms, first_number, held, since)
        results = _convert(_from_rows, results, forms)
        kept.add_originals(_tensors_in(results), forms)
        return results

    def _run_stock(
        self, function: Callable[..., Any], arguments: Any, forms: tuple[_Form, ...]
    ) -> tuple[Any, tuple[_Form, ...]]:
        args, kwargs = self._copies(torch.clone, arguments, forms)
        return self._as_rows(function(*args, **kwargs))

    def _run_users(
        self,
        function: Callable[..., Any],
        arguments: Any,
        forms: tuple[_Form, ...],
        first_number: int,
        held: dict[int, tuple[Tensor, _Form]],
        since: Runs,
    ) -> tuple[Any, tuple[_Form, ...]]:
        """A user's code may also write to what it gets, or to what it has kept of `held`."""
        assert self._effects
        kept, watch = self._effects
        watch.check(since)
        earlier = {n: self._live(*each) for n, each in held.items() if kept.is_kept(n)}
        with kept.lending(earlier) as lend:
            args, kwargs = self._copies(lend, arguments, forms)
            lent = _tensors_in((args, kwargs))
            results = function(*args, **kwargs)
        kept.add_copies(first_number, lent + _tensors_in(results))
        return self._as_rows(tree_map_only(Tensor, torch.clone, results))  # It may keep those too.

    def _copies(self, copy: Callable[[Tensor], Tensor], tree: Any, forms: tuple[_Form, ...]) -> Any:
        """The function may keep what it gets, and the rows belong to the graph."""

        def of(rows: Tensor, form: _Form) -> Tensor:
            return rows if form is _Form.NOWHERE else copy(self._live(rows, form))

        return _convert(of, tree, forms)

    def _as_rows(self, results: Any) -> tuple[Any, tuple[_Form, ...]]:
        forms = tuple(map(_form_of_result, _tensors_in(results)))
        return _convert(self._result_rows, results, forms), forms

    def _live(self, rows: Tensor, form: _Form) -> Tensor:
        if form is _Form.ROWS:
            return rows[: self._context.shape.numel()]
        return self._context.sequences(rows).movedim((0, 1), form.value)

    def _result_rows(self, result: Tensor, form: _Form) -> Tensor:
        """A hook may return one value for all tokens or requests: the model would broadcast."""
        shape = self._context.shape
        if form is _Form.NOWHERE:
            return capture.whole(result)
        if form is _Form.ROWS:
            if len(result) == shape.numel():
                return result
            result = result[None]
        return result.expand(*shape, *result.shape[2:]).flatten(0, 1)


def _form_in_graph(tensor: Tensor, rows: int) -> _Form:
    if tensor.dim() < 2:
        return _Form.NOWHERE
    if tensor.dim() == 2:
        return _Form.ROWS if len(tensor) == rows else _Form.SEQUENCES
    if len(tensor) > 1:
        return _Form.AFTER_AXES
    return _Form.SEQUENCES if tensor.shape[1] == rows else _Form.AFTER_HEADS


def _form_of_result(tensor: Tensor) -> _Form:
    if tensor.dim() < 2:
        return _Form.NOWHERE
    return _Form.ROWS if tensor.dim() == 2 else _Form.SEQUENCES


def _to_rows(tensor: Tensor, form: _Form) -> Tensor:
    if form is _Form.NOWHERE:
        return capture.whole(tensor)
    return tensor if form is _Form.ROWS else tensor.movedim(form.value, (0, 1))[0]


def _from_rows(rows: Tensor, form: _Form) -> Tensor:
    return rows if form in (_Form.NOWHERE, _Form.ROWS) else rows[None].movedim((0, 1), form.value)


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _convert(change: Callable[[Tensor, _Form], Tensor], tree: Any, forms: tuple[_Form, ...]) -> Any:
    (leaves, structure), each = tree_flatten(tree), iter(forms)
    changed = [change(leaf, next(each)) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return tree_unflatten(changed, structure)


def _are_states(result: object, output: Tensor) -> bool:
    return isinstance(result, Tensor) and (result.dim(), result.dtype) == (3, output.dtype)
