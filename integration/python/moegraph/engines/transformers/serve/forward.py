"""A packed batch's way through the model: on the runner's graphs, or else on its own `forward`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moegraph.capture import CaptureError
from moegraph.engines.monitor import Monitor
from moegraph.engines.status import Part
from moegraph.engines.transformers.attention.paged import Batch, PagedAttention
from moegraph.engines.transformers.models.parts import vocabulary_of
from moegraph.engines.transformers.moe.patch import Patch
from moegraph.engines.transformers.moe.routing_hooks import counted
from moegraph.engines.transformers.network import Network
from moegraph.engines.transformers.runner import DEFAULT_BUCKETS, Runner
from moegraph.engines.transformers.sampling import Sampler
from moegraph.engines.transformers.serve.sampler import BatchSampler, Draw, Drawn, draw_now
from moegraph.engines.transformers.serve.whole_steps import logits_of

# Logits for more requests than this are too large to keep for each bucket.
_MOST_GRAPHED_REQUESTS = 256
# Past this, padding costs a CPU more than replay saves.
_LARGEST_CPU_BUCKET = 128
_TOLERANCE = 0.02  # of the start-up check, relative to the norm of the logits


class Forward:
    def __init__(self, model: PreTrainedModel, monitor: Monitor) -> None:
        self.is_checking = True  # at start-up: it serves the model's logits, and compares ours
        self.bug: Exception | None = None  # of that comparison: the loop would blame the model
        self._model, self._monitor = model, monitor
        self._runner: Runner | None = None
        self._why_no_graphs = ""
        self._paged = PagedAttention()
        self._sampler = BatchSampler(vocabulary_of(model), model.device)

    def capture(self, patch: Patch, most_tokens: int) -> None:
        """Every bucket. The graphs patch a copy of the model."""
        is_cpu = self._model.device.type == "cpu"
        most = min(most_tokens, _LARGEST_CPU_BUCKET if is_cpu else DEFAULT_BUCKETS[-1])
        buckets = [*(size for size in DEFAULT_BUCKETS if size < most), most]
        head_buckets = [size for size in buckets if size <= _MOST_GRAPHED_REQUESTS]
        network = Network(self._model, patch, packed=True)
        self._runner = runner = Runner(network, self._monitor, Sampler(), buckets, head_buckets)
        token = torch.zeros(1, dtype=torch.int32, device=self._model.device)
        hidden = self._model.get_parameter("lm_head.weight")[:1].detach()
        shown = sys.stderr.isatty()
        with self._trying_graphs():
            runner.body.capture(token, token, token.bool(), self._paged, False, progress=shown)
            runner.head.capture(hidden, False, progress=False)

    def part(self) -> Part:
        if not (runner := self._runner):
            return Part(False, self._why_no_graphs)
        attention = self._model.config._attn_implementation
        reach = f"up to {runner.buckets[-1]} tokens, with a break for {attention}"
        return Part(True, "; ".join([reach, *runner.network.remarks(runner.buckets)]))

    def counters(self) -> dict[str, int]:
        return self._runner.counters() if self._runner else {}

    def leave_graphs(self, reason: str) -> None:
        self._runner, self._why_no_graphs = None, reason

    def __call__(self, batch: Batch, draws: Sequence[Draw], tokens: Tensor) -> Drawn | None:
        """Writes the drawn tokens to `tokens`."""
        logits = self._logits(batch, len(draws))
        return draw_now(self._sampler, logits, draws, tokens, self._monitor)

    def _logits(self, batch: Batch, count: int) -> Tensor:
        """The logits of the `count` requests that draw."""
        # A packed batch has no padding. The rows that a bucket adds to this are false.
        live = torch.ones_like(batch["input_ids"][0], dtype=torch.bool)
        if self._runner and not self.is_checking:
            hidden = self._hidden(self._runner, batch, live, count)
            return self._runner.head(hidden, False) if count else hidden  # type: ignore[return-value]
        with counted(self._monitor, live, graphed=False, is_packed=True):
            logits = logits_of(self._model, batch)[:count]
        if runner := self._runner:
            with self._trying_graphs():
                ours = runner.network.logits(self._hidden(runner, batch, live, count))
                actual, expected = ours.float().nan_to_num(), logits.float().nan_to_num()
                if (actual - expected).norm() > _TOLERANCE * expected.norm():
                    self.leave_graphs("their logits differ from the model's own")
        return logits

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
