"""`moegraph.sample` in the place of the temperature, filters and draw of vLLM's sampler."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.sampler import Sampler

from moegraph import ops
from moegraph.engines.monitor import Monitor


class Draw:
    """Stands in for `sampler.sample`. What the sampler does before and after it stays vLLM's.

    Raises ValueError, with the reason, for a sampler that draws in a way of its own.
    """

    def __init__(self, sampler: Sampler) -> None:
        for method in ("sample", "apply_sampling_params", "_sample_random"):
            if getattr(type(sampler), method, None) is not getattr(Sampler, method):
                raise ValueError(f"{type(sampler).__qualname__} draws in a way of its own")
        self.monitor: Monitor | None = None
        self._sampler = sampler
        # vLLM only records that a request needs a processor or a filter. The filters are ours,
        # and alone they must not cost a copy of the logits.
        stages = *sampler.logits_processors, sampler.thinking_budget_state
        self._edits = np.zeros((len(stages), sampler.sampling_states.max_num_reqs), dtype=bool)
        for stage, edits in zip(stages, self._edits, strict=True):
            stage.add_request = _recording(stage.add_request, edits)

    def __call__(
        self,
        logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: NDArray[np.integer],
        pos: Tensor,
        input_ids: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: NDArray[np.integer],
        return_logprobs: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Returns the tokens and, where vLLM goes on to read them, the logits drawn from."""
        sampler, states = self._sampler, self._sampler.sampling_states
        if self._edits[:, idx_mapping_np].any():
            context = LogitsContext(
                expanded_idx_mapping=expanded_idx_mapping,
                idx_mapping=idx_mapping,
                idx_mapping_np=idx_mapping_np,
                expanded_local_pos=expanded_local_pos,
                input_ids=input_ids,
                pos=pos,
                seq_lens_upper_bound_np=seq_lens_upper_bound_np,
            )
            logits = self._edited(logits, context)

        def per_row(setting: Any) -> Any:
            """A value that all requests share saves the launch of a gather."""
            values = setting.np[idx_mapping_np]
            shared = values.size > 0 and (values == values[0]).all()
            return values[0].item() if shared else setting.gpu[expanded_idx_mapping]

        temperature = per_row(states.temperature)
        filters = {name: per_row(getattr(states, name)) for name in ("top_k", "top_p", "min_p")}
        filters["top_p_over"] = "top_k_min_p"
        draws = states.temperature.np[idx_mapping_np].any()
        seeds = per_row(states.seeds) if draws else 0
        tokens, status = ops.sample(
            logits, seeds=seeds, positions=pos, temperature=temperature, **filters
        )
        if self.monitor is not None:
            self.monitor.count_samples(status)
            self.monitor.poll()

        reports_them = return_logprobs and sampler.logprobs_mode in PROCESSED_LOGPROBS_MODES
        if reports_them or sampler.return_sampling_mask:
            logits = _filtered_and_scaled(logits, temperature, filters)
        return tokens, logits

    def _edited(self, logits: Tensor, context: LogitsContext) -> Tensor:
        """A copy, since raw logprobs are taken from the logits afterwards."""
        logits = logits.to(torch.float32, copy=True)
        for processor in self._sampler.logits_processors:
            logits = processor.apply(logits, context)
        self._sampler.thinking_budget_state.apply(logits, context)
        return logits


def _recording(add_request: Callable[[int, Any], bool], edits: NDArray[np.bool_]) -> Any:
    def add_and_record(req_idx: int, sampling_params: Any) -> bool:
        edits[req_idx] = needed = add_request(req_idx, sampling_params)
        return needed

    return add_and_record


def _filtered_and_scaled(
    logits: Tensor, temperature: float | Tensor, filters: dict[str, Any]
) -> Tensor:
    # vLLM reports a greedy request's logits whole, as at a temperature of 1.
    temperature = temperature + (temperature == 0)
    kept = ops.filter_logits(logits, temperature=temperature, **filters).float()
    return kept.div_(temperature[:, None] if isinstance(temperature, Tensor) else temperature)
