"""Puts moegraph into a vLLM worker, and logs what its warm-up then ran."""

import functools
from collections.abc import Callable
from typing import Any

from vllm import _custom_ops
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.v1.worker.worker_base import WorkerBase

from moegraph.engines.monitor import Monitor
from moegraph.engines.status import ALIGNS, Part, by_layers, graphs_part, table, verify_device
from moegraph.engines.vllm import ENGINE
from moegraph.engines.vllm.alignment import Aligner
from moegraph.engines.vllm.drafter import DraftDraw
from moegraph.engines.vllm.gate import Gate, gate_for
from moegraph.engines.vllm.sampler import Sampler
from moegraph.engines.vllm.verifier import Verifier

# vLLM shows only what is logged under its own name.
_logger = init_logger("vllm.moegraph")


def attach(worker: WorkerBase) -> None:
    """Called when a worker has been made, before it has a device or a model."""
    verify_device(ENGINE, worker.current_platform.device_name)
    adapter = _Adapter(worker)
    worker.load_model = _followed_by(worker.load_model, adapter.install)
    worker.compile_or_warm_up_model = _followed_by(worker.compile_or_warm_up_model, adapter.report)


def _followed_by(method: Callable[..., Any], sequel: Callable[[], None]) -> Callable[..., Any]:
    @functools.wraps(method)
    def both(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        sequel()
        return result

    return both


class _Adapter:
    def __init__(self, worker: WorkerBase) -> None:
        self._worker = worker
        self._aligner = Aligner(_custom_ops.moe_align_block_size)

    def install(self) -> None:
        """Runs when the backends have been chosen, and nothing is compiled or captured yet."""
        _custom_ops.moe_align_block_size = self._aligner
        layers = self._worker.compilation_config.static_forward_context.values()
        # Each is what was installed, or else the reason why not.
        self._gates = [_install_gate(layer) for layer in layers if isinstance(layer, MoERunner)]
        runner = self._worker.model_runner
        self._sampler = _install_sampler(runner)
        has_drafts = self._worker.speculative_config is not None and runner.sampler is not None
        self._drafts = _install_verifier(runner) if has_drafts else None
        self._monitor = Monitor(len(self._gates), runner.device, _logger)
        for layer, gate in enumerate(self._gates):
            if isinstance(gate, Gate):
                gate.totals_for = functools.partial(self._monitor.totals_in_engine, layer)

    def report(self) -> None:
        # The warm-up has routed tokens, and sampled from logits, that mean nothing.
        self._monitor.reset()
        worker = self._worker
        if self._sampler.active:
            worker.model_runner.sampler.monitor = self._monitor
        # The sampler polls, unless vLLM draws in some steps.
        if not self._sampler.active or (self._drafts and not self._drafts.active):
            worker.execute_model = _followed_by(worker.execute_model, self._monitor.poll)
        gate, alignment = self._gate_part(), self._alignment_part()
        mode = worker.compilation_config.cudagraph_mode
        captured = None if mode is None or mode.name == "NONE" else mode.name
        graphs = graphs_part("vLLM", captured, gate.active or alignment.active)
        parts = {"gate": gate, "alignment": alignment, "sampler": self._sampler}
        _logger.info("%s", table(ENGINE, **parts, graphs=graphs, drafts=self._drafts))

    def _is_used(self, hook: Gate | Aligner) -> bool:
        """A model or backend can go round a hook. Only vLLM's CPU worker may skip the warm-up."""
        warmed_up = getattr(self._worker, "_should_warm_up_model", lambda: True)()
        return hook.was_called or not warmed_up

    def _outcome(self, gate: Gate | str) -> str:
        if isinstance(gate, str):
            return f"stay vLLM's: {gate}"
        if not self._is_used(gate):
            return "did not call their router during the warm-up"
        return "(padded rows get -1)" if gate.pad == "skip" else "(padded rows follow row 0)"

    def _gate_part(self) -> Part:
        if not self._gates:
            return Part(False, "this worker has none of vLLM's MoE layers")
        return Part(
            any(isinstance(gate, Gate) and self._is_used(gate) for gate in self._gates),
            by_layers([self._outcome(gate) for gate in self._gates]),
        )

    def _alignment_part(self) -> Part:
        kept = "alignment that is fused with a scatter index or with DeepEP's ids stays vLLM's"
        if self._is_used(self._aligner):
            return Part(True, f"{ALIGNS.detail}; {kept}")
        return Part(False, f"no expert backend called for a plain one during the warm-up; {kept}")


def _install_gate(layer: MoERunner) -> Gate | str:
    try:
        gate = gate_for(layer)
    except ValueError as reason:
        return str(reason)
    layer.router._compute_routing = gate
    return gate


def _install_sampler(runner: Any) -> Part:
    if runner.sampler is None:
        return Part(False, "this worker samples no tokens")
    try:
        runner.sampler = Sampler(runner.sampler)
    except ValueError as reason:
        return Part(False, str(reason))
    runner.sampler.warm_up(runner.input_buffers, runner.model_config.head_dtype)
    return Part(True, "launched directly, since the logits have no fixed address")


def _install_verifier(runner: Any) -> Part:
    if not isinstance(runner.sampler, Sampler):
        return Part(False, "vLLM verifies them, since it also samples")
    speculator, method = runner.speculator, runner.speculative_config.rejection_sample_method
    try:
        verifier = Verifier(runner.rejection_sampler, runner.sampler, method)
        # vLLM keeps the logits of just those drafters that sample.
        draw = None if speculator.draft_logits is None else DraftDraw(speculator)
    except ValueError as reason:
        return Part(False, f"vLLM verifies them: {reason}")
    runner.rejection_sampler = verifier
    verified = "accepted where they equal the sampler's own draw"
    if draw is None:
        return Part(True, verified)
    speculator.sample_draft = draw
    return Part(True, f"{verified}; the drafter shares its seeds")
