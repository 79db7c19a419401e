"""MoE routing and sampling kernels, and piecewise graph capture around them."""

from moegraph import _requirements  # noqa: F401  (first: all else needs the native module)
from moegraph.capture import CaptureError, Pool, Step, eager, graphed, live_count, live_rows, whole
from moegraph.checking import Finding, Report, check
from moegraph.engines import enable
from moegraph.results import Alignment, Gating, History, Samples, ScoredSamples, Status
from moegraph.routing import align, combine, dispatch, gate, route
from moegraph.sampling import filter_logits, remember, sample

__all__ = [
    "Alignment",
    "CaptureError",
    "Finding",
    "Gating",
    "History",
    "Pool",
    "Report",
    "Samples",
    "ScoredSamples",
    "Status",
    "Step",
    "align",
    "check",
    "combine",
    "dispatch",
    "eager",
    "enable",
    "filter_logits",
    "gate",
    "graphed",
    "live_count",
    "live_rows",
    "remember",
    "route",
    "sample",
    "whole",
]
