"""Runs a server in a process of its own, on a free loopback port, with the flag on or off."""

import itertools
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from moegraph.tools.child_server import ChildServer

_FLAG_ON = ("-m", "moegraph", "serve")
# What the `transformers` command runs, less its look-up of newer releases.
_FLAG_OFF = (
    *("-c", "from transformers.cli.transformers import app; app()"),
    *("serve", "--continuous-batching", "--host", "127.0.0.1"),
)
_START_SECONDS = 900
_numbers = itertools.count()


def save_with_words(model: Any, folder: Path) -> None:
    """Saves a checkpoint whose token i is the word `w<i>`, and whose chats are just their words."""
    model.save_pretrained(folder)
    save_words(model.config.vocab_size, folder)


def save_words(vocab_size: int, folder: Path) -> None:
    """Only the tokenizer."""
    import tokenizers
    import transformers

    words = {f"w{index}": index for index in range(vocab_size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w1"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)  # type: ignore[no-untyped-call]
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)


def as_words(tokens: Sequence[int]) -> str:
    return " ".join(f"w{token}" for token in tokens)


def as_tokens(words: str) -> list[int]:
    return [int(number) for number in re.findall(r"w(\d+)", words)]


class Server(ChildServer):
    def __init__(self, checkpoint: Path, options: Sequence[str], *, flag: bool) -> None:
        self.model = str(checkpoint)
        command = [
            sys.executable,
            *(_FLAG_ON if flag else _FLAG_OFF),
            self.model,
            "--port=0",
            *options,
        ]
        variables = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": str(torch.get_num_threads())}
        log = checkpoint / f"server-{next(_numbers)}.log"
        super().__init__(command, log, os.environ | variables)

    def address(self) -> tuple[str, int]:
        """Waits until it listens."""
        found = self.wait_for(
            lambda: re.search(r"running on http://(\S+):(\d+) ", self.log()), _START_SECONDS
        )
        return found[1], int(found[2])
