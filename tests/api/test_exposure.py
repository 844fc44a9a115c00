"""What web pages, strangers and silent connections can do to a server with default settings."""

import contextlib
import json
import re
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import pytest

from benchmarks.hosting import serve_in_thread
from headrace import LoadError
from headrace.api.origins import parse_allowed_origins
from headrace.core.options import Options
from headrace.service.local import LocalService
from standins import TOY
from tests.api.support import eventually, metric

BODY = json.dumps({"prompt": "Hello", "max_tokens": 1})
SAME_ORIGIN = {"Sec-Fetch-Site": "same-origin"}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}


def from_page(http, origin, **headers):
    return http.post(
        "/v1/completions", content=BODY, headers={"Origin": origin, "Content-Type": "text/plain"} | headers
    )


@pytest.mark.parametrize(
    "origin", ["https://evil.example", "null", "http://localhost.evil.example", "http://127.0.0.1.evil.example", "//["]
)
def test_a_foreign_page_cannot_make_the_server_generate(http, origin):
    before = metric(http, "vllm:generation_tokens_total")
    for response in from_page(http, origin), http.options("/v1/completions", headers={"Origin": origin} | PREFLIGHT):
        assert response.status_code == 403 and "access-control-allow-origin" not in response.headers
    assert metric(http, "vllm:generation_tokens_total") == before


def test_a_page_is_the_servers_own_by_its_address_and_not_by_a_rebound_name(http):
    assert from_page(http, "http://192.0.2.7:8000", Host="192.0.2.7:8000").status_code == 200
    assert from_page(http, "http://192.0.2.8:8000", Host="192.0.2.7:8000").status_code == 403
    assert from_page(http, "http://evil.example:8000", Host="evil.example:8000").status_code == 403
    assert from_page(http, "https://evil.example", **SAME_ORIGIN).status_code == 403


@pytest.mark.parametrize("origin", ["http://localhost:5173", "https://127.0.0.1", "http://[::1]:3000"])
def test_a_local_page_is_answered(http, origin):
    for response in from_page(http, origin), http.options("/v1/completions", headers={"Origin": origin} | PREFLIGHT):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)


def test_an_allowed_origin_with_a_key():
    origin = "https://chat.example"
    allowed = parse_allowed_origins(['["HTTPS://Chat.Example:443/"]'])
    service = LocalService(TOY, Options())
    with (
        serve_in_thread(service, "key", allowed_origins=allowed) as url,
        httpx.Client(base_url=url, trust_env=False) as http,
    ):
        preflight = http.options("/v1/messages", headers={"Origin": origin} | PREFLIGHT)
        assert preflight.status_code == 200 and "authorization" in preflight.headers["access-control-allow-headers"]
        refusal = from_page(http, origin)
        assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, origin)
        assert from_page(http, origin, Authorization="Bearer key").status_code == 200
        assert from_page(http, "https://other.example", Authorization="Bearer key").status_code == 403
        # This is the server's own page, behind a proxy that replaces the Host.
        assert from_page(http, "https://proxy.example", Authorization="Bearer key", **SAME_ORIGIN).status_code == 200

        # The model is served under its path, which a caller without the key must not learn.
        metrics = http.get("/metrics").text
        assert str(TOY.parent) not in metrics and 'model_name="toy"' in metrics


@pytest.mark.parametrize("value", ["chat.example", "https://*.example", "https://a.example/page", "[", ""])
def test_an_origin_that_no_browser_would_send_is_refused(value):
    with pytest.raises(LoadError, match="--allowed-origins"):
        parse_allowed_origins([value])


@pytest.mark.parametrize("sent", [b"", b"GET /health HTTP/1.1\r\nHo"], ids=["nothing", "half-the-headers"])
def test_a_connection_that_sends_no_request_is_closed(url, monkeypatch, sent):
    monkeypatch.setattr("headrace.api.connections.FIRST_REQUEST_SECONDS", 0)
    with socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=30) as connection:
        connection.sendall(sent)
        with contextlib.suppress(ConnectionResetError):
            assert connection.recv(1) == b""


def test_more_connections_than_open_files_shut_nobody_out(tmp_path):
    log = tmp_path / "log"
    command = ["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", sys.executable, "-m", "headrace", "serve", TOY]
    with log.open("w") as output, contextlib.ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen([*command, "--port", "0", "--threads", "1"], stderr=output))
        stack.callback(process.kill)
        eventually(lambda: "/v1\n" in log.read_text())
        port = int(re.search(r":(\d+)/v1", log.read_text())[1])
        http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=15))

        def connect(count, sent):
            connections = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(count)]
            for connection in connections:
                with contextlib.suppress(OSError):
                    connection.sendall(sent.encode())

        endless = json.dumps({"prompt": [1], "max_tokens": 900_000, "ignore_eos": True})
        head = f"POST /v1/completions HTTP/1.1\r\nHost: t\r\nContent-Length: {len(endless)}\r\n\r\n"
        for count, sent in (200, ""), (40, head + "{"):
            connect(count, sent)
            assert http.get("/health").status_code == 200
            assert http.post("/v1/completions", content=BODY).status_code == 200

        connect(60, head + endless)  # These are never closed to make room, so the surplus gets a 429.
        assert http.get("/health", headers={"Connection": "close"}).status_code == 200
        assert http.post("/v1/completions", content=BODY).status_code == 429
    assert "Too many open files" not in log.read_text()
