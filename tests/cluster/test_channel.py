"""Links over real sockets, on loopback."""

import pickle
import socket
from queue import SimpleQueue

import pytest

from headrace.cluster import channel
from headrace.cluster.channel import LENGTHS, Channel, ChannelServer
from headrace.cluster.messages import AbortRequest, KVChunk, OutputReady, WorkerReport
from headrace.core.load import SchedulerStats
from headrace.core.plan import TokenLogprobs
from headrace.core.request import EngineOutput

SECRET = b"secret"


class Ear(SimpleQueue):
    def on_message(self, link, message, payload):
        self.put((message, bytes(payload)))

    def on_disconnect(self, link):
        self.put("lost")

    def next(self):
        return self.get(timeout=30)


@pytest.fixture
def port():
    ear = Ear()
    port = ChannelServer("127.0.0.1", lambda accepted: Channel(accepted, SECRET, ear, "test").start())
    port.ear = ear
    yield port
    port.close()


def call(port, secret=SECRET):
    return Channel(port.address, secret, ear := Ear(), "test").start(), ear


def test_messages_and_payloads_arrive_whole_and_in_order(port):
    (link, ear), bulk = call(port), bytes(range(256)) * 40_000
    update = EngineOutput(5, TokenLogprobs(5, -0.1, ((7, float("-inf")),)), finish_reason="stop")
    sent = [
        (KVChunk("page", 0), bulk),
        (WorkerReport(SchedulerStats(1), [OutputReady("a", update)]), b""),
        (KVChunk("state", 0), b"x"),
    ]
    for frame in sent:
        link.send(*frame)
    assert [port.ear.next() for _ in sent] == sent
    link.close()
    assert port.ear.next() == ear.next() == "lost"


def test_a_stranger_is_not_heard(port, caplog):
    link, ear = call(port, b"guess")
    link.send(AbortRequest("a"))
    assert port.ear.next() == ear.next() == "lost" and "does not belong" in caplog.text
    with socket.create_connection(port.address) as plain:
        plain.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert port.ear.next() == "lost"


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda link: link._write_frame(pickle.dumps(AbortRequest("a")), b""), "Dropping a link"),
        (lambda link: link._put(LENGTHS.pack(0, 1) + b"x" + bytes(8)), "checksum"),
        (lambda link: link._put(LENGTHS.pack(2**32 - 1, 0)), "too long"),
    ],
    ids=["a pickle", "a damaged frame", "a huge frame"],
)
def test_a_bad_frame_ends_only_its_link(port, caplog, spoil, cause):
    (link, _), (other, _) = call(port), call(port)
    link.send(AbortRequest("a"))
    assert port.ear.next() == (AbortRequest("a"), b"")
    spoil(link)
    assert port.ear.next() == "lost" and cause in caplog.text
    other.send(AbortRequest("b"))
    assert port.ear.next() == (AbortRequest("b"), b"")
    other.close()


def test_a_silent_peer_is_given_up(monkeypatch):
    monkeypatch.setattr(channel, "BEAT_SECONDS", 0.02)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        Channel(channel.Address(*frozen.getsockname()), SECRET, ear := Ear(), "test").start()
        assert ear.next() == "lost"
