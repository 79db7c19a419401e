"""Compiles a loop in C for this machine, where Python or torch would be too slow to be fair."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from moegraph.tools.bench.cases import Missing


@cache
def compiled(source: str, *flags: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "loop.so")
        command = ["cc", "-O3", "-march=native", "-shared", "-fPIC", *flags, "-xc", "-", "-o", path]
        try:
            subprocess.run(command, input=source, text=True, check=True, capture_output=True)
        except FileNotFoundError:
            raise Missing("no C compiler `cc`") from None
        except subprocess.CalledProcessError as error:
            raise Missing(f"`cc` failed: {error.stderr}") from None
        return ctypes.CDLL(path)
