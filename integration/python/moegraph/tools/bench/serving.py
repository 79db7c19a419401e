"""transformers' server with continuous batching, over HTTP: with the flag on, and off."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moegraph.tools.bench import decoding, generation
from moegraph.tools.bench.cases import (
    OURS,
    Case,
    Missing,
    Run,
    Setup,
    Side,
    Target,
    Tier,
    Trial,
    require,
)
from moegraph.tools.bench.servers import Server, as_tokens, as_words, save_with_words, save_words

_PROMPT_TOKENS, _NEW_TOKENS, _TOP_K = 12, 32, 50
SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"do_sample": False},
    "sampled": {"do_sample": True, "temperature": 0.8, "top_k": _TOP_K, "top_p": 0.9},
}
_HEADERS = {"Content-Type": "application/json"}
_CACHE = ("--cb-num-blocks=128", "--cb-max-batch-tokens=512")


class _Answer(NamedTuple):
    tokens: list[int]
    first_token_seconds: float
    seconds: float


class _Clients:
    """Sends a streaming request for each prompt, all at once, and keeps their latencies."""

    def __init__(self, start: Callable[[], Server], settings: str, new_tokens: int) -> None:
        self._start = start
        config = SETTINGS[settings] | {"max_new_tokens": new_tokens, "eos_token_id": -1}
        self._request = {"stream": True, "generation_config": json.dumps(config)}
        self._bursts: list[list[_Answer]] = []

    def prepare(self) -> Run:
        return partial(self._burst, self._start().address())

    def latencies(self) -> dict[str, float]:
        answers = [answer for burst in self._bursts[1:] for answer in burst]  # The first is cold.
        first = [answer.first_token_seconds for answer in answers]
        later = [(a.seconds - a.first_token_seconds) / (len(a.tokens) - 1) for a in answers]
        return {
            "first token, median ms": 1e3 * statistics.median(first),
            "first token, worst ms": 1e3 * max(first),
            "later tokens, median ms": 1e3 * statistics.median(later),
        }

    def _burst(self, address: tuple[str, int], prompts: Tensor) -> list[list[int]]:
        with ThreadPoolExecutor(len(prompts)) as threads:
            self._bursts.append(list(threads.map(partial(self._ask, address), prompts.tolist())))
        return [answer.tokens for answer in self._bursts[-1]]

    def _ask(self, address: tuple[str, int], prompt: list[int]) -> _Answer:
        # A bare connection: the official client would take more of the processor than the server.
        body = json.dumps(self._request | {"prompt": as_words(prompt)})
        start, first, text = time.perf_counter(), None, ""
        with closing(HTTPConnection(*address, timeout=600)) as connection:
            connection.request("POST", "/v1/completions", body, _HEADERS)
            response = connection.getresponse()
            require(response.status == 200, f"the server answered with status {response.status}")
            for line in response:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    require("error" not in chunk, f"the stream ended with {chunk}")
                    text += chunk["choices"][0]["text"]
                    first = first or time.perf_counter() - start
        return _Answer(as_tokens(text), first or 0.0, time.perf_counter() - start)


def _check(
    model: Any, settings: str, new_tokens: int, prompts: Tensor, answers: list[list[int]]
) -> None:
    require(all(len(answer) == new_tokens for answer in answers), "the wrong number of tokens")
    output = torch.cat([prompts, prompts.new_tensor(answers)], dim=1)
    if settings == "greedy":
        generation.check_greedy(model, new_tokens, prompts, output)
        return
    logits = model(output[:, :-1]).logits[:, -new_tokens:]
    ranks = (logits > logits.gather(2, output[:, -new_tokens:, None])).sum(-1)
    # Below float32, rounding reorders a few.
    require((ranks <= _TOP_K).float().mean() > 0.95, f"its tokens are not among the best {_TOP_K}")
    require(ranks.any(), "it did not sample")


def trial(
    model: Any,
    start: Callable[[bool], Server],
    settings: str,
    prompts: Tensor,
    new_tokens: int = _NEW_TOKENS,
) -> Trial:
    """`start` gives a server of `model`, with the flag on or off. `prompts` make two bursts."""
    sides = []
    for name, flag in ((OURS, True), (generation.EAGER, False)):
        own = _Clients(partial(start, flag), settings, new_tokens)
        sides.append(Side(name, own.prepare, figures=own.latencies))
    bursts = prompts.to(model.device).chunk(2)
    check = partial(_check, model, settings, new_tokens)
    return Trial(sides, bursts, check, tokens=len(bursts[0]) * new_tokens)


def _on_servers(
    setup: Setup, model: Any, save: Callable[[Path], None], settings: str, prompts: Tensor
) -> Trial:
    from moegraph.engines.transformers.serve import hooks

    try:
        hooks.verify()
    except hooks.Unservable as error:
        raise Missing(error) from None
    cleanup = ExitStack()
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    save(folder)
    dtype = str(model.dtype).removeprefix("torch.")

    def start(flag: bool) -> Server:
        options = [*_CACHE, f"--device={setup.device.type}", f"--dtype={dtype}"]
        return cleanup.enter_context(Server(folder, options, flag=flag))

    return replace(trial(model, start, settings, prompts), cleanup=cleanup)


def _demo(setup: Setup, settings: str, clients: int) -> Trial:
    model = generation.demo_model(setup)
    prompts = torch.randint(model.config.vocab_size, (2 * clients, _PROMPT_TOKENS))

    def save(folder: Path) -> None:
        save_with_words(model, folder)
        # With the flag off, a request can only set what the model's own config does.
        (folder / "generation_config.json").write_text(json.dumps(SETTINGS[settings]))

    return _on_servers(setup, model, save, settings, prompts)


def _granite(setup: Setup, clients: int) -> Trial:
    """Its own weights and real prose, spelt as words so that each token can be checked."""
    model, prompts = decoding.granite_and_prompts(setup, 2 * clients, _PROMPT_TOKENS)

    def save(folder: Path) -> None:
        for pattern in ("config.json", "*.safetensors*"):
            for file in decoding.granite_folder(setup).glob(pattern):
                (folder / file.name).symlink_to(file.resolve())
        save_words(model.config.vocab_size, folder)

    return _on_servers(setup, model, save, "greedy", prompts)


def cases(setup: Setup) -> Iterator[Case]:
    for settings, clients, tier in (
        ("greedy", 1, Tier.DEFAULT),
        ("greedy", 32, Tier.FULL),
        ("sampled", 32, Tier.DEFAULT),
    ):
        build = partial(_demo, setup, settings, clients)
        yield Case(f"serve demo {settings} clients={clients}", build, tier)
    for clients, ratio in ((1, 2), (32, 1)):
        targets = () if setup.on_gpu else (Target(ratio, generation.EAGER),)
        build = partial(_granite, setup, clients)
        yield Case(f"serve granite greedy clients={clients}", build, Tier.FULL, targets)
