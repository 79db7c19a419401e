"""Decides whether moegraph serves a server's speculative decoding, and which hooks that takes."""

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_spec

from moegraph.engines.sglang.drafter import Drafter
from moegraph.engines.sglang.sampler import Sampler
from moegraph.engines.sglang.verifier import Verifier
from moegraph.engines.status import Part

_SERVED = ("EAGLE", "EAGLE3", "FROZEN_KV_MTP", "STANDALONE", "NGRAM", "DFLASH", "DFLY")
_SPEC, _SAMPLING = "sglang.srt.speculative", "sglang.srt.sampling"


def plan(sampler: Any, worker: Any) -> tuple[Part, dict[str, Callable[..., Any]]]:
    """The table's row and the hooks, once the speculative `worker` has loaded its drafter."""
    if obstacle := _obstacle(sampler, worker):
        return Part(False, obstacle), {}
    verifier, drafts_are_sampled = Verifier(sampler), get_spec().speculative_use_rejection_sampling
    hooks: dict[str, Callable[..., Any]] = {
        f"{_SAMPLING}.sampling_params_pool._any_row_with_seed": functools.partial(
            _is_seeded, drafts_are_sampled
        ),
        f"{_SAMPLING}.sampling_pipeline.VerifyStep.adjust": verifier.begin,
        f"{_SAMPLING}.verify_accept.TreeAccept.compute_logprobs": verifier.score,
        f"{_SAMPLING}.verify_accept.BlockAccept.compute_logprobs": verifier.score,
        f"{_SPEC}.eagle_utils._tree_accept": verifier.accept_tree,
        f"{_SPEC}.dflash_utils.compute_dflash_sampling_correct_drafts_and_bonus": (
            verifier.accept_block
        ),
        f"{_SPEC}.dflash_utils.build_speculative_verify_target_probs": verifier.block_probs,
    }
    detail = f"{get_spec().speculative_algorithm}: accepts the drafts that equal the target's draw"
    if drafts_are_sampled:
        detail += "; the drafter shares its noise, in place of rejection sampling"
        if worker is not None:  # Only the last stage of a pipeline drafts.
            drafter = Drafter(worker.draft_worker)
            runner = f"{_SPEC}.eagle_draft_cuda_graph_runner.EAGLEDraftCudaGraphRunner"
            hooks[f"{_SPEC}.spec_utils.sample_draft_proposal"] = drafter.propose
            hooks[f"{runner}.capture_one_shape"] = drafter.capture
    return Part(True, detail), hooks


def _obstacle(sampler: Any, worker: Any) -> str | None:
    spec = get_spec()
    if spec.speculative_algorithm not in _SERVED:
        return f"{spec.speculative_algorithm} has a verifier of its own"
    if not isinstance(sampler, Sampler):
        return "the sampler is not moegraph's"
    if spec.speculative_accept_threshold_single != 1 or spec.speculative_accept_threshold_acc != 1:
        return "accept thresholds below 1 change the distribution"
    if spec.speculative_use_block_verification:
        return "--speculative-use-block-verification is another rule"
    if envs.SGLANG_SIMULATE_ACC_LEN.get() > 0:
        return "SGLANG_SIMULATE_ACC_LEN forces the acceptance"
    fused = [
        envs.SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION,
        envs.SGLANG_ENABLE_EAGLE_POST_VERIFY_CUDA_GRAPH,
    ]
    if spec.speculative_use_rejection_sampling:
        if spec.enable_multi_layer_eagle:
            return "multi-layer EAGLE samples its drafts with noise of its own"
        fused.append(envs.SGLANG_OPT_USE_FUSED_DRAFT_SAMPLE)
    for switch in fused:
        if switch.get():
            return f"{switch.name} fuses what would be several launches"
    if spec.speculative_algorithm == "DFLASH" and _samples_its_block(worker):
        return "this DFlash drafter samples with noise of its own"
    return None


def _samples_its_block(worker: Any) -> bool:
    return worker is not None and bool(
        worker.selector is not None
        or worker._corrector_sampling_enabled
        or worker._lilicorr_sampling_enabled
    )


def _is_seeded(
    drafts_are_sampled: bool, _: Callable[..., bool], has_seed: Any, top_ks: Any
) -> bool:
    """In place of `_any_row_with_seed`, which ignores seeds when there are drafts.

    A drafter can only share noise through a seed. SGLang has a random one for each request.
    """
    return bool(((top_ks > 1) & (has_seed | drafts_are_sampled)).any())
