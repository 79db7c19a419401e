"""A draw's log-probabilities in vLLM's layout, which also holds the rank of each drawn token."""

from typing import Any

from torch import Tensor
from vllm.triton_utils import tl, triton
from vllm.v1.outputs import LogprobsTensors

from moegraph._native import MAX_TOP_LOGPROBS


def laid_out(drawn: Any, logits: Tensor, top: int) -> LogprobsTensors:
    """Column 0 is the drawn token's, and the `top` best follow."""
    tokens, rows = drawn.tokens, len(logits)
    ids, logprobs = tokens.new_empty(rows, 1 + top), drawn.logprobs.new_empty(rows, 1 + top)
    ranks = tokens.new_empty(rows)
    best = (drawn.top_ids, drawn.top_logprobs) if top else (tokens, drawn.logprobs)  # never read
    _lay_out[(rows,)](
        *(ids, logprobs, ranks, tokens, drawn.logprobs, *best, top),
        *(logits, logits.stride(0), logits.shape[1]),
        PLACES=MAX_TOP_LOGPROBS,
        BLOCK=8192,
    )
    return LogprobsTensors(ids, logprobs, ranks)


@triton.jit(do_not_specialize=["top"])  # type: ignore[untyped-decorator]
def _lay_out(
    all_ids: tl.tensor,
    all_logprobs: tl.tensor,
    ranks: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    top_ids: tl.tensor,
    top_logprobs: tl.tensor,
    top: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    PLACES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, place = tl.program_id(0).to(tl.int64), tl.arange(0, PLACES)
    token = tl.load(tokens + row)
    ids = tl.load(top_ids + row * top + place, mask=place < top, other=0)
    scores = tl.load(top_logprobs + row * top + place, mask=place < top, other=float("-inf"))

    # vLLM keys logprobs by token, so an empty place's id of 0 would overwrite that token's.
    # The empty places get the lowest ids that are not listed.
    is_filled = scores > float("-inf")
    is_free = tl.sum(((place[:, None] == ids[None, :]) & is_filled[None, :]).to(tl.int32), 1) == 0
    taken = tl.sum(is_filled.to(tl.int32)) + tl.cumsum(is_free.to(tl.int32))
    ids = tl.where(is_filled, ids, tl.sum((taken[None, :] <= place[:, None]).to(tl.int64), 1))

    first = row * (1 + top)
    tl.store(all_ids + first, token)
    tl.store(all_logprobs + first, tl.load(logprobs + row))
    tl.store(all_ids + first + 1 + place, ids, mask=place < top)
    tl.store(all_logprobs + first + 1 + place, scores, mask=place < top)

    logits += row * stride
    drawn, rank = tl.load(logits + token), 0
    for start in range(0, vocabulary, BLOCK):
        column = start + tl.arange(0, BLOCK)
        rivals = tl.load(logits + column, mask=column < vocabulary, other=float("nan"))
        rank += tl.sum((rivals >= drawn).to(tl.int32))
    tl.store(ranks + row, rank)
