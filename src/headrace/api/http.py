"""Helpers for every route, which read a request's body and write JSON and server-sent events (SSE)."""

import asyncio
import codecs
from collections.abc import AsyncIterable, Iterable, Iterator
from itertools import chain
from typing import Any, TypeVar

from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ValidationError

from headrace.api.json_output import CHUNK_BYTES, dump_json, in_chunks, iter_json
from headrace.core.errors import RequestError, as_request_error
from headrace.core.json_input import (
    MAX_TEXT_CHARACTERS,
    check_json_size,
    check_text_length,
    count_wide_characters,
    parse_json,
)
from headrace.core.sizes import format_size

MAX_BODY_BYTES = 64_000_000
# A client is dropped once it has sent no more of its body, or read no more of the response, for this long.
CLIENT_TIMEOUT_SECONDS = 120

Body = TypeVar("Body", bound=BaseModel)


async def read_body(request: Request, max_bytes: int | None = None) -> bytearray:
    """Reads a body within the limits on size and time, and drops a byte order mark."""
    if request.headers.get("content-encoding", "").strip().lower() not in ("", "identity"):
        advice = "a compressed body is not supported: send it without Content-Encoding"
        raise HTTPException(415, advice, {"Accept-Encoding": "identity"})
    max_bytes = max_bytes or MAX_BODY_BYTES
    too_large = f"the body must be at most {format_size(max_bytes)}"
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise HTTPException(413, too_large)
    body = bytearray()
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS) as timeout:
            async for piece in request.stream():
                body += piece
                timeout.reschedule(loop.time() + CLIENT_TIMEOUT_SECONDS)
                if len(body) > max_bytes:
                    raise HTTPException(413, too_large)
    except TimeoutError as error:
        raise HTTPException(408, "the rest of the body did not come") from error
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]
    return body


def parse_body(body_type: type[Body], body: bytes | bytearray) -> Body:
    """Parses and validates a JSON body. A large one takes a while, so call this off the event loop."""
    check_json_size([body], "a request")
    try:
        fields = parse_json(body)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from error
    if len(body) > MAX_TEXT_CHARACTERS:
        check_text_length(count_wide_characters(fields))
    try:
        return body_type.model_validate(fields)
    except ValidationError as error:
        raise as_request_error(error) from error


def json_response(content: Any, status: int = 200) -> Response:
    return Response(dump_json(content), status, media_type="application/json")


def large_json_response(content: Any) -> Response:
    """Streams large JSON in chunks. It serialises the first chunk before it returns, so call it off the event loop."""
    chunks = in_chunks(iter_json(content))
    first = next(chunks)
    if len(first) < CHUNK_BYTES:
        return Response(first, media_type="application/json")
    return StreamingResponse(chain([first], chunks), media_type="application/json")


def sse_event(data: Any) -> bytes:
    return b"data: " + _escape_line_separators(dump_json(data)) + b"\n\n"


def large_sse_event(data: Any) -> Iterator[bytes]:
    """Yields the same bytes as `sse_event`, in pieces."""
    yield b"data: "
    yield from map(_escape_line_separators, iter_json(data))
    yield b"\n\n"


def _escape_line_separators(text: bytes) -> bytes:
    """Escapes Unicode's line separators in JSON. Clients such as httpx would otherwise split an event at them."""
    if not text.isascii():
        for separator in "\x85\u2028\u2029":
            text = text.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return text


def typed_sse_event(kind: str, **fields: Any) -> bytes:
    """Returns an event that names its type in an `event:` line and in its data, as Messages and Responses do."""
    return f"event: {kind}\n".encode() + sse_event({"type": kind, **fields})


def sse_response(events: AsyncIterable[bytes] | Iterable[bytes]) -> Response:
    # The second header keeps nginx from holding the events back.
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, media_type="text/event-stream", headers=headers)
