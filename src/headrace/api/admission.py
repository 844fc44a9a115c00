"""The middleware that admits HTTP requests: it checks the API key, and limits the waiting work.

This decides only whether a request enters the server. The scheduler decides when it runs.
"""

import hmac
from collections.abc import Callable
from dataclasses import dataclass

from prometheus_client import Gauge
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.api.connections import max_connections
from headrace.api.errors import error_response
from headrace.api.paths import is_open
from headrace.core.errors import OverloadError
from headrace.core.sizes import format_size
from headrace.service.service import Service

MAX_HELD_BYTES = 2_000_000_000  # The limit on the bodies and decoded images of all open requests together.
SPARE_CONNECTIONS = 16  # Generation requests may not take these connections, so that /health can always be reached.


@dataclass(eq=False)
class RequestContext:
    """The bookkeeping for one HTTP request. The handler of a POST finds it in `scope["request_context"]`."""

    admission: "AdmissionControl"
    held_bytes: int = 0
    has_body: bool = False  # A request counts towards the queue's limit only once all of its body has arrived.
    num_unfinished_jobs: Callable[[], int] = lambda: 1  # The handler replaces this once it has made its jobs.

    def hold(self, num_bytes: int) -> None:
        """Counts memory against MAX_HELD_BYTES until the request ends. A request that is alone always fits."""
        self.held_bytes += num_bytes
        self.admission.held_bytes += num_bytes
        if self.admission.held_bytes > max(MAX_HELD_BYTES, self.held_bytes):
            allowed = format_size(MAX_HELD_BYTES)
            raise OverloadError(f"other requests' bodies and images fill the {allowed} that are allowed")


class AdmissionControl:
    """Tracks the open requests, and rejects new ones past the limits. It runs on the event loop, so has no lock."""

    def __init__(self, service: Service, api_key: str | None, max_queued: int) -> None:
        self._service = service
        self._api_key = api_key.encode() if api_key else None
        self._max_queued = max_queued
        self.open_requests: set[RequestContext] = set()
        self.held_bytes = 0
        self.is_draining = False
        self._add_gauge(
            "headrace:open_requests", "POST requests in the server, at any stage", lambda: len(self.open_requests)
        )
        self._add_gauge(
            "headrace:held_request_bytes", "Bytes of the bodies and images of open requests", lambda: self.held_bytes
        )

    @property
    def has_key(self) -> bool:
        return self._api_key is not None

    @property
    def status(self) -> str:
        return "draining" if self.is_draining else self._service.status

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def admitting_app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http" and not is_open(scope["path"]):
                await self._serve(app, scope, receive, send)
            else:
                await app(scope, receive, send)

        return admitting_app

    def _add_gauge(self, name: str, description: str, read: Callable[[], int]) -> None:
        metrics = self._service.metrics
        gauge = Gauge(name, description, labelnames=["model_name"], registry=metrics.registry)
        gauge.labels(metrics.model_name).set_function(read)

    async def _serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        context = RequestContext(self)

        async def receive_and_count() -> Message:
            message = await receive()
            if body := message.get("body"):
                context.hold(len(body))
            if message["type"] == "http.request" and not message.get("more_body"):
                self._check_capacity()  # The queue may have filled up while the body was arriving.
                context.has_body = True
            return message

        try:
            self._admit(scope, context)
            await app(scope, receive_and_count, send)
        except (HTTPException, OverloadError) as error:
            await error_response(scope, error)(scope, receive, send)
        finally:
            self.open_requests.discard(context)
            self.held_bytes -= context.held_bytes

    def _admit(self, scope: Scope, context: RequestContext) -> None:
        if self._api_key:
            presented = _presented_keys(Headers(scope=scope))
            if not any(hmac.compare_digest(self._api_key, key) for key in presented):
                advice = "send this server's API key as `Authorization: Bearer KEY` or `x-api-key: KEY`"
                raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})
        if scope["method"] != "POST":
            return
        if self.is_draining or not self._service.is_alive:
            raise HTTPException(503, "the server is stopping")
        self._check_capacity()
        self.open_requests.add(context)
        scope["request_context"] = context

    def _check_capacity(self) -> None:
        received = [context for context in self.open_requests if context.has_body]
        num_unfinished_jobs = sum(context.num_unfinished_jobs() for context in received)
        if self._service.num_waiting(num_unfinished_jobs) >= self._max_queued:
            raise OverloadError(f"{self._max_queued:,} requests are waiting already")
        if received and len(received) >= max_connections() - SPARE_CONNECTIONS:
            raise OverloadError(f"{len(received):,} requests are open, which is all that `ulimit -n` allows")


def _presented_keys(headers: Headers) -> list[bytes]:
    """Returns the keys in the two headers that can carry one: OpenAI's bearer token and Anthropic's `x-api-key`."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer_token = token if scheme.lower() == "bearer" else ""
    return [key.strip().encode("latin-1") for key in (bearer_token, headers.get("x-api-key", ""))]
