"""FlashInfer's samplers. Where one takes probabilities, the softmax before it is timed too.

That softmax is its own, which spreads a long row over several blocks.
"""

from functools import partial

from moegraph.tools.bench.cases import Missing, Run, Setup
from moegraph.tools.bench.filters import Filters


def sample(filters: Filters, setup: Setup) -> Run:
    # Given these, it leaves torch's generator alone, which a capture could not advance.
    noise = {"seed": 0, "offset": 0}
    if filters.top_k:
        from flashinfer.sampling import top_k_top_p_sampling_from_logits

        return partial(top_k_top_p_sampling_from_logits, **filters._asdict(), **noise)
    from flashinfer.sampling import softmax, top_p_sampling_from_probs

    return lambda logits: top_p_sampling_from_probs(softmax(logits.float()), filters.top_p, **noise)


def cake_sample(filters: Filters, setup: Setup) -> Run:
    if not filters.top_k:
        raise Missing("without top-k it calls FlashInfer's default")
    from flashinfer.cake_sampling import top_k_top_p_sampling_from_probs
    from flashinfer.sampling import softmax

    return lambda logits: top_k_top_p_sampling_from_probs(softmax(logits.float()), *filters)
