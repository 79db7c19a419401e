"""SGLang's general plugin. It adds `--enable-moegraph`, and waits for it."""

import argparse
import functools
import os
import traceback
from typing import Any

# SGLang drops an argument that is no field of ServerArgs, but its workers inherit the environment.
SWITCH = "MOEGRAPH_SGLANG"


def register() -> None:
    """Runs in the launcher before it parses, and in each process that the launcher starts."""
    if _is_switched_on():
        try:
            from moegraph.engines.sglang.worker import install

            install()
        except Exception as error:
            # SGLang would log an Exception and go on to serve without moegraph.
            traceback.print_exc()
            raise SystemExit(f"--enable-moegraph: {error}") from error
    _add_flag()


def _is_switched_on() -> bool:
    value = os.environ.get(SWITCH, "")
    if value not in ("", "0", "1"):
        raise SystemExit(f"{SWITCH} is {value!r}; expected 0 or 1")
    return value == "1"


def _add_flag() -> None:
    from sglang.srt.server_args import ServerArgs

    declare, read = ServerArgs.add_cli_args, ServerArgs.from_cli_args.__func__

    @functools.wraps(declare)
    def declare_flag(parser: argparse.ArgumentParser) -> None:
        declare(parser)
        parser.add_argument(
            "--enable-moegraph",
            action="store_true",
            help="Choose experts, align them and sample with moegraph's kernels.",
        )

    @functools.wraps(read)
    def read_flag(cls: Any, args: argparse.Namespace) -> Any:
        switched_on = getattr(args, "enable_moegraph", False) or _is_switched_on()
        if switched_on and getattr(args, "use_ray", False):
            raise SystemExit("--enable-moegraph: with --use-ray, SGLang's workers load no plugin")
        server_args = read(cls, args)
        if switched_on:
            os.environ[SWITCH] = "1"
        return server_args

    # Not through HookRegistry, where one of the two could fail alone and leave the flag unread.
    ServerArgs.from_cli_args = classmethod(read_flag)
    ServerArgs.add_cli_args = staticmethod(declare_flag)
