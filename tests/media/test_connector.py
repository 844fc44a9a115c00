"""Tests where images may be fetched from. The hosts are two servers on loopback, told apart by their ports."""

import base64
import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from headrace import LoadError, RequestError
from headrace.media.connector import MediaConnector

DATA = bytes(range(256)) * 2


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        if self.path.startswith("/to/") or self.path == "/loop":
            self.send_response(302)
            self.send_header("Location", self.path.removeprefix("/to/"))
        else:
            self.send_response(404 if self.path == "/absent" else 200)
        self.end_headers()
        self.wfile.write(DATA)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.requested_paths = []
        server.name = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def hosts():
    with host() as allowed, host() as other:
        yield allowed, other


def read(url, *allowed, seconds=60):
    return MediaConnector(allowed).read(url, time.monotonic() + seconds)


def test_only_an_allowed_host_is_asked_redirects_included(hosts):
    allowed, other = hosts
    assert read(f"http://{allowed.name}/to//a", allowed.name) == read(f"HTTP://{allowed.name}/a", "127.0.0.1") == DATA
    for url, names in (
        (f"http://{other.name}/a", []),
        (f"http://{other.name}/a", [allowed.name]),
        (f"http://{allowed.name}@{other.name}/a", [allowed.name]),
        (f"http://{allowed.name}/to/http://{other.name}/a", [allowed.name]),
        (f"http://{allowed.name}/to/file://{__file__}", [allowed.name]),
    ):
        with pytest.raises(RequestError, match="allowed-media-domains"):
            read(url, *names)
    assert other.requested_paths == []


def test_the_limits_of_a_fetch(hosts, monkeypatch):
    name = hosts[0].name
    for path, seconds, cause in (("/loop", 60, "redirected more than"), ("/absent", 60, "404"), ("/a", 0, "took more")):
        with pytest.raises(RequestError, match=cause):
            read(f"http://{name}{path}", name, seconds=seconds)
    monkeypatch.setattr("headrace.media.connector.MAX_FETCHED_BYTES", 500)
    with pytest.raises(RequestError, match="larger than 500 B"):
        read(f"http://{name}/a", name)


@pytest.mark.parametrize("url", [__file__, f"file://{__file__}", "data:image/png,abc", "data:;base64,a!bc", ""])
def test_a_local_path_or_a_broken_url(url):
    with pytest.raises(RequestError):
        read(url)


def test_base64_as_people_send_it():
    plain = base64.b64encode(DATA).decode()
    for text in (plain, plain.rstrip("="), plain.replace("+", "%2B"), base64.encodebytes(DATA).decode()):
        assert read(f"data:image/png;base64,{text}") == DATA
    assert read(f"data:;base64,{base64.urlsafe_b64encode(DATA).decode()}") == DATA


@pytest.mark.parametrize("entry", ["", "*.example.test", "https://example.test", "example.test/images"])
def test_what_is_not_a_host(entry):
    with pytest.raises(LoadError, match="takes a host"):
        MediaConnector([entry])
