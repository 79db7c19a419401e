"""The sampler's operations. T is rows and V the vocabulary.

docs/operations.md defines each result exactly. None of them synchronises, so all can be captured.
"""

from collections.abc import Callable
from numbers import Integral
from typing import Any, Literal, ParamSpec, Protocol, cast, overload

import torch
from torch import Tensor

from moegraph.ops import outputs
from moegraph.ops.operation import Named, Operation
from moegraph.results import History, Samples, ScoredSamples

TopPOver = Literal["top_k", "top_k_min_p", "all"]
LogprobsOf = Literal["raw", "processed"]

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


def _with_seeds(named: Named) -> Named:
    seeds = named["seeds"]
    if type(seeds) is Tensor or (type(seeds) is int and seeds < 2**63):
        return named
    if seeds is None and isinstance(logits := named["logits"], Tensor):
        named["seeds"] = torch.randint(2**63 - 1, (outputs.size(logits, 0),), device=logits.device)
        named["positions"] = 0 if named["positions"] is None else named["positions"]
    elif isinstance(seeds, Integral) and 2**63 <= int(seeds) < 2**64:
        named["seeds"] = int(seeds) - 2**64  # a seed is 64 bits, signed or not
    return named


class _Sample(Operation):
    """The operator's `logprobs` is the output, and the function's is its `logprobs_of`."""

    def to_operator(self, named: Named) -> list[Any]:
        return super().to_operator(named | {"logprobs_of": named["logprobs"] or "raw"})

    def from_operator(self, flat: Named) -> Named:
        named = super().from_operator(flat)
        if flat["logprobs"] is None:
            return named | {"out": Samples(flat["tokens"], flat["status"])}
        return named | {"logprobs": flat["logprobs_of"]}


@_typed_by_logprobs
@_Sample(
    "Tensor logits, Tensor(a!) tokens, Tensor(b!) status, Tensor(c!)? logprobs",
    prepare=_with_seeds,
    history=History,
    out=ScoredSamples,
)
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
    num_valid: int | Tensor | None = None,
    is_padding: Tensor | None = None,
    logprobs: LogprobsOf | None = None,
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
    rows = (outputs.size(logits, 0),)
    fields = (rows, torch.int64), (rows, torch.uint8)
    if logprobs is None:
        return outputs.completed(Samples, out, logits, *fields)
    return outputs.completed(ScoredSamples, out, logits, *fields, (rows, torch.float32))


@Operation("Tensor logits, Tensor(a!) out", history=History)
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
    return logits.new_empty((outputs.size(logits, 0), outputs.size(logits, 1)))


@Operation("Tensor(a!) seen, Tensor(b!) counts, Tensor tokens", history=History)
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
