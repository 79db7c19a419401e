"""Keeps our modes and torch's own out of each other's way."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _python_dispatch

from moegraph.capture.operators import COMPOSITE, Args, Kwargs, Operator

F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(fn: F) -> F:
    """As `torch.compiler.disable`, which would import the compiler."""
    eval_frame: Any = torch._C._dynamo.eval_frame
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(fn.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return fn


class DispatchMode(_python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes seconds

    def run_in_parts(self, composite: Operator, args: Args, kwargs: Kwargs) -> Any:
        """So that this mode sees the operators by which it is defined."""
        with self:
            return composite._op_dk(COMPOSITE, *args, **kwargs)


class SavedModes:
    """For after a Ctrl-C, which can strike halfway into a `with`."""

    def __init__(self) -> None:
        self._functions = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
        self._operators = _python_dispatch._get_current_dispatch_mode_stack()
        self._caches_casts = torch.is_autocast_cache_enabled()
        # By these torch.compile decides whether to compile.
        self._flags = {k: v for k, v in vars(_python_dispatch).items() if k.startswith("_is_in_")}

    def restore(self) -> None:
        while torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()
        # The list keeps them alive: torch 2.10 crashes if it pops the last reference to a mode.
        for _ in _python_dispatch._get_current_dispatch_mode_stack():
            torch._C._pop_torch_dispatch_stack(None)
        for mode in self._functions:
            torch._C._push_on_torch_function_stack(mode)
        vars(_python_dispatch).update(self._flags)
        with _python_dispatch.TorchDispatchMode():  # type: ignore[no-untyped-call]
            pass  # its exit copies the flags to C++
        for mode in self._operators:
            _python_dispatch._push_mode(mode)
        torch.set_autocast_cache_enabled(self._caches_casts)
