"""Turns the logits processors that only favour or ban single tokens into `logit_bias`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from moegraph._native import MAX_BIASES

_LEAST_ENTRIES = 16
_ALWAYS = 2**62

# A token, what is added to its logit, and for how many of the call's first steps.
_Entry = tuple[int, float, int]


def bias_settings(
    processors: Sequence[Any], input_ids: Tensor, vocabulary: int
) -> dict[str, Tensor] | None:
    """Settings that do the work of all `processors`, if they can. See `with_logit_bias`."""
    rows, length = input_ids.shape
    entries: list[_Entry] = []
    for processor in processors:
        if (more := _entries(processor, length)) is None:
            return None
        entries += more
    # A token past the vocabulary is the processor's to refuse, and two sums would round otherwise.
    favoured = [token for token, value, _ in entries if value != -math.inf]
    if not 0 < len(entries) <= MAX_BIASES or len(set(favoured)) < len(favoured):
        return None
    if not all(0 <= token < vocabulary for token, _, _ in entries):
        return None
    # Each number of entries takes its own graphs.
    size = max(_LEAST_ENTRIES, 1 << (len(entries) - 1).bit_length())
    ids, values, ends = zip(*entries, *[(-1, 0.0, 0)] * (size - len(entries)), strict=True)
    tensors = {
        "bias_ids": torch.tensor(ids, dtype=torch.int64, device=input_ids.device),
        "bias_values": torch.tensor(values, dtype=torch.float32, device=input_ids.device),
        "bias_ends": torch.tensor(ends, dtype=torch.int64, device=input_ids.device),
    }
    return {name: each.repeat(rows, 1) for name, each in tensors.items()}


def with_logit_bias(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` as the sampler's keywords, with the entries that hold at each row's position."""
    if "bias_ids" not in settings:
        return settings
    keywords = dict(settings)
    ids, values, ends = (keywords.pop(f"bias_{name}") for name in ("ids", "values", "ends"))
    has_ended = settings["positions"][:, None] >= ends
    return keywords | {"logit_bias": (ids.masked_fill(has_ended, -1), values)}


def _entries(processor: Any, length: int) -> list[_Entry] | None:
    """For a prompt of `length` tokens."""
    match type(processor):
        case transformers.SuppressTokensLogitsProcessor:
            banned, steps = processor.suppress_tokens, _ALWAYS
        case transformers.SuppressTokensAtBeginLogitsProcessor if processor.begin_index == length:
            banned, steps = processor.begin_suppress_tokens, 1
        case transformers.MinLengthLogitsProcessor:
            banned, steps = processor.eos_token_id, processor.min_length - length
        case transformers.MinNewTokensLengthLogitsProcessor:
            least = processor.prompt_length_to_skip + processor.min_new_tokens
            banned, steps = processor.eos_token_id, least - length
        case transformers.SequenceBiasLogitsProcessor | transformers.NoBadWordsLogitsProcessor:
            biases = processor.sequence_bias.items()
            if any(len(words) > 1 or not value < math.inf for words, value in biases):
                return None
            return [(int(token), value, _ALWAYS) for (token,), value in biases]
        case _:
            return None
    return [(token, -math.inf, min(steps, _ALWAYS)) for token in banned.flatten().tolist()]
