"""The memory that graphs share."""

import threading

import torch

from moegraph import _native
from moegraph.capture.backends.base import Backend
from moegraph.capture.backends.cpu import CpuBackend
from moegraph.capture.backends.cuda import CudaBackend

_BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "cuda": CudaBackend}


class Pool:
    """Memory for the intermediates of graphs. Steps given the same pool reuse each other's.

    They therefore take turns: none may be called from another's break, and a borrowed result lasts
    only until the next call of any of them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._backends: dict[torch.device, tuple[Backend, _native.Backend]] = {}

    def _backend(self, device: torch.device) -> tuple[Backend, _native.Backend]:
        if device.type not in _BACKENDS:
            raise ValueError(f"moegraph.graphed: got a tensor on {device}; expected cpu or cuda")
        with self._lock:
            if device not in self._backends:
                backend = _BACKENDS[device.type](device)
                self._backends[device] = backend, _native.Backend(device, backend)
            return self._backends[device]
