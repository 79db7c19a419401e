"""The operations. T is rows, E experts, k picks a row and V the vocabulary.

docs/operations.md defines each result exactly. None of them synchronises, so all can be captured.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from moegraph import _arguments, _outputs
from moegraph.results import Alignment, Gating, History, Samples, ScoredSamples

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]
GroupScore = Literal["max", "top2"]
Pad = Literal["first", "mirror", "skip"]
TopPOver = Literal["top_k", "top_k_min_p", "all"]


def _operator(name: str) -> Callable[..., None]:
    """Finds the operator, and tells tracing that it returns nothing."""
    operator = getattr(torch.ops.moegraph, name).default

    # torch also sends a call here if any one of its tensors is on the meta device.
    def fake(first: Tensor, *rest: Any) -> None:
        for argument, value in zip(operator._schema.arguments[1:], rest, strict=False):
            if isinstance(value, Tensor) and value.device != first.device:
                raise ValueError(
                    f"moegraph.{name}: {argument.name.removesuffix('_tensor')} is on "
                    f"{value.device}; expected {first.device}"
                )

    torch.library.register_fake(operator, fake)
    return operator  # type: ignore[no-any-return]


_gate = _operator("gate")
_align = _operator("align")
_route = _operator("route")
_dispatch = _operator("dispatch")
_combine = _operator("combine")
_sample = _operator("sample")
_filter_logits = _operator("filter_logits")
_remember = _operator("remember")


def gate(
    logits: Tensor,
    k: int,
    *,
    scoring: Scoring = "softmax",
    bias: Tensor | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int | None = None,
    group_score: GroupScore = "top2",
    forced_ids: Tensor | None = None,
    num_valid: int | Tensor | None = None,
    is_padding: Tensor | None = None,
    pad: Pad = "first",
    index_dtype: torch.dtype = torch.int32,
    out: Gating | None = None,
) -> Gating:
    """Picks k distinct experts for each row of `logits` [T, E], best first.

    Args:
        scoring: Turns logits into scores, of which the weights are made.
        bias: [E], added to the scores for ranking only.
        renormalize: Divides a row's weights by their sum.
        scale: Multiplies the weights last.
        groups: Splits the experts into equal runs, of which the `top_groups` best are picked from.
        group_score: A group is worth its best expert, or the sum of its two best.
        forced_ids: [T, k], replaces the choice.
        num_valid: Rows from here on are padded. An int, or one int32 on the device.
        is_padding: bool [T], marks further padded rows.
        pad: A padded row gets experts 0 to k - 1, those of row 0, or -1.
        out: Is written into. Its fields that are None are allocated.
    """
    op = "gate"
    logits, k = _arguments.tensor(op, "logits", logits), _arguments.integer(op, "k", k)
    options = _arguments.gate_options(
        op, scoring, bias, renormalize, scale, groups, top_groups, group_score, forced_ids
    )
    padding = _arguments.padding(op, num_valid, is_padding)
    gating = _outputs.gating(op, out, logits, k, index_dtype)
    _gate(logits, k, *gating, *options, *padding, _arguments.word(op, "pad", pad))
    return gating


def align(
    ids: Tensor,
    num_experts: int,
    block_size: int,
    *,
    expert_map: Tensor | None = None,
    keep_dropped: bool = False,
    num_valid: int | Tensor | None = None,
    is_padding: Tensor | None = None,
    pad: Pad = "first",
    out: Alignment | None = None,
) -> Alignment:
    """Sorts the pairs of `ids` [T, k] by expert, stably, into whole blocks.

    Pairs of padded rows, and those whose id is no expert, are dropped.

    Args:
        expert_map: [E], from global to local id. An expert that maps outside [0, E) is dropped.
        keep_dropped: Lists the dropped pairs last, in blocks labelled -1. Needs `pad="skip"`.
        pad: Unused blocks are labelled -1 under "skip", else 0.
        out: Is written into. Its fields that are None are allocated.
    """
    op = "align"
    ids = _arguments.tensor(op, "ids", ids)
    num_experts = _arguments.integer(op, "num_experts", num_experts)
    block_size = _arguments.integer(op, "block_size", block_size)
    options = (
        _arguments.optional_tensor(op, "expert_map", expert_map),
        _arguments.flag(op, "keep_dropped", keep_dropped),
        *_arguments.padding(op, num_valid, is_padding),
        _arguments.word(op, "pad", pad),
    )
    alignment = _outputs.alignment(op, out, ids, num_experts, block_size, keep_dropped)
    _align(ids, num_experts, block_size, *alignment, *options)
    return alignment


def route(
    logits: Tensor,
    k: int,
    block_size: int,
    *,
    scoring: Scoring = "softmax",
    bias: Tensor | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int | None = None,
    group_score: GroupScore = "top2",
    forced_ids: Tensor | None = None,
    expert_map: Tensor | None = None,
    keep_dropped: bool = False,
    num_valid: int | Tensor | None = None,
    is_padding: Tensor | None = None,
    pad: Pad = "first",
    index_dtype: torch.dtype = torch.int32,
    out: tuple[Gating | None, Alignment | None] | None = None,
) -> tuple[Gating, Alignment]:
    """The same bits as `gate` then `align`, in one launch at decode sizes."""
    op = "route"
    logits, k = _arguments.tensor(op, "logits", logits), _arguments.integer(op, "k", k)
    block_size = _arguments.integer(op, "block_size", block_size)
    options = (
        *_arguments.gate_options(
            op, scoring, bias, renormalize, scale, groups, top_groups, group_score, forced_ids
        ),
        *_arguments.padding(op, num_valid, is_padding),
        _arguments.word(op, "pad", pad),
        _arguments.optional_tensor(op, "expert_map", expert_map),
        _arguments.flag(op, "keep_dropped", keep_dropped),
    )
    if out is None:
        out = (None, None)
    elif not isinstance(out, tuple) or len(out) != 2:
        _arguments.refuse_type(op, "out", out, "a pair (Gating, Alignment) or None")
    gating = _outputs.gating(op, out[0], logits, k, index_dtype)
    num_experts = _outputs.size(logits, 1)
    alignment = _outputs.alignment(op, out[1], gating.ids, num_experts, block_size, keep_dropped)
    _route(logits, k, block_size, *gating, *alignment, *options)
    return gating, alignment


def dispatch(x: Tensor, alignment: Alignment) -> Tensor:
    """Gathers the rows of `x` [T, H] into the order of `sorted_ids`, with zeros for filler."""
    x = _arguments.tensor("dispatch", "x", x)
    sorted_ids, slots = _arguments.places("dispatch", alignment)
    out = x.new_empty((_outputs.size(sorted_ids, 0, rank=1), _outputs.size(x, 1)))
    _dispatch(x, sorted_ids, slots, out)
    return out


def combine(y: Tensor, alignment: Alignment, weights: Tensor) -> Tensor:
    """Sums the rows of `y`, laid out as by `dispatch`, into [T, H], times `weights` [T, k].

    The sum is taken in float32 and in pick order. Dropped and filler slots are never read.
    """
    y = _arguments.tensor("combine", "y", y)
    sorted_ids, slots = _arguments.places("combine", alignment)
    weights = _arguments.tensor("combine", "weights", weights)
    out = y.new_empty((_outputs.size(slots, 0), _outputs.size(y, 1)))
    _combine(y, sorted_ids, slots, weights, out)
    return out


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
    logprobs: Literal["raw", "processed"] | None = None,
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
    logits = _arguments.tensor(op, "logits", logits)
    if seeds is not None and positions is None:
        raise ValueError(
            "moegraph.sample: positions is None; with seeds, expected the step's number as an int "
            "or a tensor, or every step would draw the same noise"
        )
    options = (
        *_arguments.integer_or_tensor(op, "positions", 0 if positions is None else positions),
        *_arguments.filters(op, temperature, top_k, top_p, min_p, top_p_over, vocab_size),
        *_arguments.adjustments(op, allowed, history, requests, repetition_penalty, frequency_penalty, presence_penalty),
        *_arguments.padding(op, num_valid, is_padding),
        "raw" if logprobs is None else _arguments.word(op, "logprobs", logprobs),
    )
    samples = _outputs.samples(op, out, logits, scored=logprobs is not None)
    scores = samples.logprobs if isinstance(samples, ScoredSamples) else None
    if seeds is None:
        seeds = torch.randint(2**63 - 1, (_outputs.size(logits, 0),), device=logits.device)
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
    op = "filter_logits"
    logits = _arguments.tensor(op, "logits", logits)
    filters = _arguments.filters(op, temperature, top_k, top_p, min_p, top_p_over, vocab_size)
    out = logits.new_empty((_outputs.size(logits, 0), _outputs.size(logits, 1)))
    adjustments = _arguments.adjustments(op, allowed, history, requests, repetition_penalty, frequency_penalty, presence_penalty)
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
    op = "remember"
    _remember(
        *_arguments.history(op, history),
        _arguments.tensor(op, "tokens", tokens),
        _arguments.optional_tensor(op, "requests", requests),
        _arguments.flag(op, "prompt", prompt),
        *_arguments.padding(op, num_valid, is_padding),
    )
