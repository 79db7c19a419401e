"""SGLang's own steps of verification, with the flag's hooks, against the flag's plain sampler."""

import contextlib
import inspect
import logging
import math
import pkgutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sglang.kernels.ops.speculative import spec_tree
from sglang.srt.layers import sampler as sglang_sampler
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.plugins.hook_registry import _propagate_patch
from sglang.srt.runtime_context import get_parallel, get_spec
from sglang.srt.sampling import sampling_params_pool
from sglang.srt.sampling.sampling_pipeline import SamplingPipeline
from sglang.srt.sampling.verify_accept import BlockAccept, TreeAccept
from sglang.srt.sampling.verify_rows import VerifyRows
from sglang.srt.speculative import dflash_utils, spec_utils
from sglang.srt.speculative.dflash_worker_v2 import DFlashWorkerV2
from sglang.srt.speculative.dfly_worker_v2 import DFlyWorkerV2
from sglang.srt.speculative.eagle_draft_cuda_graph_runner import EAGLEDraftCudaGraphRunner
from sglang.srt.speculative.eagle_info import EagleVerifyInput
from sglang.srt.speculative.eagle_worker_common import accept_draft_tree
from sglang.srt.speculative.spec_sampling_mask import SpeculativeSamplingMaskCapture
from sglang.srt.speculative.spec_tp_sync import SpecTpSync

from batches import GREEDY, MIXED, batch_for, run
from launches import launches
from moegraph.engines.monitor import Monitor
from moegraph.engines.sglang import speculation, worker

# Each row's parent.
CHAIN, TREE = (-1, 0, 1, 2), (-1, 0, 0, 1, 1, 2, 4)
UNFILTERED = [{"temperature": 0.7}, {}, {"temperature": 2}]
REJECTION = {"speculative_use_rejection_sampling": True}


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(spec_tree, "_is_xpu", True)  # for the Triton form of its walk
    monkeypatch.setattr(dflash_utils, "_DFLASH_SAMPLING_VERIFY_AVAILABLE", True)


@contextlib.contextmanager
def speculating(drafter=None, **options):
    """Gives the sampler of a worker that speculates."""
    sampler = sglang_sampler.create_sampler()
    sampler.monitor = Monitor(0, "cpu", logging.getLogger("sglang.moegraph"))
    with get_spec().override(speculative_algorithm="EAGLE", **options):
        _, hooks = speculation.plan(sampler, SimpleNamespace(draft_worker=drafter))
        worker.apply(hooks)
        try:
            yield sampler
        finally:
            for owner, name in (target.rsplit(".", 1) for target in hooks):
                hooked = getattr(pkgutil.resolve_name(owner), name)
                setattr(pkgutil.resolve_name(owner), name, hooked.__wrapped__)
                _propagate_patch(hooked, hooked.__wrapped__, None)


@pytest.fixture
def sampler():
    with speculating() as sampler:
        yield sampler


class Step:
    """A batch's drafts, of which about two in three are what the plain sampler draws."""

    def __init__(self, sampler, requests, parents, logits=None, seeded=True, **fields):
        self.sampler, self.parents, self.width = sampler, parents, len(parents)
        count = len(requests)
        seeds, lengths = torch.randint(2**62, (count,)), torch.randint(3, 99, (count,))
        depths = [0]
        for parent in parents[1:]:
            depths.append(depths[parent] + 1)
        self.depth, self.positions = max(depths) + 1, lengths[:, None] + torch.tensor(depths)
        self.logits = 2 * torch.randn(count * self.width, 200) if logits is None else logits

        each_row = [request for request in requests for _ in parents]
        plain = batch_for(each_row, seeds.repeat_interleave(self.width))
        self.plain = run(sampler, self.logits, plain, self.positions.flatten())[0].view(count, -1)
        right = self.plain[:, list(parents)]
        self.drafts = torch.where(torch.rand(right.shape) < 0.67, right, (right + 1) % 200)

        self.batch = ScheduleBatch(reqs=[])
        self.batch.device, self.batch.forward_mode = "cpu", ForwardMode.TARGET_VERIFY
        self.batch.seq_lens = lengths
        self.batch.sampling_info = batch_for(requests, seeds if seeded else None, **fields)
        self.output = LogitsProcessorOutput(next_token_logits=self.logits)
        self.tree = self._tree()

    def _tree(self):
        def first(parent, after):
            later = range(after + 1, self.width)
            return next((row for row in later if self.parents[row] == parent), -1)

        count = len(self.drafts)
        children = [first(row, row) for row in range(self.width)]
        siblings = [first(parent, row) for row, parent in enumerate(self.parents)]
        return EagleVerifyInput(
            draft_token=self.drafts.flatten(),
            custom_mask=None,
            positions=self.positions.flatten(),
            retrieve_index=torch.arange(count * self.width).view(count, -1),
            retrieve_next_token=torch.tensor([children] * count),
            retrieve_next_sibling=torch.tensor([siblings] * count),
            retrieve_cum_len=None,
            spec_steps=self.depth - 1,
            topk=1 if self.parents == CHAIN else 2,
            draft_token_num=self.width,
            capture_hidden_mode=None,
            seq_lens_sum=None,
            seq_lens_cpu=None,
        )

    def expected(self):
        """Each request's tokens, decoded plainly for as long as a draft has the next logits."""
        for plain, drafts in zip(self.plain.tolist(), self.drafts.tolist(), strict=True):
            path = [0]
            for row, parent in enumerate(self.parents):
                if parent == path[-1] and drafts[row] == plain[parent]:
                    path.append(row)
            yield [plain[row] for row in path]

    def verify(self, accept, rows):
        step = SamplingPipeline(self.sampler, None).bind_verify(self.batch, rows)
        logits, info = step.adjust(self.output, host_tree=None, barrier=None)
        return step.commit(accept(logits, info), logits_output=self.output)


def eagle(step):
    def accept(logits, info):
        options = {"verify_input": step.tree, "logits_output": step.output, "watermark": False}
        return accept_draft_tree(
            step.batch, logits, info, speculative_runtime_hooks=None, **options
        )

    return step.verify(accept, VerifyRows.tree(step.tree, full_mask=True))


def block_arguments(step, logits, info):
    limits = SimpleNamespace(max_top_k=None, uniform_top_k_value=None)
    rows = {"candidates": step.drafts, "next_token_logits": logits}
    return rows | {"sampling_info": info, "draft_input": limits}


def block_worker(kind):
    worker = kind.__new__(kind)
    worker._tp_sync, worker.block_size = SpecTpSync(get_parallel().tp_group), len(CHAIN)
    worker._selector_sample, worker._use_triton_accept_bonus = None, False
    return worker


def dflash(step):
    def accept(logits, info):
        lengths = {"prefix_lens": step.batch.seq_lens, "bs": len(step.drafts)}
        arguments = block_arguments(step, logits, info)
        return block_worker(DFlashWorkerV2)._accept_block(**arguments, **lengths)

    return step.verify(accept, VerifyRows.block(step.drafts))


def dfly(step):
    def accept(logits, info):
        arguments = block_arguments(step, logits, info)
        correct, bonus, _ = block_worker(DFlyWorkerV2)._accept(**arguments)
        tokens, lengths = dflash_utils.block_accept_tokens(step.drafts, correct, bonus)
        return BlockAccept(tokens, lengths, correct, bonus, step.batch.seq_lens + lengths)

    return step.verify(accept, VerifyRows.block(step.drafts))


def new_tokens(accept):
    rows = zip(accept.accept_tokens().tolist(), accept.accept_lens.tolist(), strict=True)
    return [tokens[:length] for tokens, length in rows]


METHODS = [(eagle, CHAIN), (eagle, TREE), (dflash, CHAIN), (dfly, CHAIN)]


@pytest.mark.parametrize("requests", [GREEDY * 10, MIXED * 5, UNFILTERED * 10])
@pytest.mark.parametrize(("method", "parents"), METHODS)
def test_the_tokens_are_those_of_plain_decoding(sampler, method, parents, requests):
    step = Step(sampler, requests, parents)
    accept = method(step)
    assert new_tokens(accept) == list(step.expected())
    assert set(accept.accept_lens.tolist()) == {1, 2, 3, 4}
    assert accept.accept_lens.dtype == torch.int32
    if method is eagle:
        assert torch.equal(accept.accept_index >= 0, accept.accept_mask())


def test_without_seeds_each_row_and_step_has_noise_of_its_own(sampler):
    coin = torch.full((4000 * len(CHAIN), 200), -math.inf)
    coin[:, :2] = 0
    step = Step(sampler, [{}] * 4000, CHAIN, coin, seeded=False)
    step.drafts.zero_()
    first, second = eagle(step).accept_lens, eagle(step).accept_lens
    assert (first.bincount()[1:] / 4000).tolist() == pytest.approx(
        [1 / 2, 1 / 4, 1 / 8, 1 / 8], abs=0.04
    )
    assert (first != second).sum() > 2000


@pytest.mark.parametrize(("method", "parents"), METHODS)
def test_a_row_with_nothing_to_choose_is_logged_and_harms_no_other(
    sampler, caplog, method, parents
):
    step = Step(sampler, MIXED, parents)
    step.logits[len(parents)] = math.nan
    step.drafts[1] = -1
    expected = list(step.expected())
    expected[1] = [0]
    assert new_tokens(method(step)) == expected
    assert "1 rows of logits had nothing to choose from" in caplog.text


@pytest.mark.parametrize("parents", [CHAIN, TREE])
def test_all_ranks_take_the_results_of_the_first(sampler, monkeypatch, parents):
    """This process is each rank in turn, with other logits and drafts."""
    group, sent = get_parallel().tp_group, []
    first, second = Step(sampler, MIXED, parents), Step(sampler, MIXED, parents)
    monkeypatch.setattr(group, "world_size", 2)
    monkeypatch.setattr(group, "broadcast", lambda values, src: sent.append(values))
    eagle(first)
    monkeypatch.setattr(group, "broadcast", lambda values, src: values.copy_(sent.pop(0)))
    assert new_tokens(eagle(second)) == list(first.expected()) != list(second.expected())


@pytest.mark.parametrize(("requests", "fused"), [(UNFILTERED, True), (MIXED[1:4], False)])
@pytest.mark.parametrize("top", [[0, 0, 0], [3, 3, 3], [2, 0, 5]])
@pytest.mark.parametrize(("method", "parents"), METHODS[:3])
def test_logprobs_equal_sglangs(sampler, method, parents, top, requests, fused):
    step = Step(sampler, requests, parents)
    step.batch.return_logprob, step.batch.top_logprobs_nums = True, top
    with launches() as launched:
        accept = method(step)
    assert ("_log_softmax" not in launched) == fused
    expected = LogitsProcessorOutput(next_token_logits=step.logits)
    kind = TreeAccept if method is eagle else BlockAccept
    inspect.unwrap(kind.compute_logprobs)(accept, step.batch, expected)
    live = accept.accept_mask()
    torch.testing.assert_close(
        step.output.next_token_logprobs[live], expected.next_token_logprobs[live]
    )
    for name in ("next_token_top_logprobs_val", "next_token_top_logprobs_idx"):
        ours, theirs = getattr(step.output, name), getattr(expected, name)
        assert type(ours) is type(theirs)
        for place in live.flatten().nonzero().flatten().tolist() if any(top) else []:
            torch.testing.assert_close(ours[place], theirs[place])


def test_dflashs_masks_hold_the_drawn_tokens_among_ties(sampler):
    ties = torch.zeros(8 * len(CHAIN), 200)
    step = Step(
        sampler, [{"top_k": 3}] * 8, CHAIN, ties, masks=list(range(8)), sampling_mask_top_ks=[3]
    )
    accept = dflash(step)
    arguments = block_arguments(step, ties, step.batch.sampling_info)
    del arguments["candidates"]
    capture = SpeculativeSamplingMaskCapture.from_logits(**arguments, draft_token_num=4, bs=8)
    masks = capture.build_output(accept_tokens=accept.tokens, accept_lens=accept.accept_lens)
    assert (masks.token_ids.sort().values == torch.arange(3)).all()
    assert masks.selected_logprobs[accept.accept_mask()].exp().tolist() == pytest.approx(
        [1 / 3] * int(accept.accept_lens.sum())
    )


@pytest.mark.parametrize(
    ("method", "parents", "draw", "flag_off"),
    [(eagle, CHAIN, "verify", 8), (eagle, TREE, "sample", 8), (dflash, CHAIN, "verify", 13)],
)
def test_the_flag_costs_no_launch(sampler, monkeypatch, method, parents, draw, flag_off):
    """Flag off is read from SGLang's source, for its cheapest batch: no filter and no seed."""
    step = Step(sampler, UNFILTERED, parents, seeded=False)
    method(step)  # The first call fills a cache.
    with launches() as launched:
        if method is eagle:
            method(step)
        else:
            dflash_utils.compute_dflash_sampling_correct_drafts_and_bonus(
                candidates=step.drafts,
                next_token_logits=step.logits,
                sampling_info=step.batch.sampling_info,
            )
    on_the_host = ("randint", "_local_scalar_dense")
    launched = [name for name in launched if name not in on_the_host]
    # On a GPU `verify` may take two, and `sum` casts its input first.
    assert draw in launched
    assert len(launched) + launched.count("verify") + launched.count("sum") <= flag_off


def drafter_with(target_ids):
    return SimpleNamespace(
        hot_token_id=target_ids,
        draft_probs_need_vocab_scatter=target_ids is not None,
        target_vocab_size=200,
    )


@pytest.mark.parametrize("reduced", [False, True])
def test_a_drafter_with_the_targets_logits_proposes_its_tokens(reduced):
    ids = torch.randperm(200)[:150] if reduced else torch.arange(200)
    logits, positions = torch.full((60, 200), -math.inf), torch.arange(60)
    logits[:, ids] = torch.randn(60, len(ids))
    batch = batch_for([{"temperature": 0}, {"temperature": 2}, {"top_k": 9}] * 20, positions * 7)
    with speculating(drafter_with(ids if reduced else None), **REJECTION) as sampler:
        probs, _, columns = spec_utils.sample_draft_proposal(
            logits[:, ids],
            batch.temperatures,
            batch.top_ks,
            sampling_seeds=batch.sampling_seeds,
            positions=positions,
            draft_step=2,
        )
    assert torch.equal(ids[columns][:, 0], run(sampler, logits, batch, positions)[0])
    assert probs.shape == (60, len(ids))


def test_a_draft_graph_reads_the_seeds(monkeypatch):
    """No graph is captured on a CPU, so this runs only the part that reads the settings."""
    table, slots = sampling_params_pool.SamplingParamsTable(4, "cpu"), torch.tensor([3, 1])
    table.values[table.SEED_LO] = torch.tensor([0, 11, 12, 13])
    runner = EAGLEDraftCudaGraphRunner.__new__(EAGLEDraftCudaGraphRunner)
    runner.model_runner = SimpleNamespace(sampling_params_pool=SimpleNamespace(table=table))
    runner.temperatures, runner.top_ks = torch.ones(2, 1), torch.ones(2, dtype=torch.int32)
    runner.buffers = SimpleNamespace(sampling_seeds=None)
    monkeypatch.setattr(type(runner), "capture_one_shape", type(runner)._read_sampling_params)
    with speculating(drafter_with(None), **REJECTION):
        runner.capture_one_shape(slots)
    assert runner.buffers.sampling_seeds.tolist() == [13, 11]


@pytest.mark.parametrize(
    ("options", "with_a_seed", "without"),
    [
        ({}, True, False),
        (REJECTION, True, True),
        ({"speculative_accept_threshold_acc": 0.5}, False, False),
    ],
)
def test_which_batches_are_seeded(options, with_a_seed, without):
    with speculating(drafter_with(None), **options):
        is_seeded = sampling_params_pool._any_row_with_seed
        assert is_seeded(np.array([False, True]), np.array([5, 5])) is with_a_seed
        assert is_seeded(np.array([False, True]), np.array([5, 1])) is without


@pytest.mark.parametrize(
    ("options", "variable", "reason"),
    [
        ({"speculative_algorithm": "DSPARK"}, None, "DSPARK has a verifier of its own"),
        ({"speculative_algorithm": "DFLASH"}, None, "this DFlash drafter samples"),
        ({"speculative_accept_threshold_single": 0.9}, None, "accept thresholds"),
        (REJECTION | {"speculative_use_block_verification": True}, None, "block-verification"),
        (REJECTION | {"enable_multi_layer_eagle": True}, None, "multi-layer EAGLE"),
        (REJECTION, "SGLANG_OPT_USE_FUSED_DRAFT_SAMPLE", "FUSED_DRAFT_SAMPLE"),
        ({}, "SGLANG_SIMULATE_ACC_LEN", "SIMULATE_ACC_LEN"),
        ({}, "SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION", "MEGA_RUNTIME"),
        ({}, "SGLANG_ENABLE_EAGLE_POST_VERIFY_CUDA_GRAPH", "POST_VERIFY"),
    ],
)
def test_what_we_cannot_serve_stays_sglangs(monkeypatch, options, variable, reason):
    if variable:
        monkeypatch.setenv(variable, "1")
    with_a_selector = SimpleNamespace(selector=torch.nn.Identity())
    with get_spec().override(**{"speculative_algorithm": "EAGLE"} | options):
        part, hooks = speculation.plan(sglang_sampler.create_sampler(), with_a_selector)
    assert not part.active and reason in part.detail and not hooks


def test_sglangs_sampler_keeps_sglangs_verifier():
    with get_spec().override(speculative_algorithm="NGRAM"):
        part, hooks = speculation.plan(sglang_sampler.Sampler(), None)
    assert part == (False, "the sampler is not moegraph's") and not hooks
