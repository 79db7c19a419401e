"""What SGLang's model runner hands to a sampler."""

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.sampling import sampling_batch_info
from sglang.srt.sampling.sampling_params import SamplingParams

GREEDY = [{"temperature": 0}] * 3
MIXED = [
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    {"temperature": 1.3, "top_k": 5, "top_p": 0.5},
    {"temperature": 0.6, "top_p": 0.4},
    {"min_p": 0.1},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.8, "min_p": 0.2},
]


def batch_for(requests, seeds=None, masks=None, **fields):
    """Each request is the keywords of `SamplingParams`. `masks` are the rows that ask for one."""
    requests = [SamplingParams(**request) for request in requests]
    top_ks = [request.top_k for request in requests]
    need_top_p = any(request.top_p != 1 for request in requests)
    need_min_p = any(request.min_p > 0 for request in requests)
    fields["sampling_seeds"] = seeds
    fields["facts"] = sampling_batch_info.SamplingFacts.from_top_ks(
        min(top_ks), max(top_ks), need_top_p=need_top_p, need_min_p=need_min_p
    )
    if masks is not None:
        fields["sampling_mask_batch_indices"] = torch.tensor(masks)
        fields["sampling_support_logprobs_capture_indices"] = torch.arange(len(masks))
    return sampling_batch_info.SamplingBatchInfo(
        temperatures=torch.tensor([[float(request.temperature)] for request in requests]),
        top_ks=torch.tensor(top_ks, dtype=torch.int32),
        top_ps=torch.tensor([float(request.top_p) for request in requests]),
        min_ps=torch.tensor([float(request.min_p) for request in requests]),
        vocab_size=0,
        device="cpu",
        **fields,
    )


def run(sampler, logits, batch, positions=None, logprobs=False, **options):
    """Returns the tokens, and the output that logprobs and masks are written to."""
    rows = len(logits)
    output = LogitsProcessorOutput(next_token_logits=logits.clone())
    positions = torch.zeros(rows, dtype=torch.int64) if positions is None else positions
    tokens = sampler(output, batch, logprobs, [3] * rows, [[0, 7]] * rows, positions, **options)
    return tokens.long(), output
