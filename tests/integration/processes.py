"""For tests that change torch for good, or whose failure would take every later test with it."""

import inspect
import subprocess
import sys
from pathlib import Path


def run_alone(fn, device):
    """Calls `fn(device)` in a new process, and returns it once it has ended."""
    folder, module = Path(inspect.getfile(fn)).parent, fn.__module__
    program = (
        f"import sys, torch; sys.path[:0] = {[str(folder), str(Path(__file__).parent)]!r}; "
        f"import {module}; {module}.{fn.__name__}(torch.device('{device}'))"
    )
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def passes_alone(fn, device):
    ended = run_alone(fn, device)
    assert ended.returncode == 0, ended.stderr
