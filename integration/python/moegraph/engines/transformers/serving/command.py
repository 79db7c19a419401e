"""`moegraph serve`: the command line of `transformers serve`, with other defaults."""

import functools
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer
from transformers.cli.serve import Serve

from moegraph.engines.transformers import checkpoints
from moegraph.engines.transformers.serving import hooks
from moegraph.engines.transformers.serving.hooks import Unservable

_DEFAULTS = {"continuous_batching": True, "host": "127.0.0.1"}


def main(arguments: Sequence[str]) -> None:
    """Serves until it is stopped. Exits with 2 if the server cannot start."""

    @functools.wraps(Serve, updated=())  # Its signature holds the options.
    def command(**options: Any) -> None:
        try:
            _serve(options)
        except (Unservable, OSError, ValueError) as error:
            print(f"moegraph serve: {error}", file=sys.stderr)
            raise typer.Exit(2) from None

    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    summary = "transformers' server, with continuous batching on moegraph's graphs and sampler."
    app.command(help=summary, context_settings={"default_map": _DEFAULTS})(command)
    app(list(arguments), prog_name="moegraph serve")


def _serve(options: dict[str, Any]) -> None:
    hooks.verify()
    if options["force_model"] is None:
        raise Unservable("name the model to serve")
    if options["cb_use_cuda_graph"]:
        raise Unservable("--cb-use-cuda-graph asks for transformers' graphs; moegraph has its own")

    # Only now is it known that what this imports from transformers is there.
    from moegraph.engines.transformers.serving.server import hooked

    options["force_model"] = _examined(options["force_model"], options["trust_remote_code"])
    logger = logging.getLogger("moegraph")
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    with hooked():
        Serve(**options)


def _examined(model: str, trust_remote_code: bool) -> str:
    """`model` is the server's NAME[@REVISION][:FILE.gguf]."""
    if model.endswith(".gguf"):  # Its config and its tokenizer lie within that file.
        return model
    name, at, revision = model.partition("@")
    if at and Path(model).is_dir():
        raise Unservable(f"the server would take the @ in {model!r} for a revision; use a link")
    place, _ = checkpoints.examine(
        name, trust_remote_code=trust_remote_code, revision=revision or None
    )
    # Clients must spell the model as the server does, so only a ~ is rewritten.
    return place + at + revision if name.startswith("~") else model
