"""The one transport between Headrace's processes: typed messages over TCP, or over a socket pair to a child process.

Nothing that arrives is parsed before its sender has shown that it knows the service's secret, and a channel
unpickles nothing.

In the handshake, each end first sends MAGIC and a nonce, and then an HMAC of its side (client or server) and both
nonces. After that, a frame holds two lengths, a message in MessagePack, the message's payload, and an XXH3-64 checksum
of all that. A frame with an empty message is a heartbeat.
"""

import contextlib
import hmac
import logging
import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np
from xxhash import xxh3_64

from headrace.core.hooks import Hooks

log = logging.getLogger(__name__)

MAGIC = b"HEADRACE\4"  # The last byte is the protocol's version.
NONCE_BYTES = 16
CHECKSUM_BYTES = 8
LENGTHS = struct.Struct("<IQ")  # A frame's header: the bytes of its message, and of its payload.
MAX_MESSAGE_BYTES = 1 << 30
MAX_PAYLOAD_BYTES = 1 << 34
HEARTBEAT_SECONDS = 1.0
# By default, a link is dropped after this many reads in a row have timed out. Counting reads, and not time on the
# clock, lets a machine that was suspended as a whole keep its links when it resumes.
MAX_MISSED_HEARTBEATS = 8
CONNECT_TIMEOUT_SECONDS = 8
SMALL_PAYLOAD_BYTES = 1 << 17  # A frame with a smaller payload is copied into one buffer and sent in one system call.

Payload = bytes | bytearray | memoryview


class Address(NamedTuple):
    host: str
    port: int


class WireMessage(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """Every message is encoded as a MessagePack array of its class's name and its fields."""


class ChannelHandler(Protocol):
    """Receives what arrives on channels."""

    def on_message(self, link: "Channel", message: Any, payload: Payload, /) -> None: ...

    def on_disconnect(self, link: "Channel", /) -> None:
        """This is the last call for a channel, whether it was closed or lost."""


class _Frame(NamedTuple):
    message: bytes
    payload: Payload


class Channel:
    """A two-way connection, with a thread that reads and a thread that writes. No method blocks or raises.

    The handler is called on the reading thread. It may block there, which slows the sender down.
    """

    def __init__(
        self,
        peer: Address | socket.socket,
        secret: bytes,
        decoder: msgspec.msgpack.Decoder[Any],
        handler: ChannelHandler,
        name: str,
        *,
        is_client: bool = False,
        max_missed_heartbeats: float = MAX_MISSED_HEARTBEATS,
        is_alive: Callable[[], bool] = lambda: True,
        on_sent: Callable[[], None] | None = None,
        hooks: Hooks | None = None,
    ) -> None:
        """`peer` is an address to connect to, or a connected socket. One end of a socket pair must set `is_client`.

        `decoder` knows the messages that may arrive, and `name` names the threads. A heartbeat is sent only if
        `is_alive` says so. The writing thread calls `on_sent` whenever it has sent the last payload that was waiting.
        """
        self.max_missed_heartbeats = max_missed_heartbeats
        self.has_timed_out = False
        self._peer = peer
        self._secret = secret
        self._decoder = decoder
        self._handler = handler
        self._name = name
        self._is_client = is_client or isinstance(peer, Address)
        self._is_alive = is_alive
        self._on_sent = on_sent
        self._hooks = hooks or Hooks()
        # Plain bytes are the rest of a frame that `send` has begun. None only wakes the writing thread.
        self._outbox: SimpleQueue[_Frame | bytes | None] = SimpleQueue()
        self._socket = peer if isinstance(peer, socket.socket) else None
        self._send_lock = threading.Lock()
        self._num_unfinished_writes = 1  # The handshake is the first. While there is none, `send` may use the socket.
        self._queued_bytes = 0
        self._sent_bytes = 0
        self.is_closed = False

    def start(self) -> "Channel":
        threading.Thread(target=self._read_loop, name=f"{self._name} in", daemon=True).start()
        return self

    @property
    def unsent_bytes(self) -> int:
        return 0 if self.is_closed else self._queued_bytes - self._sent_bytes

    def send(self, message: WireMessage, payload: Payload = b"") -> None:
        """A small frame leaves at once if it can, because the writing thread would first have to wait for the GIL."""
        frame = _Frame(msgspec.msgpack.encode(message), payload)
        is_small = len(frame.message) + len(payload) < SMALL_PAYLOAD_BYTES
        needs_report = len(payload) > 0 and self._on_sent is not None
        with self._send_lock:
            if self.is_closed:
                return
            if self._num_unfinished_writes or needs_report or not is_small:
                self._queued_bytes += len(payload)
                self._enqueue(frame)
            elif rest := self._try_to_send(b"".join(_frame_parts(*frame))):
                self._enqueue(rest)

    def close(self) -> None:
        with self._send_lock:
            self.is_closed = True
        self._outbox.put(None)
        with contextlib.suppress(OSError):
            if self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)

    def _enqueue(self, item: _Frame | bytes) -> None:
        self._num_unfinished_writes += 1
        self._outbox.put(item)

    def _try_to_send(self, data: bytes) -> bytes:
        """Returns what the socket's buffer had no room for. A socket with a timeout is non-blocking underneath."""
        assert self._socket
        try:
            return data[os.write(self._socket.fileno(), data) :]
        except OSError:
            return data

    def _finish_write(self) -> None:
        with self._send_lock:
            self._num_unfinished_writes -= 1

    def _read_loop(self) -> None:
        writer = threading.Thread(target=self._write_loop, name=f"{self._name} out", daemon=True)
        try:
            self._connect()
            self._handshake()
            self._finish_write()
            writer.start()
            while not self.is_closed:
                self._read_frame()
        except OSError as error:
            log.debug("A link has ended: %s", error)
        except (ValueError, msgspec.MsgspecError) as error:
            log.warning("Dropping a link: %s", error)
        finally:
            self.close()
            if writer.ident:
                writer.join()
            if self._socket:
                self._socket.close()
            self._handler.on_disconnect(self)

    def _connect(self) -> None:
        if isinstance(self._peer, Address):
            self._socket = socket.create_connection(self._peer, CONNECT_TIMEOUT_SECONDS)
        assert self._socket
        self._socket.settimeout(HEARTBEAT_SECONDS)
        if self._socket.family != socket.AF_UNIX:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _handshake(self) -> None:
        own_nonce = secrets.token_bytes(NONCE_BYTES)
        self._send_all(MAGIC + own_nonce)
        if self._receive(len(MAGIC)) != MAGIC:
            raise ValueError("the other end is not this version of Headrace")
        peer_nonce = bytes(self._receive(NONCE_BYTES))

        own_side, peer_side = (b"client", b"server") if self._is_client else (b"server", b"client")
        self._send_all(hmac.digest(self._secret, own_side + own_nonce + peer_nonce, "sha256"))
        expected_proof = hmac.digest(self._secret, peer_side + peer_nonce + own_nonce, "sha256")
        if not hmac.compare_digest(self._receive(len(expected_proof)), expected_proof):
            raise ValueError("the other end does not belong to this service")

    def _read_frame(self) -> None:
        header = self._receive(LENGTHS.size)
        message_bytes, payload_bytes = LENGTHS.unpack(header)
        if message_bytes > MAX_MESSAGE_BYTES or payload_bytes > MAX_PAYLOAD_BYTES:
            raise ValueError("a frame is too long")
        message = self._receive(message_bytes)
        rest = self._receive(payload_bytes + CHECKSUM_BYTES)
        payload = rest[:payload_bytes]
        if rest[payload_bytes:] != _checksum(header, message, payload):
            raise ValueError("a frame's checksum is wrong")
        if message_bytes:
            self._handler.on_message(self, self._decoder.decode(message), payload)

    def _write_loop(self) -> None:
        with contextlib.suppress(OSError):
            while not self.is_closed:
                try:
                    item = self._outbox.get(timeout=HEARTBEAT_SECONDS)
                except Empty:
                    self._queue_heartbeat()
                    continue
                if item is None:
                    continue
                if isinstance(item, bytes):
                    self._send_all(item)
                elif len(item.payload):
                    self._write_frame_with_payload(*item)
                else:
                    self._write_frame(*item)
                del item  # Its payload may be large, and the next item may be long in coming.
                self._finish_write()

    def _queue_heartbeat(self) -> None:
        if self._is_alive():
            with self._send_lock:
                self._enqueue(_Frame(b"", b""))

    def _write_frame_with_payload(self, message: bytes, payload: Payload) -> None:
        with self._hooks.span("send"):
            self._write_frame(message, payload)
        self._sent_bytes += len(payload)
        if self._on_sent and not self.unsent_bytes:
            self._on_sent()

    def _write_frame(self, message: bytes, payload: Payload) -> None:
        parts = _frame_parts(message, payload)
        if len(payload) < SMALL_PAYLOAD_BYTES:
            parts = [b"".join(parts)]
        for part in parts:
            self._send_all(part)

    def _receive(self, size: int) -> memoryview:
        """Reads exactly `size` bytes, or raises `OSError` if the other end closes the connection or falls silent."""
        assert self._socket
        data = np.empty(size, np.uint8).data  # A bytearray would be zeroed first, with the GIL held.
        num_received = 0
        missed_heartbeats = 0
        while num_received < size:
            try:
                count = self._socket.recv_into(data[num_received:])
            except TimeoutError:
                missed_heartbeats += 1
                self.has_timed_out = missed_heartbeats >= self.max_missed_heartbeats
                if self.has_timed_out or self.is_closed:
                    raise
                continue
            if not count:
                raise ConnectionError("it was closed")
            num_received += count
            missed_heartbeats = 0
        return data

    def _send_all(self, data: Payload) -> None:
        """Sends without a time limit, since the receiver may be slowing this end down on purpose.

        If the receiver has died instead, its heartbeats stop, and the reading thread closes the link.
        """
        assert self._socket
        rest = memoryview(data)
        while rest and not self.is_closed:
            with contextlib.suppress(TimeoutError):
                count = self._socket.send(rest)
                rest = rest[count:]


class ChannelServer:
    """Listens on a free port of a worker's host, and passes each accepted socket to `accept`."""

    def __init__(self, host: str, accept: Callable[[socket.socket], object]) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = socket.create_server((host, 0), family=family)
        self.address = Address(host, self._socket.getsockname()[1])
        self._accept = accept
        self._closed = threading.Event()
        threading.Thread(target=self._accept_loop, name="port", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept_loop(self) -> None:
        while not self._closed.is_set():
            try:
                connection, _ = self._socket.accept()
                self._accept(connection)
            except OSError:
                self._closed.wait(0.1)  # The process may be out of file descriptors, so do not retry at once.


def _frame_parts(message: bytes, payload: Payload) -> list[Payload]:
    head = LENGTHS.pack(len(message), len(payload)) + message
    return [head, payload, _checksum(head, payload)]


def _checksum(*parts: Payload) -> bytes:
    digest = xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.digest()
