"""A job that the model's process has taken on, with its settings as the sampler takes them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from transformers import RepetitionPenaltyLogitsProcessor

from moegraph.engines.transformers.models.parts import vocabulary_of
from moegraph.engines.transformers.provenance import is_unpatched
from moegraph.engines.transformers.sampling import checked_seeds, split_processors
from moegraph.engines.transformers.serve.grammar import Matcher
from moegraph.engines.transformers.serve.job import Job

_HOST = torch.device("cpu")


class Fractions(NamedTuple):
    """The keywords of `moegraph.sample` that are float32."""

    temperature: float
    top_p: float
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float


class Request:
    def __init__(
        self, model: Any, number: int, prompt: list[int], job: Job, matcher: Matcher | None = None
    ) -> None:
        """Raises ValueError for a job that would fail among the others, and perhaps end them."""
        if not prompt:
            raise ValueError("the prompt has no tokens")
        if max(prompt) >= model.get_input_embeddings().num_embeddings:
            raise ValueError(f"the prompt has the token {max(prompt)}, which the model lacks")
        self.number, self.prompt, self.job, self.matcher = number, prompt, job, matcher
        self.answer: list[int] = []

        seeds = None if job.seed is None else checked_seeds([job.seed])
        # What the sampler has no setting for runs before it, on the host.
        self.processors, tensors = split_processors(
            _processors(model, job, prompt), job.config.do_sample, seeds, 1, _HOST
        )
        values = {name: tensor.item() for name, tensor in tensors.items()}
        last = self.processors[-1] if self.processors else None
        repeats = type(last) is RepetitionPenaltyLogitsProcessor and is_unpatched(last)
        _check_order(self.processors, job)
        self.seed, self.top_k = values["seeds"], values["top_k"]
        self.fractions = Fractions(
            values["temperature"],
            values["top_p"],
            values["min_p"],
            self.processors.pop().penalty if repeats else 1.0,
            job.frequency_penalty,
            job.presence_penalty,
        )
        _try_out(self.processors, prompt, vocabulary_of(model))
        self.has_penalties = repeats or bool(job.frequency_penalty or job.presence_penalty)
        self.wants_logprobs = job.top_logprobs is not None
        self.bias_ids = torch.tensor(list(job.logit_bias), dtype=torch.int32)
        self.bias_values = torch.tensor(list(job.logit_bias.values()), dtype=torch.float32)

    def __deepcopy__(self, memo: object) -> "Request":
        """The scheduler copies a request that it evicts, and it is still the same request."""
        return self


def _check_order(processors: Any, job: Job) -> None:
    """They run before the sampler, and could leave its mask and biases nothing to work on."""
    for name in (type(each).__name__ for each in processors):
        if (name.endswith("Warper") and job.adjusts_logits) or (
            name.startswith("Min") and job.grammar
        ):
            raise ValueError(
                "generation_config: a least length goes with no grammar, and typical_p, top_h and "
                "the cutoffs with no grammar, logit_bias, frequency_penalty or presence_penalty"
            )


def _processors(model: Any, job: Job, prompt: list[int]) -> Any:
    config = copy.copy(job.config)
    if config.guidance_scale not in (None, 1):
        raise ValueError("guidance_scale needs a second forward pass, which is not made here")
    config.max_length = len(prompt) + config.max_new_tokens
    config.num_beams, config.renormalize_logits = 1, False  # The second changes no draw.
    config._eos_token_tensor = torch.tensor(job.ends) if job.ends else None
    with _blaming_the_config():
        return model._get_logits_processor(config, len(prompt), device=_HOST)


def _try_out(processors: Any, prompt: list[int], vocab_size: int) -> None:
    """Most check their values only when they first run."""
    if processors:
        with _blaming_the_config():
            copy.deepcopy(processors)(torch.tensor([prompt]), torch.zeros(1, vocab_size))


@contextmanager
def _blaming_the_config() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Processors raise all kinds.
        raise ValueError(f"generation_config: {error}") from None
