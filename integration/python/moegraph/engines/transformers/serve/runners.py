"""The two ways to serve in the model's process. The server calls their public methods by name."""

import copy
import logging
import threading
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cli.serving.utils import EngineDeadError, GenerateRunner

from moegraph.engines.transformers.generate.handle import attach
from moegraph.engines.transformers.models.parts import vocabulary_of
from moegraph.engines.transformers.serve.engine import Engine
from moegraph.engines.transformers.serve.grammar import Grammars
from moegraph.engines.transformers.serve.hooks import Unservable
from moegraph.engines.transformers.serve.job import ADMITTED, Token
from moegraph.engines.transformers.serve.loop import Unbatchable
from moegraph.engines.transformers.serve.request import Request
from moegraph.engines.transformers.serve.sampler import BatchSampler, Draw

Inputs = dict[str, Any]  # of the model, for one prompt
_logger = logging.getLogger("moegraph")


def choose(model: Any, processor: Any, send: Any, *batching: Any) -> "_Runner":
    """`batching` is the loop's config and the context's length, if the server is to batch."""
    if batching:
        try:
            return Batched(model, processor, send, Engine(model, *batching))
        except Unbatchable as error:
            _logger.warning("moegraph: serving one request at a time, because %s", error)
    return InTurn(model, processor, send)


class _Runner(GenerateRunner):
    """Admits jobs. A ValueError is the client's fault, and any other error ours."""

    def __init__(self, model: Any, processor: Any, send: Any) -> None:
        super().__init__(model, processor, send)
        self._grammars = Grammars(getattr(processor, "tokenizer", processor), vocabulary_of(model))

    def generate(self, request_id: int, inputs: Inputs, job: Any, stream: bool) -> None:
        matcher = self._grammars.matcher(job.grammar, job.ends) if job.grammar else None
        request = Request(self.model, request_id, _prompt_in(inputs), job, matcher)
        self._check(request)
        self.count_tokens(prompt=len(request.prompt))
        self.send_results([request_id], [ADMITTED], [])
        self._start(request, inputs)

    def stats(self, request_id: int, stream: bool) -> None:
        self._end(request_id, self._stats() | {"active_requests": self.state()[0]})

    def _send(self, tokens: dict[Request, Token]) -> None:
        self.count_tokens(generated=len(tokens))
        self.send_results([request.number for request in tokens], list(tokens.values()), [])

    def _end(self, number: int | None, result: object) -> None:
        self.send_results([], [], [(number, result)])

    def _check(self, request: Request) -> None:
        raise NotImplementedError

    def _start(self, request: Request, inputs: Inputs) -> None:
        raise NotImplementedError

    def _stats(self) -> dict[str, Any]:
        raise NotImplementedError


class Batched(_Runner):
    """Through transformers' batching loop."""

    def __init__(self, model: Any, processor: Any, send: Any, engine: Engine) -> None:
        super().__init__(model, processor, send)
        self.engine = engine
        engine.step.on_tokens = self._send
        threading.Thread(target=self._send_ends, name="ends", daemon=True).start()
        _logger.info("%s", engine.table())

    def cancel(self, request_id: int) -> None:
        self.engine.manager.cancel_request(str(request_id))

    def state(self) -> tuple[int, int, str]:
        scheduler = self.engine.manager.batch_processor.scheduler
        return len(scheduler.active_requests), len(scheduler.waiting_requests), ""

    def _check(self, request: Request) -> None:
        if (request.job.config.num_beams or 1) > 1:
            raise ValueError("generation_config: num_beams needs --no-continuous-batching")
        self.engine.room_for(request)

    def _start(self, request: Request, inputs: Inputs) -> None:
        self.engine.add(request)

    def _stats(self) -> dict[str, Any]:
        return self.engine.stats()

    def _send_ends(self) -> None:
        manager = self.engine.manager
        while (result := manager.get_result(timeout=0.5)) or manager.is_running():
            if result:
                self._end(int(result.request_id), result.error and RuntimeError(result.error))
        if cause := manager.background_thread_status.fatal_error:  # The server then stops.
            self._end(None, EngineDeadError(f"the batching loop has died: {cause}"))


class InTurn(_Runner):
    """Through `generate`, with `moegraph.enable`."""

    def __init__(self, model: Any, processor: Any, send: Any) -> None:
        try:
            self._handle = attach(model, None)
        except TypeError as error:
            raise Unservable(error) from None
        parts = self._handle.parts()
        if not parts["graphs"].active:
            raise Unservable(f"nothing of moegraph would be active: {parts['graphs'].detail}")
        if not parts["sampler"].active:
            raise Unservable(parts["sampler"].detail)
        super().__init__(model, processor, send)
        self._sampler = BatchSampler(vocabulary_of(model), model.device)
        self._failed = 0
        # Each job brings the model's settings, which `generate` must not apply a second time.
        model.generation_config = transformers.GenerationConfig()  # type: ignore[no-untyped-call]

    def _check(self, request: Request) -> None:
        job = request.job
        draws = job.seed is not None or job.top_logprobs is not None
        if (job.config.num_beams or 1) > 1 and (draws or job.adjusts_logits):
            raise ValueError(
                "generation_config: num_beams goes with no seed, logprobs, grammar, logit_bias, "
                "frequency_penalty or presence_penalty"
            )

    def _start(self, request: Request, inputs: Inputs) -> None:
        self.submit(request.number, self._answer, (request, inputs), stream=False)

    def _stats(self) -> dict[str, Any]:
        return self._handle.stats() | {"failed_requests": self._failed}

    def _answer(self, model: Any, _: object, request: Request, inputs: Inputs) -> None:
        def has_left(*_: object, **__: object) -> bool:
            return request.number in self.cancelled_request_ids

        def draw(_: Tensor, logits: Tensor) -> Tensor:
            """Leaves `generate` no choice but the token that a batch would have drawn."""
            turn = Draw(request, len(request.answer), lambda: request.answer)
            token = self._sampler(logits, [turn]).outcomes[request]
            if isinstance(token, str):
                self._failed += 1
                raise RuntimeError(token)
            request.answer.append(token.id)
            self._send({request: token})
            return (torch.arange(logits.shape[1], device=logits.device) == token.id).float()[None]

        job = request.job
        arguments = {name: _as_batch(value, model.device) for name, value in inputs.items()}
        arguments |= {"stopping_criteria": [has_left], "eos_token_id": job.ends or None}
        if (job.config.num_beams or 1) > 1:
            beams = model.generate(**arguments, generation_config=copy.copy(job.config))
            for token in beams[0, len(request.prompt) :].tolist():
                self._send({request: Token(token)})
        else:
            length = job.config.max_new_tokens
            model.generate(**arguments, max_new_tokens=length, logits_processor=[draw])


def _prompt_in(inputs: Inputs) -> list[int]:
    ids = inputs["input_ids"]
    prompt: list[int] = ids if isinstance(ids, list) else ids[0].tolist()
    return prompt


def _as_batch(value: Any, device: torch.device) -> Any:
    """A server that meant to batch sends lists of tokens."""
    if isinstance(value, list) and all(type(each) is int for each in value):
        return torch.tensor([value], device=device)
    return value.to(device) if isinstance(value, Tensor) else value
