"""Accepts connections within the process's limit of open files, and closes those that say nothing.

uvicorn never times out a connection that has yet to send a request, and asyncio accepts connections until the process
has no file descriptors left. Together, they would let silent connections shut everyone else out.
"""

import asyncio
import contextlib
import functools
import logging
import resource
import socket
import time
from collections.abc import Callable

from uvicorn.protocols.http.h11_impl import H11Protocol

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 16_384
RESERVED_FILES = 96  # These are kept for the disk cache, links to workers, fetching images and Python's imports.
FIRST_REQUEST_SECONDS = 20  # The time allowed for the headers of a connection's first request.
# This is longer than clients keep an idle connection, so that the server never closes one just as it is used again.
KEEP_ALIVE_SECONDS = 120
# At the limit, a connection is closed to make room for a new one once it has been idle, or has sent no more of its
# body, for this long.
IDLE_GRACE_SECONDS = 0.1
UPLOAD_GRACE_SECONDS = 1.0
POLL_SECONDS = 0.02


@functools.cache
def max_connections() -> int:
    """Raises the limit of open files as far as is useful and allowed, and returns how many connections fit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS + RESERVED_FILES
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        except (ValueError, OSError):  # macOS has a lower limit than it reports.
            wanted = soft
    return max(wanted - RESERVED_FILES, wanted // 4)


class Connection(H11Protocol):
    """uvicorn's HTTP/1.1 protocol, with the times that tell a silent client from a busy one."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._idle_since = time.monotonic()
        self._last_received = self._idle_since
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self._last_received = time.monotonic()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._idle_since = time.monotonic()
        super().on_response_complete()

    @property
    def is_idle(self) -> bool:
        """Whether it is between requests. Unfinished headers do not count as a request."""
        is_between_requests = self.cycle is None or self.cycle.response_complete
        return is_between_requests and not self.transport.get_write_buffer_size()

    @property
    def is_expired(self) -> bool:
        allowed = FIRST_REQUEST_SECONDS if self.cycle is None else KEEP_ALIVE_SECONDS
        return self.is_idle and time.monotonic() - self._idle_since > allowed

    @property
    def evictable_from(self) -> float:
        """The time from which it may be closed to make room. That is never while its client waits for a reply."""
        if self.is_idle:
            return self._idle_since + IDLE_GRACE_SECONDS
        if self.cycle.more_body and not self.cycle.response_started:
            return self._last_received + UPLOAD_GRACE_SECONDS
        return float("inf")


class Acceptor:
    """Accepts connections in place of asyncio's server, and stops accepting while more than `limit` are open."""

    def __init__(self, make_connection: Callable[[], Connection], connections: set[Connection], limit: int) -> None:
        """`connections` is uvicorn's own set of the open connections, which it keeps up to date."""
        self._make_connection = make_connection
        self._connections = connections
        self._limit = limit

    async def accept_forever(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        has_failed = False
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError as error:
                if not has_failed:
                    log.warning("Cannot accept a connection: %s", error.strerror)
                has_failed = True
                self._evict()
                await asyncio.sleep(POLL_SECONDS)
                continue
            has_failed = False
            with contextlib.suppress(OSError):  # The client may have gone already.
                await loop.connect_accepted_socket(self._make_connection, client)
            while len(self._connections) > self._limit:
                self._evict()
                await asyncio.sleep(POLL_SECONDS)

    def close_expired(self) -> None:
        for connection in [each for each in self._connections if each.is_expired]:
            connection.transport.abort()

    def _evict(self) -> None:
        """Closes the connections that have been silent longest: up to a quarter of all, so that a flood clears fast."""
        now = time.monotonic()
        silent = [each for each in self._connections if each.evictable_from <= now]
        silent.sort(key=lambda each: each.evictable_from)
        for connection in silent[: 1 + len(self._connections) // 4]:
            connection.transport.abort()
