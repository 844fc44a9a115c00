"""Errors in OpenAI's shape."""

from typing import Any

from starlette.exceptions import HTTPException

from headrace.core.errors import EngineError, RequestError


class UnknownModelError(RequestError):
    pass


def status_and_body(error: Exception) -> tuple[int, dict[str, Any]]:
    """A caller's mistake must be a 4xx: the SDKs retry anything else."""
    param = code = None
    if isinstance(error, RequestError):
        status, message, param, code = (
            404 if isinstance(error, UnknownModelError) else 400,
            str(error),
            error.param,
            error.code,
        )
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = 500, str(error) if isinstance(error, EngineError) else "internal error; see the server's log"
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
