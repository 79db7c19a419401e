"""The sampler's operations. T is rows and V the vocabulary.

docs/operations.md defines each result exactly. None of them synchronises, so all can be captured.
"""

from collections.abc import Callable
from typing import Any, Literal, ParamSpec, Protocol, cast, overload

import torch
from torch import Tensor

from moegraph import _native
from moegraph.ops import arguments as _arguments
from moegraph.ops import operators as _operators
from moegraph.ops import outputs as _outputs
from moegraph.results import History, Samples, ScoredSamples

TopPOver = Literal["top_k", "top_k_min_p", "all"]
LogprobsOf = Literal["raw", "processed"]

_sample = _operators.find("sample")
_filter_logits = _operators.find("filter_logits")
_remember = _operators.find("remember")


_P = ParamSpec("_P")


class _Sampler(Protocol[_P]):
    """`sample` to a type checker: `logprobs` decides what it returns."""

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, logits: Tensor, *, logprobs: LogprobsOf, **settings: Any
    ) -> ScoredSamples: ...
    @overload
    def __call__(self, *arguments: _P.args, **settings: _P.kwargs) -> Samples: ...


def _typed_by_logprobs(function: Callable[_P, Samples | ScoredSamples]) -> _Sampler[_P]:
    return cast(_Sampler[_P], function)


@_typed_by_logprobs
def sample(
    logits: Tensor,
    *,
    seeds: int | Tensor | None = None,
    positions: int | Tensor | None = None,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    top_p_over: TopPOver = "top_k",
    vocab_size: int | None = None,
    allowed: Tensor | None = None,
    history: History | None = None,
    requests: Tensor | None = None,
    repetition_penalty: float | Tensor = 1.0,
    frequency_penalty: float | Tensor = 0.0,
    presence_penalty: float | Tensor = 0.0,
    logprobs: LogprobsOf | None = None,
    num_valid: int | Tensor | None = None,
    is_padding: Tensor | None = None,
    out: Samples | ScoredSamples | None = None,
) -> Samples | ScoredSamples:
    """Draws a token from each row of `logits` [T, V]. A setting may be a tensor [T].

    Args:
        seeds: None takes fresh ones from torch's generator, also on every replay.
        positions: The step's number within its request. Needed with `seeds`.
        temperature: Below 1e-5 is greedy.
        top_k: Keeps exactly k tokens; 0 or less keeps all.
        top_p: Keeps a token if the mass ahead of it is below this share of `top_p_over`.
        min_p: Keeps tokens with at least this share of the best one's mass.
        top_p_over: "top_k" as in transformers, "top_k_min_p" as in vLLM, "all" as in SGLang.
        vocab_size: Columns from here on are never read.
        allowed: int32 [T, ceil(V / 32)], packed as by xgrammar. A clear bit bans its token.
        history: What the penalties read. `remember` adds the drawn tokens to it.
        requests: [T], each row's row of `history`; by default its own number.
        repetition_penalty: Divides the logit of a seen token, or multiplies it if negative.
        frequency_penalty: Is subtracted for each time that a token was output.
        presence_penalty: Is subtracted once if it was.
        logprobs: Asks for `ScoredSamples`: "raw" in the softmax of the logits as given,
            "processed" in the distribution that was drawn from.
        out: Is written into. Its fields that are None are allocated.
    """
    op = "sample"
    if seeds is None:
        rows = _outputs.size(_arguments.tensor(op, "logits", logits), 0)
        seeds = torch.randint(2**63 - 1, (rows,), device=logits.device)
        positions = 0 if positions is None else positions
    if _operators.unobserved():
        result = _native.sample(
            logits, seeds, positions, temperature, top_k, top_p, min_p, top_p_over, vocab_size,
            allowed, history, requests, repetition_penalty, frequency_penalty, presence_penalty,
            logprobs, num_valid, is_padding, out,
        )  # fmt: skip
        if result is not None:
            return result
    logits = _arguments.tensor(op, "logits", logits)
    if positions is None:
        raise ValueError(
            "moegraph.sample: positions is None; with seeds, expected the step's number as an int "
            "or a tensor, or every step would draw the same noise"
        )
    options = (
        *_arguments.integer_or_tensor(op, "positions", positions),
        *_arguments.filters(op, temperature, top_k, top_p, min_p, top_p_over, vocab_size),
        *_arguments.adjustments(
            op, allowed, history, requests, repetition_penalty, frequency_penalty, presence_penalty
        ),
        *_arguments.padding(op, num_valid, is_padding),
        "raw" if logprobs is None else _arguments.word(op, "logprobs", logprobs),
    )
    samples = _outputs.samples(op, out, logits, scored=logprobs is not None)
    scores = samples.logprobs if isinstance(samples, ScoredSamples) else None
    _sample(logits, samples.tokens, samples.status, scores, *_arguments.seeds(op, seeds), *options)
    return samples


def filter_logits(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    top_p_over: TopPOver = "top_k",
    vocab_size: int | None = None,
    allowed: Tensor | None = None,
    history: History | None = None,
    requests: Tensor | None = None,
    repetition_penalty: float | Tensor = 1.0,
    frequency_penalty: float | Tensor = 0.0,
    presence_penalty: float | Tensor = 0.0,
) -> Tensor:
    """A copy of `logits`, penalised but unscaled, with -Inf for all that `sample` cuts off."""
    if _operators.unobserved():
        result = _native.filter_logits(
            logits, temperature, top_k, top_p, min_p, top_p_over, vocab_size,
            allowed, history, requests, repetition_penalty, frequency_penalty, presence_penalty,
        )  # fmt: skip
        if result is not None:
            return result
    op = "filter_logits"
    logits = _arguments.tensor(op, "logits", logits)
    filters = _arguments.filters(op, temperature, top_k, top_p, min_p, top_p_over, vocab_size)
    out = logits.new_empty((_outputs.size(logits, 0), _outputs.size(logits, 1)))
    adjustments = _arguments.adjustments(
        op, allowed, history, requests, repetition_penalty, frequency_penalty, presence_penalty
    )
    _filter_logits(logits, out, *filters, *adjustments)
    return out


def remember(
    history: History,
    tokens: Tensor,
    *,
    requests: Tensor | None = None,
    prompt: bool = False,
    num_valid: int | Tensor | None = None,
    is_padding: Tensor | None = None,
) -> None:
    """Adds `tokens` [T] to `history`, in place. One outside the vocabulary is passed over.

    Args:
        requests: [T], each token's row of `history`; by default its own number. They may repeat.
        prompt: The tokens count for the repetition penalty alone.
    """
    if _operators.unobserved() and _native.remember(
        history, tokens, requests, prompt, num_valid, is_padding
    ):
        return
    op = "remember"
    _remember(
        *_arguments.history(op, history),
        _arguments.tensor(op, "tokens", tokens),
        _arguments.optional_tensor(op, "requests", requests),
        _arguments.flag(op, "prompt", prompt),
        *_arguments.padding(op, num_valid, is_padding),
    )
