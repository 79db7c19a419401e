"""Logits to sample from: peaked, flat, or a real model's."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

from moegraph.tools.bench.cases import Missing, Setup

KINDS = ("peaked", "flat", "real")


def make(setup: Setup, kind: str, rows: int, vocabulary: int) -> Tensor:
    if kind == "real":
        source = model_logits(setup.model)
        chosen = source[torch.randint(len(source), (rows,))].to(setup.device)
        return resized(chosen.float(), vocabulary).to(setup.dtype)
    logits = torch.randn(rows, vocabulary, device=setup.device)
    if kind == "peaked":
        # Over a bulk of little mass, 32 tokens that fall off as a power of their rank.
        leaders = torch.randint(vocabulary, (rows, 32), device=setup.device)
        heights = 20 - 2 * torch.arange(1, 33, device=setup.device).log()
        logits.mul_(2).scatter_(1, leaders, heights.expand(rows, -1))
    return logits.to(setup.dtype)


def resized(logits: Tensor, vocabulary: int) -> Tensor:
    """Cuts off the last tokens, or appends ones drawn from the less likely half of each row."""
    rows, width = logits.shape
    if vocabulary <= width:
        return logits[:, :vocabulary].contiguous()
    tail = logits.topk(width // 2, largest=False, sorted=False).values
    picks = torch.randint(width // 2, (rows, vocabulary - width), device=logits.device)
    return torch.cat([logits, tail.gather(1, picks)], dim=1)


def model_logits(model: str) -> Tensor:
    """[positions, the model's vocabulary]. `model` may also be a file of such a tensor."""
    found = _load(model)
    if isinstance(found, str):
        raise Missing(f"no logits from {model}: {found}")
    return found


def prose(*subjects: str) -> str:
    """English that every Python has: these sections of the language reference."""
    return " ".join(word for subject in subjects for word in topics[subject].split())


@cache
def _load(model: str) -> Tensor | str:
    """Or why not, which is remembered too: a hub that is out of reach takes long to say so."""
    if Path(model).is_file():
        return _saved(model)
    try:
        from moegraph.engines.transformers import checkpoints

        network, tokenizer = checkpoints.load(model, torch.float32, accept_dense=True)
    except (ImportError, ValueError) as error:
        return str(error)
    tokens = tokenizer.encode(prose("objects"))[:256]
    with torch.no_grad():
        logits: Tensor = network(torch.tensor([tokens])).logits[0]
    return logits


def _saved(file: str) -> Tensor | str:
    with suppress(Exception):  # A file of another kind fails in a way of its own.
        saved = torch.load(file, weights_only=True)
        if isinstance(saved, Tensor) and saved.dim() == 2 and saved.numel():
            return saved
    return "that file is not a saved tensor [positions, vocabulary]"
