"""/v1/chat/completions"""

import uuid
from functools import partial
from typing import Any

from starlette.responses import Response
from transformers.cli.serving.utils import (
    ReasoningText,
    ToolCall,
    prompt_length,
)

from moegraph.engines.transformers.serve.api.answer import Answer, Item
from moegraph.engines.transformers.serve.api.choices import reply
from moegraph.engines.transformers.serve.api.endpoint import Endpoint
from moegraph.engines.transformers.serve.api.fields import Chat
from moegraph.engines.transformers.serve.api.grammars import Tools, grammar_of
from moegraph.engines.transformers.serve.job import Job, Token


class ChatEndpoint(Endpoint):
    async def handle_request(self, body: dict[str, Any], request_id: str) -> Response:
        chat, engine = self.read(Chat, body), self.engine
        if chat.top_logprobs and not chat.logprobs:
            raise ValueError("top_logprobs: it needs logprobs to be true")
        self.check_bans(chat, chat.n)
        tools = Tools.of(chat)
        grammar = grammar_of(chat.response_format, tools)
        names = [function.name for function in tools.functions]
        shown = [tool for tool in body.get("tools") or [] if tool["function"]["name"] in names]
        options = {"tools": shown or None, "chat_template_kwargs": self._template_kwargs(chat)}
        inputs = await self.render("messages", body["messages"], options)
        token_bytes = await self.token_bytes() if chat.logprobs else None
        compiled = await self.compiler.compiled(grammar)

        length = chat.max_completion_tokens or chat.max_tokens
        top_logprobs = chat.top_logprobs if chat.logprobs else None
        jobs = self.jobs(chat, inputs, length, chat.n, top_logprobs=top_logprobs, grammar=compiled)
        self._log_request(
            request_id, engine, inputs, jobs[0].config.to_diff_dict(), chat.stream, body
        )

        def start(job: Job, emit: Any) -> Answer:
            decoder = self.chat_decoder(inputs, job, shown)
            return Answer(engine, inputs, job, decoder, self.stops(chat), emit, tools)

        kind = "chat.completion.chunk" if chat.stream else "chat.completion"
        head = {"id": request_id, "object": kind, "model": engine.model_id}
        starts, writers = (
            [partial(start, job) for job in jobs],
            [_Writer(token_bytes) for _ in jobs],
        )
        return await reply(chat, head, prompt_length(inputs), starts, writers)

    def _template_kwargs(self, chat: Chat) -> dict[str, Any]:
        if chat.reasoning_effort is None:
            return chat.chat_template_kwargs
        if "reasoning_effort" not in str(self.engine.processor.chat_template):
            raise ValueError("reasoning_effort: the model's chat template takes none")
        return chat.chat_template_kwargs | {"reasoning_effort": chat.reasoning_effort}


class _Writer:
    def __init__(self, token_bytes: list[bytes] | None) -> None:
        """`token_bytes` are given if logprobs are asked for."""
        self._token_bytes = token_bytes
        self._items: list[Item] = []
        self._calls = 0
        self._role = {"role": "assistant"}  # for the first chunk alone

    def add(self, item: Item) -> None:
        self._items.append(item)

    def take(self, is_chunk: bool) -> dict[str, Any]:
        items, self._items = self._items, []
        message: dict[str, Any] = self._role
        self._role = {}
        calls = [self._call(item, is_chunk) for item in items if isinstance(item, ToolCall)]
        content = "".join(item for item in items if type(item) is str)
        if content or not is_chunk:
            message["content"] = content if content or not calls else None
        if reasoning := "".join(item for item in items if isinstance(item, ReasoningText)):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        scores = [self._scores(item) for item in items if isinstance(item, Token)]
        logprobs = None if self._token_bytes is None else {"content": scores, "refusal": None}
        return {"delta" if is_chunk else "message": message, "logprobs": logprobs}

    def _call(self, call: ToolCall, is_chunk: bool) -> dict[str, Any]:
        place = {"index": self._calls} if is_chunk else {}
        self._calls += 1
        function = {"name": call.name, "arguments": call.arguments}
        return {**place, "id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}

    def _scores(self, token: Token) -> dict[str, Any]:
        def entry(token_id: int, logprob: float | None) -> dict[str, Any]:
            assert self._token_bytes
            spelt = self._token_bytes[token_id]
            return {"token": spelt.decode(errors="replace"), "logprob": logprob, "bytes": [*spelt]}

        return entry(token.id, token.logprob) | {"top_logprobs": [entry(*e) for e in token.top]}
