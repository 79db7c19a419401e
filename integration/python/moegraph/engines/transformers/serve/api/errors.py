"""Errors in OpenAI's form, whose message clients show."""

from typing import Any

from fastapi.responses import JSONResponse
from transformers.cli.serving.utils import EngineDeadError


def error_of(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body. A ValueError is the client's fault."""
    if isinstance(error, ValueError):
        return 400, {"error": {"type": "invalid_request_error", "message": str(error)}}
    status = 503 if isinstance(error, EngineDeadError) else 500
    return status, {"error": {"type": "server_error", "message": str(error)}}


def response_to(error: Exception, status: int | None = None) -> JSONResponse:
    usual, body = error_of(error)
    return JSONResponse(body, status or usual)
