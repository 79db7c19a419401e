"""vLLM's `Sampler` with and without the adapter. Its own filters run in their torch form."""

import logging
from dataclasses import replace

import pytest
import torch
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.watermarking.gpu_sampler import GPUWatermarkSampler

import moegraph
from batches import BIASES, EDITS, FILTERS, FIRST, Batch, masks, new_tokens
from launches import launches
from moegraph.engines.monitor import Monitor
from moegraph.engines.vllm import draw
from moegraph.engines.vllm.sampler import Sampler

MODES = ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]


def processed(config, settings, logits, switched_on, position=FIRST):
    """The tokens, and all the logits that they were drawn from."""
    settings = [setting | {"logprobs": -1} for setting in settings]
    batch = Batch(config, settings, logits.shape[1], switched_on, logprobs_mode="processed_logits")
    output = batch(logits, position)
    ids, scores = (field[:, 1:] for field in output.logprobs_tensors[:2])
    return output.sampled_token_ids, torch.empty_like(scores).scatter_(1, ids, scores)


def launched_by(batch, logits):
    step = batch.step()
    with launches() as launched:
        batch.sampler(logits, step)
    return launched


@pytest.mark.parametrize(
    ("vocabulary", "settings"),
    [(32_000, FILTERS + EDITS), (4_000, FILTERS), (151_936, FILTERS[2:3]), (151_936, FILTERS[:1])],
)
def test_each_request_draws_from_vllms_own_distribution(config, vocabulary, settings):
    logits = 4 * torch.randn(len(settings), vocabulary)
    original = logits.clone()
    tokens, actual = processed(config, settings, logits, True)
    assert torch.equal(logits, original)
    stock_tokens, expected = processed(config, settings, logits, False)
    torch.testing.assert_close(actual, expected)
    assert expected.gather(1, tokens).isfinite().all()
    greedy = [setting.get("temperature") == 0 for setting in settings]
    assert torch.equal(tokens[greedy], stock_tokens[greedy])


def test_tokens_come_as_often_as_vllms_probabilities_say(config):
    settings, draws = FILTERS[1:], 20_000
    logits = torch.randn(len(settings), 64)
    _, expected = processed(config, settings, logits.clone(), False)
    batch = Batch(config, settings, 64)
    rows = batch.sampler.rows_of(batch.step())
    rows = replace(
        rows,
        expanded_idx_mapping=rows.idx_mapping.repeat(draws),
        expanded_local_pos=rows.expanded_local_pos.repeat(draws),
        pos=torch.arange(draws).repeat_interleave(len(settings)),
    )
    tokens = batch.sampler.draw(logits.repeat(draws, 1), rows, None, verifies=False).tokens
    counts = torch.nn.functional.one_hot(tokens.view(draws, -1), 64).sum(0)
    means = draws * expected.softmax(1)
    assert ((counts - means).abs() <= 5 * means.sqrt()).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_seeded_request_gets_the_same_tokens_in_any_batch(config, dtype):
    seeded = {"temperature": 1.5, "top_k": 50, "top_p": 0.9, "seed": -7}
    logits = torch.randn(len(FILTERS + EDITS) + 1, 1000).to(dtype)
    alone, among = Batch(config, [seeded], 1000), Batch(config, [*FILTERS, *EDITS, seeded], 1000)
    steps = range(FIRST, FIRST + 4)
    tokens = [alone(logits[-1:], step).sampled_token_ids.item() for step in steps]
    assert tokens == [among(logits, step).sampled_token_ids[-1].item() for step in steps]
    assert len(set(tokens)) > 1


@pytest.mark.parametrize("mode", MODES)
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


@pytest.mark.parametrize("top", [0, 5, 32, 33])
@pytest.mark.parametrize(
    ("mode", "settings", "in_draw"),
    [
        pytest.param("raw_logprobs", FILTERS + BIASES, True, id="raw"),
        pytest.param("raw_logprobs", EDITS, False, id="raw, edited"),
        pytest.param("processed_logprobs", FILTERS[1:] + EDITS[1:], True, id="processed"),
        pytest.param("processed_logprobs", BIASES[1:], True, id="processed, biased"),
        pytest.param("processed_logprobs", FILTERS, False, id="processed, greedy"),
    ],
)
def test_logprobs_come_from_the_draw_where_it_can_give_vllms(config, mode, settings, in_draw, top):
    logits = 2 * torch.randn(len(settings), 9000)
    scores = logits if mode == "raw_logprobs" else processed(config, settings, logits, False)[1]
    expected = scores.log_softmax(1)
    batch = Batch(config, [x | {"logprobs": top} for x in settings], 9000, logprobs_mode=mode)
    output = batch(logits)
    ids, logprobs, ranks, *_ = output.logprobs_tensors

    assert torch.equal(ids[:, :1], output.sampled_token_ids)
    torch.testing.assert_close(logprobs, expected.gather(1, ids))
    torch.testing.assert_close(logprobs[:, 1:], expected.topk(top).values)
    assert all(len(set(row)) == top for row in ids[:, 1:].tolist())
    assert torch.equal(ranks, (scores >= scores.gather(1, ids[:, :1])).sum(1))
    passes_again = "_topk_log_softmax_kernel" in launched_by(batch, logits)
    assert passes_again == (not in_draw or top > 32)


def test_an_empty_place_among_the_logprobs_takes_no_listed_tokens_id(config):
    batch = Batch(config, [{"top_k": 3, "logprobs": 6}], 100, logprobs_mode="processed_logprobs")
    logits = torch.zeros(1, 100)
    logits[0, [2, 0, 50]] = torch.tensor([3.0, 2.0, 1.0])
    ids, logprobs, *_ = batch(logits).logprobs_tensors
    assert ids[0, 1:].tolist() == [2, 0, 50, 1, 3, 4]
    assert logprobs[0, 1:].isfinite().tolist() == [True] * 3 + [False] * 3


def test_logprobs_of_named_tokens_and_under_batch_invariance_are_vllms(config, monkeypatch):
    logits = torch.randn(1, 100)
    ids, logprobs, *_ = Batch(config, [{"logprob_token_ids": [8, 5]}], 100)(logits).logprobs_tensors
    assert ids[0, 1:].tolist() == [8, 5]
    torch.testing.assert_close(logprobs, logits.log_softmax(1).gather(1, ids))

    monkeypatch.setattr(draw.envs, "VLLM_BATCH_INVARIANT", True, raising=False)
    assert "_topk_log_softmax_kernel" in launched_by(Batch(config, [{"logprobs": 1}], 100), logits)


def test_a_replayed_trace_gives_its_token_and_that_tokens_logprob(config):
    setting, logits = {"trace_decode_token_ids": [17, 4], "logprobs": 1}, torch.randn(1, 100)
    output = Batch(config, [setting], 100, enable_trace_replay=True)(logits)
    assert new_tokens(output) == [[17]]
    torch.testing.assert_close(output.logprobs_tensors.logprobs[0, 0], logits[0].log_softmax(0)[17])


@pytest.mark.parametrize("vocabulary", [1000, 1024])
@pytest.mark.parametrize("settings", [FILTERS[1:], BIASES[1:], EDITS[1:]])
def test_sampling_masks_are_vllms_and_cost_no_launch(config, settings, vocabulary):
    """vLLM refuses a greedy request when it is to return masks."""
    logits = torch.randn(len(settings), vocabulary)
    on, off = (
        Batch(config, settings, vocabulary, flag, return_sampling_mask=True)
        for flag in (True, False)
    )
    assert masks(on(logits)) == masks(off(logits.clone()))
    assert launched_by(on, logits) == launched_by(Batch(config, settings, vocabulary), logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("position", [FIRST, FIRST + 1, FIRST + 2])
def test_biases_and_min_tokens_need_no_copy_to_give_vllms_edits(config, position, dtype):
    logits = torch.randn(len(BIASES) + 1, 100).to(dtype)
    batch = Batch(config, BIASES, 100, return_sampling_mask=True)
    # Its entries stay in the slot, behind those of the request that follows.
    batch.admit(3, {"logit_bias": {5: 90.0}, "min_tokens": 9, "stop_token_ids": [6]})
    batch.admit(3, BIASES[3])
    copying = Batch(config, [*BIASES, EDITS[2]], 100, return_sampling_mask=True)
    actual, expected = batch(logits[:-1], position), copying(logits, position)
    assert new_tokens(actual) == new_tokens(expected)[:-1]
    assert masks(actual) == masks(expected)[:-1]
    assert (new_tokens(actual)[2] == [1]) == (position == FIRST + 2)
    assert "_to_copy" in launched_by(copying, logits)
    assert "_to_copy" not in launched_by(batch, logits[:-1])


def test_a_grammar_that_allows_only_a_stop_token_overrules_min_tokens(config):
    grammar = StructuredOutputsParams(choice=["a"])
    setting = {"min_tokens": 5, "stop_token_ids": [7], "structured_outputs": grammar}
    logits = torch.full((1, 100), -torch.inf).index_fill(1, torch.tensor(7), 0)
    assert new_tokens(Batch(config, [setting], 100)(logits)) == [[7]]


def test_filters_alone_cost_no_copy_also_in_a_slot_that_had_penalties(config):
    batch, logits = Batch(config, [EDITS[2], FILTERS[2]], 100), torch.randn(2, 100)
    assert "_to_copy" in launched_by(batch, logits)
    batch.admit(0, {"top_p": 0.5})
    assert "_to_copy" not in launched_by(batch, logits)


def test_rows_with_nothing_to_choose_are_counted_and_harm_no_other(config, caplog):
    batch, logits = Batch(config, FILTERS, 1000), torch.randn(len(FILTERS), 1000)
    expected = batch(logits).sampled_token_ids.flatten()
    monitor = batch.sampler.monitor = Monitor(0, "cpu", logging.getLogger("engine"))
    logits[0], logits[2], logits[3, 5] = torch.nan, -torch.inf, torch.inf
    expected[0], expected[2], expected[3] = 0, 0, 5
    assert torch.equal(batch(logits).sampled_token_ids.flatten(), expected)
    assert (monitor.read()["empty_rows"], monitor.read()["nonfinite_rows"]) == (2, 1)
    assert "2 rows of logits had nothing to choose from" in caplog.text


def test_the_draw_passes_the_check(config, monkeypatch):
    def gather(slots, *settings, depths):  # `check` cannot see what Triton's interpreter does.
        return *(setting[slots] for setting in settings), None

    monkeypatch.setattr(draw, "gather", gather)
    batch = Batch(config, FILTERS, 1000, return_sampling_mask=True)
    rows = batch.sampler.rows_of(batch.step())

    def step(logits, positions, slots):
        context = replace(rows, pos=positions, expanded_idx_mapping=slots)
        drawn = batch.sampler.draw(logits, context, None, verifies=False)
        return drawn.tokens, drawn.kept

    arguments = torch.randn(len(FILTERS), 1000), torch.arange(len(FILTERS)), rows.idx_mapping
    report = moegraph.check(step, *arguments, pad_values={"slots": 0})
    assert report.ok, str(report)


def test_a_sampler_with_a_draw_of_its_own_is_declined():
    with pytest.raises(ValueError, match="GPUWatermarkSampler draws in a way of its own"):
        Sampler(GPUWatermarkSampler.__new__(GPUWatermarkSampler))
