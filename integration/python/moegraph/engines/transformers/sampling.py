"""Turns transformers' logits processors into settings of moegraph's sampler."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

# In the order in which the sampler applies them. Each warper names its value as the sampler does.
_WARPERS = {
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}


def _only_filters(warper: Any) -> bool:
    keeps_one = getattr(warper, "min_tokens_to_keep", 1) == 1
    return keeps_one and getattr(warper, "filter_value", -torch.inf) == -torch.inf


class _Keep(list[Tensor]):
    """A processor that keeps the logits of each step."""

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        self.append(logits)
        return logits


def keep_outputs(
    processors: LogitsProcessorList, config: Any
) -> tuple[LogitsProcessorList, dict[str, list[Tensor]]]:
    """`processors` between those that fill the "logits" and "scores" that `config` asks for."""
    processors = LogitsProcessorList(processors)
    kept: dict[str, list[Tensor]] = {}
    for name, place in (("scores", len(processors)), ("logits", 0)):
        if config.return_dict_in_generate and getattr(config, f"output_{name}"):
            kept[name] = _Keep()
            processors.insert(place, kept[name])
    return processors, kept


def checked_seeds(seeds: object) -> Tensor | None:
    """The `seeds` argument of `generate`, as int64 on the CPU."""
    if seeds is None:
        return None
    values = seeds.tolist() if hasattr(seeds, "tolist") else seeds
    if not isinstance(values, Sequence) or any(type(seed) is not int for seed in values):
        raise TypeError(f"generate: seeds is {seeds!r}; accepted is an integer for each row")
    if any(not -(2**63) <= seed < 2**64 for seed in values):
        raise ValueError(f"generate: seeds is {seeds!r}; accepted are integers of 64 bits")
    signed = [seed - 2**64 if seed >= 2**63 else seed for seed in values]
    return torch.tensor(signed, dtype=torch.int64, device="cpu")


def split_processors(
    processors: LogitsProcessorList,
    do_sample: bool,
    seeds: Tensor | None,
    rows: int,
    device: torch.device,
) -> tuple[LogitsProcessorList, dict[str, Any]]:
    """Returns the processors that must still run, and the sampler's keywords for all the rest.

    The sampler takes over the warpers at the end of the list. Its settings are per-row tensors,
    so that one graph serves them all.
    """
    remaining = LogitsProcessorList(processors)
    values = {"temperature": 1.0 if do_sample else 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    if seeds is None:
        seeds = torch.zeros(rows, dtype=torch.int64, device="cpu")
        if do_sample:
            # From the CPU's generator: a GPU's cannot be used while another thread captures.
            seeds.random_()
    elif len(seeds) != rows:
        raise ValueError(
            f"generate: seeds has {len(seeds)} entries; accepted is one for each of the {rows} "
            "rows of the result"
        )
    if do_sample:
        for name, kind in reversed(_WARPERS.items()):
            if remaining and type(remaining[-1]) is kind and _only_filters(remaining[-1]):
                values[name] = getattr(remaining.pop(), name)

    settings = {"seeds": seeds.to(device), "positions": torch.zeros_like(seeds, device=device)}
    for name, value in values.items():
        dtype = torch.int64 if name == "top_k" else torch.float32
        settings[name] = torch.full((rows,), value, dtype=dtype, device=device)
    return remaining, settings
