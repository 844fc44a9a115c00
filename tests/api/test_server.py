"""Bad requests, hang-ups, and the routes for operators."""

import json
import socket
from urllib.parse import urlsplit

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.api.anthropic.bodies import MessagesBody
from headrace.api.openai.bodies import UNSUPPORTED, ChatBody, CompletionBody
from headrace.api.responses.bodies import ResponsesBody
from tests.api.support import eventually, metric
from tests.support import random_tokens

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
VALID = {
    "messages": [{"role": "user", "content": "Hello"}],
    "prompt": "Hello",
    "input": "Hello",
    "max_tokens": 2,
    "max_output_tokens": 2,
}
DEEP = json.loads("[" * 70 + "]" * 70)


def test_models_and_health(client, http):
    (model,) = client.models.list()
    assert (model.id, model.max_model_len) == ("toy", 200_000)
    assert client.models.retrieve("toy") == model
    assert http.get("/health").status_code == 200
    with pytest.raises(openai.NotFoundError, match="it serves toy"):
        client.completions.create(model="gpt-4", prompt="a")


def test_metrics_count_tokens(http):
    names = ["vllm:prompt_tokens_total", "vllm:generation_tokens_total", "vllm:time_to_first_token_seconds_count"]
    before = [metric(http, name) for name in names]
    http.post(COMPLETIONS, json={"prompt": [1, 2, 3], "max_tokens": 7, "ignore_eos": True})
    assert [metric(http, name) - start for name, start in zip(names, before, strict=True)] == [3, 7, 1]
    assert metric(http, "headrace:cache_bytes_per_token", rank="0") == 3 * 2 * (
        128 + 64 / 4
    )  # It counts the MTP layer.


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (COMPLETIONS, {"prompt": ""}, "must not be empty"),
        (COMPLETIONS, {"prompt": []}, "must not be empty"),
        (COMPLETIONS, {"prompt": [[1], [512]]}, "token ids run from 0 to 511"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt.ids.1"),
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 1000}, "at most 1024"),
        (COMPLETIONS, {"prompt": [1] * 200_000}, "maximum context length is 200000 tokens"),
        (COMPLETIONS, {"prompt": "a" * 10_000_000}, "maximum context length is 200000 tokens"),
        (COMPLETIONS, {"logit_bias": {"-1": 1}}, "logit_bias holds -1"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"prompt": [1] * 5000, "n": 1000, "echo": True}, "would list 5,000,000 entries"),
        (COMPLETIONS, {"stop_token_ids": list(range(512)), "min_tokens": 1}, "every token is a stop token"),
        (COMPLETIONS, {"suffix": "x"}, "suffix is not supported"),
        (CHAT, {"messages": None}, "messages: Field required"),
        (CHAT, {"temperature": -1}, "temperature must be between"),
        (CHAT, {"max_tokens": -2}, "max_tokens must be at least 0"),
        (CHAT, {"stop": ["a"] * 65}, "at most 64 strings"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools.0.function: Field required"),
        (CHAT, {"tools": [{"function": {"name": "a<b"}}]}, "tools.0.function.name"),
        (CHAT, {"tools": [{"function": {"name": "a"}}] * 2049}, "at most 2048"),
        (CHAT, {"tools": [{"function": {"name": "a", "parameters": {"a": DEEP}}}]}, "tools may nest 64 deep"),
        (CHAT, {"tool_choice": "required"}, "no such tool is offered"),
        (CHAT, {"reasoning_effort": "lots"}, "reasoning_effort"),
        (CHAT, {"n": 1025}, "less than or equal to 1024"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs a json_schema"),
        (CHAT, {"response_format": {"type": "json_object"}, "guided_regex": "a"}, "only one format"),
        (CHAT, {"structured_outputs": {"grammar": "a"}}, "not valid GBNF"),
        (CHAT, {"structured_outputs": {"json": "{"}}, "not valid JSON"),
        (COMPLETIONS, {"structured_outputs": {"regex": "(a"}}, "cannot be enforced"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": __file__}]}]},
            "never read",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_callers_mistake_is_a_400_that_names_it(http, route, fields, cause, stream):
    response = http.post(route, json=VALID | fields | {"stream": stream})
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    assert (response.json()["error"]["code"] == "context_length_exceeded") == ("context length" in cause)
    assert metric(http, "vllm:num_requests_running") == 0


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe", b"[" * 100_000, b'{"prompt": "a", "top_p": NaN}'], ids=len
)
def test_a_body_that_is_not_a_json_object(http, body):
    assert http.post(COMPLETIONS, content=body).status_code == 400


def test_a_body_saved_by_an_editor_and_posted_without_a_type(http):
    body = "\ufeff" + json.dumps(VALID, indent=1).replace("\n", "\r\n")
    assert http.post(CHAT, content=body.encode()).status_code == 200


def test_a_body_past_the_limit(http, monkeypatch):
    monkeypatch.setattr("headrace.api.http.MAX_BODY_BYTES", 100)
    assert http.post(CHAT, content=b" " * 101).status_code == 413
    assert http.post(CHAT, content=iter([b" " * 60] * 2)).status_code == 413  # This has no Content-Length.


BODIES = ChatBody, CompletionBody, MessagesBody, ResponsesBody
ROUTES = [CHAT, COMPLETIONS, "/v1/messages", "/v1/messages/count_tokens", "/v1/responses", "/tokenize"]
FIELDS = st.sampled_from(sorted({*(name for body in BODIES for name in body.model_fields), *UNSUPPORTED} - {"n"}))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "content", "type", "5"]), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=400)
@given(route=st.sampled_from(ROUTES), fields=st.dictionaries(FIELDS, VALUES, min_size=1, max_size=2))
def test_no_body_causes_a_server_error(http, route, fields):
    fields = {
        name: value for name, value in fields.items() if "max_" not in name or not isinstance(value, int | float | None)
    }
    assert http.post(route, json=VALID | fields).status_code in (200, 400, 404)


@pytest.mark.parametrize(
    "fields",
    [{"stream": True}, {"stream": False}, {"stream": True, "prompt": random_tokens(150_000)}],
    ids=["streaming", "waiting", "in-prefill"],
)
def test_hanging_up_cancels_the_request_and_frees_its_memory(url, http, fields):
    aborted = metric(http, "vllm:request_success_total", finished_reason="abort")
    body = json.dumps(
        {"prompt": [1], "max_tokens": 199_000, "ignore_eos": True, "n": 2, "cache_salt": str(fields)[:50]} | fields
    ).encode()
    with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as connection:
        connection.sendall(
            f"POST {COMPLETIONS} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        )
        eventually(lambda: metric(http, "vllm:num_requests_running") > 0)
        # It reads nothing, and others are served all the same.
        assert http.post(CHAT, json=VALID).status_code == 200
    eventually(lambda: metric(http, "vllm:request_success_total", finished_reason="abort") == aborted + 2)
    assert metric(http, "vllm:kv_cache_usage_perc") == 0


def test_a_long_prefill_is_not_silent(http, monkeypatch):
    monkeypatch.setattr("headrace.api.output_collector.KEEP_ALIVE_SECONDS", 0.001)
    with http.stream("POST", COMPLETIONS, json={"prompt": random_tokens(100_000), "stream": True}) as response:
        assert next(response.iter_lines()) == ": keep-alive"
    eventually(lambda: metric(http, "vllm:num_requests_running") == 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_step_reaches_the_client_as_an_error(client, service, monkeypatch, stream):
    with monkeypatch.context() as patch:
        patch.setattr(service.runner, "run", lambda plan: 1 / 0)
        with pytest.raises(openai.APIError, match="the step failed"):
            list(client.completions.create(model="toy", prompt="a", stream=stream))
    assert client.completions.create(model="toy", prompt="a").choices


def test_a_fault_in_a_parser_ends_its_request(client, monkeypatch):
    monkeypatch.setattr("headrace.text.output_parser.OutputParser.feed", lambda *_: 1 / 0)
    with pytest.raises(openai.InternalServerError, match="could not be read"):
        client.completions.create(model="toy", prompt="a")
