"""SGLang's sampler, with `moegraph.sample` for its temperature, filters and draw."""

from typing import Any

from sglang.srt.layers import sampler as sglang_sampler
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from torch import Tensor

from moegraph import ops
from moegraph.engines.monitor import Monitor
from moegraph.engines.sglang import logprobs, masks
from moegraph.engines.sglang.settings import filters


class Sampler(sglang_sampler.Sampler):  # type: ignore[misc]
    """The model runner has applied penalties, biases and grammars. The logits are only read."""

    def __init__(self) -> None:
        super().__init__()
        self.monitor: Monitor | None = None

    def forward(
        self,
        logits_output: Any,
        sampling_info: SamplingBatchInfo,
        return_logprob: bool,
        top_logprobs_nums: list[int],
        token_ids_logprobs: list[list[int]],
        positions: Tensor,
        *,
        logprob_logits: Tensor | None = None,
    ) -> Tensor:
        logits, facts = logits_output.next_token_logits, sampling_info.facts
        scoring = {}
        if return_logprob and logprob_logits is None:
            scoring = logprobs.keywords(facts, top_logprobs_nums, token_ids_logprobs)
        wants_masks = sampling_info.sampling_mask_batch_indices is not None
        kept = wants_masks and not facts.all_greedy
        drawn = draw(logits, sampling_info, positions, kept=kept, **scoring)
        tokens: Tensor = drawn.tokens
        self.count(drawn.status)
        self._sync_token_ids_across_tp(tokens, sampling_info)

        if scoring:
            logprobs.write(logits_output, drawn, top_logprobs_nums)
        elif return_logprob:
            reported = logits if logprob_logits is None else logprob_logits
            if not logprobs.are_raw(facts):
                reported = reported / sampling_info.temperatures
            self.output_logprob_processor.compute_logprobs(
                reported.log_softmax(-1), top_logprobs_nums, token_ids_logprobs, tokens
            ).write_output_to(logits_output)
        if wants_masks:
            logits_output.sampling_mask_output = self._masks(logits, sampling_info, drawn)
        return tokens

    def count(self, status: Tensor) -> None:
        if self.monitor is not None:
            self.monitor.count_samples(status)
            self.monitor.poll()

    def _masks(self, logits: Tensor, batch: SamplingBatchInfo, drawn: Any) -> Any:
        """What each request that asks for it could have drawn."""
        with_logprobs = batch.sampling_support_logprobs_capture_indices
        if batch.facts.all_greedy:
            rows = batch.sampling_mask_batch_indices
            return self._build_greedy_sampling_mask_output(rows, drawn.tokens, with_logprobs)
        capture = masks.capture(logits, batch, drawn.kept)
        return self._build_sampling_mask_output(drawn.tokens, capture, with_logprobs)


def draw(logits: Tensor, batch: SamplingBatchInfo, positions: Tensor, **asked: Any) -> Any:
    """Samples a `SamplingBatchInfo`.

    Without seeds the noise comes from torch's generator, which SGLang seeds alike on all ranks.
    """
    if batch.facts.all_greedy:
        return ops.sample(logits, seeds=0, positions=0, temperature=0.0, **asked)
    seeds = batch.sampling_seeds
    noise = {} if seeds is None else {"seeds": seeds, "positions": positions}
    return ops.sample(logits, **noise, **filters(batch), **asked)
