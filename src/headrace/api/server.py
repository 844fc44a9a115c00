"""Runs the app under uvicorn: binds the socket, handles signals, and drains requests at shutdown."""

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
from headrace.api.access_log import add_timestamps
from headrace.api.admission import AdmissionControl
from headrace.api.connections import KEEP_ALIVE_SECONDS, Acceptor, Connection, max_connections
from headrace.core.errors import LoadError
from headrace.service.service import Service

log = logging.getLogger(__name__)

SHUTDOWN_GRACE_SECONDS = 5  # How long clients get to read their errors once the engine has stopped.
# The threads that parse and tokenise requests. There are many, because a slow request mostly waits for an image's host.
PREPROCESSING_THREADS = 64
BACKLOG = 2048


def bind(host: str, port: int) -> socket.socket:
    """Binds the socket before the model loads, so that a taken port is reported at once.

    Connections are refused until `ApiServer.listen` is called.
    """
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # With this, Linux drops a client that has vanished or stopped reading.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * http.CLIENT_TIMEOUT_SECONDS))
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise LoadError(f"cannot listen on {host} port {port}: {error}") from error
    return listener


class ApiServer(uvicorn.Server):
    """After SIGTERM, running requests get `drain_seconds` to finish. SIGINT, or a second signal, stops it at once."""

    def __init__(self, app: ASGIApp, service: Service, admission: AdmissionControl, drain_seconds: float = 0) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            http=Connection,
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_GRACE_SECONDS,
        )
        super().__init__(config)
        self._service = service
        self._admission = admission
        self._drain_seconds = drain_seconds
        connections = cast(set[Connection], self.server_state.connections)
        self._acceptor = Acceptor(self._make_connection, connections, max_connections())
        self._accept_tasks: list[asyncio.Task[None]] = []

    def listen(self, listener: socket.socket) -> None:
        """Serves until it is stopped. If the engine's failure stopped it, that failure is raised."""
        host, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(host).is_loopback and not self._admission.has_key:
            log.warning(
                "Listening beyond this machine without --api-key: anyone who can reach the port can use the model"
            )
        try:
            listener.listen(BACKLOG)
        except OSError as error:  # Another server may have bound the same port while this one was loading.
            raise LoadError(f"cannot listen on {host} port {port}: {error}") from error
        url_host = f"[{host}]" if ":" in host else host
        log.info("Chat, and watch the server, in a browser at http://%s:%d/", url_host, port)
        log.info("Serving %s at http://%s:%d/v1", self._service.name, url_host, port)
        add_timestamps()
        self.run([listener])
        if failure := self._service.failure:
            raise failure

    async def on_tick(self, counter: int) -> bool:
        # The engine cannot recover from a failed rank, so the process exits and its supervisor can start another.
        if self._service.failure is not None:
            self.should_exit = True
        if counter % 10 == 0:  # uvicorn ticks ten times a second.
            self._acceptor.close_expired()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit or sig == signal.SIGINT:
            self._drain_seconds = 0
        self._admission.is_draining = True
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(PREPROCESSING_THREADS, "headrace-helper"))
        await super().startup([])  # uvicorn gets no socket, because the acceptor does the accepting.
        self._accept_tasks = [
            asyncio.create_task(self._acceptor.accept_forever(listener)) for listener in sockets or ()
        ]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Waits for running requests, and then fails those that are left with a proper error.

        The port stays open meanwhile, so that health checks learn that the server is draining.
        """
        log.info(
            "Stopping; %d requests have %g seconds to end", len(self._admission.open_requests), self._drain_seconds
        )
        start = time.monotonic()
        while self._admission.open_requests and time.monotonic() - start < self._drain_seconds:
            await asyncio.sleep(0.05)
        await asyncio.to_thread(self._service.close)
        for task in self._accept_tasks:
            task.cancel()
        await asyncio.gather(*self._accept_tasks, return_exceptions=True)
        await super().shutdown(sockets)

    def _make_connection(self) -> Connection:
        return Connection(config=self.config, server_state=self.server_state, app_state={})
