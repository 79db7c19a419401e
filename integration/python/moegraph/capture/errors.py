"""Builds the errors of the capture layer, each with the user's line that is to blame."""

import contextlib
import enum
import inspect
import linecache
import os
import sys
import traceback
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from moegraph._native import CaptureError

_LIBRARIES = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parents[1]}{os.sep}",
    contextlib.__file__,
    "<frozen ",
)
USE_A_BREAK = "move it into a @moegraph.eager function"


class Fault(enum.Enum):
    """What a replay would have got wrong."""

    HOST_READ = enum.auto()
    HOST_DATA = enum.auto()
    HOST_DRAW = enum.auto()
    FROZEN_STATE = enum.auto()
    STALE_ADDRESS = enum.auto()
    OTHER = enum.auto()


class Refusal(NamedTuple):
    """The parts of a `CaptureError`'s message."""

    fault: Fault
    cause: str
    remedy: str
    line: str


def is_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LIBRARIES)


def user_line(error: BaseException | None = None) -> str:
    """The innermost line outside torch and moegraph: of the caller, or of where `error` arose."""
    for inner, line in reversed(list(traceback.walk_tb(error.__traceback__))) if error else ():
        if not is_library(inner):
            return f"{inner.f_code.co_filename}:{line}"
    frame: FrameType | None = sys._getframe()
    while frame:  # a capture asks for each operator, and `walk_stack` is several times slower
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown line"


def users_level(*libraries: str) -> int:
    """The caller's `stacklevel` for a warning: past torch, moegraph and these further folders."""
    frames = enumerate(traceback.walk_stack(sys._getframe(1)), 1)
    paths = ((level, frame.f_code.co_filename) for level, (frame, _) in frames)
    return next((level for level, path in paths if not path.startswith(_LIBRARIES + libraries)), 1)


def interrupt_behind(error: BaseException | None) -> BaseException | None:
    """A Ctrl-C halfway into a `with` can make its exit fail, and that error hides it."""
    while isinstance(error, Exception):
        error = error.__context__
        if error and error.__traceback__ and not is_library(error.__traceback__.tb_frame):
            return None  # the user's code is handling it
    return error if isinstance(error, KeyboardInterrupt | SystemExit) else None


def definition_line(fn: Any) -> str:
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else user_line()


def source_at(line: str) -> str:
    path, _, number = line.rpartition(":")
    return linecache.getline(path, int(number)).strip() if number.isdigit() else ""


def refusal(
    cause: str, remedy: str = "", fault: Fault = Fault.OTHER, line: str | None = None
) -> CaptureError:
    line = line or user_line()
    message = f"cannot capture {line}: {cause}" + (f"; {remedy}" if remedy else "")
    source = source_at(line)
    error = CaptureError(message + (f"\n    {source}" if source else ""))
    vars(error)["_refusal"] = Refusal(fault, cause, remedy, line)
    return error


def refusal_of(error: CaptureError) -> Refusal | None:
    """None for the errors of the C++ manager, which knows nothing of Python's frames."""
    return vars(error).get("_refusal")


def with_line(error: CaptureError, line: str | None) -> CaptureError:
    return error if refusal_of(error) else refusal(str(error), line=line)
