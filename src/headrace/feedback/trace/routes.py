"""The routes through which `headrace trace` records a running server. Only that command should rely on them."""

import asyncio
import json
from typing import Annotated

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel, Field
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.api.http import json_response, parse_body, read_body
from headrace.feedback.trace.access import TokenPort
from headrace.feedback.trace.capture import MAX_TRACE_SECONDS, Exchange, now
from headrace.feedback.trace.session import ProfilerSession
from headrace.service.service import Service

MAX_BODY_BYTES = 1000


class _Authorised(BaseModel):
    token: str = ""


class _Start(_Authorised):
    seconds: Annotated[float, Field(gt=0, le=MAX_TRACE_SECONDS)]  # after which it stops by itself


class Traceable:
    """An app with those routes. While a trace runs, it also notes each request and each piece of its response."""

    def __init__(self, app: FastAPI, service: Service) -> None:
        self._app: ASGIApp = app
        self._service, self._turn = service, asyncio.Lock()
        self._tape: ProfilerSession | None = None
        self._token_port = TokenPort()
        app.post("/trace/token-port", include_in_schema=False)(self._open_token_port)
        app.post("/trace/start", include_in_schema=False)(self._start)
        app.post("/trace/stop", include_in_schema=False)(self._stop)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (self._tape and self._tape.is_recording and scope["path"].startswith("/v1/")):
            return await self._app(scope, receive, send)
        self._tape.exchanges.append(exchange := Exchange(scope["path"][:64], now(), []))

        async def note(message: Message) -> None:
            await send(message)
            if message["type"] == "http.response.body":
                exchange.sent.append(now())

        return await self._app(scope, receive, note)

    async def _open_token_port(self) -> Response:
        return json_response({"port": await self._token_port.open()})

    async def _start(self, request: Request) -> Response:
        body = await read_body(request, MAX_BODY_BYTES)
        self._token_port.require(parse_body(_Authorised, body or b"{}").token)
        seconds = parse_body(_Start, body).seconds
        async with self._turn:
            if self._tape and self._tape.is_recording:
                raise HTTPException(409, "this server is being traced already")
            self._tape = await asyncio.to_thread(ProfilerSession, self._service, seconds)
        return json_response({})

    async def _stop(self, request: Request) -> Response:
        body = await read_body(request, MAX_BODY_BYTES)
        self._token_port.require(parse_body(_Authorised, body or b"{}").token)
        async with self._turn:
            if not (tape := self._tape):
                raise HTTPException(409, "no trace was started")
            self._tape = None
            captures = await asyncio.to_thread(tape.stop)
        members = ",".join(f"{json.dumps(name)}:{capture}" for name, capture in captures.items())
        return Response(f"{{{members}}}", media_type="application/json")
