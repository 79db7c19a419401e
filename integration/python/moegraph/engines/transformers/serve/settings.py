"""One request's way of choosing tokens, read from the generation config that the server built."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import LogitsProcessorList, RepetitionPenaltyLogitsProcessor

from moegraph.engines.transformers.provenance import is_unpatched
from moegraph.engines.transformers.sampling import checked_seeds, split_processors

# What a request may set at its top level, beyond what transformers' server reads there.
FURTHER_FIELDS = ("top_k", "min_p", "repetition_penalty", "presence_penalty", "seed")

_ASK_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_HOST = torch.device("cpu")
_INT64 = 1 << 63
_FLOAT32 = torch.finfo(torch.float32)
_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, _FLOAT32.max),
    "top_k": (-math.inf, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (_FLOAT32.tiny, _FLOAT32.max),
    "presence_penalty": (_FLOAT32.min, _FLOAT32.max),
    "seed": (-_INT64, 2 * _INT64 - 1),
    "max_new_tokens": (1, math.inf),
}
_INTEGERS = ("top_k", "seed", "max_new_tokens")


class Fractions(NamedTuple):
    """The keywords of `moegraph.sample` that are float32."""

    temperature: float
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float


@dataclass(frozen=True, eq=False)
class Settings:
    prompt_length: int
    seed: int
    top_k: int
    fractions: Fractions
    # What the sampler has no setting for. It runs first, in a break.
    processors: LogitsProcessorList
    stop_strings: tuple[str, ...]

    @property
    def has_penalties(self) -> bool:
        return self.fractions.repetition_penalty != 1 or self.fractions.presence_penalty != 0

    def __deepcopy__(self, memo: object) -> "Settings":
        """The scheduler copies a request that it evicts, and it is still the same request."""
        return self


def complete(
    config: Any, defaults: Any, body: Mapping[str, Any], requested: Mapping[str, Any]
) -> None:
    """Adds to `config` what the server passes over in a request's `body`.

    `requested` is the request's own "generation_config", and `defaults` is the model's.
    """
    # Given `requested`, the server starts from nothing, not even the end of sequence.
    for name, value in vars(defaults).items():
        if getattr(config, name, None) is None:
            setattr(config, name, copy.deepcopy(value))
    for name in FURTHER_FIELDS:
        if body.get(name) is not None:
            setattr(config, name, body[name])
    # The server would leave a model that is greedy by default so, whatever the temperature.
    asks = any({**requested, **body}.get(name) is not None for name in _ASK_FOR_SAMPLING)
    if asks and "do_sample" not in requested:
        config.do_sample = True


def normalize(config: Any, vocab_size: int) -> None:
    """Puts the numbers in `config` as transformers' processors take them, or raises ValueError."""
    for name in _RANGES:
        setattr(config, name, _number(name, getattr(config, name, None)))
    config.do_sample = bool(config.do_sample) and config.temperature != 0
    config.top_k = min(max(config.top_k or 0, 0), vocab_size)


def read(model: Any, config: Any, prompt: list[int]) -> Settings:
    """Raises ValueError or TypeError for a config that cannot be served."""
    config = copy.copy(config)
    vocab_size = model.config.get_text_config().vocab_size
    normalize(config, vocab_size)
    if config.guidance_scale not in (None, 1):
        raise ValueError("guidance_scale needs a second forward pass, which batching does not make")
    config.max_length = len(prompt) + config.max_new_tokens
    config.num_beams = 1
    config._eos_token_tensor = _eos_tokens(config.eos_token_id, model.device)

    processors = model._get_logits_processor(config, len(prompt), device=model.device)
    seeds = None if config.seed is None else checked_seeds([config.seed])
    processors, tensors = split_processors(processors, config.do_sample, seeds, 1, _HOST)
    values = {name: tensor.item() for name, tensor in tensors.items()}
    values |= {"repetition_penalty": 1.0, "presence_penalty": config.presence_penalty or 0.0}
    if (
        processors
        and type(processors[-1]) is RepetitionPenaltyLogitsProcessor
        and is_unpatched(processors[-1])
    ):
        values["repetition_penalty"] = processors.pop().penalty
    _try_out(processors, prompt, vocab_size, model.device)
    return Settings(
        prompt_length=len(prompt),
        seed=values["seeds"],
        top_k=values["top_k"],
        fractions=Fractions(*(values[name] for name in Fractions._fields)),
        processors=processors,
        stop_strings=_stop_strings(config.stop_strings),
    )


def _number(name: str, value: Any) -> float | None:
    if value is None:
        return None
    low, high = _RANGES[name]
    kind = "an integer" if name in _INTEGERS else "a number"
    types = [int] if name in _INTEGERS else [int, float]
    if type(value) not in types or not low <= value <= high:
        raise ValueError(f"{name} is {value!r}; accepted is {kind} from {low:g} to {high:g}")
    return int(value) if name in _INTEGERS else float(value)


def _eos_tokens(ids: Any, device: torch.device) -> torch.Tensor | None:
    tokens = ids if isinstance(ids, list) else [] if ids is None else [ids]
    if not all(isinstance(token, int) and abs(token) < _INT64 for token in tokens):
        raise ValueError(f"eos_token_id is {ids!r}; accepted is an integer or a list of them")
    tokens = [token for token in tokens if token >= 0]
    return torch.tensor(tokens, device=device) if tokens else None


def _stop_strings(stop: Any) -> tuple[str, ...]:
    strings = stop if isinstance(stop, list) else [] if stop is None else [stop]
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"stop is {stop!r}; accepted is a string or a list of them, none empty")
    # JSON can spell half of a surrogate pair, and the batching loop would die of encoding it.
    if any("\ud800" <= character <= "\udfff" for string in strings for character in string):
        raise ValueError(f"stop is {stop!r}; accepted is valid Unicode")
    return tuple(strings)


def _try_out(processors: Any, prompt: list[int], vocab_size: int, device: torch.device) -> None:
    """Most processors check their tokens against the vocabulary only when they first run."""
    if processors:
        tokens = torch.tensor([prompt], device=device)
        copy.deepcopy(processors)(tokens, torch.zeros(1, vocab_size, device=device))
