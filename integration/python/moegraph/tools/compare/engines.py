"""How each engine's server is started, switched on, and asked for tokens."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from moegraph_plugins.sglang import SWITCH


@dataclass(frozen=True)
class Request:
    """Asks for exactly `new_tokens`. By default it is greedy."""

    prompt: str
    new_tokens: int
    temperature: float = 0.0
    top_k: int = -1
    top_p: float = 1.0
    seed: int | None = None

    def settings(self) -> dict[str, Any]:
        """Those that the engines spell alike."""
        filters = {"top_k": self.top_k, "top_p": self.top_p}
        return {"temperature": self.temperature, **filters, "ignore_eos": True}


@dataclass(frozen=True)
class Engine:
    command: Callable[[str], list[str]]
    """Serves a model. --host, --port and the user's arguments are appended."""
    switch_on: Callable[[list[str]], list[str]]
    """Adds the flag to the user's arguments. Raises ValueError if they hold it already."""
    path: str
    body: Callable[[Request], dict[str, Any]]
    tokens: Callable[[Any], list[int]]
    """Finds the new tokens in the decoded response."""


def _switch_vllm_on(arguments: list[str]) -> list[str]:
    """vLLM keeps only the last --additional-config, so the flag joins the user's."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--additional-config", "--additional_config", type=json.loads, default={})
    try:
        known, others = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise ValueError(str(error)) from None
    config = known.additional_config
    if not isinstance(config, dict) or "moegraph" in config:
        raise ValueError(
            f"--additional-config is {json.dumps(config)}; expected an object without moegraph"
        )
    return [*others, "--additional-config", json.dumps(config | {"moegraph": True})]


def _vllm_body(request: Request) -> dict[str, Any]:
    own = {"max_tokens": request.new_tokens, "seed": request.seed, "return_token_ids": True}
    return {"prompt": request.prompt, **request.settings(), **own}


def _switch_sglang_on(arguments: list[str]) -> list[str]:
    if "--enable-moegraph" in arguments or os.environ.get(SWITCH) == "1":
        raise ValueError(f"--enable-moegraph or {SWITCH}=1 would switch both servers on")
    return [*arguments, "--enable-moegraph"]


def _sglang_body(request: Request) -> dict[str, Any]:
    own = {"max_new_tokens": request.new_tokens, "sampling_seed": request.seed}
    return {"text": request.prompt, "sampling_params": request.settings() | own}


# By the name of the engine's Python package.
ENGINES = {
    "sglang": Engine(
        command=lambda model: [sys.executable, "-m", "sglang.launch_server", "--model-path", model],
        switch_on=_switch_sglang_on,
        path="/generate",
        body=_sglang_body,
        tokens=lambda response: response["output_ids"],
    ),
    "vllm": Engine(
        command=lambda model: [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model],
        switch_on=_switch_vllm_on,
        path="/v1/completions",
        body=_vllm_body,
        tokens=lambda response: response["choices"][0]["token_ids"],
    ),
}
