"""What the access log and /status say about each request, and what they never say."""

import json
import logging
import re
import socket
from urllib.parse import urlsplit

import pytest

from tests.api.support import eventually, stepped
from tests.support import random_tokens

REPEAT = {"messages": [{"role": "user", "content": "Repeat: river"}], "temperature": 0}


@pytest.fixture
def logged(caplog):
    """Returns a function that waits for a line of the log that matches a pattern."""
    caplog.set_level(logging.INFO, "headrace")

    def wait_for(pattern):
        eventually(lambda: any(re.fullmatch(pattern, message) for message in caplog.messages))

    return wait_for


@pytest.mark.parametrize("stream", [False, True])
def test_a_line_has_the_id_the_finish_reason_and_the_speeds(http, logged, stream):
    body = REPEAT | {"stream": stream, "cache_salt": f"log {stream}"}
    response = http.post("/v1/chat/completions", json=body, headers={"X-Request-Id": "job/7"})
    assert response.headers["x-request-id"] == "job/7"
    logged(
        r"127\.0\.0\.1 job/7 POST /v1/chat/completions 200 in [\d.]+ s: finish reason stop; \d+ tokens in, 0 of them "
        r"cached(, [\d.]+ tokens/s)?; first token after [\d.]+ s; \d+ out, [\d.]+ tokens/s"
    )


def test_both_sdks_read_the_id_that_the_server_makes(client, claude, logged):
    request = dict(model="toy", max_tokens=1, messages=REPEAT["messages"])
    for reply in (client.chat.completions.create(**request), claude.messages.create(**request)):
        logged(rf"\S+ {reply._request_id} POST \S+ 200 .* finish reason length; .*")


@pytest.mark.parametrize(
    ("path", "fields", "headers", "line"),
    [
        ("/v1/embeddings", {}, {}, "404 .*: Not Found"),
        ("/v1/chat/completions", {"temperature": -1}, {}, "400 .*: temperature must be .*"),
        ("/v1/messages", {"model": "other", "max_tokens": 1}, {}, "404 .*: this server has no such model; .*"),
        ("/v1/chat/completions", {}, {"Origin": "https://other.example"}, "403 .*--allowed-origins"),
        ("/v1/responses", {"input": "a " * 210_000, "stream": True}, {}, "200 .*maximum context length .*"),
    ],
    ids=["path", "field", "model", "origin", "refusal-in-a-stream"],
)
def test_a_refusal_is_logged_with_its_reason(http, logged, path, fields, headers, line):
    response = http.post(path, json=REPEAT | fields, headers=headers)
    logged(rf"\S+ {response.headers['x-request-id']} POST {path} {line}")


def test_a_bug_gets_a_500_with_an_id_that_is_in_the_log(http, service, logged, monkeypatch):
    monkeypatch.setattr(service, "workers", lambda: 1 / 0)
    response = http.get("/workers", headers={"Connection": "close"})
    assert response.json()["error"]["message"] == "internal error; see the server's log"
    logged(rf"\S+ {response.headers['x-request-id']} GET /workers 500 .*: failed with ZeroDivisionError")


def test_no_text_of_a_prompt_is_logged(http, service, caplog, logged, monkeypatch):
    assert "river" in http.post("/v1/chat/completions?river", json=REPEAT).text
    http.post("/v1/messages", json=REPEAT | {"model": "river", "tools": "river"})
    for output_format in ({"grammar": "root ::= river"}, {"guided_regex": "(river"}):
        assert "river" in http.post("/v1/chat/completions", json=REPEAT | output_format).json()["error"]["message"]
    monkeypatch.setattr(service.input_processor.template, "_render", lambda messages, _: int(str(messages)))
    assert "river" in http.post("/v1/chat/completions", json=REPEAT).json()["error"]["message"]
    logged(".* 400 .*: the model's chat template refused the messages")
    assert len(caplog.messages) >= 5 and "river" not in caplog.text


def test_what_a_caller_chooses_cannot_pass_for_another_line(http, caplog, logged):
    headers = {"X-Request-Id": "a POST / 200", "X-Forwarded-For": "b c\x1b[2K"}
    response = http.get("/x%0A%20y%E2%80%A8" + "z" * 5000, headers=headers)
    assert re.fullmatch("[0-9a-f]{16}", response.headers["x-request-id"])
    logged(r"\S+ [0-9a-f]{16} GET /x%0A%20y%E2%80%A8z{1,200} 404 .*")
    http.post("/v1/chat/completions", json=REPEAT | {"tools": [{"type": "a\nb\x1b"}]})
    logged(r".* 400 .*a\\nb\\x1b.*")
    assert all(message.isprintable() for message in caplog.messages)


def test_polling_is_not_logged(http, caplog, logged):
    for path in ("/", "/static/main.js", "/status", "/health", "/metrics", "/v1/models"):
        http.get(path).raise_for_status()
    logged(".* GET /v1/models 200 .*")
    assert [message.split()[3] for message in caplog.messages if " GET " in message] == ["/v1/models"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prefill_is_followed_in_the_log_and_the_status_until_it_is_cancelled(
    http, url, service, logged, monkeypatch, stream
):
    monkeypatch.setattr("headrace.api.access_log.PROGRESS_SECONDS", 0.01)
    chunk = service.model.placement.step_limits.max_num_batched_tokens
    total = 4 * chunk
    body = json.dumps({"prompt": random_tokens(total, 90 + stream), "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: t\r\nX-Request-Id: long\r\nContent-Length: {len(body)}\r\n\r\n"
    eventually(lambda: service.status == "ready")
    with stepped(service) as step:
        with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as connection:
            connection.sendall((head + body).encode())
            step(1)
            logged(rf"\S+ long POST \S+: prefill at 25%, {chunk} of {total} tokens, [\d.]+ tokens/s, about \d+ s left")
            status = http.get("/status").json()
        eventually(lambda: step(1) or not http.get("/status").json()["requests"])
    logged(rf"\S+ long POST \S+ 499 .*: cancelled by the client; {total} tokens in, 0 of them cached.*")

    (request,) = status["requests"]
    progress = request["prompt_progress"]
    assert (request["id"], request["state"], progress["processed"]) == ("long", "prefill", chunk)
    assert request["seconds_left"] == pytest.approx(3 * progress["time_ms"] / 1000)
    assert status["queue"] == {"prefill": 1, "decode": 0, "waiting": 0}
    assert sum(status["memory"].values()) == service.model.placement.total_bytes
    block_bytes = service.model.placement.block_bytes
    assert status["memory"]["requests"] >= service.model.block_layout.blocks_for(total) * block_bytes


def test_the_statuss_totals_grow_by_a_requests_usage(http, service):
    eventually(lambda: service.status == "ready")
    before = http.get("/status").json()["totals"]
    body = {"messages": [{"role": "user", "content": "Count to 19."}], "temperature": 0}
    usages = [http.post("/v1/chat/completions", json=body).json()["usage"] for _ in range(2)]
    status = http.get("/status").json()
    growth = {name: value - before[name] for name, value in status["totals"].items()}
    assert growth["prompt_tokens"] == sum(usage["prompt_tokens"] for usage in usages)
    assert (
        growth["output_tokens"] == sum(usage["completion_tokens"] for usage in usages) == growth["decoded_tokens"] + 2
    )
    assert growth["cached_tokens"] == sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert status["memory"]["prefix_cache"] > 0 == status["memory"]["requests"]
