"""Keys, the queue, health and the OpenAPI page."""

import contextlib
import json
import socket
import threading
from urllib.parse import urlsplit

import anthropic
import httpx
import openai
import pytest

from benchmarks.hosting import serve_in_thread
from headrace.core.options import Options
from headrace.service.local import LocalService
from standins import TOY
from tests.api.support import eventually, metric
from tests.support import counter, random_tokens

KEY = "open sesame"
HELLO = dict(model="toy", max_tokens=2, messages=[{"role": "user", "content": "Hello"}])
ENDLESS = {"prompt": [1], "max_tokens": 900_000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def limited_server():
    """A server that has an API key, and lets two requests wait."""
    service = LocalService(TOY, Options(), "toy")
    with (
        serve_in_thread(service, KEY, max_queued=2) as url,
        httpx.Client(base_url=url, headers={"x-api-key": KEY}, trust_env=False, timeout=60) as http,
    ):
        yield service, url, http


@contextlib.contextmanager
def blocked_engine(service, monkeypatch):
    """Blocks the engine's next step until this context is left."""
    unblocked = threading.Event()
    run = service.runner.run
    with monkeypatch.context() as patch:
        patch.setattr(service.runner, "run", lambda plan: unblocked.wait() and run(plan))
        try:
            yield
        finally:
            unblocked.set()


def test_the_key_is_taken_either_way_and_needed_everywhere_but_for_the_page_health_and_metrics(limited_server):
    _, url, _ = limited_server
    assert openai.OpenAI(base_url=f"{url}/v1", api_key=KEY).chat.completions.create(**HELLO).choices
    for spelling in ({"api_key": KEY}, {"auth_token": KEY}):
        assert anthropic.Anthropic(base_url=url, **spelling).messages.create(**HELLO).usage.output_tokens == 2
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        anthropic.Anthropic(base_url=url, api_key=KEY[:-1]).messages.create(**HELLO)
    with httpx.Client(base_url=url, trust_env=False, headers={"Authorization": "Bearer é".encode()}) as stranger:
        closed = ["/v1/models", "/v1/responses", "/tokenize", "/tokenizer_info", "/trace/start", "/health/../v1/models"]
        closed += ["/status", "/workers", "/statics"]
        assert {stranger.request(method, path).status_code for path in closed for method in ("GET", "POST")} == {401}
        public = ["/", "/static/main.js", "/health", "/metrics", "/docs", "/openapi.json"]
        assert {stranger.get(path).status_code for path in public} == {200}


def test_a_full_queue_answers_429_and_then_recovers(limited_server, monkeypatch):
    service, _, http = limited_server
    with blocked_engine(service, monkeypatch), contextlib.ExitStack() as streams:
        statuses = [streams.enter_context(http.stream("POST", "/v1/completions", json=ENDLESS)).status_code]
        eventually(lambda: service.num_waiting(1) == 0)
        statuses += [
            streams.enter_context(http.stream("POST", "/v1/completions", json=ENDLESS)).status_code for _ in "ab"
        ]
        refused = http.post("/v1/messages", json=HELLO)
        assert (statuses, refused.status_code, refused.headers["retry-after"]) == ([200] * 3, 429, "5")
        assert refused.json()["error"]["type"] == "rate_limit_error"
    eventually(lambda: http.post("/v1/messages", json=HELLO).status_code == 200)


def test_bodies_that_are_held_together_are_bounded(limited_server, monkeypatch):
    _, _, http = limited_server
    monkeypatch.setattr("headrace.api.admission.MAX_HELD_BYTES", 1000)
    padded = {"padding": "x" * 2000}
    eventually(lambda: http.post("/v1/messages", json=HELLO | padded).status_code == 200)  # One alone always fits.
    with http.stream("POST", "/v1/completions", json=ENDLESS | padded):
        assert http.post("/v1/messages", json=HELLO).status_code == 429


def test_health_tells_ready_busy_and_stuck_apart(limited_server, monkeypatch):
    service, _, http = limited_server

    def health():
        response = http.get("/health")
        return response.status_code, response.json()["status"]

    eventually(lambda: health() == (200, "ready"))
    with http.stream("POST", "/v1/completions", json=ENDLESS):
        eventually(lambda: health() == (200, "busy"))
        with blocked_engine(service, monkeypatch):
            monkeypatch.setattr("headrace.engine.thread.STUCK_SECONDS", 0)
            monkeypatch.setattr(service.thread, "_longest_step", 0.01)
            eventually(lambda: health() == (503, "stuck"))
        eventually(lambda: health() == (200, "busy"))


def test_all_keeps_moving_during_a_long_prefill(http):
    with http.stream("POST", "/v1/completions", json=ENDLESS) as running:
        lines = running.iter_lines()
        with http.stream("POST", "/v1/completions", json={"prompt": random_tokens(190_000, 5), "stream": True}):
            eventually(lambda: metric(http, "vllm:num_requests_running") == 2)
            before = metric(http, "vllm:generation_tokens_total")
            eventually(lambda: next(lines) is not None and metric(http, "vllm:generation_tokens_total") > before + 20)
            assert (http.get("/health").json()["status"], metric(http, "vllm:num_requests_running")) == ("busy", 2)


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux drops a client that does not read")
def test_a_client_that_stalls_is_dropped(monkeypatch):
    def sent(body, length):
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", urlsplit(url).port))
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: t\r\nContent-Length: {length}\r\n\r\n{body}".encode()
        )
        return connection

    monkeypatch.setattr("headrace.api.http.CLIENT_TIMEOUT_SECONDS", 0.5)
    service = LocalService(TOY, Options())
    body = json.dumps(ENDLESS | {"logprobs": 20})
    with serve_in_thread(service) as url, sent("{", 100) as half_a_body, sent(body, len(body)):
        assert b" 408 " in half_a_body.recv(100)
        eventually(lambda: counter(service.metrics.registry, "vllm:request_success_total", finished_reason="abort"))


def test_the_openapi_page_describes_every_body(http):
    document = http.get("/openapi.json").json()
    request_body = document["paths"]["/v1/messages"]["post"]["requestBody"]
    reference = request_body["content"]["application/json"]["schema"]["$ref"]
    assert "stop_sequences" in document["components"]["schemas"][reference.rpartition("/")[2]]["properties"]
    assert all("requestBody" in path["post"] for path in document["paths"].values() if "post" in path)


def test_the_tokenizers_routes(http, client):
    text = "<|user|>a 你"
    tokens = http.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()["tokens"]
    assert tokens[0] == 492 and http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    asked = client.chat.completions.create(**HELLO, extra_body={"return_token_ids": True})
    assert http.post("/tokenize", json=HELLO).json()["tokens"] == asked.prompt_token_ids
    assert http.get("/tokenizer_info").json()["eos_token"] == "<|endoftext|>"
    assert http.post("/detokenize", json={"tokens": [512]}).status_code == 400
    assert http.post("/tokenize", json={}).status_code == 400
