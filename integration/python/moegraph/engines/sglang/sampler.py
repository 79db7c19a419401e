"""SGLang's sampler, with `moegraph.sample` for its temperature, filters and draw."""

from typing import Any

from sglang.srt.layers import sampler as sglang_sampler
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from torch import Tensor

from moegraph import ops
from moegraph.engines.monitor import Monitor
from moegraph.results import Samples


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
        logits = logits_output.next_token_logits
        tokens, status = draw(logits, sampling_info, positions)
        if self.monitor is not None:
            self.monitor.count_samples(status)
            self.monitor.poll()
        self._sync_token_ids_across_tp(tokens, sampling_info)

        if return_logprob:
            reported = logits if logprob_logits is None else logprob_logits
            if not (
                sampling_info.facts.all_greedy or sglang_sampler.SGLANG_RETURN_ORIGINAL_LOGPROB
            ):
                reported = reported / sampling_info.temperatures
            self.output_logprob_processor.compute_logprobs(
                reported.log_softmax(-1), top_logprobs_nums, token_ids_logprobs, tokens
            ).write_output_to(logits_output)
        if sampling_info.sampling_mask_batch_indices is not None:
            logits_output.sampling_mask_output = self._masks(logits, sampling_info, tokens)
        return tokens

    def _masks(self, logits: Tensor, batch: SamplingBatchInfo, tokens: Tensor) -> Any:
        """What each request that asks for it could have drawn."""
        rows = batch.sampling_mask_batch_indices
        with_logprobs = batch.sampling_support_logprobs_capture_indices
        if batch.facts.all_greedy:
            return self._build_greedy_sampling_mask_output(rows, tokens, with_logprobs)
        kept = ops.filter_logits(logits[rows], **_settings(batch, rows))
        capture = sglang_sampler._SamplingMaskCapture(
            weights=(kept / batch.temperatures[rows]).softmax(-1),
            token_ids=None,
            selected_weight=None,
            batch_rows=rows,
        )
        return self._build_sampling_mask_output(tokens, capture, with_logprobs)


def draw(logits: Tensor, batch: SamplingBatchInfo, positions: Tensor) -> Samples:
    """Samples a `SamplingBatchInfo`.

    Without seeds the noise comes from torch's generator, which SGLang seeds alike on all ranks.
    """
    if batch.facts.all_greedy:
        return ops.sample(logits, seeds=0, positions=0, temperature=0.0)
    seeds = batch.sampling_seeds
    samples: Samples = ops.sample(
        logits, seeds=seeds, positions=None if seeds is None else positions, **_settings(batch)
    )
    return samples


def _settings(batch: SamplingBatchInfo, rows: Tensor | None = None) -> dict[str, Any]:
    settings = {
        "temperature": batch.temperatures.view(-1),
        "top_k": batch.top_ks,
        "top_p": batch.top_ps,
        "min_p": batch.min_ps,
    }
    if rows is not None:
        settings = {name: values[rows] for name, values in settings.items()}
    return settings | {"top_p_over": "all"}
