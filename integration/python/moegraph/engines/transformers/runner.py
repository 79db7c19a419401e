"""A model's steps as graphed functions, for `generate` and for the server."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from moegraph import capture
from moegraph.engines.monitor import Monitor
from moegraph.engines.transformers.attention.base import AttentionBackend
from moegraph.engines.transformers.moe.recording import compact
from moegraph.engines.transformers.moe.routing_hooks import counted
from moegraph.engines.transformers.network import Network
from moegraph.engines.transformers.sampling import Sampler
from moegraph.results import Samples, Verified

DEFAULT_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
GRAPH_COUNTERS = ("captures", "replays", "eager_runs", "padded_rows")
_MAX_GRAPHS = 1024  # of decoding: one for each bucket, span, number of drafts and way to draw


class Runner:
    """Valid while the model stays as it was copied. Runs one step at a time.

    `body` takes a row for each token, and `head` one for each request that draws. Where those are
    the same rows, `decode` is both in one graph.
    """

    packs_tokens = True  # so that only a bucket adds padding

    def __init__(
        self,
        network: Network,
        monitor: Monitor,
        sampler: Sampler,
        buckets: Sequence[int],
        head_buckets: Sequence[int],
        pool: capture.Pool | None = None,
    ) -> None:
        self.network, self.monitor, self.sampler = network, monitor, sampler
        self.buckets, self.pool = buckets, pool or capture.Pool()
        # The steps tell their padded rows by `live`, and so are in charge of them.
        options: dict[str, Any] = {"pool": self.pool, "pad_values": {"live": False}}
        self.body = capture.graphed(self._run_body, buckets, borrow=True, **options)
        self.head = capture.graphed(self._run_head, head_buckets, **options)
        self.decode = capture.graphed(self._run_both, buckets, max_graphs=_MAX_GRAPHS, **options)

    def counters(self) -> Counter[str]:
        stats = [step.stats() for step in (self.body, self.head, self.decode)]
        return Counter({name: sum(each[name] for each in stats) for name in GRAPH_COUNTERS})

    def free_graphs(self) -> None:
        for step in (self.body, self.head, self.decode):
            step.reset()

    def _run_body(
        self,
        tokens: Tensor,
        position_ids: Tensor,
        live: Tensor,
        kv: AttentionBackend,
        records: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """Gives the hidden states, and if it `records`, the experts that each token was given.

        `live` is false for the tokens that are padding, or of a request that has finished.
        """
        # A lone request has no padding, and its call ends when it does.
        graphed, is_packed = len(live) in self.buckets, self.packs_tokens or len(live) == 1
        with counted(self.monitor, live, graphed, is_packed=is_packed) as choices:
            hidden = self.network.hidden(tokens, position_ids, kv)
        return hidden, compact(choices) if records else None

    def _run_head(
        self, hidden: Tensor, processes: bool, **settings: Tensor
    ) -> Samples | Verified | Tensor:
        """Without `settings` for the sampler, nothing is drawn, and the result is the logits."""
        logits = self.network.logits(hidden)
        return self.sampler(logits, processes, **settings) if settings else logits

    def _run_both(
        self,
        tokens: Tensor,
        position_ids: Tensor,
        live: Tensor,
        kv: AttentionBackend,
        records: bool,
        processes: bool,
        **settings: Tensor,
    ) -> tuple[Tensor | Verified, Tensor | None]:
        """Gives the tokens or the logits, and the experts."""
        hidden, ids = self._run_body(tokens, position_ids, live, kv, records)
        result = self._run_head(hidden, processes, **settings)
        # A lone row is always live.
        return self.counted_tokens(result, live if len(live) > 1 else None), ids

    def counted_tokens(
        self, result: Samples | Verified | Tensor, live: Tensor | None
    ) -> Tensor | Verified:
        """Counts the head's draws and gives their tokens.

        Logits pass, and so do the draws after drafts, of which only some will be used.
        """
        if not isinstance(result, Samples):
            return result
        self.monitor.count_samples(result.status, live)
        return result.tokens
