"""How each engine's server is started, switched on, and asked for tokens."""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Request:
    """Asks for exactly `new_tokens`. By default it is greedy."""

    prompt: str
    new_tokens: int
    temperature: float = 0.0
    top_k: int = -1
    top_p: float = 1.0
    seed: int | None = None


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
    return {
        "prompt": request.prompt,
        "max_tokens": request.new_tokens,
        "temperature": request.temperature,
        "top_k": request.top_k,
        "top_p": request.top_p,
        "seed": request.seed,
        "ignore_eos": True,
        "return_token_ids": True,
    }


# By the name of the engine's Python package.
ENGINES = {
    "vllm": Engine(
        command=lambda model: [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model],
        switch_on=_switch_vllm_on,
        path="/v1/completions",
        body=_vllm_body,
        tokens=lambda response: response["choices"][0]["token_ids"],
    ),
}
