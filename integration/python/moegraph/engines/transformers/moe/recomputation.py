"""Puts a context around the part of `backward` that repeats a module's call.

Whoever makes it, a gradient checkpoint repeats its forward pass in one of two places: in the
backward of an autograd function (reentrant), or in the hook that unpacks a saved tensor. Both
belong to one pass's graph, so the context goes with that pass and leaves nothing on the model.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction, Function

Context = Callable[[Iterable[nn.Module]], AbstractContextManager[None]]
_Hooks = tuple[Callable[..., Any], Callable[..., Any]]

_autograd: Any = torch._C._autograd
_APPLY = Function.apply.__code__


def current_backward() -> int:
    """Tells one `backward` from another, and from none."""
    return torch._C._current_graph_task_id()


class Moment:
    """Now, as autograd counts."""

    def __init__(self) -> None:
        self.backward = current_backward()
        self._next_node = _autograd._get_sequence_nr()

    def made_the_running_node(self) -> bool:
        """Whether `backward` is at a node that was made since."""
        node = torch._C._current_autograd_node()
        return bool(node is not None and node._sequence_nr() >= self._next_node)


class Checkpoints:
    """All that may be checkpoints around the code that makes this."""

    def __init__(self) -> None:
        self.functions = list(_running_functions())
        hooks = _take_hooks()
        _give_hooks(hooks)
        self.packs = [pack for pack, _ in hooks]


def repeat_within(context: Context, module: nn.Module, outside: Checkpoints) -> None:
    """Call this before `module` computes. A checkpoint around it repeats it within `context`.

    `context` gets that checkpoint's modules. Those in `outside` repeat the code that entered it.
    """
    for node in _running_functions():
        if node in outside.functions:
            continue
        if isinstance(node, CodeType):
            raise ValueError(
                f"force_routing: a router runs within the autograd function of {node.co_filename}:"
                f"{node.co_firstlineno}, whose forward takes no ctx, so its backward cannot be "
                "forced; accepted is one that does, or torch.utils.checkpoint"
            )
        # Autograd, compiled or not, finds the backward through this attribute of the node.
        function = vars(node).setdefault("_forward_cls", _OneNodesFunction(type(node)))
        method = "backward" if function.vjp is Function.vjp else "vjp"
        setattr(function, method, _Repeat.of(getattr(function, method), context, module))
    # Backward goes last to first, so what is saved from here on is what sets off the repeat.
    _give_hooks(
        [
            (pack, unpack if pack in outside.packs else _Repeat.of(unpack, context, module))
            for pack, unpack in _take_hooks()
        ]
    )


class _Repeat:
    def __init__(self, function: Callable[..., Any], context: Context) -> None:
        self._function, self._context = function, context
        self._modules: set[nn.Module] = set()

    @classmethod
    def of(cls, function: Callable[..., Any], context: Context, module: nn.Module) -> "_Repeat":
        if not (isinstance(function, cls) and function._context == context):
            function = cls(function, context)
        function._modules.add(module)
        return function

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any) -> Any:
        with self._context(self._modules):
            return self._function(*args)


class _OneNodesFunction:
    """Stands for a node's `Function`, and takes methods that other nodes must not get."""

    def __init__(self, node_class: Any) -> None:
        self._function = node_class._forward_cls

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)


def _running_functions() -> Iterator[BackwardCFunction | CodeType]:
    """The node of each autograd function whose forward is running. If that gets none, its code."""
    frame = inspect.currentframe()
    while frame and (caller := frame.f_back):
        if caller.f_code is _APPLY:
            names, rest, _, values = inspect.getargvalues(frame)
            given = [*map(values.get, names), *values.get(rest or "", ())]
            nodes = (each for each in given if isinstance(each, BackwardCFunction))
            yield next(nodes, frame.f_code)
        frame = caller


def _take_hooks() -> list[_Hooks]:
    """Empties this thread's stack of saved-tensor hooks, since torch shows only its top."""
    hooks = []
    while top := _autograd._top_saved_tensors_default_hooks(True):
        hooks.append(top)
        _autograd._pop_saved_tensors_default_hooks()
    return hooks


def _give_hooks(hooks: list[_Hooks]) -> None:
    for pack, unpack in reversed(hooks):
        _autograd._push_saved_tensors_default_hooks(pack, unpack)
