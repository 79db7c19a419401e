"""Gives a drafter that samples the target's noise, without which few of its drafts would match."""

from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator import MultiModuleMTPSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from moegraph import ops
from moegraph.engines.vllm.rows import gather


class DraftDraw:
    """Stands in for `speculator.sample_draft`, inside vLLM's graphs.

    Raises ValueError, with the reason, unless the speculator draws each draft there, in turn.
    """

    def __init__(self, speculator: DraftModelSpeculator) -> None:
        kind = type(speculator)
        in_turn = issubclass(kind, AutoRegressiveSpeculator | MultiModuleMTPSpeculator)
        if not in_turn or kind.sample_draft is not DraftModelSpeculator.sample_draft:
            raise ValueError(f"{kind.__qualname__} samples them with noise of its own")
        self._speculator = speculator

    def __call__(
        self,
        hidden_states: Tensor,
        sample_src_positions: Tensor,
        idx_mapping: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        draft_step: Tensor,
        draft_logits: object,
        spec_step_idx: int = 0,
        num_steps: int = 1,
    ) -> Tensor:
        # These are over the target's ids, also from a drafter with a smaller vocabulary.
        logits = self._speculator.compute_draft_logits(hidden_states, spec_step_idx)
        seeds, temperature = gather(idx_mapping, seeds, temperature)
        tokens, _ = ops.sample(
            logits, seeds=seeds, positions=sample_src_positions, temperature=temperature
        )
        self._speculator._maybe_predict_acceptance(logits, idx_mapping, draft_step)
        return tokens
