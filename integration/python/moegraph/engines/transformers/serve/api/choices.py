"""A reply with several choices, whole or as a stream, as chats and completions give it."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Protocol

from fastapi.responses import JSONResponse
from starlette.responses import Response
from transformers.cli.serving.utils import EventStream

from moegraph.engines.transformers.serve.api.answer import Answer, Item
from moegraph.engines.transformers.serve.api.errors import error_of
from moegraph.engines.transformers.serve.api.fields import Ask

Start = Callable[[Callable[[Item], None]], Answer]


class Writer(Protocol):
    """Gives a choice's JSON, apart from its index and its reason to finish."""

    def add(self, item: Item) -> None: ...

    def take(self, is_chunk: bool) -> dict[str, Any]:
        """What was added since the last call."""


async def reply(
    ask: Ask,
    head: dict[str, Any],
    prompt_tokens: int,
    starts: Sequence[Start],
    writers: Sequence[Writer],
) -> Response:
    """`head` has the reply's id, object and model."""
    items: asyncio.Queue[tuple[int, Item]] = asyncio.Queue()
    answers = [
        start(lambda item, at=at: items.put_nowait((at, item)))  # type: ignore[misc]
        for at, start in enumerate(starts)
    ]
    for answer in answers:
        if refusal := await asyncio.shield(answer.admission):
            raise refusal
    head = head | {"created": int(time.time())}

    def choice(at: int, has_ended: bool) -> dict[str, Any]:
        reason = answers[at].finish_reason if has_ended else None
        return {"index": at, **writers[at].take(ask.stream), "finish_reason": reason}

    def usage() -> dict[str, int]:
        new = sum(answer.total_tokens for answer in answers)
        counts = {"prompt_tokens": prompt_tokens, "completion_tokens": new}
        return counts | {"total_tokens": prompt_tokens + new}

    async def progress() -> AsyncIterator[tuple[int, Item]]:
        left = len(answers)
        while left:
            at, item = await items.get()
            if isinstance(item, Exception):
                raise item
            writers[at].add(item)
            left -= item is None
            yield at, item

    async def events() -> AsyncIterator[str]:
        try:
            async for at, item in progress():
                if not isinstance(item, tuple):  # A token's logprobs go with its text.
                    yield event_of(head | {"choices": [choice(at, item is None)]})
        except Exception as error:
            yield event_of(error_of(error)[1])
            return
        if ask.stream_options.include_usage:
            yield event_of(head | {"choices": [], "usage": usage()})
        yield "data: [DONE]\n\n"

    if ask.stream:
        return EventStream(events(), media_type="text/event-stream")
    async for _ in progress():
        pass
    choices = [choice(at, True) for at in range(len(answers))]
    return JSONResponse(head | {"choices": choices, "usage": usage()})


def event_of(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
