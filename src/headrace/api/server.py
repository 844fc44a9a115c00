"""Listening."""

import asyncio
import ipaddress
import logging
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from headrace.api import http
from headrace.api.admission import AdmissionControl
from headrace.api.connections import KEEP_ALIVE_SECONDS, Acceptor, Connection, max_connections
from headrace.core.errors import LoadError
from headrace.service.service import Service

log = logging.getLogger(__name__)

LAST_WORDS_SECONDS = 5  # for clients to take their errors once the engine has stopped
HELPER_THREADS = 64  # that prepare requests; most of a slow one's time is spent waiting for a picture's host
BACKLOG = 2048


def bind(host: str, port: int) -> socket.socket:
    """Done before the model loads, so that a taken port is known at once. Connections are refused until `serve`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that has stopped reading, or has vanished
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * http.CLIENT_TIMEOUT_SECONDS))
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise LoadError(f"cannot listen on {host} port {port}: {error}") from error
    return listener


class ApiServer(uvicorn.Server):
    """SIGTERM drains it for up to `drain_seconds`. SIGINT, or a second signal, stops it at once."""

    def __init__(self, app: ASGIApp, service: Service, gate: AdmissionControl, drain_seconds: float = 0) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            http=Connection,
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=LAST_WORDS_SECONDS,
        )
        super().__init__(config)
        self._service, self._gate, self._drain_seconds = service, gate, drain_seconds
        connections = cast(set[Connection], self.server_state.connections)
        self._acceptor = Acceptor(self._make_connection, connections, max_connections())
        self._accepting: list[asyncio.Task[None]] = []

    def listen(self, listener: socket.socket) -> None:
        """Until it is stopped."""
        host, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(host).is_loopback and not self._gate.has_key:
            log.warning(
                "Listening beyond this machine without --api-key: anyone who can reach the port can use the model"
            )
        try:
            listener.listen(BACKLOG)
        except OSError as error:  # another server that was also still loading got there first
            raise LoadError(f"cannot listen on {host} port {port}: {error}") from error
        log.info("Serving %s at http://%s:%d/v1", self._service.name, f"[{host}]" if ":" in host else host, port)
        self.run([listener])
        if failure := self._service.failure:
            raise failure

    async def on_tick(self, counter: int) -> bool:
        """A group that has failed cannot recover, so the process ends, for its supervisor to start another."""
        self.should_exit |= self._service.failure is not None
        if counter % 10 == 0:  # uvicorn ticks ten times a second.
            self._acceptor.close_expired()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit or sig == signal.SIGINT:
            self._drain_seconds = 0
        self.should_exit = self._gate.is_draining = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(HELPER_THREADS, "headrace-helper"))
        await super().startup([])  # uvicorn gets no socket, because the acceptor does the accepting.
        self._accepting = [asyncio.create_task(self._acceptor.accept_forever(listener)) for listener in sockets or ()]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The port stays open while it drains, so that health checks hear why. Whoever is left gets a proper error."""
        log.info("Stopping; %d requests have %g seconds to end", len(self._gate.tickets), self._drain_seconds)
        began = time.monotonic()
        while self._gate.tickets and time.monotonic() - began < self._drain_seconds:
            await asyncio.sleep(0.05)
        await asyncio.to_thread(self._service.close)
        for task in self._accepting:
            task.cancel()
        await asyncio.gather(*self._accepting, return_exceptions=True)
        await super().shutdown(sockets)

    def _make_connection(self) -> Connection:
        return Connection(config=self.config, server_state=self.server_state, app_state={})
