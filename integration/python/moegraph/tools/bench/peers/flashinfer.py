"""FlashInfer's samplers. Where one takes probabilities, the softmax before it is timed too."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from moegraph.tools.bench.cases import Missing, Run, Setup
from moegraph.tools.bench.filters import Filters


def _softmax() -> Callable[[Tensor], Tensor]:
    """Its own, which spreads a long row over several blocks."""
    from flashinfer.sampling import softmax

    return lambda logits: softmax(logits.float())


def sample(filters: Filters, setup: Setup) -> Run:
    from flashinfer.sampling import top_k_top_p_sampling_from_logits, top_p_sampling_from_probs

    # Given these, it leaves torch's generator alone, which a capture could not advance.
    noise = {"seed": 0, "offset": 0}
    if filters.top_k:
        return partial(top_k_top_p_sampling_from_logits, **filters._asdict(), **noise)
    softmax = _softmax()
    return lambda logits: top_p_sampling_from_probs(softmax(logits), filters.top_p, **noise)


def cake_sample(filters: Filters, setup: Setup) -> Run:
    if not filters.top_k:
        raise Missing("without top-k it calls FlashInfer's default")
    from flashinfer.cake_sampling import top_k_top_p_sampling_from_probs

    softmax = _softmax()
    return lambda logits: top_k_top_p_sampling_from_probs(softmax(logits), *filters)
