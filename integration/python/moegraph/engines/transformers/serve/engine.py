"""transformers' continuous-batching manager, started with our step in its loop."""

import logging
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from moegraph.engines.monitor import Monitor
from moegraph.engines.status import Part, table
from moegraph.engines.transformers.attention.paged import Batch
from moegraph.engines.transformers.models.parts import ModelParts, runs_on_graphs
from moegraph.engines.transformers.moe.patch import Patch
from moegraph.engines.transformers.runner import GRAPH_COUNTERS
from moegraph.engines.transformers.sampling import sampler_part
from moegraph.engines.transformers.serve.forward import Forward
from moegraph.engines.transformers.serve.hooks import ENGINE, Unservable
from moegraph.engines.transformers.serve.job import Job
from moegraph.engines.transformers.serve.loop import Unbatchable, make_manager
from moegraph.engines.transformers.serve.nan_isolation import NanIsolation
from moegraph.engines.transformers.serve.request import Request
from moegraph.engines.transformers.serve.sampler import Draw, Drawn
from moegraph.engines.transformers.serve.step import REQUEST_KEY, BatchStep
from moegraph.engines.transformers.serve.whole_steps import WholeSteps
from moegraph.engines.transformers.unsupported import global_obstacles
from moegraph.engines.transformers.watch import Watch

# Of the start-up check. Together they fill a bucket, and so do their decoding steps: rounding then
# hardly differs from the model's own.
_TRIAL_PROMPTS, _TRIAL_TOKENS = ([1, 2, 3], [4]), 4
_logger = logging.getLogger("moegraph")


class Engine:
    """Owns `model`, whose routers and experts it patches. Is serving once it is made."""

    def __init__(
        self, model: PreTrainedModel, batching_config: object, context_length: int | None = None
    ) -> None:
        if model.device.type not in ("cpu", "cuda"):
            raise Unservable(f"the model is on {model.device}; accepted are cpu and cuda")
        if not (sampler := sampler_part(model)).active:
            raise Unservable(sampler.detail)
        self._model = model.train(False)
        self._obstacles = [*Watch(model, packed=True).obstacles, *global_obstacles()]
        if not runs_on_graphs(model) or ModelParts.of(model).mixers(packed=True):
            self._obstacles.append(f"the architecture of {type(model).__name__}")
        self._watch: Watch | None = None  # of the model, once it is served
        self._patch = Patch(model)
        self._monitor = Monitor(self._patch.layers, model.device, _logger)
        with ExitStack() as undo:
            undo.callback(model.set_attn_implementation, model.config._attn_implementation)
            self.manager = make_manager(model, batching_config, context_length)
            undo.callback(self.stop)
            undo.callback(self._patch.restore)
            self.manager.logit_processor.supported_keys[REQUEST_KEY] = Request
            self._put_step_in(self.manager.batch_processor)
            self._serve_trial_requests()
            self._watch = Watch(model, packed=True)
            self._monitor.reset()
            self._finish_queued_work()
            undo.pop_all()

    def room_for(self, request: Request) -> int:
        """How long its answer can grow. Raises ValueError if the prompt leaves no room."""
        cache = self.manager.batch_processor.cache
        length = len(request.prompt) + request.job.config.max_new_tokens
        # The loop may be a token ahead, and fails a request that outgrows the cache.
        room = length if cache.can_hold_request(length + 2) else cache.max_single_request_tokens - 2
        if len(request.prompt) >= room:
            raise ValueError(
                f"the prompt has {len(request.prompt)} tokens, and the cache holds {room} of one "
                "request; see --cb-num-blocks"
            )
        return int(room) - len(request.prompt)

    def add(self, request: Request) -> None:
        self.manager.add_request(
            request.prompt,
            str(request.number),
            max_new_tokens=self.room_for(request),
            eos_token_id=request.job.ends,
            **{REQUEST_KEY: request},
        )

    def stats(self) -> dict[str, Any]:
        """Totals since start-up, whose own captures and steps are among them, but not its load."""
        graphs = dict.fromkeys(GRAPH_COUNTERS, 0) | self._forward.counters()
        return graphs | self.step.counts | self._monitor.read()

    def table(self) -> str:
        return table(
            ENGINE,
            gate=self._patch.gate_part(),
            alignment=self._patch.alignment_part(),
            sampler=Part(True, "each request's own settings and seed, in one launch"),
            graphs=self._forward.part(),
        )

    def stop(self) -> None:
        if self.manager.is_running():
            self.manager.stop(hard_stop=True, keep_for_next_session=True)

    def _put_step_in(self, processor: Any) -> None:
        model, monitor = self._model, self._monitor
        is_masked = "flash" not in model.config._attn_implementation
        isolation = NanIsolation(processor.cache) if is_masked else None
        self._forward: Forward | WholeSteps
        if any(processor.cb_config.cuda_graph_booleans):
            self._forward = WholeSteps(model, processor, self._patch, monitor)
        else:
            self._forward = Forward(model, monitor)
            if self._obstacles:
                self._forward.leave_graphs(", ".join(self._obstacles))
            else:
                self._forward.capture(self._patch, processor.max_batch_tokens)
        self._patch.apply(model)
        self._finish_queued_work()
        self.manager.warmup()
        if isolation:
            self._finish_queued_work()
            isolation.collect(0)  # of the warm-up
        self.step = BatchStep(processor, self._compute, monitor, isolation)

    def _compute(self, batch: Batch, draws: list[Draw], tokens: Tensor) -> Drawn | None:
        if self._watch and (change := self._watch.change()):
            # The graphs and the patch were tried on another model than the one that is here now.
            _logger.warning("moegraph: serving on the model's own forward from now on: %s", change)
            self._watch = None
            self._patch.restore()
            self._forward.leave_graphs(change)
        return self._forward(batch, draws, tokens)

    def _finish_queued_work(self) -> None:
        """The batching thread does not know which streams this thread has used."""
        if self._model.device.type == "cuda":
            torch.cuda.synchronize(self._model.device)

    def _serve_trial_requests(self) -> None:
        """Shows that the loop calls our step, and lets that compare the graphs with the model."""
        job = Job(GenerationConfig(max_new_tokens=_TRIAL_TOKENS))  # type: ignore[no-untyped-call]
        try:
            for number, prompt in enumerate(_TRIAL_PROMPTS, -len(_TRIAL_PROMPTS)):
                self.add(Request(self._model, number, prompt, job))
        except ValueError as error:
            raise Unservable(f"a trial request is refused: {error}") from None
        self._finish_queued_work()
        self.manager.start()
        results: list[Any] = []
        while len(results) < len(_TRIAL_PROMPTS) and self.manager.is_running():
            results += filter(None, [self.manager.get_result(timeout=0.1)])
        if isinstance(self._forward, Forward):
            self._forward.is_checking = False
            if self._forward.bug:
                raise self._forward.bug
        if not self.step.counts["steps"]:
            raise Unservable(f"the batching loop of {ENGINE} does not call moegraph's step")
        # A request that our step fails leaves the loop alive.
        errors = [result.error for result in results if result.error]
        if len(errors) > self.step.counts["failed_requests"] or not self.manager.is_running():
            cause = errors[0] if errors else self.manager.background_thread_status.fatal_error
            raise Unbatchable(f"continuous batching in {ENGINE} fails on this model: {cause}")
