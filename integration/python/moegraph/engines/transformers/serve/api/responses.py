"""/v1/responses: transformers writes the events, from an answer of ours."""

import asyncio
import json
from collections.abc import AsyncIterator
from types import SimpleNamespace
from typing import Any

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.utils import EventStream, _StreamError

from moegraph.engines.transformers.serve.api.answer import Answer, Item
from moegraph.engines.transformers.serve.api.choices import event_of
from moegraph.engines.transformers.serve.api.endpoint import Endpoint
from moegraph.engines.transformers.serve.api.fields import Response, ResponseFormat, Tool
from moegraph.engines.transformers.serve.api.grammars import Grammar, Tools, grammar_of

_Event = dict[str, Any]


class ResponsesEndpoint(Endpoint, ResponseHandler):
    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        ask, engine = self.read(Response, body), self.engine
        shown = (self._normalize_tools(ask.tools) or []) if ask.tool_choice == "auto" else []
        tools, grammar = _constraints_of(ask, shown)
        options = {"tools": shown or None, "chat_template_kwargs": ask.chat_template_kwargs}
        inputs = await self.render("input", self._messages_of(ask), options)
        compiled = await self.compiler.compiled(grammar)
        (job,) = self.jobs(ask, inputs, ask.max_output_tokens, 1, grammar=compiled)
        self._log_request(request_id, engine, inputs, job.config.to_diff_dict(), ask.stream, body)

        items: asyncio.Queue[Any] = asyncio.Queue()

        def emit(item: Item) -> None:
            items.put_nowait(_StreamError(str(item)) if isinstance(item, Exception) else item)

        decoder = self.chat_decoder(inputs, job, shown)
        answer = Answer(engine, inputs, job, decoder, self.stops(ask), emit, tools)
        if refusal := await asyncio.shield(answer.admission):
            raise refusal
        # An engine whose answer has started, and has no response template left to be parsed by.
        started: Any = SimpleNamespace(
            processor=None,
            model_config=SimpleNamespace(model_type=None),
            model_id=engine.model_id,
            generate_streaming=lambda *_, **__: (items, answer),
        )
        echoed = {"parallel_tool_calls": ask.parallel_tool_calls}
        events = _events_of(self._streaming(request_id, started, echoed, inputs, {}), answer)
        if ask.stream:
            return EventStream((event_of(e) async for e in events), media_type="text/event-stream")
        async for event in events:
            response = event.get("response", {})
        if response.get("error"):
            raise RuntimeError(response["error"]["message"])
        return JSONResponse(response)

    def _messages_of(self, ask: Response) -> list[dict[str, Any]]:
        try:
            messages = self._normalize_input({"input": ask.input})
        except (KeyError, TypeError, AttributeError, HTTPException) as error:
            raise ValueError(f"input: {type(error).__name__}: {error}") from None
        instructions = [{"role": "system", "content": ask.instructions}]
        return instructions + messages if ask.instructions else messages


async def _events_of(stream: Any, answer: Answer) -> AsyncIterator[_Event]:
    """transformers would call an answer that was cut short complete."""
    async for chunk in stream.body_iterator:
        for line in filter(None, chunk.split("\n\n")):
            event = json.loads(line.removeprefix("data: "))
            if event["type"] == "response.completed" and answer.finish_reason == "length":
                event["type"], why = "response.incomplete", {"reason": "max_output_tokens"}
                event["response"] |= {"status": "incomplete", "incomplete_details": why}
            yield event


def _constraints_of(ask: Response, shown: list[dict[str, Any]]) -> tuple[Tools, Grammar | None]:
    """They are a chat's, but for the format's schema, whose fields stand beside its type."""
    if any(tool.get("type") != "function" for tool in ask.tools):
        raise ValueError("tools: only functions are supported")
    functions = [Tool.read(tool, within="tools").function for tool in shown]
    tools = Tools(functions, is_required=False, is_single=not ask.parallel_tool_calls)
    fields = dict(ask.text.format)
    chats = {"type": fields.pop("type", None), "json_schema": fields or None}
    return tools, grammar_of(ResponseFormat.read(chats, within="text.format"), tools, "text.format")
