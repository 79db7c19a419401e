"""The operations, and their registration as `torch.ops.moegraph`."""

from moegraph.ops.counting import tally
from moegraph.ops.routing import align, combine, dispatch, gate, route
from moegraph.ops.sampling import filter_logits, remember, sample

__all__ = [
    "align",
    "combine",
    "dispatch",
    "filter_logits",
    "gate",
    "remember",
    "route",
    "sample",
    "tally",
]
