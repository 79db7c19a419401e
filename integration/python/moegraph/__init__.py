"""MoE routing and sampling kernels, and piecewise graph capture around them."""

from moegraph import _requirements  # noqa: F401  (first: all else needs the native module)
from moegraph.capture import CaptureError, Pool, Step, eager, graphed, live_count, live_rows, whole
from moegraph.checking import Finding, Report, check
from moegraph.engines import enable, force_routing
from moegraph.engines.pretrained import from_pretrained
from moegraph.ops import (
    align,
    combine,
    dispatch,
    experts,
    filter_logits,
    gate,
    remember,
    route,
    sample,
    tally,
)
from moegraph.results import (
    Alignment,
    Gating,
    History,
    Mixture,
    Projection,
    Routing,
    Samples,
    ScoredSamples,
    Status,
    Tally,
)

__all__ = [
    "Alignment",
    "CaptureError",
    "Finding",
    "Gating",
    "History",
    "Mixture",
    "Pool",
    "Projection",
    "Report",
    "Routing",
    "Samples",
    "ScoredSamples",
    "Status",
    "Step",
    "Tally",
    "align",
    "check",
    "combine",
    "dispatch",
    "eager",
    "enable",
    "experts",
    "filter_logits",
    "force_routing",
    "from_pretrained",
    "gate",
    "graphed",
    "live_count",
    "live_rows",
    "remember",
    "route",
    "sample",
    "tally",
    "whole",
]
