"""Whose code is followed: the user's and that of the models, but not the plumbing between."""

import os
import sysconfig
import threading
import types
from pathlib import Path

import torch

from moegraph._native import Interest

_TORCH, _OURS = Path(torch.__file__).parent, Path(__file__).parents[3]
_STDLIB = Path(sysconfig.get_path("stdlib"))
# Their state is the process's business, and reaches no operator.
_HIDDEN = (
    *(f"{_STDLIB}{os.sep}{name}" for name in ("logging", "warnings", "threading", "queue")),
    *(f"{_STDLIB}{os.sep}{name}" for name in ("traceback", "linecache", "importlib")),
    *(f"{_STDLIB}{os.sep}{name}" for name in ("concurrent", "asyncio", "multiprocessing")),
    f"{_TORCH}/_dynamo/convert_frame",
    f"{_TORCH.parent}/triton/",
)
_OTHER_CALLS = ("run_break", "_in_own_scope")  # a break, or a step within one, is followed apart
# The step's own functions may be called through these.
_PASSED_THROUGH = (
    *(f"{_STDLIB}{os.sep}{name}" for name in ("contextlib", "weakref", "_weakrefset", "inspect")),
    *(f"{_STDLIB}{os.sep}{name}" for name in ("functools", "typing", "enum", "dis.", "re/")),
    f"{_TORCH}{os.sep}",
    f"{_OURS}{os.sep}",
    "<frozen importlib",
    "<frozen abc",
)
_FOLLOWED = (
    f"{_TORCH}/nn/modules/",
    f"{_TORCH}/nn/utils/",
    f"{_TORCH}/ao/",
    f"{_OURS}/engines/",
    f"{_OURS}/tools/",
)


def interest_in(frame: types.FrameType) -> Interest:
    code = frame.f_code
    path = code.co_filename
    if path == "<string>":  # A dataclass's methods belong to the file that declares it.
        path = frame.f_globals.get("__file__") or path
    if code is threading.Event.is_set.__code__:
        return Interest.LINES
    if path.startswith(_HIDDEN) or (is_ours(code) and code.co_name in _OTHER_CALLS):
        return Interest.NOTHING
    if path.startswith(_PASSED_THROUGH) and not path.startswith(_FOLLOWED):
        return Interest.CALLEES
    return Interest.LINES


def is_ours(code: types.CodeType) -> bool:
    return code.co_filename.startswith(f"{_OURS}{os.sep}")


def is_adapter(code: types.CodeType) -> bool:
    return code.co_filename.startswith(f"{_OURS}/engines/")
