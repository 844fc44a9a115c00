"""The routes through which `headrace trace` profiles a running server. Only that command should rely on them.

A trace shows the sizes and times of other people's requests, and pauses them to measure the machine, so only a process
on the server's own machine may start one. A caller's address proves nothing, because a reverse proxy also calls from
loopback. So the routes need a token, which the server hands out on a second loopback port. No proxy forwards that
port, and no web page can read from it.
"""

import asyncio
import hmac
import json
import secrets
from collections.abc import Callable
from typing import Annotated, Protocol

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel, Field
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.api.http import json_response, parse_body, read_body

MAX_TRACE_SECONDS = 60
MAX_BODY_BYTES = 1000
MAX_ROUTE_CHARACTERS = 64  # A trace keeps this much of each request's path.
TOKEN_BYTES = 16
TOKEN_PORT_SECONDS = 10  # The token's port is closed again after this long.


class Profiler(Protocol):
    """A trace that has been started. The API knows only this much of it, so that serving imports no instrument."""

    @property
    def is_recording(self) -> bool:
        """False once the trace has been stopped, or has reached its limit of time or size."""

    def record_request(self, route: str) -> Callable[[], None]:
        """Records that a request has arrived. Returns a function to call whenever a part of its response is sent."""

    def stop(self) -> dict[str, str]:
        """Ends the trace, and returns each worker's capture as JSON, by the worker's name. It blocks."""


class _TokenBody(BaseModel):
    token: str = ""


class _StartTraceBody(_TokenBody):
    seconds: Annotated[float, Field(gt=0, le=MAX_TRACE_SECONDS)]  # The trace stops by itself after this long.


class TraceMiddleware:
    """Adds the /trace routes to an app, and while a trace runs, records the timing of the app's other requests."""

    def __init__(self, app: FastAPI, start_profiler: Callable[[float], Profiler]) -> None:
        """`start_profiler` starts a trace of at most that many seconds. It may block, and is called on a thread."""
        self._app: ASGIApp = app
        self._start_profiler = start_profiler
        self._profiler: Profiler | None = None
        self._lock = asyncio.Lock()
        self._token_port = _TokenPort()
        app.post("/trace/token-port", include_in_schema=False)(self._open_token_port)
        app.post("/trace/start", include_in_schema=False)(self._start)
        app.post("/trace/stop", include_in_schema=False)(self._stop)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (self._profiler and self._profiler.is_recording and scope["path"].startswith("/v1/")):
            return await self._app(scope, receive, send)
        record_sent = self._profiler.record_request(scope["path"][:MAX_ROUTE_CHARACTERS])

        async def send_and_record(message: Message) -> None:
            await send(message)
            if message["type"] == "http.response.body":
                record_sent()

        return await self._app(scope, receive, send_and_record)

    async def _open_token_port(self) -> Response:
        return json_response({"port": await self._token_port.open()})

    async def _start(self, request: Request) -> Response:
        body = await self._read_authorized_body(request)
        seconds = parse_body(_StartTraceBody, body).seconds
        async with self._lock:
            if self._profiler and self._profiler.is_recording:
                raise HTTPException(409, "this server is being traced already")
            self._profiler = await asyncio.to_thread(self._start_profiler, seconds)
        return json_response({})

    async def _stop(self, request: Request) -> Response:
        await self._read_authorized_body(request)
        async with self._lock:
            profiler = self._profiler
            if not profiler:
                raise HTTPException(409, "no trace was started")
            self._profiler = None
            captures = await asyncio.to_thread(profiler.stop)
        # Each capture is large and is JSON already, so the response is joined as text.
        members = ",".join(f"{json.dumps(name)}:{capture}" for name, capture in captures.items())
        return Response(f"{{{members}}}", media_type="application/json")

    async def _read_authorized_body(self, request: Request) -> bytearray:
        body = await read_body(request, MAX_BODY_BYTES)
        self._token_port.require(parse_body(_TokenBody, body or b"{}").token)
        return body


class _TokenPort:
    """A loopback port that is opened on request, and sends the token to whoever connects to it."""

    def __init__(self) -> None:
        self._token = secrets.token_bytes(TOKEN_BYTES)
        self._server: asyncio.Server | None = None
        self._lock = asyncio.Lock()
        self._close_timer: asyncio.TimerHandle | None = None

    async def open(self) -> int:
        """Opens the port, or keeps it open for longer, and returns its number."""
        async with self._lock:
            if self._close_timer:
                self._close_timer.cancel()
            if self._server is None or not self._server.is_serving():
                self._server = await asyncio.start_server(self._send_token, "127.0.0.1", 0)
            self._close_timer = asyncio.get_running_loop().call_later(TOKEN_PORT_SECONDS, self._server.close)
            return int(self._server.sockets[0].getsockname()[1])

    def require(self, token: str) -> None:
        if not hmac.compare_digest(token.encode(), self._token.hex().encode()):
            raise HTTPException(403, "a server can be traced only by `headrace trace` on its own machine")

    def _send_token(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(self._token)
        writer.close()
