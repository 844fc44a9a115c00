"""Listening."""

import asyncio
import ipaddress
import logging
import socket

import uvicorn
from starlette.types import ASGIApp

from headrace.core.errors import LoadError
from headrace.service.service import Service

log = logging.getLogger(__name__)

SHUTDOWN_SECONDS = 5  # for running requests to finish
# Longer than clients keep an idle connection, so that the server never closes one just as it is used again.
IDLE_CONNECTION_SECONDS = 120


def bind(host: str, port: int) -> socket.socket:
    """Done before the model loads, so that a taken port is known at once. Connections are refused until `serve`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise LoadError(f"cannot listen on {host} port {port}: {error}") from error
    return listener


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stops the engine before uvicorn would cut connections, so that every client gets a proper error."""
        log.info("Stopping")
        closing = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([closing], timeout=SHUTDOWN_SECONDS)
        await asyncio.to_thread(self._service.close)
        await closing


def create_server(app: ASGIApp, service: Service) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=2 * SHUTDOWN_SECONDS,
    )
    return _Server(config, service)


def serve(app: ASGIApp, service: Service, listener: socket.socket) -> None:
    """Until SIGINT or SIGTERM."""
    host, port = listener.getsockname()[:2]
    if not ipaddress.ip_address(host).is_loopback:
        log.warning("Listening beyond this machine, and anyone who can reach the port can use the model")
    server = create_server(app, service)
    try:
        listener.listen()
    except OSError as error:  # another server that was also still loading got there first
        raise LoadError(f"cannot listen on {host} port {port}: {error}") from error
    log.info("Serving %s at http://%s:%d/v1", service.name, f"[{host}]" if ":" in host else host, port)
    server.run([listener])
