"""Runs a server in a process of its own, on a free loopback port, with the flag on or off."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch

_FLAG_ON = ("-m", "moegraph", "serve")
# What the `transformers` command runs, less its look-up of newer releases.
_FLAG_OFF = (
    *("-c", "from transformers.cli.transformers import app; app()"),
    *("serve", "--continuous-batching", "--host", "127.0.0.1"),
)
_START_SECONDS, _STOP_SECONDS = 900, 60


def save_with_words(model: Any, folder: Path) -> None:
    """Saves a checkpoint whose token i is the word `w<i>`, and whose chats are just their words."""
    import tokenizers
    import transformers

    words = {f"w{index}": index for index in range(model.config.vocab_size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w1"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)  # type: ignore[no-untyped-call]
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def as_words(tokens: Sequence[int]) -> str:
    return " ".join(f"w{token}" for token in tokens)


def as_tokens(words: str) -> list[int]:
    return [int(number) for number in re.findall(r"w(\d+)", words)]


class Server:
    """Starts at once; `address` waits until it listens. Leaving its context stops it."""

    def __init__(self, checkpoint: Path, options: Sequence[str], *, flag: bool) -> None:
        self.model = str(checkpoint)
        threads = str(torch.get_num_threads())
        self._address: tuple[str, int] | None = None
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, *(_FLAG_ON if flag else _FLAG_OFF), self.model, "--port=0", *options],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": threads},
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._log:
            self._process.kill()
            self._process.wait()

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def address(self) -> tuple[str, int]:
        deadline = time.monotonic() + _START_SECONDS
        while self._address is None:
            if found := re.search(r"running on http://(\S+):(\d+) ", self.log()):
                self._address = found[1], int(found[2])
            elif self._process.poll() is not None or time.monotonic() > deadline:
                last_line = self.log().strip().rpartition("\n")[2]
                raise RuntimeError(f"the server did not start: {last_line}\n{self.log()}")
            else:
                time.sleep(0.05)
        return self._address

    def interrupt(self) -> int:
        """As Ctrl+C does. Returns the exit status."""
        self._process.send_signal(signal.SIGINT)
        return self._process.wait(_STOP_SECONDS)
