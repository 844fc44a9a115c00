"""Errors as each dialect shapes them. A caller's mistake must be a 4xx: the SDKs retry anything else."""

from fastapi import Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from headrace.api.http import json_response
from headrace.core.errors import ContextLengthError, EngineError, OverloadError, RequestError
from headrace.core.fields import Json

RETRY_SECONDS = 5
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class UnknownModelError(RequestError):
    def __init__(self, served: str) -> None:
        super().__init__(f"this server has no such model; it serves {served}", "model", "model_not_found")


def error_response(path: str, error: Exception) -> Response:
    body = anthropic_error(error) if path.startswith("/v1/messages") else openai_error(error)
    response = json_response(body, _status_and_message(error)[0])
    response.headers.update(getattr(error, "headers", None) or {})
    if response.status_code in (429, 503):
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    return response


def openai_error(error: Exception) -> Json:
    status, message = _status_and_message(error)
    param, code = (error.param, error.code) if isinstance(error, RequestError) else (None, _OPENAI_CODES.get(status))
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def anthropic_error(error: Exception) -> Json:
    status, message = _status_and_message(error)
    if isinstance(error, ContextLengthError):  # a prompt that fills the context is one token too long for any reply
        maximum = min(error.max_model_len, error.num_prompt_tokens - 1)
        message = f"prompt is too long: {error.num_prompt_tokens} tokens > {maximum} maximum"
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _status_and_message(error: Exception) -> tuple[int, str]:
    if isinstance(error, RequestError):
        return 404 if isinstance(error, UnknownModelError) else 400, str(error)
    if isinstance(error, OverloadError):
        return 429, f"the server is full: {error}"
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, ClientDisconnect):
        return 499, "the client went away"
    return 500, str(error) if isinstance(error, EngineError) else "internal error; see the server's log"
