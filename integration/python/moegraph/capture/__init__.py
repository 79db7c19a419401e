"""Piecewise graph capture of torch functions, over the C++ manager."""

from moegraph._native import CaptureError
from moegraph.capture.breaks import eager
from moegraph.capture.pool import Pool
from moegraph.capture.pytree import whole
from moegraph.capture.scope import live_count, live_rows
from moegraph.capture.step import Step, graphed

__all__ = ["CaptureError", "Pool", "Step", "eager", "graphed", "live_count", "live_rows", "whole"]
