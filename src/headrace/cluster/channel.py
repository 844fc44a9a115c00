"""Links over TCP. Nothing that arrives is parsed before its sender has shown that it knows the service's secret, and
nothing is ever unpickled.

Each end first sends MAGIC and a nonce, and then an HMAC of its side's name and both nonces. After that, a frame is two
lengths, a message in MessagePack, its payload, and an XXH3-64 of all that. A frame of no message says "still here".
"""

import contextlib
import hmac
import logging
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

import msgspec
import numpy as np
from xxhash import xxh3_64

from headrace.cluster.messages import Address, Message, MessageHandler, Payload

log = logging.getLogger(__name__)

MAGIC = b"HEADRACE\2"  # ends in the protocol's version
NONCE_BYTES = 16
LENGTHS = struct.Struct("<IQ")
MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES = 1 << 30, 1 << 34
HEARTBEAT_SECONDS = 1.0
# Silence is counted in naps of one beat, so a machine that is suspended as a whole does not lose its links on waking.
MAX_MISSED_HEARTBEATS = 8
JOINED_BYTES = 1 << 14  # a frame this small is sent in one call

_DECODER = msgspec.msgpack.Decoder(Message)


class Channel:
    """A `Link`. Its listener is called on the channel's own thread, and may block there to slow the sender down."""

    def __init__(
        self, peer: Address | socket.socket, secret: bytes, listener: MessageHandler, name: str,
        on_sent: Callable[[], None] = lambda: None,
    ) -> None:  # fmt: skip
        """It connects to an address, or takes an accepted socket. `on_sent` follows the last waiting payload."""
        self._peer, self._secret, self._listener, self._name, self._on_sent = peer, secret, listener, name, on_sent
        self._outbox: SimpleQueue[tuple[bytes, Payload] | None] = SimpleQueue()
        self._socket = peer if isinstance(peer, socket.socket) else None
        self._queued_bytes = self._sent_bytes = 0  # each has one writer
        self._is_closed = False

    def start(self) -> "Channel":
        threading.Thread(target=self._read, name=f"{self._name} in", daemon=True).start()
        return self

    @property
    def unsent_bytes(self) -> int:
        return 0 if self._is_closed else self._queued_bytes - self._sent_bytes

    def send(self, message: Message, payload: Payload = b"") -> None:
        if not self._is_closed:
            self._queued_bytes += len(payload)
            self._outbox.put((msgspec.msgpack.encode(message), payload))

    def close(self) -> None:
        self._is_closed = True
        self._outbox.put(None)
        with contextlib.suppress(OSError):
            if self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        writer = threading.Thread(target=self._write, name=f"{self._name} out", daemon=True)
        try:
            self._open()
            writer.start()
            while not self._is_closed:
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
            self._listener.on_disconnect(self)

    def _open(self) -> None:
        is_caller = isinstance(self._peer, Address)
        if isinstance(self._peer, Address):
            self._socket = socket.create_connection(self._peer, MAX_MISSED_HEARTBEATS * HEARTBEAT_SECONDS)
        assert self._socket
        self._socket.settimeout(HEARTBEAT_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._put(MAGIC + (own := secrets.token_bytes(NONCE_BYTES)))
        if self._get(len(MAGIC)) != MAGIC:
            raise ValueError("the other end is not this version of Headrace")
        other = bytes(self._get(NONCE_BYTES))
        self._put(proof := hmac.digest(self._secret, bytes([is_caller]) + own + other, "sha256"))
        expected = hmac.digest(self._secret, bytes([not is_caller]) + other + own, "sha256")
        if not hmac.compare_digest(self._get(len(proof)), expected):
            raise ValueError("the other end does not belong to this service")

    def _read_frame(self) -> None:
        message_bytes, payload_bytes = LENGTHS.unpack(lengths := self._get(LENGTHS.size))
        if message_bytes > MAX_MESSAGE_BYTES or payload_bytes > MAX_PAYLOAD_BYTES:
            raise ValueError("a frame is too long")
        message, rest = self._get(message_bytes), self._get(payload_bytes + 8)
        if rest[-8:] != _checksum(lengths, message, payload := rest[:-8]):
            raise ValueError("a frame's checksum is wrong")
        if message_bytes:
            self._listener.on_message(self, _DECODER.decode(message), payload)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while not self._is_closed:
                try:
                    frame = self._outbox.get(timeout=HEARTBEAT_SECONDS)
                except Empty:
                    frame = b"", b""
                if frame:
                    self._write_frame(*frame)

    def _write_frame(self, message: bytes, payload: Payload) -> None:
        parts: list[Payload] = [LENGTHS.pack(len(message), len(payload)) + message, payload]
        parts.append(_checksum(*parts))
        for part in [b"".join(parts)] if len(payload) < JOINED_BYTES else parts:
            self._put(part)
        self._sent_bytes += len(payload)
        if len(payload) and not self.unsent_bytes:
            self._on_sent()

    def _get(self, size: int) -> memoryview:
        assert self._socket
        data, filled, silent = np.empty(size, np.uint8).data, 0, 0  # zeroing it would hold the GIL
        while filled < size:
            try:
                if not (count := self._socket.recv_into(data[filled:])):
                    raise ConnectionError("it was closed")
                filled, silent = filled + count, 0
            except TimeoutError:
                if (silent := silent + 1) >= MAX_MISSED_HEARTBEATS or self._is_closed:
                    raise
        return data

    def _put(self, data: Payload) -> None:
        """It waits for as long as the other end is heard from: that may be slowing this one down on purpose."""
        assert self._socket
        rest = memoryview(data)
        while rest and not self._is_closed:
            with contextlib.suppress(TimeoutError):
                rest = rest[self._socket.send(rest) :]


class ChannelServer:
    """Where a worker listens."""

    def __init__(self, host: str, accept: Callable[[socket.socket], object]) -> None:
        self._socket = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address, self._accept = Address(host, self._socket.getsockname()[1]), accept
        self._closed = threading.Event()
        threading.Thread(target=self._listen, name="port", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _listen(self) -> None:
        while not self._closed.is_set():
            try:
                self._accept(self._socket.accept()[0])
            except OSError:
                self._closed.wait(0.1)  # out of file descriptors, perhaps


def _checksum(*parts: Payload) -> bytes:
    digest = xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.digest()
