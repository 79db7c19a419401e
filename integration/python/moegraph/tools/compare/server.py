"""An engine's server as a child process, on a loopback port."""

import contextlib
import http.client
import json
import socket
from pathlib import Path
from typing import Self

from moegraph.tools.child_server import ChildServer
from moegraph.tools.compare.engines import Engine, Request

_HOST = "127.0.0.1"


class Server(ChildServer):
    """Entering its context waits until it is ready."""

    has_workers = True

    def __init__(
        self, engine: Engine, model: str, arguments: list[str], log: Path, timeout: float
    ) -> None:
        with socket.create_server((_HOST, 0)) as probe:
            self._port = probe.getsockname()[1]
        self._engine, self._timeout = engine, timeout
        super().__init__(
            [*engine.command(model), *arguments, "--host", _HOST, "--port", str(self._port)], log
        )

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self.wait_for(self._is_ready, self._timeout)
            undo.pop_all()
        return self

    def generate(self, request: Request) -> list[int]:
        try:
            status, text = self._exchange(self._engine.path, json.dumps(self._engine.body(request)))
        except (OSError, http.client.HTTPException) as error:
            raise self.error(f"a request failed: {error!r}") from error
        if status != http.client.OK:
            raise self.error(f"a request got status {status}: {text}")
        return self._engine.tokens(json.loads(text))

    def _is_ready(self) -> bool:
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
