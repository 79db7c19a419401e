"""Puts moegraph into an SGLang process, and logs what each worker then runs."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from sglang.srt.layers import sampler as sglang_sampler
from sglang.srt.layers.moe.topk import TopK, TopKConfig, TopKOutputFormat
from sglang.srt.layers.moe.utils import is_moe_input_scattered_across_dp_ranks
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType
from sglang.srt.runtime_context import get_exec, get_parallel, get_spec

from moegraph.engines.monitor import Monitor
from moegraph.engines.sglang import ENGINE, SPECULATION_HOOKS, masks, verify_fit
from moegraph.engines.sglang.alignment import Aligner
from moegraph.engines.sglang.gate import obstacle_in, select_experts
from moegraph.engines.sglang.padding import LiveRows
from moegraph.engines.sglang.sampler import Sampler
from moegraph.engines.status import ALIGNS, Part, by_layers, graphs_part, table, verify_device

_logger = logging.getLogger("sglang.moegraph")

_MOE = "sglang.srt.layers.moe"
_BATCH = "sglang.srt.model_executor.forward_batch_info"
_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"


@functools.cache
def install() -> None:
    """Runs before the process has a configuration, a device or a model."""
    live_rows, aligner = LiveRows(), Aligner()
    report = _Report(live_rows, aligner)
    hooks: dict[str, Callable[..., Any]] = {
        f"{_MOE}.topk.select_experts": functools.partial(select_experts, live_rows),
        f"{_MOE}.moe_runner.triton_utils.moe_align_block_size.moe_align_block_size": aligner,
        f"{_BATCH}.enable_num_token_non_padded": live_rows.enable,
        f"{_BATCH}.ForwardBatch.moe_num_token_non_padded": live_rows.hide,
        f"{_RUNNER}.initialize": _initialize,
        f"{_RUNNER}.init_cuda_graphs": report,
        f"{_SCHEDULER}.init_all_cuda_graphs": functools.partial(_once_loaded, report),
    }
    apply(hooks)

    # Under SGLang's own names: it refuses any other with a watermark, and overrules it for
    # deterministic inference.
    for backend in ("flashinfer", "pytorch"):
        sglang_sampler.register_sampler_backend(backend, _make_sampler)


def apply(hooks: Mapping[str, Callable[..., Any]]) -> None:
    # Not by registering them: the registry only logs a hook that it fails to apply.
    for target, hook in hooks.items():
        HookRegistry._apply_target(target, [(HookType.AROUND, hook, HookSource("moegraph", None))])


def _once_loaded(
    report: "_Report", capture: Callable[[Scheduler], None], scheduler: Scheduler
) -> None:
    """Applies the hooks that depend on the sampler and the drafter, ahead of the graphs."""
    sampler = scheduler.tp_worker.model_runner.sampler
    if get_spec().speculative_algorithm is not None:
        verify_fit(SPECULATION_HOOKS)
        from moegraph.engines.sglang.speculation import plan

        report.drafts, hooks = plan(sampler, scheduler.draft_worker)
        apply(hooks)
    elif isinstance(sampler, Sampler):
        apply({f"{_SCHEDULER}._handle_generate_request": masks.admit})
    capture(scheduler)


def _make_sampler() -> Any:
    return sglang_sampler.Sampler() if _matches_a_trainer() else Sampler()


def _matches_a_trainer() -> bool:
    return get_exec().deterministic.rl_on_policy_target is not None


def _initialize(original: Callable[[ModelRunner], None], runner: ModelRunner) -> None:
    verify_device(ENGINE, "rocm" if torch.version.hip else runner.device)
    original(runner)


class _Report:
    def __init__(self, live_rows: LiveRows, aligner: Aligner) -> None:
        self._live_rows = live_rows
        self._aligner = aligner
        self.drafts: Part | None = None

    def __call__(
        self, capture: Callable[..., Any], runner: ModelRunner, *args: Any, **kwargs: Any
    ) -> Any:
        """Around `ModelRunner.init_cuda_graphs`, which shows what the model really calls."""
        if runner.is_draft_worker:
            return capture(runner, *args, **kwargs)
        routers = [layer for layer in runner.model.modules() if isinstance(layer, TopK)]
        monitor = Monitor(len(routers), runner.device, _logger)
        for layer, router in enumerate(routers):  # first, so that the graphs hold the counting
            totals_for = functools.partial(monitor.totals_in_engine, layer)
            router.topk_config.moegraph_totals_for = totals_for
        result = capture(runner, *args, **kwargs)
        monitor.reset()
        if isinstance(runner.sampler, Sampler):
            runner.sampler.monitor = monitor

        phases = _captured_phases(runner)
        gate, alignment = self._gate_part(routers, phases), self._alignment_part(phases)
        graphs = graphs_part("SGLang", " and ".join(phases), gate.active or alignment.active)
        parts = {"gate": gate, "alignment": alignment, "sampler": _sampler_part(runner)}
        _logger.info("%s", table(ENGINE, **parts, graphs=graphs, drafts=self.drafts))
        return result

    def _gate_part(self, routers: list[TopK], phases: list[str]) -> Part:
        if not routers:
            return Part(False, "this worker has none of SGLang's TopK layers")
        if self._live_rows.is_ours():
            served = "(padded rows follow row 0)"
        elif _sglang_marks_padding():
            served = "(padded rows get -1)"
        else:
            served = "(padded rows are left to SGLang)"
        outcomes = [_outcome(router.topk_config, bool(phases), served) for router in routers]
        return Part(any(each.startswith(served) for each in outcomes), by_layers(outcomes))

    def _alignment_part(self, phases: list[str]) -> Part:
        if phases and not self._aligner.was_called:
            return Part(False, "no expert backend called moe_align_block_size during capture")
        return ALIGNS


def _sglang_marks_padding() -> bool:
    """Not in rows gathered from several data-parallel ranks, which have no single count."""
    parallel = get_parallel()
    gathered = parallel.attn_dp_size > 1 and not is_moe_input_scattered_across_dp_ranks()
    return bool(parallel.moe_ep_size > 1 and not gathered)


def _outcome(config: TopKConfig, has_run: bool, served: str) -> str:
    obstacle = getattr(config, "moegraph_obstacle", None)
    if getattr(config, "moegraph_has_routed", False):
        return f"{served}, but stay SGLang's in batches where {obstacle}" if obstacle else served
    if not obstacle and config.output_format not in (None, TopKOutputFormat.STANDARD):
        obstacle = "the expert backend routes inside its own kernel"
    if not obstacle and has_run:
        return "did not call select_experts during capture"
    obstacle = obstacle or obstacle_in(config)
    return f"stay SGLang's: {obstacle}" if obstacle else served


def _captured_phases(runner: ModelRunner) -> list[str]:
    """A phase without graphs has no runner, or the eager one."""
    return [
        phase
        for phase in ("prefill", "decode")
        if getattr(runner, f"{phase}_cuda_graph_runner") not in (None, runner.eager_runner)
    ]


def _sampler_part(runner: ModelRunner) -> Part:
    if isinstance(runner.sampler, Sampler):
        return Part(True, "launched directly, since its settings have no fixed address")
    if _matches_a_trainer():
        return Part(False, "--rl-on-policy-target needs the trainer's own arithmetic")
    return Part(False, f"the sampling backend is {get_exec().kernel.sampling_backend}")
