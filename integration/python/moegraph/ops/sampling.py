"""The sampler's operations. T is rows and V the vocabulary.

docs/operations.md defines each result exactly. None of them synchronises, so all can be captured.
"""

from collections.abc import Callable
from numbers import Integral
from typing import Any, Literal, ParamSpec, Protocol, TypeVar, cast, overload

import torch
from torch import Tensor

from moegraph.ops import outputs
from moegraph.ops.operation import Named, Operation
from moegraph.results import (
    DetailedSamples,
    DetailedVerified,
    History,
    Samples,
    ScoredSamples,
    Verified,
)

TopPOver = Literal["top_k", "top_k_min_p", "all"]
LogprobsOf = Literal["raw", "processed"]

_P = ParamSpec("_P")
_Plain = TypeVar("_Plain", covariant=True)
_Scored = TypeVar("_Scored", covariant=True)
_Detailed = TypeVar("_Detailed", covariant=True)


class _Typed(Protocol[_P, _Plain, _Scored, _Detailed]):
    """A draw to a type checker: what it is asked for decides what it returns."""

    @overload
    def __call__(self, *tensors: Tensor, kept: Literal[True], **settings: Any) -> _Detailed: ...
    @overload
    def __call__(self, *tensors: Tensor, top_logprobs: int, **settings: Any) -> _Detailed: ...
    @overload
    def __call__(self, *tensors: Tensor, logprobs: LogprobsOf, **settings: Any) -> _Scored: ...
    @overload
    def __call__(self, *tensors: _P.args, **settings: _P.kwargs) -> _Plain: ...


def _returning(
    _plain: type[_Plain], _scored: type[_Scored], _detailed: type[_Detailed]
) -> Callable[[Callable[_P, object]], _Typed[_P, _Plain, _Scored, _Detailed]]:
    return lambda function: cast(Any, function)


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


class _Biased(Operation):
    """The operator takes `logit_bias` as two tensors."""

    def to_operator(self, named: Named) -> list[Any]:
        ids, values = (None, None) if named["logit_bias"] is None else named["logit_bias"]
        return super().to_operator(named | {"bias_ids": ids, "bias_values": values})

    def from_operator(self, flat: Named) -> Named:
        bias = flat["bias_ids"], flat["bias_values"]
        is_unset = bias[0] is None and bias[1] is None
        return super().from_operator(flat) | {"logit_bias": None if is_unset else bias}


class _Draw(_Biased):
    """To the operator, `logprobs`, `top_logprobs` and `kept` are outputs, and not requests."""

    def to_operator(self, named: Named) -> list[Any]:
        asked = {"logprobs_of": named["logprobs"] or "raw", "top_count": named["top_logprobs"]}
        unwritten = dict.fromkeys(("logprobs", "top_logprobs", "kept"))  # unless `out` has them
        return super().to_operator(named | asked | unwritten)

    def from_operator(self, flat: Named) -> Named:
        logprobs = None if flat["logprobs"] is None else flat["logprobs_of"]
        top, kept = flat["top_count"], flat["kept"] is not None
        kind = _result_type("accepted" in flat, logprobs, top, kept)
        asked = {"logprobs": logprobs, "top_logprobs": top, "kept": kept}
        return super().from_operator(flat) | asked | {"out": kind(*map(flat.get, kind._fields))}


def _result_type(verifies: bool, logprobs: str | None, top_logprobs: int, kept: bool) -> Any:
    if verifies:
        return DetailedVerified if logprobs or top_logprobs or kept else Verified
    return DetailedSamples if top_logprobs or kept else ScoredSamples if logprobs else Samples


@_returning(Samples, ScoredSamples, DetailedSamples)
@_Draw(
    "Tensor logits, Tensor(a!) tokens, Tensor(b!) status, Tensor(c!)? logprobs",
    prepare=_with_seeds,
    history=History,
    out=DetailedSamples,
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
    logit_bias: tuple[Tensor, Tensor] | None = None,
    top_logprobs: int = 0,
    kept: bool = False,
    out: Samples | ScoredSamples | DetailedSamples | None = None,
) -> Samples | ScoredSamples | DetailedSamples:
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
        logit_bias: `(ids, values)`, both [T, m], added before the penalties. An id outside the
            vocabulary is an unused entry, and -Inf bans a token.
        top_logprobs: Asks for `DetailedSamples` with so many best tokens of that distribution.
        kept: Asks for `DetailedSamples` with the tokens that were drawn from, packed as `allowed`.
        out: Is written into. Its fields that are None are allocated.
    """
    rows = (outputs.size(logits, 0),)
    kind = _result_type(False, logprobs, top_logprobs, kept)
    details = outputs.details(logits, vocab_size, logprobs, top_logprobs, kept)
    fields = (rows, torch.int64), (rows, torch.uint8), *details
    return cast(Samples, outputs.completed(kind, out, logits, *fields[: len(kind._fields)]))


@_returning(Verified, DetailedVerified, DetailedVerified)
@_Draw(
    "Tensor logits, Tensor drafts, Tensor parents",
    "Tensor(a!) tokens, Tensor(b!) status, Tensor(c!) accepted, Tensor(d!)? logprobs",
    prepare=_with_seeds,
    history=History,
    out=DetailedVerified,
)
def verify(
    logits: Tensor,
    drafts: Tensor,
    parents: Tensor,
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
    logit_bias: tuple[Tensor, Tensor] | None = None,
    top_logprobs: int = 0,
    kept: bool = False,
    out: Verified | DetailedVerified | None = None,
) -> Verified | DetailedVerified:
    """Draws from each row as `sample` does, and accepts the drafts that equal what was drawn.

    A request's new tokens are `tokens` at its accepted rows: those of plain decoding, whatever the
    drafts are. Give each row its request's seed, and the position that its token would have. With a
    `history`, the drafts on a row's path count as output. The keywords are those of `sample`.

    Args:
        logits: [T, V]. Row t follows the draft `drafts[t]`.
        drafts: Integers [T]. That of a request's first row is ignored.
        parents: Integers [T]: the earlier row after which each draft was proposed, or -1 for a
            request's first row.
    """
    rows = (outputs.size(logits, 0),)
    kind = _result_type(True, logprobs, top_logprobs, kept)
    details = outputs.details(logits, vocab_size, logprobs, top_logprobs, kept)
    fields = (rows, torch.int64), (rows, torch.uint8), (rows, torch.bool), *details
    return cast(Verified, outputs.completed(kind, out, logits, *fields[: len(kind._fields)]))


@_Biased("Tensor logits, Tensor(a!) out", history=History)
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
    logit_bias: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """A copy of `logits`, adjusted but unscaled, with -Inf for all that `sample` cuts off."""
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
