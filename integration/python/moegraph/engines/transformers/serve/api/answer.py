"""One answer, from the tokens that the model's process sends to what a client is told."""

import asyncio
import json
from collections.abc import Callable, Sequence
from typing import Any

from transformers.cli.serving.utils import ReasoningText, ToolCall

from moegraph.engines.transformers.serve.api.grammars import Tools
from moegraph.engines.transformers.serve.api.text import CallFilter, Decoder, StopFilter
from moegraph.engines.transformers.serve.job import ADMITTED, Job, Token

# Text, which may be `ReasoningText`; a call; a token with logprobs; and last None or an error.
Item = str | ToolCall | Token | Exception | None
_NO_TOOLS = Tools([], is_required=False, is_single=False)


class Answer:
    """Starts at once, and is dropped when the task that made it ends, as after a hang-up."""

    def __init__(
        self,
        engine: Any,
        inputs: dict[str, Any],
        job: Job,
        decoder: Decoder,
        stops: Sequence[str],
        emit: Callable[[Item], None],
        tools: Tools = _NO_TOOLS,
    ) -> None:
        self.total_tokens = 0
        self.finish_reason = "length"
        # Its result is the error for which the job was refused, or None.
        self.admission: asyncio.Future[Exception | None] = asyncio.Future()
        self._decoder, self._emit, self._ends = decoder, emit, job.ends
        self._stops = StopFilter(stops)
        self._names, self._is_single = [f.name for f in tools.functions], tools.is_single
        self._calls = CallFilter([] if decoder.has_parser else self._names)
        self._has_called = self._has_ended = False
        self._task = asyncio.create_task(self._run(engine, inputs, job))
        owner = asyncio.current_task()
        assert owner
        owner.add_done_callback(lambda _: self.cancel())

    def cancel(self) -> None:
        self._task.cancel()

    def put_token(self, token: Any) -> None:
        """The server calls it with each thing that the runner sends."""
        if token == ADMITTED:
            self.admission.set_result(None)
            return
        if self._has_ended:
            return
        self.total_tokens += 1
        if is_end := token.id in self._ends:
            self.finish_reason = "stop"
        elif token.logprob is not None:
            self._emit(token)
        self._filter(self._decoder.feed(token.id, is_end))
        if self._stops.has_stopped:
            self.cancel()
            self._end()

    async def _run(self, engine: Any, inputs: dict[str, Any], job: Job) -> None:
        try:
            await engine._send_request("generate", (dict(inputs), job), self)
            self._filter(self._decoder.flush())
            self._end()
        except Exception as error:
            if not self.admission.done():
                self.admission.set_result(error)
            self._emit(error)

    def _filter(self, pieces: list[str | ToolCall]) -> None:
        for piece in pieces:
            if isinstance(piece, ToolCall) and piece.name not in self._names:
                piece = f'{{"name": {json.dumps(piece.name)}, "arguments": {piece.arguments}}}'
            if isinstance(piece, str) and not isinstance(piece, ReasoningText):
                piece = self._calls.feed(self._stops.feed(piece))
            self._pass_on(piece)

    def _pass_on(self, piece: str | ToolCall) -> None:
        if isinstance(piece, ToolCall):
            if self._is_single and self._has_called:
                return
            self._has_called = True
        if piece:
            self._emit(piece)

    def _end(self) -> None:
        self._has_ended = True
        for piece in [self._calls.feed(self._stops.flush()), *self._calls.flush()]:
            self._pass_on(piece)
        if self._stops.has_stopped:
            self.finish_reason = "stop"
        if self._has_called and self.finish_reason == "stop":
            self.finish_reason = "tool_calls"
        self._emit(None)
