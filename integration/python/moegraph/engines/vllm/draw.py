"""`moegraph.sample` and `moegraph.verify`, on the settings that vLLM's sampler keeps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm import envs
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.sampler import Sampler

from moegraph import ops
from moegraph._native import MAX_TOP_LOGPROBS
from moegraph.engines.vllm import bias, logprobs
from moegraph.engines.vllm.rows import gather


class Drawn(NamedTuple):
    """By row. What was not asked for is None."""

    tokens: Tensor
    status: Tensor
    accepted: Tensor | None
    kept: Tensor | None
    logprobs: LogprobsTensors | None


class Draw:
    """Whatever moegraph's keywords cannot express is left to vLLM, before or after the draw."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._biases = sampler.logits_processors[0]
        # vLLM only records that a request needs a processor or a filter. Biases and filters are
        # ours, and alone they must not cost a copy of the logits.
        stages = *sampler.logits_processors[1:], sampler.thinking_budget_state
        self._edits = np.zeros((len(stages), sampler.sampling_states.max_num_reqs), dtype=bool)
        for stage, edits in zip(stages, self._edits, strict=True):
            stage.add_request = _recording(stage.add_request, edits)

    def __call__(
        self, raw: Tensor, rows: LogitsContext, wanted: tuple[int, int] | None, verifies: bool
    ) -> Drawn:
        """`wanted` are the logprobs: how many of the best tokens, and of tokens that are named."""
        sampler, slots = self._sampler, rows.idx_mapping_np
        of = sampler.logprobs_mode.partition("_")[0] if wanted else None
        # A processed logprob's rank is counted in the logits, so they must hold the bias.
        logits, logit_bias = self._edited(raw, rows, may_defer_bias=of != "processed")

        states = sampler.sampling_states
        by_slot = states.seeds, states.temperature, states.top_k, states.top_p, states.min_p
        seeds, temperature, top_k, top_p, min_p, parents = gather(
            rows.expanded_idx_mapping,
            *(setting.gpu for setting in by_slot),
            depths=rows.expanded_local_pos,
        )
        filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "top_p_over": "top_k_min_p"}
        settings: dict[str, Any] = filters | {
            "seeds": seeds,
            "positions": rows.pos,
            "temperature": temperature,
            "logit_bias": logit_bias,
            "kept": sampler.return_sampling_mask,
        }
        if wanted and self._scores_in_draw(wanted, slots, logits is not raw):
            settings |= {"logprobs": of, "top_logprobs": wanted[0]}
        drawn: Any = (
            ops.verify(logits, rows.input_ids, parents, **settings)
            if verifies
            else ops.sample(logits, **settings)
        )
        if sampler.trace_replay_state is not None:
            sampler.trace_replay_state.apply_trace(drawn.tokens, rows.idx_mapping)

        scores = None
        if "logprobs" in settings:
            scores = logprobs.laid_out(drawn, logits, settings["top_logprobs"])
        elif wanted:
            scores = compute_topk_scores(
                raw if of == "raw" else _filtered_and_scaled(logits, temperature, filters),
                wanted[0],
                drawn.tokens,
                logprob_token_ids_state=sampler.logprob_token_ids_state,
                expanded_idx_mapping=rows.expanded_idx_mapping,
                max_per_req_token_ids=wanted[1],
                logits_mode=sampler.logprobs_mode.endswith("_logits"),
            )
        accepted, kept = getattr(drawn, "accepted", None), getattr(drawn, "kept", None)
        return Drawn(drawn.tokens, drawn.status, accepted, kept, scores)

    def _edited(
        self, logits: Tensor, rows: LogitsContext, may_defer_bias: bool
    ) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        """The logits to draw from, and the bias that the draw still has to add to them."""
        slots = rows.idx_mapping_np
        if not self._edits[:, slots].any():
            if not self._biases.use_logit_bias[slots].any():
                return logits, None
            if may_defer_bias and bias.only_adds(self._biases, slots):
                return logits, bias.logit_bias(self._biases, rows)
        logits = logits.to(torch.float32, copy=True)  # Raw logprobs still need the original.
        for processor in self._sampler.logits_processors:
            logits = processor.apply(logits, rows)
        self._sampler.thinking_budget_state.apply(logits, rows)
        return logits, None

    def _scores_in_draw(
        self, wanted: tuple[int, int], slots: NDArray[np.integer], is_edited: bool
    ) -> bool:
        sampler, (top, named) = self._sampler, wanted
        if named or top > MAX_TOP_LOGPROBS or sampler.trace_replay_state is not None:
            return False
        if envs.VLLM_BATCH_INVARIANT:  # The two ways round differently, and the batch picks one.
            return False
        if sampler.logprobs_mode == "processed_logprobs":
            return not sampler.sampling_states.any_greedy(slots)  # see `_filtered_and_scaled`
        return sampler.logprobs_mode == "raw_logprobs" and not is_edited


def _recording(add_request: Callable[[int, Any], bool], edits: NDArray[np.bool_]) -> Any:
    def add_and_record(req_idx: int, sampling_params: Any) -> bool:
        edits[req_idx] = needed = add_request(req_idx, sampling_params)
        return needed

    return add_and_record


def _filtered_and_scaled(logits: Tensor, temperature: Tensor, filters: dict[str, Any]) -> Tensor:
    # vLLM reports a greedy request's logits whole, as at a temperature of 1.
    temperature = temperature.masked_fill(temperature == 0, 1)
    kept = ops.filter_logits(logits, temperature=temperature, **filters).float()
    return kept.div_(temperature[:, None])
