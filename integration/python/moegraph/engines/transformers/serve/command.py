"""`moegraph serve`: the command line of `transformers serve`, with other defaults."""

import functools
import os
import sys
from collections.abc import Sequence
from typing import Any

import typer
from transformers.cli.serve import Serve

from moegraph.engines.transformers.serve import hooks
from moegraph.engines.transformers.serve.hooks import Unservable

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

    # Only now is it known that what this imports from transformers is there.
    from moegraph.engines.transformers.serve.server import serve

    options["force_model"] = os.path.expanduser(options["force_model"])  # noqa: PTH111
    serve(options)
