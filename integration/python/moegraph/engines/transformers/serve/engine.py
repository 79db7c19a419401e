"""transformers' continuous-batching manager, started with our step in its loop."""

import logging
from contextlib import ExitStack
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from moegraph.engines.monitor import Monitor
from moegraph.engines.status import Part, table
from moegraph.engines.transformers.models.parts import ModelParts, runs_on_graphs
from moegraph.engines.transformers.moe.patch import Patch
from moegraph.engines.transformers.network import Network
from moegraph.engines.transformers.runner import DEFAULT_BUCKETS, GRAPH_COUNTERS, Runner
from moegraph.engines.transformers.sampling import sampler_part
from moegraph.engines.transformers.serve import settings
from moegraph.engines.transformers.serve.hooks import ENGINE, Unservable
from moegraph.engines.transformers.serve.loop import Unbatchable, make_manager
from moegraph.engines.transformers.serve.step import SETTINGS_KEY, BatchStep
from moegraph.engines.transformers.unsupported import global_obstacles
from moegraph.engines.transformers.watch import Watch

# The server's own, for a request that names none.
_DEFAULT_NEW_TOKENS = 1024
# Logits for more requests than this are too large to keep for each bucket.
_MOST_GRAPHED_REQUESTS = 256
# Of the start-up check. Together they fill a bucket, and so do their decoding steps: rounding then
# hardly differs from the model's own.
_TRIAL_PROMPTS, _TRIAL_TOKENS = ([1, 2, 3], [4]), 4
# Past this, padding costs a CPU more than replay saves.
_LARGEST_CPU_BUCKET = 128
_logger = logging.getLogger("moegraph")


class Engine:
    """Owns `model`, whose routers and experts it patches. Is serving once it is made."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, batching_config: object
    ) -> None:
        if model.device.type not in ("cpu", "cuda"):
            raise Unservable(f"the model is on {model.device}; accepted are cpu and cuda")
        self._model = model.train(False)
        if not (sampler := sampler_part(model)).active:
            raise Unbatchable(sampler.detail)
        obstacles = [*Watch(model, packed=True).obstacles, *global_obstacles()]
        if not runs_on_graphs(model) or ModelParts.of(model).mixers(packed=True):
            obstacles.append(f"the architecture of {type(model).__name__}")
        self._watch: Watch | None = None  # of the model, once it is served
        self._patch = Patch(model)
        self._monitor = Monitor(self._patch.layers, model.device, _logger)
        with ExitStack() as undo:
            undo.callback(model.set_attn_implementation, model.config._attn_implementation)
            self.manager = make_manager(model, batching_config)
            undo.callback(self.stop)
            self.manager.logit_processor.supported_keys[SETTINGS_KEY] = settings.Settings
            processor = self.manager.batch_processor
            self._cache = processor.cache
            self._step = BatchStep(model, processor, tokenizer, self._monitor)
            self._forward = self._step.forward
            processor.model_runner._forward_process_and_sample = self._run_step
            if obstacles:
                self._forward.leave_graphs(", ".join(obstacles))
            else:
                self._capture()
            undo.callback(self._patch.restore)
            self._patch.apply(model)  # The graphs have patched a copy of their own.
            self._serve_trial_requests()
            self._forward.is_checking = False
            self._watch = Watch(model, packed=True)
            self._monitor.reset()
            self._finish_queued_work()
            undo.pop_all()

    def admit(self, prompt: list[int], config: GenerationConfig) -> dict[str, settings.Settings]:
        """Returns a request's keywords for `add_request`, or raises ValueError or TypeError.

        The batching loop would die of such a request, and all others with it. Shortens
        `config.max_new_tokens` to what the cache can hold.
        """
        if not prompt:
            raise ValueError("the prompt has no tokens")
        if max(prompt) >= self._model.get_input_embeddings().num_embeddings:
            raise ValueError(f"the prompt has the token {max(prompt)}, which the model lacks")
        # The scheduler allocates up to two blocks ahead.
        room = (self._cache.num_blocks // self._cache.num_groups - 2) * self._cache.block_size
        if len(prompt) >= room:
            raise ValueError(
                f"the prompt has {len(prompt)} tokens, and the cache holds {room} of one request; "
                "see --cb-num-blocks"
            )
        if config.max_new_tokens is None:
            config.max_new_tokens = _DEFAULT_NEW_TOKENS
        chosen = settings.read(self._model, config, prompt)
        config.max_new_tokens = min(config.max_new_tokens, room - len(prompt))
        return {SETTINGS_KEY: chosen}

    def stats(self) -> dict[str, Any]:
        """Totals since start-up, whose own captures and steps are among them, but not its load."""
        runner = self._forward.runner
        return {
            **(runner.counters() if runner else dict.fromkeys(GRAPH_COUNTERS, 0)),
            **self._step.counts,
            **self._monitor.read(),
            "active_requests": len(self.manager.batch_processor.scheduler.active_requests),
        }

    def table(self) -> str:
        graphs = Part(False, self._forward.why_no_graphs)
        if runner := self._forward.runner:
            attention = self._model.config._attn_implementation
            reach = f"up to {runner.buckets[-1]} tokens, with a break for {attention}"
            graphs = Part(True, "; ".join([reach, *runner.network.remarks(runner.buckets)]))
        where = "in the head's graph" if runner else "launched directly"
        return table(
            ENGINE,
            gate=self._patch.gate_part(),
            alignment=self._patch.alignment_part(),
            sampler=Part(True, f"each request's own settings and seed, {where}"),
            graphs=graphs,
        )

    def stop(self) -> None:
        if self.manager.is_running():
            self.manager.stop(hard_stop=True, keep_for_next_session=True)

    def _run_step(self, *arguments: Any) -> None:
        if self._watch and (change := self._watch.change()):
            # The graphs and the patch were tried on another model than the one that is here now.
            _logger.warning("moegraph: serving on the model's own forward from now on: %s", change)
            self._watch = None
            self._patch.restore()
            self._forward.leave_graphs(change)
        self._step(*arguments)

    def _finish_queued_work(self) -> None:
        """The batching thread does not know which stream this thread has used."""
        if self._model.device.type == "cuda":
            torch.cuda.current_stream(self._model.device).synchronize()

    def _capture(self) -> None:
        largest = _LARGEST_CPU_BUCKET if self._model.device.type == "cpu" else DEFAULT_BUCKETS[-1]
        most = min(self._cache.max_batch_tokens, largest)
        buckets = [*(size for size in DEFAULT_BUCKETS if size < most), most]
        head_buckets = [size for size in buckets if size <= _MOST_GRAPHED_REQUESTS]
        network, batch = Network(self._model, self._patch, packed=True), self._step.sampler
        runner = Runner(network, self._monitor, batch.sampler, buckets, head_buckets)
        self._forward.capture(runner, batch.example_settings())

    def _serve_trial_requests(self) -> None:
        """Shows that the loop calls our step, and lets that compare the graphs with the model."""
        config = GenerationConfig(max_new_tokens=_TRIAL_TOKENS)  # type: ignore[no-untyped-call]
        for prompt in _TRIAL_PROMPTS:
            try:
                keywords = self.admit(prompt, config)
            except ValueError as error:
                raise Unservable(f"a trial request is refused: {error}") from None
            self.manager.add_request(
                prompt, max_new_tokens=config.max_new_tokens, eos_token_id=-1, **keywords
            )
        self._finish_queued_work()
        self.manager.start()
        results: list[Any] = []
        while len(results) < len(_TRIAL_PROMPTS) and self.manager.is_running():
            results += filter(None, [self.manager.get_result(timeout=0.1)])
        if self._forward.bug:
            raise self._forward.bug
        # A request that our step fails leaves the loop alive.
        errors = [result.error for result in results if result.error]
        if len(errors) > self._step.counts["failed_requests"] or not self.manager.is_running():
            cause = errors[0] if errors else self.manager.background_thread_status.fatal_error
            raise Unbatchable(f"continuous batching in {ENGINE} fails on this model: {cause}")
        if not self._step.counts["steps"]:
            raise Unservable(f"the batching loop of {ENGINE} does not call moegraph's step")
