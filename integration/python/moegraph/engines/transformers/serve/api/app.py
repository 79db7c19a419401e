"""transformers' app, with our endpoints, and without what lets one client harm another."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response, StreamingResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from transformers.cli.serving.utils import Modality

from moegraph.engines.transformers.serve.api.chat import ChatEndpoint
from moegraph.engines.transformers.serve.api.completions import CompletionsEndpoint
from moegraph.engines.transformers.serve.api.errors import response_to
from moegraph.engines.transformers.serve.api.responses import ResponsesEndpoint

# They would stop the model, or run it beside its batching loop.
_REMOVED = ("/reset", "/load_model", "/v1/systemone", "/v1/audio/transcriptions")
# What a body may hold besides a prompt's text.
_SPARE_BYTES, _MEDIA_BYTES = 1 << 20, 32 << 20


def build(build_server: Callable[..., FastAPI], models: Any, chat: Any, **others: Any) -> FastAPI:
    """Takes the arguments of transformers' `build_server`."""
    shared = models, chat.generation_state, chat.chat_template_kwargs
    chat = ChatEndpoint(*shared)
    others["completion_handler"] = CompletionsEndpoint(*shared)
    others["response_handler"] = ResponsesEndpoint(*shared)
    app = build_server(models, chat, **others)
    app.router.routes[:] = [r for r in app.routes if getattr(r, "path", None) not in _REMOVED]

    @app.post("/load_model")
    async def load_model(body: dict[str, Any]) -> StreamingResponse:
        """`transformers chat` asks for this first."""
        models.get_engine(body.get("model"))  # refuses any other
        return StreamingResponse(models.load_model_streaming(None), media_type="text/event-stream")

    @app.get("/moegraph/stats")
    async def stats() -> Any:
        return await chat.engine._send_request("stats", ())

    def refusal(reason: str) -> Callable[..., Response]:
        return lambda *_: response_to(ValueError(reason))

    for kind in (ValueError, RuntimeError):
        app.add_exception_handler(kind, lambda _, error: response_to(error))
    app.add_exception_handler(RequestValidationError, refusal("the body is not a JSON object"))
    app.add_exception_handler(RecursionError, refusal("the body is nested too deeply"))
    has_media = chat.engine.modality is not Modality.LLM
    most = chat.most_prompt_bytes + (_MEDIA_BYTES if has_media else _SPARE_BYTES)
    app.add_middleware(_BodyLimit, most=most)
    return app


class _BodyLimit:
    """Refuses a body that is too large, before any of it is parsed."""

    def __init__(self, app: ASGIApp, most: int) -> None:
        self._app, self._most = app, most

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        announced, body = int(Headers(scope=scope).get("content-length", 0)), bytearray()
        message: Message = {"more_body": True}
        while message.get("more_body") and max(announced, len(body)) <= self._most:
            message = await receive()
            body += message.get("body", b"")
        if max(announced, len(body)) > self._most:
            refusal = ValueError(f"the body has more than {self._most} bytes")
            return await response_to(refusal, 413)(scope, receive, send)
        if message["type"] == "http.disconnect":
            return None
        unread = [{"type": "http.request", "body": bytes(body)}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send)
