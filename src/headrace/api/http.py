"""What every route needs: reading a body, and writing JSON and server-sent events."""

import asyncio
import codecs
from collections.abc import AsyncIterable, Iterable
from typing import Any, TypeVar

from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from headrace.core.errors import refusal
from headrace.core.sizes import format_size

MAX_BODY_BYTES = 64_000_000
PATIENCE_SECONDS = 120  # with a client that sends nothing more of its body, or reads nothing more of the response

Body = TypeVar("Body", bound=BaseModel)


async def read_body(request: Request) -> bytes:
    too_large = HTTPException(413, f"the body must be at most {format_size(MAX_BODY_BYTES)}")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body, loop = bytearray(), asyncio.get_running_loop()
    try:
        async with asyncio.timeout(PATIENCE_SECONDS) as patience:
            async for piece in request.stream():
                body += piece
                patience.reschedule(loop.time() + PATIENCE_SECONDS)
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError as error:
        raise HTTPException(408, "the rest of the body did not come") from error
    return bytes(body.removeprefix(codecs.BOM_UTF8))


def parse(kind: type[Body], body: bytes) -> Body:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        raise refusal(error) from error


def json_response(content: Any, status: int = 200) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, media_type="application/json")


def event(data: Any) -> bytes:
    text = to_json(data, inf_nan_mode="null")
    if not text.isascii():  # clients that read lines as httpx does would end one at each of these
        for separator in "\x85\u2028\u2029":
            text = text.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"data: " + text + b"\n\n"


def typed_event(kind: str, **fields: Any) -> bytes:
    return f"event: {kind}\n".encode() + event({"type": kind, **fields})


def event_stream(events: AsyncIterable[bytes] | Iterable[bytes]) -> Response:
    # The second header keeps nginx from holding the events back.
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, media_type="text/event-stream", headers=headers)
