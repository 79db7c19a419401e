"""Tries the graphs on a few requests before the server takes any."""

from typing import Any

from torch import Tensor

from moegraph.engines.monitor import Monitor
from moegraph.engines.transformers.serve.forward import Batch, GraphedForward, OwnForward

# Together they fill a bucket, and so do their decoding steps: rounding then hardly differs.
PROMPTS = ([1, 2, 3], [4])
NEW_TOKENS = 4
_TOLERANCE = 0.02


class StartupCheck(OwnForward):
    """Gives the model's own logits, and objects if the graphs fail or give others."""

    def __init__(self, model: Any, monitor: Monitor, graphed: GraphedForward) -> None:
        super().__init__(model, monitor)
        self.objection: str | None = None
        self._graphed = graphed

    def rows(self, batch: Batch, count: int) -> Tensor:
        expected = super().rows(batch, count)
        self.objection = self.objection or self._compare(batch, expected.float().nan_to_num())
        return expected

    def _compare(self, batch: Batch, expected: Tensor) -> str | None:
        try:
            actual = self._graphed.logits(self._graphed.rows(batch, len(expected)))
            difference = (actual.float().nan_to_num() - expected).norm()
        except Exception as error:  # Whatever a model's code makes of the break.
            return describe(error)
        if difference > _TOLERANCE * expected.norm():
            return "their logits differ from the model's own"
        return None


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
