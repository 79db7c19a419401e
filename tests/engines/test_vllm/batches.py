"""Requests in the slots of a real sampler, and steps over them with or without drafts."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.sample.sampler import Sampler as VllmSampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.states import RequestState

from moegraph.engines.vllm.sampler import Sampler
from moegraph.engines.vllm.verifier import Verifier

CPU, SLOTS, PROMPT, MAX_DRAFTS = torch.device("cpu"), 16, [3, 1, 4], 4
FIRST = len(PROMPT) - 1  # the position of the logits for the first new token
FILTERS = [
    {"temperature": 0},
    {},
    {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    {"temperature": 1.3, "top_p": 0.5},
    {"top_k": 1},
    {"temperature": 2.0, "min_p": 0.1},
    {"temperature": 1.5, "min_p": 0.2, "top_k": 40, "top_p": 0.6},
]
EDITS = [
    {"temperature": 0, "logit_bias": {7: 30.0}},
    {"allowed_token_ids": [2, 9, 11], "top_k": 2},
    {"temperature": 0.5, "repetition_penalty": 2.0, "presence_penalty": 1.0},
    {"min_tokens": 5, "stop_token_ids": [0, 1], "top_p": 0.8},
]
BIASES = [
    {"temperature": 0, "logit_bias": {7: 30.0}},
    {"logit_bias": {token: 5 - token / 3 for token in range(40)}, "top_k": 5},
    {"logit_bias": {1: 50.0, 9: 3.0}, "min_tokens": 2, "stop_token_ids": [0, 1], "top_p": 0.8},
    {"temperature": 1.2},
]


class Batch:
    """The slots are not in the order of the rows."""

    def __init__(self, config, settings, vocabulary, switched_on=True, **options):
        self.requests = RequestState(SLOTS, 16, 64, MAX_DRAFTS, vocabulary, CPU)
        self.sampler = VllmSampler(config, SLOTS, vocabulary, CPU, self.requests, **options)
        speculation = SimpleNamespace(
            num_speculative_tokens=MAX_DRAFTS,
            enable_adaptive_verification=False,
            rejection_sample_method="standard",
            fly_entropy_threshold=0.0,
            fly_entropy_top_k=1,
        )
        self.verifier = RejectionSampler(self.sampler, speculation, CPU)
        if switched_on:
            self.sampler = Sampler(self.sampler)
            if self.sampler.trace_replay_state is None:
                self.verifier = Verifier(self.verifier, self.sampler, "standard")
        for row in range(len(settings)):
            self.requests.add_request(str(row), len(PROMPT), PROMPT, 0, 8)
        self.requests.apply_staged_writes()
        self.slots = np.array(list(self.requests.req_id_to_index.values()))
        for row, setting in enumerate(settings):
            self.admit(row, setting)

    def admit(self, row, setting):
        self.sampler.add_request(self.slots[row], SamplingParams(**{"seed": row} | setting))
        self.sampler.apply_staged_writes()

    def step(self, drafts=None, position=FIRST):
        """Each request has a row at `position`, and one for each of its `drafts`."""
        drafts = drafts or [[]] * len(self.slots)
        counts = torch.tensor([1 + len(each) for each in drafts], dtype=torch.int32)
        starts = np.concatenate(([0], counts.numpy().cumsum())).astype(np.int32)
        depths = torch.cat([torch.arange(count, dtype=torch.int32) for count in counts])
        slots = torch.from_numpy(self.slots)
        return replace(
            InputBatch.make_dummy(len(slots), len(slots), InputBuffers(SLOTS, SLOTS, CPU)),
            idx_mapping=slots,
            idx_mapping_np=self.slots,
            expanded_idx_mapping=slots.repeat_interleave(counts),
            expanded_local_pos=depths,
            input_ids=torch.tensor([x for each in drafts for x in (PROMPT[-1], *each)]).int(),
            positions=position + depths.long(),
            logits_indices=torch.arange(len(depths)),
            seq_lens=position + counts,
            cu_num_logits=torch.from_numpy(starts),
            cu_num_logits_np=starts,
        )

    def __call__(self, logits, position=FIRST):
        return self.sampler(logits, self.step(position=position))

    def verify(self, logits, drafts, position=FIRST + 1):
        return self.verifier(logits, self.step(drafts, position))


def new_tokens(output):
    rows = zip(output.sampled_token_ids.tolist(), output.num_sampled.tolist(), strict=True)
    return [tokens[:count] for tokens, count in rows]


def masks(output):
    """As the scheduler reads them: for each request, the kept ids of each new token."""
    counts = output.num_sampled.numpy()
    lists = output.sampling_mask_tensors.to_cpu_nonblocking().tolists(counts)
    return [
        lists.slice_request(request, count).to_nested_list() if count else []
        for request, count in enumerate(counts)
    ]
