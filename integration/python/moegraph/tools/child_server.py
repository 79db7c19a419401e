"""A server as a child process."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

T = TypeVar("T")
_SECONDS_TO_STOP = 30


class ServerError(RuntimeError):
    pass


class ChildServer:
    """Starts at once. Leaving its context stops it, with its workers."""

    # They get a process group, by which to find them. A signal to ours then misses the server.
    has_workers = False

    def __init__(
        self, command: Sequence[str], log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self._log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                start_new_session=self.has_workers,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_SECONDS_TO_STOP)
        self.process.kill()
        if self.has_workers:  # One that outlived it would keep the GPU's memory from the next run.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def error(self, cause: str) -> ServerError:
        last_lines = self.log().splitlines()[-40:]
        return ServerError("\n".join([f"{cause}. The end of {self._log}:", *last_lines]))

    def wait_for(self, ready: Callable[[], T | None], seconds: float) -> T:
        deadline = time.monotonic() + seconds
        while not (found := ready()):
            if self.process.poll() is not None:
                raise self.error(f"the server ended with status {self.process.returncode}")
            if time.monotonic() > deadline:
                raise self.error(f"the server was not ready after {seconds:g} s")
            time.sleep(0.1)
        return found
