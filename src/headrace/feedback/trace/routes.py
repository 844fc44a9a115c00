"""The routes through which `headrace trace` records a running server. Only that command should rely on them."""

import asyncio
import ipaddress
import json
from typing import Annotated

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel, Field
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.api.http import json_response, parse, read_body
from headrace.feedback.trace.capture import MOST_SECONDS, Exchange, now
from headrace.feedback.trace.tapes import Tape
from headrace.service.service import Service


class _Start(BaseModel):
    seconds: Annotated[float, Field(gt=0, le=MOST_SECONDS)]  # after which it stops by itself


class Traceable:
    """An app with those routes. While a trace runs, it also notes each request and each piece of its response."""

    def __init__(self, app: FastAPI, service: Service) -> None:
        self._app: ASGIApp = app
        self._service, self._turn = service, asyncio.Lock()
        self._tape: Tape | None = None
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

    async def _start(self, request: Request) -> Response:
        _require_loopback(request)
        seconds = parse(_Start, await read_body(request)).seconds
        async with self._turn:
            if self._tape and self._tape.is_recording:
                raise HTTPException(409, "this server is being traced already")
            self._tape = await asyncio.to_thread(Tape, self._service, seconds)
        return json_response({})

    async def _stop(self, request: Request) -> Response:
        _require_loopback(request)
        async with self._turn:
            if not (tape := self._tape):
                raise HTTPException(409, "no trace was started")
            self._tape = None
            captures = await asyncio.to_thread(tape.stop)
        members = ",".join(f"{json.dumps(name)}:{capture}" for name, capture in captures.items())
        return Response(f"{{{members}}}", media_type="application/json")


def _require_loopback(request: Request) -> None:
    """A trace shows the sizes and times of other people's requests, and pauses them to measure the machine."""
    try:
        address = ipaddress.ip_address(request.client.host if request.client else "")
        is_local = (getattr(address, "ipv4_mapped", None) or address).is_loopback
    except ValueError:
        is_local = False
    if not is_local or "origin" in request.headers:  # a page in a local browser is not the operator
        raise HTTPException(403, "a server can be traced only from its own machine")
