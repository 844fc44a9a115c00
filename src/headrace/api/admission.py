"""What every request passes first: the API key, the bounds on waiting work, and a line in the log."""

import hmac
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from prometheus_client import Counter, Gauge
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.api.connections import max_connections
from headrace.api.errors import error_response
from headrace.core.errors import OverloadError
from headrace.core.sizes import format_size
from headrace.service.service import Service

log = logging.getLogger(__name__)

MAX_HELD_BYTES = 2_000_000_000  # of the bodies and the pixels of all requests together
SPARE_CONNECTIONS = 16  # No request for a reply may hold these, so that /health can always be reached.
OPEN_PATHS = ("/health", "/metrics", "/docs", "/openapi.json")


@dataclass(eq=False)
class RequestContext:
    """One POST, for as long as it is in the server."""

    gate: "AdmissionControl"
    held: int = 0
    has_body: bool = False  # Until all of it has come, the request holds no place in the queue.
    unfinished: Callable[[], int] = lambda: 1  # of its replies
    summary: Callable[[], str] = str  # for the log, so with nothing that the caller wrote

    def hold(self, size: int) -> None:
        self.held += size
        self.gate.held += size
        if self.gate.held > max(MAX_HELD_BYTES, self.held):
            allowed = format_size(MAX_HELD_BYTES)
            raise OverloadError(f"other requests' bodies and pictures fill the {allowed} that are allowed")


class AdmissionControl:
    """Used only on the event loop."""

    def __init__(self, service: Service, api_key: str | None, max_queued: int) -> None:
        self._service, self._key, self._max_queued = service, api_key and api_key.encode(), max_queued
        self.tickets: set[RequestContext] = set()
        self.held, self.is_draining = 0, False
        labels, registry = ["method", "handler", "status"], service.metrics.registry
        self._answered = Counter("http_requests", "HTTP requests answered", labels, registry=registry)
        for name, text, read in (
            ("headrace:open_requests", "POST requests in the server, at any stage", lambda: len(self.tickets)),
            ("headrace:held_request_bytes", "Their bodies and pixels", lambda: self.held),
        ):
            Gauge(name, text, ["model_name"], registry=registry).labels(service.metrics.model_name).set_function(read)

    @property
    def has_key(self) -> bool:
        return bool(self._key)

    def around(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http" and scope["path"] not in OPEN_PATHS:
                await self._serve(app, scope, receive, send)
            else:
                await app(scope, receive, send)

        return guarded

    async def _serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        ticket, status, started = RequestContext(self), 500, time.monotonic()

        async def take() -> Message:
            message = await receive()
            if body := message.get("body"):
                ticket.hold(len(body))
            if message["type"] == "http.request" and not message.get("more_body"):
                self._check_room()
                ticket.has_body = True
            return message

        async def give(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._admit(scope, ticket)
            await app(scope, take, give)
        except (HTTPException, OverloadError) as refusal:
            await error_response(scope["path"], refusal)(scope, receive, give)
        finally:
            self.tickets.discard(ticket)
            self.held -= ticket.held
            # A path or a method that no route has is the caller's own text.
            route = scope.get("route")
            method, path = (scope["method"], route.path) if route and status != 405 else ("-", "-")
            self._answered.labels(method, path, f"{status // 100}xx").inc()
            log.info("%s %s %d in %.2f s%s", method, path, status, time.monotonic() - started, ticket.summary())

    def _admit(self, scope: Scope, ticket: RequestContext) -> None:
        if self._key and not any(hmac.compare_digest(self._key, key) for key in _keys(Headers(scope=scope))):
            advice = "send this server's API key as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})
        if scope["method"] != "POST":
            return
        if self.is_draining or not self._service.is_alive:
            raise HTTPException(503, "the server is stopping")
        self._check_room()
        self.tickets.add(ticket)
        scope["ticket"] = ticket

    def _check_room(self) -> None:
        received = [ticket for ticket in self.tickets if ticket.has_body]
        if self._service.num_waiting(sum(ticket.unfinished() for ticket in received)) >= self._max_queued:
            raise OverloadError(f"{self._max_queued:,} requests are waiting already")
        if received and len(received) >= max_connections() - SPARE_CONNECTIONS:
            raise OverloadError(f"{len(received):,} requests are open, which is all that `ulimit -n` allows")


def _keys(headers: Headers) -> list[bytes]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    return [key.strip().encode("latin-1") for key in given]
