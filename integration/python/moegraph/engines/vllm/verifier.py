"""Stands in for vLLM's rejection sampler, in steps with drafts."""

from collections.abc import Iterator

import torch
from torch import Tensor
from vllm.triton_utils import tl, triton
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode import rejection_sampler

from moegraph.engines.vllm.draw import Drawn
from moegraph.engines.vllm.sampler import Sampler
from moegraph.results import Status


class Verifier(rejection_sampler.RejectionSampler):  # type: ignore[misc]
    """Accepts the drafts that `sampler` would have drawn, so it needs no drafter's logits.

    Raises ValueError, with the reason, where vLLM was asked to verify in another way.
    """

    def __init__(
        self, original: rejection_sampler.RejectionSampler, sampler: Sampler, method: str
    ) -> None:
        if type(original) is not rejection_sampler.RejectionSampler:
            raise ValueError("the model verifies them in a way of its own")
        if method != "standard":
            raise ValueError(f"rejection_sample_method is {method!r}")
        if sampler.trace_replay_state is not None:
            raise ValueError("trace replay overrides what is accepted")
        self.__dict__.update(vars(original))
        self.sampler = sampler

    def __call__(
        self, logits: Tensor, input_batch: InputBatch, draft_logits: object = None
    ) -> SamplerOutput:
        sampler, batch = self.sampler, input_batch
        wanted = sampler.get_logprobs_dims(batch.idx_mapping_np)
        chunks = _chunks(logits, sampler.rows_of(batch), batch)
        drawn = _joined([sampler.draw(*chunk, wanted, verifies=True) for chunk in chunks])

        width = self.num_speculative_steps + 1
        tokens = drawn.tokens.new_empty(batch.num_reqs, width)
        counts = batch.seq_lens.new_empty(batch.num_reqs)
        _collect[(batch.num_reqs,)](
            *(tokens, counts, drawn.tokens, drawn.status, drawn.accepted, batch.cu_num_logits),
            WIDTH=width,
            BLOCK=triton.next_power_of_2(width),
            PADDED=Status.PADDED.value,
        )
        if drawn.logprobs is not None:
            starts = (
                {"cu_num_generated_tokens_tensor": batch.cu_num_logits.clone()}
                if self.enable_adaptive_verification  # which only the device knows
                else {"cu_num_generated_tokens": batch.cu_num_logits_np.tolist()}
            )
            drawn = drawn._replace(logprobs=drawn.logprobs._replace(**starts))
        return sampler.output(logits, batch, drawn, tokens, counts)


def _chunks(
    logits: Tensor, rows: LogitsContext, batch: InputBatch
) -> Iterator[tuple[Tensor, LogitsContext]]:
    """As in vLLM, which leaves room for only so large a copy of the logits."""
    limit = rejection_sampler.get_max_chunk_logits(logits.shape[1])
    if len(logits) <= limit:
        yield logits, rows
        return
    for first, last in rejection_sampler._iter_request_chunks(batch.cu_num_logits_np, limit):
        requests, own = slice(first, last), slice(*batch.cu_num_logits_np[[first, last]])
        chunk = LogitsContext(
            expanded_idx_mapping=rows.expanded_idx_mapping[own],
            idx_mapping=rows.idx_mapping[requests],
            idx_mapping_np=rows.idx_mapping_np[requests],
            expanded_local_pos=rows.expanded_local_pos[own],
            input_ids=rows.input_ids[own],
            pos=rows.pos[own],
            seq_lens_upper_bound_np=rows.seq_lens_upper_bound_np[requests],
        )
        yield logits[own], chunk


def _joined(chunks: list[Drawn]) -> Drawn:
    if len(chunks) == 1:
        return chunks[0]
    tokens, status, accepted, kept, logprobs = zip(*chunks, strict=True)
    return Drawn(
        torch.cat(tokens),
        torch.cat(status),
        torch.cat(accepted),
        None if kept[0] is None else torch.cat(kept),
        None if logprobs[0] is None else LogprobsTensors.cat(logprobs),
    )


@triton.jit  # type: ignore[untyped-decorator]
def _collect(
    new_tokens: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    status: tl.tensor,
    accepted: tl.tensor,
    starts: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """vLLM's drafts are chains, so a request's accepted rows are its first."""
    request, depth = tl.program_id(0), tl.arange(0, BLOCK)
    row = tl.load(starts + request) + depth
    is_own = row < tl.load(starts + request + 1)
    is_new = tl.load(accepted + row, mask=is_own, other=0) != 0
    token = tl.load(tokens + row, mask=is_new, other=0)
    tl.store(new_tokens + request * WIDTH + depth, token, mask=depth < WIDTH)
    tl.store(counts + request, tl.sum(is_new.to(tl.int32)))
    # What follows a rejected draft reaches no request, so it is not counted as repaired.
    tl.store(status + row, PADDED, mask=is_own & ~is_new)
