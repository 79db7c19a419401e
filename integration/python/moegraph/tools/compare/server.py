"""An engine's server as a child process, on a loopback port."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from moegraph.tools.compare.engines import Engine, Request

_HOST = "127.0.0.1"
_SECONDS_TO_STOP = 30


class ServerError(RuntimeError):
    pass


class Server:
    def __init__(self, engine: Engine, port: int, timeout: float) -> None:
        self._engine = engine
        self._port = port
        self._timeout = timeout

    def generate(self, request: Request) -> list[int]:
        try:
            status, text = self._exchange(self._engine.path, json.dumps(self._engine.body(request)))
        except (OSError, http.client.HTTPException) as error:
            raise ServerError(f"a request failed: {error!r}") from error
        if status != http.client.OK:
            raise ServerError(f"a request got status {status}: {text}")
        return self._engine.tokens(json.loads(text))

    def is_ready(self) -> bool:
        try:
            return self._exchange("/health")[0] == http.client.OK
        except (OSError, http.client.HTTPException):
            return False

    # urllib would send this through a proxy that the environment names.
    def _exchange(self, path: str, body: str | None = None) -> tuple[int, str]:
        connection = http.client.HTTPConnection(_HOST, self._port, timeout=self._timeout)
        with contextlib.closing(connection):
            method = "GET" if body is None else "POST"
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")


@contextlib.contextmanager
def serving(
    engine: Engine, model: str, arguments: list[str], log: Path, timeout: float
) -> Iterator[Server]:
    """Starts the server, waits until it is ready, and at the end stops it with its workers."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [*engine.command(model), *arguments, "--host", _HOST, "--port", str(port)]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    try:
        server = Server(engine, port, timeout)
        deadline = time.monotonic() + timeout
        while not server.is_ready():
            if process.poll() is not None:
                raise ServerError(f"the server ended with status {process.returncode}")
            if time.monotonic() > deadline:
                raise ServerError(f"the server was not ready after {timeout:g} s")
            time.sleep(0.5)
        yield server
    except ServerError as error:
        last_lines = log.read_text(errors="replace").splitlines()[-15:]
        raise ServerError("\n".join([f"{error}. The end of {log}:", *last_lines])) from None
    finally:
        _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_STOP)
    # A worker that outlived it would keep the GPU's memory from the next run.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
