"""Lists what would be a launch on a GPU: each operator that writes memory, and Triton's kernels.

At the tests' sizes, each of moegraph's operators is one launch.
"""

import contextlib
from unittest.mock import patch

from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import GridExecutor

from moegraph.capture.operators import traits_of


class _Operators(TorchDispatchMode):
    def __init__(self, names):
        super().__init__()
        self._names = names

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        traits = traits_of(operator, "cpu")
        if traits.composite:
            with self:
                return operator.decompose(*args, **(kwargs or {}))
        if traits.launches and "empty" not in operator._opname:
            self._names.append(operator._opname)
        return operator(*args, **(kwargs or {}))


@contextlib.contextmanager
def launches():
    names, run = [], GridExecutor.__call__

    def note_and_run(kernel, *args, **kwargs):
        before = len(names)
        run(kernel, *args, **kwargs)
        names[before:] = [kernel.fn.__name__]  # in place of the interpreter's own copies

    with patch.object(GridExecutor, "__call__", note_and_run), _Operators(names):
        yield names
