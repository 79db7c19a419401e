"""Counts and logs the rows of logits that the sampler had to repair, without waiting for a GPU."""

import logging
import math
import time
from collections import deque

import torch
from torch import Tensor

from moegraph import Status


class Tally:
    """Takes each step's `status`, outside any graph. A GPU's rows count once they have arrived."""

    def __init__(self, logger: logging.Logger, seconds_between_warnings: float = 10.0) -> None:
        self.empty_rows = 0
        self.nonfinite_rows = 0
        self._logger = logger
        self._quiet_seconds = seconds_between_warnings
        self._warned_at = -math.inf
        self._warned_of = (0, 0)
        self._in_flight: deque[tuple[Tensor, torch.Event]] = deque()

    def add(self, status: Tensor) -> None:
        while self._in_flight and self._in_flight[0][1].query():
            self._count(self._in_flight.popleft()[0])
        if status.is_cpu:
            self._count(status)
        else:
            # torch makes such a copy into pinned memory, so the host does not wait for it.
            copy = status.to("cpu", non_blocking=True)
            stream = torch.accelerator.current_stream(status.device)
            self._in_flight.append((copy, stream.record_event()))
        self._warn()

    def _count(self, status: Tensor) -> None:
        rows = status.tolist()
        self.empty_rows += rows.count(Status.EMPTY.value)
        self.nonfinite_rows += rows.count(Status.NONFINITE.value)

    def _warn(self) -> None:
        counts = self.empty_rows, self.nonfinite_rows
        if counts != self._warned_of and time.monotonic() - self._warned_at >= self._quiet_seconds:
            self._warned_at, self._warned_of = time.monotonic(), counts
            self._logger.warning(
                "moegraph: so far, %d rows of logits had nothing to choose from and gave token 0; "
                "%d more held NaN or +Inf",
                *counts,
            )
