"""Steps with drafts, against plain steps over the same logits."""

import logging

import pytest
import torch
from vllm.v1.worker.gpu.spec_decode import rejection_sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from batches import BIASES, EDITS, FILTERS, FIRST, MAX_DRAFTS, Batch, masks, new_tokens
from moegraph.engines.monitor import Monitor
from moegraph.engines.vllm.verifier import Verifier

VOCABULARY = 200
# How many drafts each request has, and how many of them are right before one is wrong.
SHAPES = [(4, 4), (3, 1), (0, 0), (2, 0), (4, 3), (1, 1), (3, 2)]


def plain_steps(batch, logits):
    return [batch(logits[:, depth], FIRST + 1 + depth) for depth in range(logits.shape[1])]


def drafted(logits, steps, wrong=lambda token: (token + 1) % VOCABULARY):
    """The rows and drafts of `SHAPES`. The drafts after a wrong one are right again."""
    texts = torch.cat([step.sampled_token_ids for step in steps], 1).tolist()
    drafts = [
        [wrong(token) if depth == right else token for depth, token in enumerate(text[:count])]
        for text, (count, right) in zip(texts, SHAPES, strict=False)
    ]
    rows = torch.cat([own[: 1 + len(each)] for own, each in zip(logits, drafts, strict=True)])
    return rows, drafts, [text[: 1 + x[1]] for text, x in zip(texts, SHAPES, strict=False)]


@pytest.fixture(params=["whole", "in chunks", "adaptive"])
def layout(request, monkeypatch):
    if request.param == "in chunks":
        monkeypatch.setattr(rejection_sampler, "MAX_CHUNK_BYTES", 6 * VOCABULARY * 4)
    return request.param


@pytest.mark.parametrize(
    ("settings", "mode"),
    [
        pytest.param(FILTERS, "raw_logprobs", id="filters"),
        pytest.param(BIASES[::-1], "raw_logprobs", id="biases"),
        pytest.param([*FILTERS[1:], EDITS[1]], "processed_logprobs", id="processed"),
        pytest.param([*BIASES, EDITS[1]], "processed_logits", id="vLLM's logprobs"),
    ],
)
def test_tokens_logprobs_and_masks_are_those_of_plain_steps(config, settings, mode, layout):
    settings = [setting | {"logprobs": 3} for setting in settings]
    batch = Batch(config, settings, VOCABULARY, logprobs_mode=mode, return_sampling_mask=True)
    batch.verifier.enable_adaptive_verification = layout == "adaptive"
    logits = torch.randn(len(settings), 1 + MAX_DRAFTS, VOCABULARY)
    steps = plain_steps(batch, logits)
    rows, drafts, texts = drafted(logits, steps)

    output = batch.verify(rows, drafts)
    assert new_tokens(output) == texts
    assert output.num_rejected.tolist() == [n - right for n, right in SHAPES[: len(settings)]]
    assert (output.logprobs_tensors.cu_num_generated_tokens is None) == (layout == "adaptive")
    logprobs, plain_masks = output.logprobs_tensors.tolists(), [masks(step) for step in steps]
    for request, text in enumerate(texts):
        assert masks(output)[request] == [step[request][0] for step in plain_masks[: len(text)]]
        own = logprobs.slice_request(request, len(text))
        for field in range(3):
            expected = [step.logprobs_tensors[field][request].tolist() for step in steps]
            assert own[field].tolist() == expected[: len(text)]


@pytest.mark.parametrize("wrong", [-1, VOCABULARY, 2**31 - 1])
def test_a_draft_outside_the_vocabulary_is_rejected(config, wrong):
    batch = Batch(config, FILTERS, VOCABULARY)
    logits = torch.randn(len(FILTERS), 1 + MAX_DRAFTS, VOCABULARY)
    rows, drafts, texts = drafted(logits, plain_steps(batch, logits), lambda _: wrong)
    assert new_tokens(batch.verify(rows, drafts)) == texts


def test_greedy_requests_get_what_vllms_rejection_sampler_gives(config):
    settings = [{"temperature": 0, "presence_penalty": 2.0}, {"temperature": 0}, EDITS[0]]
    logits = torch.zeros(12, VOCABULARY)
    logits[:, :4] = torch.tensor([1.0, 0.8, 0.6, 0.4])
    drafts = [[0, 1, 2], [0, 1, 2], [7, 7, 0]]
    on, off = (
        Batch(config, settings, VOCABULARY, flag).verify(logits.clone(), drafts)
        for flag in (True, False)
    )
    # The first request is penalised for its drafts.
    assert new_tokens(on) == new_tokens(off) == [[0, 1, 2, 3], [0, 0], [7, 7, 7]]
    assert torch.equal(on.num_rejected, off.num_rejected)


def test_a_request_within_its_prompt_gets_no_token_and_shifts_no_mask(config):
    batch = Batch(config, [{"top_k": 1}] * 3, VOCABULARY, return_sampling_mask=True)
    step = batch.step([[0], [], [3]], FIRST + 1)
    step.seq_lens[1] = 1
    output = batch.verifier(torch.eye(5, VOCABULARY), step)
    assert new_tokens(output) == [[0, 1], [], [3, 4]]
    assert masks(output) == [[[0], [1]], [], [[3], [4]]]


def test_placeholders_that_follow_the_prompt_are_no_drafts(config):
    batch, logits = Batch(config, [{"top_k": 1}], VOCABULARY), torch.eye(2, VOCABULARY)
    assert new_tokens(batch.verify(logits, [[0]], FIRST)) == [[0]]
    assert new_tokens(batch.verify(logits, [[0]], FIRST + 1)) == [[0, 1]]


def test_a_nan_row_ends_its_request_and_counts_only_if_it_is_reached(config):
    batch = Batch(config, [{"top_k": 1}] * 3, VOCABULARY)
    monitor = batch.sampler.monitor = Monitor(0, "cpu", logging.getLogger("engine"))
    logits = torch.eye(9, VOCABULARY)
    logits[[1, 5]] = torch.nan
    output = batch.verify(logits, [[0, 0], [3, 99], [6, 7]])
    assert new_tokens(output) == [[0, 0], [3, 4], [6, 7, 8]]
    assert monitor.read()["empty_rows"] == 1


def test_other_ways_to_verify_are_declined(config):
    class Own(RejectionSampler):
        pass

    stock, sampler = Batch(config, [{}], 10, False).verifier, Batch(config, [{}], 10).sampler
    with pytest.raises(ValueError, match="the model verifies them in a way of its own"):
        Verifier(Own.__new__(Own), sampler, "standard")
    for method in ("block", "fly", "synthetic"):
        with pytest.raises(ValueError, match=f"rejection_sample_method is '{method}'"):
            Verifier(stock, sampler, method)
    with pytest.raises(ValueError, match="trace replay"):
        Verifier(stock, Batch(config, [{}], 10, enable_trace_replay=True).sampler, "standard")
