"""Stands in for vLLM's sampler, in steps without drafts."""

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers, get_num_sampled_and_rejected
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler as VllmSampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import gather_draft_sampled

from moegraph.engines.monitor import Monitor
from moegraph.engines.vllm.draw import Draw, Drawn
from moegraph.engines.vllm.masks import Masks


class Sampler(VllmSampler):  # type: ignore[misc]
    """Takes over the state of vLLM's, whose methods go on admitting requests to it.

    Raises ValueError, with the reason, for a sampler that draws in a way of its own.
    """

    def __init__(self, original: VllmSampler) -> None:
        if type(original) is not VllmSampler:
            raise ValueError(f"{type(original).__qualname__} draws in a way of its own")
        self.__dict__.update(vars(original))
        self.draw = Draw(self)
        self.monitor: Monitor | None = None

    def __call__(self, logits: Tensor, input_batch: InputBatch) -> SamplerOutput:
        wanted = self.get_logprobs_dims(input_batch.idx_mapping_np)
        drawn = self.draw(logits, self.rows_of(input_batch), wanted, verifies=False)
        return self.output(logits, input_batch, drawn, drawn.tokens[:, None])

    def warm_up(self, buffers: InputBuffers, dtype: torch.dtype) -> None:
        """Compiles the kernels that vLLM's warm-up misses, because its requests have penalties."""
        batch = InputBatch.make_dummy(1, 1, buffers)
        logits = batch.positions.new_zeros(1, self.sampling_states.vocab_size, dtype=dtype)
        for request in SamplingParams(logit_bias={0: 1.0}), SamplingParams(logprobs=1):
            self.add_request(0, request)
            self.apply_staged_writes()
            self(logits, batch)

    def rows_of(self, batch: InputBatch) -> LogitsContext:
        slots, depths = batch.expanded_idx_mapping, batch.expanded_local_pos
        input_ids, positions = gather_draft_sampled(
            *(batch.input_ids, batch.positions, batch.logits_indices),
            *(slots, depths, self.req_states.prefill_len.gpu),
        )
        return LogitsContext(
            expanded_idx_mapping=slots,
            idx_mapping=batch.idx_mapping,
            idx_mapping_np=batch.idx_mapping_np,
            expanded_local_pos=depths,
            input_ids=input_ids,
            pos=positions,
            seq_lens_upper_bound_np=batch.seq_lens_cpu_upper_bound.numpy(),
        )

    def output(
        self,
        logits: Tensor,
        batch: InputBatch,
        drawn: Drawn,
        tokens: Tensor,
        counts: Tensor | None = None,
    ) -> SamplerOutput:
        """`tokens` has a row for each request, of which `counts` are new: by default one."""
        if self.monitor is not None:
            self.monitor.count_samples(drawn.status)
            self.monitor.poll()
        num_sampled, num_rejected = get_num_sampled_and_rejected(
            batch.seq_lens.new_empty(batch.num_reqs) if counts is None else counts,
            *(batch.seq_lens, batch.cu_num_logits, batch.idx_mapping),
            self.req_states.prefill_len.gpu,
            single_token=counts is None,
        )
        masks = None if drawn.kept is None else Masks(drawn.kept, batch.cu_num_logits_np[:-1])
        return SamplerOutput(
            sampled_token_ids=tokens,
            logprobs_tensors=drawn.logprobs,
            num_nans=get_num_nans(logits) if self.compute_nans else None,
            num_sampled=num_sampled,
            num_rejected=num_rejected,
            sampling_mask_tensors=masks,
        )
