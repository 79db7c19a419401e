"""Loads the native module, or says in one sentence why it cannot be loaded."""

import importlib

import torch  # also loads the libtorch that the native module links

_OLDEST_TORCH = (2, 10)

if tuple(int(part) for part in torch.__version__.split(".")[:2]) < _OLDEST_TORCH:
    raise ImportError(
        f"moegraph needs torch 2.10 or later, and this is {torch.__version__}: "
        "pip install --upgrade torch"
    )

try:
    importlib.import_module("moegraph._native")
except ImportError as error:
    raise ImportError(
        f"moegraph's compiled module cannot be loaded ({error}): run `make` in a checkout, or "
        "install moegraph again with this Python on this machine"
    ) from error
