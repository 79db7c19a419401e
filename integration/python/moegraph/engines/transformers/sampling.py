"""Turns transformers' logits processors into settings of moegraph's sampler."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from moegraph import capture, ops
from moegraph._native import MAX_VOCABULARY
from moegraph.engines.status import Part
from moegraph.engines.transformers.biases import bias_settings, with_logit_bias
from moegraph.engines.transformers.moe.patch import DTYPES
from moegraph.engines.transformers.provenance import is_unpatched
from moegraph.results import Samples, Verified

# In the order in which the sampler applies them. Each warper names its value as the sampler does.
_WARPERS = {
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}


class Sampler:
    """The end of a step: a break for the logits processors, if there are any, and the draw."""

    def __init__(self) -> None:
        # The next step's processors. A break's arguments are frozen at capture, so they wait here.
        self.process: Callable[[Tensor], Tensor] | None = None
        self._process_in_break = capture.eager(self._process)

    def __call__(self, logits: Tensor, processes: bool, **settings: Any) -> Samples | Verified:
        """With `drafts` and `parents` among the settings, it verifies them."""
        if processes:
            logits = self._process_in_break(logits)
        live, settings = capture.live_rows(), with_logit_bias(settings)
        if "drafts" in settings:
            verified: Verified = ops.verify(logits, num_valid=live, **settings)
            return verified
        samples: Samples = ops.sample(logits, num_valid=live, **settings)
        return samples

    def _process(self, logits: Tensor) -> Tensor:
        assert self.process
        # A copy, because a processor may keep its argument, and this one belongs to the graph.
        return self.process(logits[: capture.live_count()].to(torch.float32, copy=True))


def sampler_part(model: nn.Module) -> Part:
    """Whether the sampler takes the model's logits."""
    heads = (module for name, module in model.named_modules() if name.endswith("lm_head"))
    size = max((len(each) for head in heads for each in head.parameters()), default=0)
    if size > MAX_VOCABULARY:
        return Part(False, f"the vocabulary has {size} tokens, and moegraph takes {MAX_VOCABULARY}")
    return Part(True, "in the graph")


def _only_filters(warper: Any) -> bool:
    if not is_unpatched(warper):
        return False
    keeps_one = getattr(warper, "min_tokens_to_keep", 1) == 1
    return keeps_one and getattr(warper, "filter_value", -torch.inf) == -torch.inf


class _Keep(list[Tensor]):
    """A processor that keeps the logits of each step."""

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        self.append(logits)
        return logits


def keep_outputs(
    processors: LogitsProcessorList, config: GenerationConfig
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
        largest = torch.iinfo(dtype).max if name == "top_k" else torch.finfo(dtype).max
        settings[name] = torch.full((rows,), min(value, largest), dtype=dtype, device=device)
    return remaining, settings


class Chooser:
    """How one call turns logits into tokens: `processors`, then the sampler with `settings`."""

    def __init__(
        self,
        processors: LogitsProcessorList,
        do_sample: bool,
        seeds: Tensor | None,
        input_ids: Tensor,
    ) -> None:
        split = split_processors(processors, do_sample, seeds, len(input_ids), input_ids.device)
        self.processors, self.settings = split
        self._do_sample = do_sample
        self._warpers = LogitsProcessorList(processors[len(self.processors) :])
        self._as_read = [dict(vars(warper)) for warper in self._warpers]

    def take_over_biases(self, input_ids: Tensor, vocabulary: int) -> None:
        """Spares the processors' break, if all are biases. No code may change them later."""
        if settings := bias_settings(self.processors, input_ids, vocabulary):
            self.processors, self.settings = LogitsProcessorList(), self.settings | settings

    def settings_for(self, tokens: Tensor) -> dict[str, Tensor]:
        """To verify `tokens`, [batch, 1 + drafts]: a row for each, and a chain for each request."""
        width = tokens.shape[1]
        settings = {name: each.repeat_interleave(width, 0) for name, each in self.settings.items()}
        rows = torch.arange(tokens.numel(), device=tokens.device)
        depths = rows % width
        settings["positions"] += depths
        return settings | {"drafts": tokens.flatten(), "parents": (rows - 1).where(depths > 0, -1)}

    def is_as_read(self) -> bool:
        """False once the caller's code has changed a warper that the sampler has taken over."""
        return [vars(warper) for warper in self._warpers] == self._as_read

    def draw(self, input_ids: Any, logits: Tensor) -> Samples:
        """Outside any graph, where a processor may do anything and return any dtype."""
        scores = self.processors(input_ids, logits.to(torch.float32, copy=True))
        if scores.dtype in DTYPES and scores.shape[1] <= MAX_VOCABULARY and self.is_as_read():
            samples: Samples = ops.sample(scores.contiguous(), **with_logit_bias(self.settings))
            return samples
        tokens = self._draw_in_torch(self._warpers(input_ids, scores))
        return Samples(tokens, torch.zeros_like(tokens, dtype=torch.uint8))

    def _draw_in_torch(self, scores: Tensor) -> Tensor:
        """As transformers does, but with noise that follows from each row's seed and step."""
        if not self._do_sample:
            return scores.argmax(1)
        keys = zip(*(self.settings[name].tolist() for name in ("seeds", "positions")), strict=True)
        tokens = []
        for chances, key in zip(scores.softmax(1), keys, strict=True):
            seed = random.Random(str(key)).getrandbits(63)
            generator = torch.Generator(scores.device).manual_seed(seed)
            tokens.append(torch.multinomial(chances, 1, generator=generator))
        return torch.cat(tokens)
