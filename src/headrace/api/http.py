"""What every route needs: reading a body, and writing JSON and server-sent events."""

import codecs
from collections.abc import AsyncIterator
from typing import Any, TypeVar

from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from headrace.core.errors import RequestError, describe
from headrace.core.sizes import format_size

MAX_BODY_BYTES = 64_000_000
KEEP_ALIVE = b": keep-alive\n\n"

Body = TypeVar("Body", bound=BaseModel)


async def read_body(request: Request) -> bytes:
    too_large = HTTPException(413, f"the body must be at most {format_size(MAX_BODY_BYTES)}")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body.removeprefix(codecs.BOM_UTF8))


def parse(kind: type[Body], body: bytes) -> Body:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        place = error.errors(include_input=False)[0]["loc"]
        raise RequestError(describe(error), str(place[0]) if place else None) from error


def json_response(content: Any, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type="application/json")


def event(data: Any) -> bytes:
    return b"data: " + to_json(data) + b"\n\n"


def event_stream(events: AsyncIterator[bytes]) -> Response:
    # The second header keeps nginx from holding the events back.
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, media_type="text/event-stream", headers=headers)
