"""transformers' continuous-batching manager, started with our step in its loop."""

import logging
import sys
from contextlib import ExitStack
from typing import Any

import torch
import transformers

import moegraph
from moegraph.engines.monitor import Monitor
from moegraph.engines.status import Part, table
from moegraph.engines.transformers.generate.handle import DEFAULT_BUCKETS
from moegraph.engines.transformers.module_copy import copy_tree
from moegraph.engines.transformers.moe.patch import Patch
from moegraph.engines.transformers.runner import GRAPH_COUNTERS
from moegraph.engines.transformers.sampling import sampler_part
from moegraph.engines.transformers.serve import settings, startup_check
from moegraph.engines.transformers.serve.forward import GraphedForward, OwnForward
from moegraph.engines.transformers.serve.hooks import ENGINE, Unservable
from moegraph.engines.transformers.serve.loop import Unbatchable, make_manager
from moegraph.engines.transformers.serve.sampler import Sampler
from moegraph.engines.transformers.serve.step import SETTINGS_KEY, BatchStep
from moegraph.engines.transformers.unsupported import global_obstacles
from moegraph.engines.transformers.watch import Watch

# The server's own, for a request that names none.
_DEFAULT_NEW_TOKENS = 1024
_MOST_GRAPHED_REQUESTS = 256
# Past this, padding costs a CPU more than replay saves.
_LARGEST_CPU_BUCKET = 128
_logger = logging.getLogger("moegraph")


class Engine:
    """Owns `model`, whose routers and experts it swaps. Is serving once it is made."""

    def __init__(self, model: Any, tokenizer: Any, batching_config: Any) -> None:
        if model.device.type not in ("cpu", "cuda"):
            raise Unservable(f"the model is on {model.device}; accepted are cpu and cuda")
        self._model = model.eval()
        if not (sampler := sampler_part(model)).active:
            raise Unbatchable(sampler.detail)
        obstacles = [*Watch(model, generates=False).obstacles, *global_obstacles()]
        self._why_no_graphs = ", ".join(obstacles)
        self._watch: Watch | None = None  # of the model, once it is served
        self._graphs: list[moegraph.Step[..., Any]] = []
        self._vocab_size = model.config.get_text_config().vocab_size
        layers = Patch(copy_tree(model)).layers
        self._monitor = Monitor(layers, model.device, _logger)
        with ExitStack() as undo:
            undo.callback(model.set_attn_implementation, model.config._attn_implementation)
            self.manager = make_manager(model, batching_config)
            undo.callback(self.stop)
            self.manager.logit_processor.supported_keys[SETTINGS_KEY] = settings.Settings
            processor = self.manager.batch_processor
            self._cache = processor.cache
            self._step = BatchStep(processor, tokenizer, self._monitor)
            processor.model_runner._forward_process_and_sample = self._run_step
            graphed = self._try_to_capture()
            self._patch = Patch(model)  # The graphs have swapped a copy of their own.
            undo.callback(self._patch.restore)
            self._start(graphed)
            self._watch = Watch(model, generates=False)
            self._monitor.reset()
            self._finish_queued_work()
            undo.pop_all()

    def admit(self, prompt: list[int], config: Any) -> dict[str, settings.Settings]:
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
        graphs = [step.stats() for step in self._graphs]
        return {
            **{name: sum(each[name] for each in graphs) for name in GRAPH_COUNTERS},
            **self._step.counts,
            **self._monitor.read(),
            "active_requests": len(self.manager.batch_processor.scheduler.active_requests),
        }

    def table(self) -> str:
        attention = self._model.config._attn_implementation
        graphs = f"up to {self._buckets()[-1]} tokens, with a break for {attention}"
        if isinstance(forward := self._step.forward, GraphedForward):
            graphs = "; ".join([graphs, *forward.remarks(self._buckets())])
        where = "in the head's graph" if self._graphs else "launched directly"
        return table(
            ENGINE,
            gate=self._patch.gate_part(),
            alignment=self._patch.alignment_part(),
            sampler=Part(True, f"each request's own settings and seed, {where}"),
            graphs=Part(bool(self._graphs), graphs if self._graphs else self._why_no_graphs),
        )

    def stop(self) -> None:
        if self.manager.is_running():
            self.manager.stop(hard_stop=True, keep_for_next_session=True)

    def _run_step(self, *arguments: Any) -> None:
        if self._watch and (change := self._watch.change()):
            self._leave_the_model_alone(change)
        self._step(*arguments)

    def _leave_the_model_alone(self, reason: str) -> None:
        """The graphs and the swap were tried on another model than the one that is here now."""
        _logger.warning("moegraph: serving on the model's own forward from now on: %s", reason)
        self._patch.restore()
        self._watch, self._graphs, self._why_no_graphs = None, [], reason
        self._use_own_forward()

    def _use_own_forward(self) -> None:
        self._step.forward = own = OwnForward(self._model, self._monitor)
        self._step.sampler = Sampler(own.logits, self._vocab_size, self._model.device)

    def _finish_queued_work(self) -> None:
        """The batching thread does not know which stream this thread has used."""
        if self._model.device.type == "cuda":
            torch.cuda.current_stream(self._model.device).synchronize()

    def _buckets(self) -> list[int]:
        largest = _LARGEST_CPU_BUCKET if self._model.device.type == "cpu" else DEFAULT_BUCKETS[-1]
        most = min(self._cache.max_batch_tokens, largest)
        return [*(size for size in DEFAULT_BUCKETS if size < most), most]

    def _start(self, graphed: tuple[GraphedForward, Sampler] | None) -> None:
        """Serves a few requests both ways, to see that the hook and the graphs hold."""
        model, step = self._model, self._step
        self._use_own_forward()
        own = step.forward
        if graphed:
            step.forward = trial = startup_check.StartupCheck(model, self._monitor, graphed[0])
        self._serve_trial_requests()
        if graphed and trial.objection:
            step.forward, self._graphs, self._why_no_graphs = own, [], trial.objection
        elif graphed:
            step.forward, step.sampler = graphed

    def _try_to_capture(self) -> tuple[GraphedForward, Sampler] | None:
        try:
            return None if self._why_no_graphs else self._capture()
        except Exception as error:  # Whatever the model's code makes of the break.
            self._why_no_graphs = startup_check.describe(error)
            return None

    def _capture(self) -> tuple[GraphedForward, Sampler]:
        model, buckets, pool = self._model, self._buckets(), moegraph.Pool()
        forward = GraphedForward(model, buckets, pool, self._monitor)
        token = torch.zeros(1, dtype=torch.int32, device=model.device)
        forward.body.capture(token, token, token.bool(), progress=sys.stderr.isatty())
        sampler = Sampler(forward.logits, self._vocab_size, model.device)
        # Logits for more requests than that are too large to keep for each bucket.
        head_buckets = [size for size in buckets if size <= _MOST_GRAPHED_REQUESTS]
        head = sampler.capture(
            forward.body(token, token, token.bool())[0].clone(), head_buckets, pool
        )
        self._graphs = [forward.body, head]
        return forward, sampler

    def _serve_trial_requests(self) -> None:
        config = transformers.GenerationConfig(max_new_tokens=startup_check.NEW_TOKENS)  # type: ignore[no-untyped-call]
        for prompt in startup_check.PROMPTS:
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
        while len(results) < len(startup_check.PROMPTS) and self.manager.is_running():
            results += filter(None, [self.manager.get_result(timeout=0.1)])
        # A request that our step fails leaves the loop alive.
        errors = [result.error for result in results if result.error]
        if len(errors) > self._step.counts["failed_requests"] or not self.manager.is_running():
            cause = errors[0] if errors else self.manager.background_thread_status.fatal_error
            raise Unbatchable(f"continuous batching in {ENGINE} fails on this model: {cause}")
        if not self._step.counts["steps"]:
            raise Unservable(f"the batching loop of {ENGINE} does not call moegraph's step")
