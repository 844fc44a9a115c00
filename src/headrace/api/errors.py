"""Converts exceptions to OpenAI's and Anthropic's error responses.

A caller's mistake must get a 4xx status, because the SDKs retry anything else.
"""

from fastapi import Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from headrace.api.http import json_response
from headrace.core.errors import ContextLengthError, EngineError, OverloadError, RequestError
from headrace.core.fields import Json

RETRY_SECONDS = 5
CLIENT_CLOSED_REQUEST = 499  # This is nginx's status. It is only ever logged, since nobody is left to read it.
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
    def __init__(self, served_model_name: str) -> None:
        super().__init__(f"this server has no such model; it serves {served_model_name}", "model", "model_not_found")


def error_response(scope: Scope, error: Exception) -> Response:
    """Returns the error in the format of the API that the request's path belongs to, and records it for the log."""
    scope["request_record"].error = error
    status, _ = _status_and_message(error)
    body = anthropic_error(error) if scope["path"].startswith("/v1/messages") else openai_error(error)
    response = json_response(body, status)
    response.headers.update(getattr(error, "headers", None) or {})
    if status in (429, 503):
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    return response


def openai_error(error: Exception) -> Json:
    status, message = _status_and_message(error)
    param = None
    code = _OPENAI_CODES.get(status)
    if isinstance(error, RequestError):
        param = error.param
        code = error.code
    error_type = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": error_type, "param": param, "code": code}}


def anthropic_error(error: Exception) -> Json:
    status, message = _status_and_message(error)
    if isinstance(error, ContextLengthError):
        # Claude Code matches this wording. A prompt that exactly fills the context is reported as one token too long.
        maximum = min(error.max_model_len, error.num_prompt_tokens - 1)
        message = f"prompt is too long: {error.num_prompt_tokens} tokens > {maximum} maximum"
    error_type = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": error_type, "message": message}}


def loggable_reason(error: Exception) -> str:
    """Returns the error's message, without any part that may quote a prompt or a reply."""
    if isinstance(error, RequestError):
        return error.loggable_message
    if isinstance(error, EngineError):
        return "failed: " + str(error).partition(": ")[0]  # A grammar's failure goes on to quote the reply.
    if isinstance(error, OverloadError | HTTPException | ClientDisconnect):
        return _status_and_message(error)[1]
    return f"failed with {type(error).__name__}"


def _status_and_message(error: Exception) -> tuple[int, str]:
    if isinstance(error, UnknownModelError):
        return 404, str(error)
    if isinstance(error, RequestError):
        return 400, str(error)
    if isinstance(error, OverloadError):
        return 429, f"the server is full: {error}"
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, ClientDisconnect):
        return CLIENT_CLOSED_REQUEST, "cancelled by the client"
    if isinstance(error, EngineError):
        return 500, str(error)
    return 500, "internal error; see the server's log"
