"""vLLM's `Sampler` with and without the adapter. Its own filters run in their torch form."""

import logging

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.v1.watermarking.gpu_sampler import GPUWatermarkSampler
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

import moegraph
from moegraph.engines.monitor import Monitor
from moegraph.engines.vllm.sampler import Draw

CPU, SLOTS, PROMPT = torch.device("cpu"), 16, [3, 1, 4]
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


class Batch:
    """Requests in a sampler's slots, which are not in the order of the rows."""

    def __init__(self, config, settings, vocabulary, switched_on=True, **options):
        requests = RequestState(SLOTS, 8, 64, 0, vocabulary, CPU)
        self.sampler = Sampler(config, SLOTS, vocabulary, CPU, requests, **options)
        if switched_on:
            self.sampler.sample = Draw(self.sampler)
        for row, setting in enumerate(settings):
            requests.add_request(str(row), len(PROMPT), PROMPT, 0, 8)
            parameters = SamplingParams(**{"seed": row} | setting)
            self.sampler.add_request(requests.req_id_to_index[str(row)], parameters)
        requests.apply_staged_writes()
        self.sampler.apply_staged_writes()

        rows = len(settings)
        self.rows = InputBatch.make_dummy(rows, rows, InputBuffers(SLOTS, SLOTS, CPU))
        self.rows.idx_mapping_np[:] = list(requests.req_id_to_index.values())
        self.rows.idx_mapping.copy_(torch.from_numpy(self.rows.idx_mapping_np))
        self.rows.seq_lens.fill_(len(PROMPT))

    def __call__(self, logits, position=2):
        self.rows.positions.fill_(position)
        return self.sampler(logits, self.rows)

    def sample(self, logits, positions, slots=None):
        """The hook alone. With `slots`, a request may have several rows."""
        rows, zeros = self.rows, torch.zeros(len(logits), dtype=torch.int32)
        return self.sampler.sample(
            *(logits, rows.idx_mapping if slots is None else slots, rows.idx_mapping),
            *(rows.idx_mapping_np, positions, zeros, zeros, np.ones(rows.num_reqs)),
            return_logprobs=True,
        )


@pytest.mark.parametrize(
    ("vocabulary", "settings"),
    [(32_000, FILTERS + EDITS), (4_000, FILTERS), (151_936, FILTERS[2:3]), (151_936, FILTERS[:1])],
)
def test_each_request_draws_from_vllms_own_distribution(config, vocabulary, settings):
    logits, positions = 4 * torch.randn(len(settings), vocabulary), torch.full((len(settings),), 2)
    original = logits.clone()
    on, off = (
        Batch(config, settings, vocabulary, flag, logprobs_mode="processed_logits")
        for flag in (True, False)
    )
    tokens, processed = on.sample(logits, positions)
    assert torch.equal(logits, original)
    stock_tokens, expected = off.sample(logits, positions)
    torch.testing.assert_close(processed, expected)
    assert expected.gather(1, tokens[:, None]).isfinite().all()
    greedy = [setting.get("temperature") == 0 for setting in settings]
    assert torch.equal(tokens[greedy], stock_tokens[greedy])


def test_tokens_come_as_often_as_vllms_probabilities_say(config):
    settings, draws = FILTERS[1:], 20_000
    logits = torch.randn(len(settings), 64)
    stock = Batch(config, settings, 64, False, logprobs_mode="processed_logits")
    expected = stock.sample(logits.clone(), torch.zeros(len(settings), dtype=torch.int64))[1]
    batch = Batch(config, settings, 64)
    tokens, _ = batch.sample(
        logits.repeat(draws, 1),
        torch.arange(draws).repeat_interleave(len(settings)),
        batch.rows.idx_mapping.repeat(draws),
    )
    counts = torch.nn.functional.one_hot(tokens.view(draws, -1), 64).sum(0)
    means = draws * expected.softmax(1)
    assert ((counts - means).abs() <= 5 * means.sqrt()).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_seeded_request_gets_the_same_tokens_in_any_batch(config, dtype):
    seeded = {"temperature": 1.5, "top_k": 50, "top_p": 0.9, "seed": -7}
    logits = torch.randn(len(FILTERS + EDITS) + 1, 1000).to(dtype)
    alone, among = Batch(config, [seeded], 1000), Batch(config, [*FILTERS, *EDITS, seeded], 1000)
    tokens = [alone(logits[-1:], step).sampled_token_ids.item() for step in range(4)]
    assert tokens == [among(logits, step).sampled_token_ids[-1].item() for step in range(4)]
    assert len(set(tokens)) > 1


@pytest.mark.parametrize(
    "mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
)
def test_logprobs_are_vllms(config, mode):
    settings = [setting | {"logprobs": 2} for setting in (*FILTERS[:3], *EDITS[:3])]
    logits = torch.randn(len(settings), 1000).bfloat16()
    logits[:, :3] = torch.tensor([9.0, 8.5, 8.0])
    on, off = (
        Batch(config, settings, 1000, flag, logprobs_mode=mode)(logits.clone()).logprobs_tensors
        for flag in (True, False)
    )
    # Column 0 is the sampled token's.
    assert torch.equal(on.logprob_token_ids[:, 1:], off.logprob_token_ids[:, 1:])
    torch.testing.assert_close(on.logprobs[:, 1:], off.logprobs[:, 1:])


def test_sampling_masks_are_vllms(config):
    logits = torch.randn(len(FILTERS), 1000)
    on, off = (
        Batch(config, FILTERS, 1000, flag, return_sampling_mask=True)(logits.clone())
        for flag in (True, False)
    )
    assert torch.equal(on.sampling_mask_tensors.packed_mask, off.sampling_mask_tensors.packed_mask)


def test_filters_alone_cost_no_copy_also_in_a_slot_that_had_penalties(config):
    batch, logits = Batch(config, [EDITS[2], FILTERS[2]], 100), torch.randn(2, 100)
    assert batch.sample(logits, torch.zeros(2, dtype=torch.int64))[1] is not logits
    batch.sampler.add_request(batch.rows.idx_mapping_np[0], SamplingParams(top_p=0.5))
    batch.sampler.apply_staged_writes()
    assert batch.sample(logits, torch.zeros(2, dtype=torch.int64))[1] is logits


def test_rows_with_nothing_to_choose_are_counted_and_harm_no_other(config, caplog):
    batch, logits = Batch(config, FILTERS, 1000), torch.randn(len(FILTERS), 1000)
    expected = batch(logits).sampled_token_ids.flatten()
    monitor = batch.sampler.sample.monitor = Monitor(0, "cpu", logging.getLogger("engine"))
    logits[0], logits[2], logits[3, 5] = torch.nan, -torch.inf, torch.inf
    expected[0], expected[2], expected[3] = 0, 0, 5
    assert torch.equal(batch(logits).sampled_token_ids.flatten(), expected)
    assert (monitor.read()["empty_rows"], monitor.read()["nonfinite_rows"]) == (2, 1)
    assert "2 rows of logits had nothing to choose from" in caplog.text


def test_the_draw_passes_the_check(config):
    batch = Batch(config, FILTERS, 1000, logprobs_mode="processed_logits")
    rows = len(FILTERS)
    arguments = torch.randn(rows, 1000), torch.arange(rows), batch.rows.idx_mapping
    report = moegraph.check(batch.sample, *arguments, pad_values={"slots": 0})
    assert report.ok, str(report)


def test_a_sampler_with_a_draw_of_its_own_is_declined():
    with pytest.raises(ValueError, match="GPUWatermarkSampler draws in a way of its own"):
        Draw(GPUWatermarkSampler.__new__(GPUWatermarkSampler))
