"""The server's two ways from a request's handler to the model, each passing on its settings."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fastapi.responses import JSONResponse
from torch import Tensor
from transformers import LogitsProcessorList

# mypy sees the current transformers, whose server lacks these.
from transformers.cli.serving.utils import (  # type: ignore[attr-defined]
    CBGenerateManager,
    CBWorkerDeadError,
    GenerateManager,
)

from moegraph.engines.transformers.generate.handle import attach
from moegraph.engines.transformers.serve import settings
from moegraph.engines.transformers.serve.engine import Engine


class RequestError(Exception):
    """Is answered in OpenAI's form, whose message clients show."""

    def __init__(self, status: int, kind: str, cause: Exception) -> None:
        self.response = JSONResponse({"error": {"type": kind, "message": str(cause)}}, status)


@contextmanager
def bad_request() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers' processors raise all kinds for bad values.
        raise RequestError(400, "invalid_request_error", error) from None


class Batched(CBGenerateManager):  # type: ignore[misc]
    """Through the engine's batching loop."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.stats = engine.stats
        self._engine = engine
        self._numbers = itertools.count()
        self._keywords: dict[str, Any] = {}
        self._cb = engine.manager
        self._add_request = engine.manager.add_request
        engine.manager.add_request = self._add_soon

    def generate_streaming(
        self, model: Any, processor: Any, inputs: Any, config: Any, request_id: str, **options: Any
    ) -> Any:
        name = self._admit(inputs, config, request_id)
        return super().generate_streaming(model, processor, inputs, config, name, **options)

    async def generate_non_streaming(
        self, model: Any, processor: Any, inputs: Any, config: Any, request_id: str
    ) -> Any:
        name = self._admit(inputs, config, request_id)
        try:
            return await super().generate_non_streaming(model, processor, inputs, config, name)
        except CBWorkerDeadError:
            raise
        except RuntimeError as error:  # This request alone has failed.
            raise RequestError(500, "server_error", error) from None

    def _admit(self, inputs: Any, config: Any, request_id: str) -> str:
        with bad_request():
            # Nothing is awaited between this and `_add_soon`, so one place is enough.
            self._keywords = self._engine.admit(inputs["input_ids"], config)
        return f"{request_id}#{next(self._numbers)}"  # Clients may choose the same id.

    def _add_soon(self, *args: Any, request_id: str, **options: Any) -> str:
        # A stream's listener is registered after this call, and would miss a very short answer.
        add = partial(self._add_request, *args, request_id=request_id, **options, **self._keywords)
        asyncio.get_running_loop().call_soon(add)
        return request_id


class OneAtATime(GenerateManager):  # type: ignore[misc]
    """Through `generate`, with `moegraph.enable`."""

    def __init__(self, model: Any) -> None:
        self.handle = attach(model, None)
        super().__init__()

    def stats(self) -> dict[str, Any]:
        return self.handle.stats()

    def generate_streaming(
        self, model: Any, processor: Any, inputs: Any, config: Any, request_id: str, **options: Any
    ) -> Any:
        inputs = self._admit(model, inputs, config)
        return super().generate_streaming(model, processor, inputs, config, request_id, **options)

    async def generate_non_streaming(
        self, model: Any, processor: Any, inputs: Any, config: Any, request_id: str
    ) -> Any:
        inputs = self._admit(model, inputs, config)
        return await super().generate_non_streaming(model, processor, inputs, config, request_id)

    def _admit(self, model: Any, inputs: Any, config: Any) -> dict[str, Any]:
        """Returns the arguments of `generate`."""
        self.handle = attach(model, None)  # After /reset, the server loads a new one.
        with bad_request():
            settings.normalize(config, model.config.get_text_config().vocab_size)
        arguments = dict(inputs)
        if config.seed is not None:
            arguments["seeds"] = [config.seed]
        if config.presence_penalty:
            penalize = _presence_penalty(config.presence_penalty, inputs["input_ids"].shape[1])
            arguments["logits_processor"] = LogitsProcessorList([penalize])
        return arguments


def _presence_penalty(penalty: float, prompt_length: int) -> Callable[[Tensor, Tensor], Tensor]:
    def penalize(tokens: Tensor, logits: Tensor) -> Tensor:
        present = tokens[:, prompt_length:]
        return logits.scatter(1, present, logits.gather(1, present) - penalty)

    return penalize
