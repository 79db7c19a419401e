"""A packed batch's way through the model: on the runner's graphs, or else on its own `forward`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moegraph.capture import CaptureError
from moegraph.engines.monitor import Monitor
from moegraph.engines.transformers.attention.paged import Batch, PagedAttention
from moegraph.engines.transformers.moe.routing_hooks import counted
from moegraph.engines.transformers.runner import Runner
from moegraph.engines.transformers.sampling import Sampler

_TOLERANCE = 0.02  # of the start-up check, relative to the norm of the logits


class Forward:
    def __init__(self, model: PreTrainedModel, monitor: Monitor, sampler: Sampler) -> None:
        self.runner: Runner | None = None
        self.why_no_graphs = ""
        self.is_checking = True  # at start-up: it serves the model's logits, and compares ours
        self.bug: Exception | None = None  # of that comparison: the loop would blame the model
        self._model, self._monitor, self._sampler = model, monitor, sampler
        self._paged = PagedAttention()

    def capture(self, runner: Runner, settings: dict[str, Tensor]) -> None:
        """Every bucket, for a sampler's `settings` of one row."""
        token = torch.zeros(1, dtype=torch.int32, device=self._model.device)
        hidden = self._model.get_parameter("lm_head.weight")[:1].detach()
        self.runner, shown = runner, sys.stderr.isatty()
        with self._trying_graphs():
            runner.body.capture(token, token, token.bool(), self._paged, False, progress=shown)
            runner.head.capture(hidden, False, progress=False, **settings)

    def leave_graphs(self, reason: str) -> None:
        self.runner, self.why_no_graphs = None, reason

    def __call__(self, batch: Batch, count: int) -> Callable[..., Any]:
        """Runs the decoder. Gives the sampler, bound to the `count` requests that draw."""
        # A packed batch has no padding. The rows that a bucket adds to this are false.
        live = torch.ones_like(batch["input_ids"][0], dtype=torch.bool)
        if self.runner and not self.is_checking:
            return partial(self.runner.head, self._hidden(self.runner, batch, live, count))
        with counted(self._monitor, live, graphed=False, is_packed=True):
            logits: Tensor = self._model(**batch).logits[0]
        logits = (logits if "logits_to_keep" in batch else logits[batch["logits_indices"]])[:count]
        if self.runner:
            with self._trying_graphs():
                ours = self.runner.network.logits(self._hidden(self.runner, batch, live, count))
                actual, expected = ours.float().nan_to_num(), logits.float().nan_to_num()
                if (actual - expected).norm() > _TOLERANCE * expected.norm():
                    self.leave_graphs("their logits differ from the model's own")
        return partial(self._sampler, logits)

    @contextmanager
    def _trying_graphs(self) -> Iterator[None]:
        try:
            yield
        except (CaptureError, torch.OutOfMemoryError) as error:
            self.leave_graphs(f"{type(error).__name__}: {error}".splitlines()[0])
        except Exception as error:
            self.bug = error
            raise

    def _hidden(self, runner: Runner, batch: Batch, live: Tensor, count: int) -> Tensor:
        tokens, positions = batch["input_ids"], batch["position_ids"]
        self._paged.batch, runner.network.dynamic.shape = batch, tokens.shape
        try:
            hidden, _ = runner.body(tokens[0], positions[0], live, self._paged, False)
        finally:
            self._paged.batch = None
        return hidden.index_select(0, batch["logits_indices"][:count])
