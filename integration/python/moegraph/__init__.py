"""MoE routing and sampling kernels, and piecewise graph capture around them."""

import torch  # noqa: F401  (loads the libtorch that the native module links)

from moegraph import _native  # noqa: F401
from moegraph.capture import CaptureError, Pool, Step, eager, graphed, live_count, live_rows, whole
from moegraph.engines import enable
from moegraph.ops import align, combine, dispatch, filter_logits, gate, route, sample
from moegraph.results import Alignment, Gating, Samples, Status

__all__ = [
    "Alignment",
    "CaptureError",
    "Gating",
    "Pool",
    "Samples",
    "Status",
    "Step",
    "align",
    "combine",
    "dispatch",
    "eager",
    "enable",
    "filter_logits",
    "gate",
    "graphed",
    "live_count",
    "live_rows",
    "route",
    "sample",
    "whole",
]
