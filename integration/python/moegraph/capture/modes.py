"""Puts torch's stacks of modes back after a Ctrl-C, which can strike halfway into a `with`."""

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _python_dispatch


class SavedModes:
    def __init__(self) -> None:
        self._functions = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
        self._operators = _python_dispatch._get_current_dispatch_mode_stack()
        self._caches_casts = torch.is_autocast_cache_enabled()
        # By these torch.compile decides whether to compile.
        self._flags = {k: v for k, v in vars(_python_dispatch).items() if k.startswith("_is_in_")}

    def restore(self) -> None:
        while torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()
        while torch._C._len_torch_dispatch_stack():
            torch._C._pop_torch_dispatch_stack(None)
        for mode in self._functions:
            torch._C._push_on_torch_function_stack(mode)
        vars(_python_dispatch).update(self._flags)
        with _python_dispatch.TorchDispatchMode():  # type: ignore[no-untyped-call]
            pass  # its exit copies the flags to C++
        for mode in self._operators:
            _python_dispatch._push_mode(mode)
        torch.set_autocast_cache_enabled(self._caches_casts)
