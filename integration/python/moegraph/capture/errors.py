"""Builds the errors of the capture layer, each with the user's line that is to blame."""

import contextlib
import inspect
import itertools
import linecache
import os
import sys
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from moegraph._native import CaptureError

_LIBRARIES = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parents[1]}{os.sep}",
    contextlib.__file__,
    "<frozen ",
)
_PREFIX = "cannot capture "


def is_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LIBRARIES)


def user_line(error: BaseException | None = None) -> str:
    """The innermost line outside torch and moegraph: of the caller, or of where `error` arose."""
    below = list(traceback.walk_tb(error.__traceback__)) if error else []
    for frame, line in itertools.chain(reversed(below), traceback.walk_stack(sys._getframe())):
        if not is_library(frame):
            return f"{frame.f_code.co_filename}:{line}"
    return "an unknown line"


def definition_line(fn: Any) -> str:
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else user_line()


def refusal(cause: str, line: str | None = None) -> CaptureError:
    line = line or user_line()
    path, _, number = line.rpartition(":")
    source = linecache.getline(path, int(number)).strip() if number.isdigit() else ""
    return CaptureError(f"{_PREFIX}{line}: {cause}" + (f"\n    {source}" if source else ""))


def with_line(error: CaptureError, line: str | None) -> CaptureError:
    return error if names_a_line(error) else refusal(str(error), line)


def names_a_line(error: CaptureError) -> bool:
    """False for the errors of the C++ manager, which knows nothing of Python's frames."""
    return str(error).startswith(_PREFIX)
