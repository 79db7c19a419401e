"""The sampler that SGLang makes with the flag, against SGLang's torch sampler."""

import logging
import math
from dataclasses import replace

import msgspec
import pytest
import torch
from sglang.srt.layers import sampler as sglang_sampler
from sglang.srt.layers.logits_processor import LogitsProcessorOutput, SamplingMaskStatus
from sglang.srt.runtime_context import get_exec

import moegraph
from batches import GREEDY, MIXED, batch_for, run
from launches import launches
from moegraph.engines.monitor import Monitor
from moegraph.engines.sglang import sampler as adapter


@pytest.fixture
def ours():
    sampler = sglang_sampler.create_sampler()
    assert type(sampler) is adapter.Sampler
    return sampler


@pytest.fixture
def theirs():
    return sglang_sampler.Sampler()


def supports(output):
    """For each mask, from token to logprob."""
    masks = output.sampling_mask_output
    assert (masks.statuses == SamplingMaskStatus.OK).all()
    rows = zip(masks.token_ids, masks.support_logprobs, masks.lengths, strict=True)
    return [dict(zip(ids[:n].tolist(), logs[:n].tolist(), strict=True)) for ids, logs, n in rows]


@pytest.mark.parametrize("vocabulary", [163_840, 129_280, 151_936])
@pytest.mark.parametrize("requests", [GREEDY, MIXED])
def test_masks_hold_the_tokens_that_sglangs_filters_keep(ours, theirs, vocabulary, requests):
    logits = 4 * torch.randn(len(requests), vocabulary)
    rows = [row for row in range(len(requests)) if row != 2]
    batch = batch_for(requests, masks=rows)
    tokens, output = run(ours, logits, batch)
    expected = supports(run(theirs, logits, batch)[1])
    torch.testing.assert_close(supports(output), expected, rtol=0, atol=1e-4)
    selected = [support[int(tokens[row])] for row, support in zip(rows, expected, strict=True)]
    assert output.sampling_mask_output.selected_logprobs.tolist() == pytest.approx(
        selected, abs=1e-4
    )
    assert torch.equal(output.next_token_logits, logits)


@pytest.mark.parametrize("seeded", [False, True])
def test_draws_follow_sglangs_distribution(ours, theirs, seeded):
    draws, requests, logits = 4000, [*MIXED, {}], 2 * torch.randn(40)
    rows = list(range(len(requests)))
    _, output = run(theirs, logits.repeat(len(rows), 1), batch_for(requests, masks=rows))
    expected = supports(output)

    count = draws * len(requests)
    batch = batch_for(requests * draws, seeds=torch.full((count,), 7) if seeded else None)
    tokens, _ = run(ours, logits.repeat(count, 1), batch, torch.arange(count) * seeded)
    for drawn, support in zip(tokens.view(draws, -1).T, expected, strict=True):
        shares = torch.zeros(40)
        shares[list(support)] = torch.tensor(list(support.values())).exp()
        five_sigma = 5 * (draws * shares * (1 - shares)).clamp_min(0).sqrt() + 2 * (shares > 0)
        assert ((drawn.bincount(minlength=40) - draws * shares).abs() <= five_sigma).all()


def test_a_seeded_request_does_not_depend_on_its_batch(ours):
    logits, seeds, positions = torch.randn(6, 1000), torch.arange(6) - 3, torch.arange(6) + 9
    together, _ = run(ours, logits, batch_for(MIXED, seeds), positions)
    for row, request in enumerate(MIXED):
        at = slice(row, row + 1)
        alone, _ = run(ours, logits[at], batch_for([request], seeds[at]), positions[at])
        assert alone == together[row]


@pytest.mark.parametrize("requests", [GREEDY, MIXED])
@pytest.mark.parametrize("original", [False, True])
@pytest.mark.parametrize("watermarked", [False, True])
def test_logprobs_equal_sglangs(ours, theirs, monkeypatch, requests, original, watermarked):
    monkeypatch.setattr(sglang_sampler, "SGLANG_RETURN_ORIGINAL_LOGPROB", original)
    logits, unmarked = torch.randn(2, len(requests), 500)
    logits[:, 7] = -math.inf
    options = {"logprob_logits": unmarked} if watermarked else {}
    # Both must draw the same tokens, at their own temperatures.
    batch = batch_for([request | {"top_k": 1} for request in requests])
    if requests is MIXED:
        batch = replace(batch_for(requests), top_ks=batch.top_ks)
    tokens, actual = run(ours, logits, batch, logprobs=True, **options)
    expected_tokens, expected = run(theirs, logits, batch, logprobs=True, **options)
    assert torch.equal(tokens, expected_tokens)
    for field in ("logprobs", "top_logprobs_val", "top_logprobs_idx", "token_ids_logprobs_val"):
        name = f"next_token_{field}"
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name))


UNFILTERED = [{"temperature": 0.02}, {}, {"temperature": 2}]


@pytest.mark.parametrize(
    ("requests", "original", "top", "facts", "fused"),
    [
        (GREEDY, False, [3, 0, 32], {}, True),
        (UNFILTERED, False, [3, 0, 32], {}, True),
        (UNFILTERED, False, [0, 0, 0], {"grammar": True}, True),
        (MIXED[1:4], True, [3, 0, 32], {}, True),
        (MIXED[1:4], False, [3, 0, 32], {}, False),
        (UNFILTERED, False, [3, 0, 33], {}, False),
        (UNFILTERED, False, [3, 0, 32], {"grammar": True}, False),
    ],
)
def test_logprobs_come_from_the_draw_where_they_can(
    ours, monkeypatch, requests, original, top, facts, fused
):
    monkeypatch.setattr(sglang_sampler, "SGLANG_RETURN_ORIGINAL_LOGPROB", original)
    logits, batch = 2 * torch.randn(3, 500), batch_for(requests, torch.arange(3))
    batch.facts = msgspec.structs.replace(batch.facts, **facts)
    output, positions = LogitsProcessorOutput(next_token_logits=logits), torch.arange(3)
    with launches() as launched:
        tokens = ours(output, batch, True, top, [None] * 3, positions)
    assert (launched == ["sample", "clamp_"][: 1 + any(top)]) == fused
    assert torch.equal(tokens, run(ours, logits, batch, positions)[0])
    logprobs = (logits if original else logits / batch.temperatures).log_softmax(-1)
    expected = ours.output_logprob_processor.compute_logprobs(logprobs, top, [None] * 3, tokens)
    torch.testing.assert_close(
        (
            output.next_token_logprobs,
            output.next_token_top_logprobs_val,
            output.next_token_top_logprobs_idx,
        ),
        (expected.token_logprobs, expected.top_logprobs_val, expected.top_logprobs_idx),
        atol=1e-4,
        rtol=1e-5,
    )


def test_a_mask_that_does_not_fit_overflows(ours):
    limit = ours.sampling_mask_max_tokens
    requests = [{"top_k": limit}, {"top_k": limit + 1}, *[{}] * 6]
    batch = batch_for(requests, masks=list(range(8)))
    masks = run(ours, torch.randn(8, 20 * limit), batch)[1].sampling_mask_output
    assert masks.statuses.tolist() == [SamplingMaskStatus.OK] + [SamplingMaskStatus.OVERFLOW] * 7
    assert len(set(masks.token_ids[0].tolist())) == masks.lengths[0] == limit


def test_a_row_with_nothing_to_choose_is_logged_and_harms_no_other(ours, caplog):
    ours.monitor = Monitor(0, "cpu", logging.getLogger("sglang.moegraph"))
    logits, batch = torch.randn(6, 100), batch_for(MIXED, torch.arange(6), masks=[1, 3])
    expected, _ = run(ours, logits, batch)
    logits[1], logits[2], expected[1:3] = math.nan, -math.inf, 0
    tokens, output = run(ours, logits, batch, logprobs=True)
    assert torch.equal(tokens, expected)
    statuses = output.sampling_mask_output.statuses.tolist()
    assert statuses == [SamplingMaskStatus.INVALID, SamplingMaskStatus.OK]
    assert "2 rows of logits had nothing to choose from" in caplog.text


def test_which_backends_are_replaced():
    assert type(sglang_sampler.create_sampler("flashinfer")) is adapter.Sampler
    with get_exec().deterministic.override(enable_deterministic_inference=True):
        assert type(sglang_sampler.create_sampler()) is adapter.Sampler
    with get_exec().deterministic.override(rl_on_policy_target="fsdp"):
        assert type(sglang_sampler.create_sampler()) is sglang_sampler.Sampler


@pytest.mark.parametrize(("requests", "seeded"), [(GREEDY, False), (MIXED, False), (MIXED, True)])
def test_the_draw_replays(requests, seeded):
    batch, rows = batch_for(requests), len(requests)

    def step(logits, positions, seeds, **settings):
        settings["sampling_seeds"] = seeds if seeded else None
        return adapter.draw(logits, replace(batch, **settings), positions)

    names = "temperatures", "top_ks", "top_ps", "min_ps"
    settings = {name: getattr(batch, name) for name in names}
    examples = torch.randn(rows, 300), torch.arange(rows), torch.arange(rows) + 5
    report = moegraph.check(step, *examples, buckets=(8,), **settings)
    assert report.ok and report.buckets, report
