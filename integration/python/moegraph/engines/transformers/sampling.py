"""Turns transformers' logits processors into settings of moegraph's sampler."""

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


def split_processors(
    processors: LogitsProcessorList, do_sample: bool, rows: int, device: torch.device
) -> tuple[LogitsProcessorList, dict[str, Tensor]]:
    """Returns the processors that must still run, and the sampler's keywords for all the rest.

    The sampler takes over the warpers at the end of the list. Its settings are per-row tensors,
    so that one graph serves them all.
    """
    remaining = LogitsProcessorList(processors)
    values = {"temperature": 1.0 if do_sample else 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    seeds = torch.zeros(rows, dtype=torch.int64, device="cpu")
    if do_sample:
        # From the CPU's generator: a GPU's cannot be used while another thread captures.
        seeds.random_()
        for name, kind in reversed(_WARPERS.items()):
            if remaining and type(remaining[-1]) is kind and _only_filters(remaining[-1]):
                values[name] = getattr(remaining.pop(), name)

    settings = {"seeds": seeds.to(device)}
    for name, value in values.items():
        dtype = torch.int64 if name == "top_k" else torch.float32
        settings[name] = torch.full((rows,), value, dtype=dtype, device=device)
    return remaining, settings
