"""The operations, and their registration as `torch.ops.moegraph`."""

from moegraph.ops.counting import tally
from moegraph.ops.products import dequantize, experts, linear
from moegraph.ops.routing import align, combine, dispatch, gate, route
from moegraph.ops.sampling import filter_logits, remember, sample, verify

__all__ = [
    "align",
    "combine",
    "dequantize",
    "dispatch",
    "experts",
    "filter_logits",
    "gate",
    "linear",
    "remember",
    "route",
    "sample",
    "tally",
    "verify",
]
