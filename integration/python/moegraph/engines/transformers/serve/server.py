"""transformers' server, with our loader and our handlers."""

from functools import partial
from typing import Any
from unittest import mock

import uvicorn
from transformers.cli.serve import Serve
from transformers.cli.serving import server
from transformers.cli.serving.utils import parse_model_id

from moegraph.engines.transformers.checkpoints import check_files, examine
from moegraph.engines.transformers.serve.api import app
from moegraph.engines.transformers.serve.hooks import Unservable
from moegraph.engines.transformers.serve.loader import REFUSALS, Loader

# After SIGTERM, for the answers under way. uvicorn would wait for them without end.
_SECONDS_TO_FINISH = 3


def serve(options: dict[str, Any]) -> None:
    name, revision, gguf_file = parse_model_id(options["force_model"])
    if gguf_file is None:
        examine(name, trust_remote_code=options["trust_remote_code"], revision=revision)
    else:  # Such a file holds its own config and tokenizer.
        check_files(name, revision)
    try:
        _Server(**options)
    except RuntimeError as error:
        kind, _, message = str(error).partition(": ")
        if kind in (refusal.__name__ for refusal in REFUSALS):
            raise Unservable(message) from None
        raise


class _Server(Serve):
    def run_api_servers(self, count: int) -> None:
        self.loader = Loader(self.loader)
        super().run_api_servers(count)

    def run(self, *args: Any, **kwargs: Any) -> None:
        """With several API servers, each calls this in a process of its own."""
        self.loader = Loader(self.loader)
        config = partial(uvicorn.Config, timeout_graceful_shutdown=_SECONDS_TO_FINISH)
        with (
            mock.patch.object(server, "build_server", partial(app.build, server.build_server)),
            mock.patch.object(uvicorn, "Config", config),
        ):
            super().run(*args, **kwargs)
