"""Links over real sockets, on loopback."""

import contextlib
import pickle
import random
import socket
import threading
from queue import SimpleQueue

import pytest

from headrace.cluster.messages import DECODER, AbortRequest, KVChunk, OutputReady, WorkerReport
from headrace.comm import channel
from headrace.comm.channel import LENGTHS, Address, Channel, ChannelServer
from headrace.core.hooks import Hooks
from headrace.core.load import SchedulerStats
from headrace.core.plan import TokenLogprobs
from headrace.core.request import EngineOutput

SECRET = b"secret"


class Inbox(SimpleQueue):
    """A `MessageHandler` that queues what it gets."""

    def on_message(self, link, message, payload):
        self.put((message, bytes(payload)))

    def on_disconnect(self, link):
        self.put("disconnected")

    def next(self):
        return self.get(timeout=30)


@pytest.fixture
def server_inbox():
    return Inbox()


@pytest.fixture
def server(server_inbox):
    server = ChannelServer(
        "127.0.0.1", lambda accepted: Channel(accepted, SECRET, DECODER, server_inbox, "test").start()
    )
    yield server
    server.close()


def connect(address, secret=SECRET, hooks=None):
    inbox = Inbox()
    return Channel(
        address, secret, DECODER, inbox, "test", on_sent=hooks and (lambda: None), hooks=hooks
    ).start(), inbox


def test_messages_and_payloads_arrive_whole_and_in_order(server, server_inbox):
    link, inbox = connect(server.address)
    output = EngineOutput(5, TokenLogprobs(5, -0.1, ((7, float("-inf")),)), finish_reason="stop")
    frames = [
        (KVChunk("page", 0), bytes(range(256)) * 40_000),
        (WorkerReport(SchedulerStats(running=1), [OutputReady("a", output)]), b""),
        (KVChunk("state", 0), b"x"),
    ]
    for message, payload in frames:
        link.send(message, payload)
    assert [server_inbox.next() for _ in frames] == frames
    link.close()
    assert server_inbox.next() == inbox.next() == "disconnected"


def test_frames_stay_whole_and_in_order_when_the_sockets_buffer_is_full():
    """`send` then writes only a part of a frame, and the writing thread must send the rest before the next."""
    is_open = threading.Event()

    class SlowInbox(Inbox):
        def on_message(self, link, message, payload):
            super().on_message(link, message, payload)
            is_open.wait()

    inbox = SlowInbox()
    near, far = socket.socketpair()
    Channel(far, SECRET, DECODER, inbox, "test").start()
    link = Channel(near, SECRET, DECODER, Inbox(), "test", is_client=True).start()
    link.send(AbortRequest("a"))
    inbox.next()
    frames = [(KVChunk("page", index), random.Random(index).randbytes(100_000)) for index in range(30)]
    for frame in frames:
        link.send(*frame)
    assert link.unsent_bytes
    is_open.set()
    assert [inbox.next() for _ in frames] == frames
    link.close()


def test_only_frames_with_a_payload_are_timed(server, server_inbox):
    spans = []

    class Profiler:
        def span(self, name):
            spans.append(name)
            return contextlib.nullcontext()

    hooks = Hooks()
    hooks.listener = Profiler()
    link, _ = connect(server.address, hooks=hooks)
    for payload in (b"", b"x", b""):
        link.send(KVChunk("page", 0), payload)
        server_inbox.next()
    link.close()
    assert spans == ["send"]


def test_a_peer_without_the_secret_gets_no_message_through(server, server_inbox, caplog):
    link, inbox = connect(server.address, secret=b"wrong")
    link.send(AbortRequest("a"))
    assert server_inbox.next() == inbox.next() == "disconnected"
    assert "does not belong" in caplog.text
    with socket.create_connection(server.address) as plain:
        plain.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert server_inbox.next() == "disconnected"


@pytest.mark.parametrize(
    ("send_bad_frame", "cause"),
    [
        (lambda link: link._write_frame(pickle.dumps(AbortRequest("a")), b""), "Dropping a link"),
        (lambda link: link._send_all(LENGTHS.pack(0, 1) + b"x" + bytes(8)), "checksum"),
        (lambda link: link._send_all(LENGTHS.pack(2**32 - 1, 0)), "too long"),
    ],
    ids=["a pickle", "a damaged frame", "a huge frame"],
)
def test_a_bad_frame_ends_only_its_link(server, server_inbox, caplog, send_bad_frame, cause):
    link, _ = connect(server.address)
    other_link, _ = connect(server.address)
    link.send(AbortRequest("a"))
    assert server_inbox.next() == (AbortRequest("a"), b"")
    send_bad_frame(link)
    assert server_inbox.next() == "disconnected"
    assert cause in caplog.text
    other_link.send(AbortRequest("b"))
    assert server_inbox.next() == (AbortRequest("b"), b"")
    other_link.close()


def test_a_peer_without_heartbeats_is_disconnected(monkeypatch):
    monkeypatch.setattr(channel, "HEARTBEAT_SECONDS", 0.02)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        _, inbox = connect(Address(*frozen.getsockname()))
        assert inbox.next() == "disconnected"
