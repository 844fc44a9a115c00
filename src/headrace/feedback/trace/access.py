"""Lets only a process on the server's own machine trace it.

A trace shows the sizes and times of other people's requests, and pauses them to measure the machine. A caller's address
proves nothing, because a reverse proxy also calls from loopback. So the routes need a token, which the server hands out
on a second loopback port. No proxy forwards that port, and no web page can read from it.
"""

import asyncio
import hmac
import secrets
import socket

from fastapi import HTTPException

from headrace.core.errors import LoadError
from headrace.feedback.servers import ServerClient

TOKEN_BYTES = 16
OPEN_SECONDS = 10  # The port is closed again after this long.


class TokenPort:
    def __init__(self) -> None:
        self._token = secrets.token_bytes(TOKEN_BYTES)
        self._server: asyncio.Server | None = None
        self._opening = asyncio.Lock()
        self._closing: asyncio.TimerHandle | None = None

    async def open(self) -> int:
        """Returns the port's number."""
        async with self._opening:
            if self._closing:
                self._closing.cancel()
            if self._server is None or not self._server.is_serving():
                self._server = await asyncio.start_server(self._send_token, "127.0.0.1", 0)
            self._closing = asyncio.get_running_loop().call_later(OPEN_SECONDS, self._server.close)
            return int(self._server.sockets[0].getsockname()[1])

    def require(self, token: str) -> None:
        if not hmac.compare_digest(token.encode(), self._token.hex().encode()):
            raise HTTPException(403, "a server can be traced only by `headrace trace` on its own machine")

    def _send_token(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(self._token)
        writer.close()


def fetch_token(server: ServerClient) -> str:
    port = server.request("POST", "/trace/token-port", {}).json()["port"]
    try:
        with socket.create_connection(("127.0.0.1", port), OPEN_SECONDS) as connection:
            return connection.recv(TOKEN_BYTES, socket.MSG_WAITALL).hex()
    except OSError as error:
        raise LoadError(f"{server.url} can be traced only from its own machine") from error
