"""MoE routing and sampling kernels, and piecewise graph capture around them."""

import torch  # noqa: F401  (loads the libtorch that the native module links)

from moegraph import _native  # noqa: F401

__all__: list[str] = []
