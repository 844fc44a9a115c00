"""Tests of /v1/messages that go beyond test_every_api.py. Most are behaviour that Claude Code relies on."""

import anthropic
import pytest
from anthropic.types.beta import BetaMemoryTool20250818Command
from pydantic import TypeAdapter

from standins.scripts import scripted
from tests.api.sdk_clients import TOOLS
from tests.api.support import typed_events

ROUTE = "/v1/messages"
OFFERED = [dict(name=name, input_schema=schema) for name, schema in TOOLS]


def request_body(text, **fields):
    return dict(model="toy", max_tokens=100, messages=[{"role": "user", "content": text}]) | fields


def create(claude, stream, text, **fields):
    fields = request_body(text, extra_body={"temperature": 0}, **fields)
    if not stream:
        return claude.messages.create(**fields)
    with claude.messages.stream(**fields) as events:
        return events.get_final_message()


streamed_and_not = pytest.mark.parametrize("stream", [False, True])


def test_the_events_of_a_stream(http):
    body = request_body("What is the weather in Oslo and Lima?", tools=OFFERED, temperature=0, stream=True)
    start, *events, delta, stop = typed_events(http.post(f"{ROUTE}?beta=true", json=body).text.splitlines())
    assert (start["type"], start["message"]["content"], stop["type"]) == ("message_start", [], "message_stop")
    edges = [(event["type"], event["index"]) for event in events if event["type"] != "content_block_delta"]
    assert edges == [(f"content_block_{edge}", index) for index in range(3) for edge in ("start", "stop")]
    assert [e["delta"]["type"] for e in events if e["index"] == 0 and "delta" in e][-1] == "signature_delta"
    assert delta["delta"]["stop_reason"] == "tool_use"
    assert start["message"]["usage"]["input_tokens"] == delta["usage"]["input_tokens"]


def test_a_long_prefill_is_not_silent(http, monkeypatch):
    monkeypatch.setattr("headrace.api.output_collector.KEEP_ALIVE_SECONDS", 0.001)
    with http.stream("POST", ROUTE, json=request_body("the cat " * 40_000, stream=True)) as response:
        events = typed_events(response.iter_lines())
        assert [next(events)["type"] for _ in range(3)] == ["message_start", "ping", "ping"]


@streamed_and_not
def test_a_billing_header_does_not_spoil_the_cache(claude, stream):
    def usage(header):
        system = [
            {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={header};", "a dog " * 50)
        ]
        return create(claude, stream, "Hello", system=system).usage

    first, second = usage("1f3a9"), usage("77c02")
    assert (second.input_tokens, second.cache_read_input_tokens + 1) == (
        1,
        first.input_tokens + first.cache_read_input_tokens,
    )


def test_counting_tokens_agrees_with_usage_and_goes_past_the_context(claude):
    fields = dict(system="the cat", tools=OFFERED)
    usage = create(claude, False, "Hello", **fields).usage
    counted = claude.messages.count_tokens(model="toy", messages=request_body("Hello")["messages"], **fields)
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    assert (
        claude.messages.count_tokens(model="toy", messages=request_body("1" * 200_000)["messages"]).input_tokens
        > 200_000
    )


@streamed_and_not
def test_overflow_has_the_words_that_claude_code_looks_for(claude, stream):
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: 2000\d\d tokens > 200000 maximum"
    ) as caught:
        create(claude, stream, "1" * 200_000)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


@streamed_and_not
def test_a_stop_sequence_is_named(claude, stream):
    reply = create(claude, stream, "Count to 12.", stop_sequences=["count", " 4 5"])
    assert (reply.content[1].text, reply.stop_reason, reply.stop_sequence) == ("1 2 3", "stop_sequence", " 4 5")


@streamed_and_not
def test_thinking_can_be_hidden_or_budgeted(claude, stream):
    (block,) = create(claude, stream, "Hello", thinking={"type": "disabled"}).content
    assert block.text == "Hello! 🙂 你好"
    brief = create(claude, stream, "Repeat: cat", thinking={"type": "enabled", "budget_tokens": 2})
    assert brief.content[0].thinking == "I will"


@streamed_and_not
def test_a_last_message_of_the_assistants_is_continued(claude, stream):
    begun = [{"type": "thinking", "thinking": "I will count.", "signature": "x"}, {"type": "text", "text": "1 2 3"}]
    messages = [{"role": "user", "content": "Count to 6."}, {"role": "assistant", "content": begun}]
    assert [block.text for block in create(claude, stream, "", messages=messages).content] == [" 4 5 6"]


def test_hosted_tools_are_skipped_and_a_pdf_is_refused(claude):
    search = {"type": "web_search_20250305", "name": "web_search"}
    assert create(claude, False, "Add 1 and 2.", tools=[search, *OFFERED]).content[1].input == {"a": 1, "b": 2}
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match=r"a PDF or other document .* is not supported"):
        create(claude, False, [pdf])


@streamed_and_not
def test_a_tool_that_the_client_runs_is_called_in_the_sdks_own_shape(claude, service, stream):
    script = "</think><tool_call>memory<arg_key>command</arg_key><arg_value>view</arg_value>"
    script += "<arg_key>path</arg_key><arg_value>12</arg_value>"
    script += "<arg_key>view_range</arg_key><arg_value>[1, 2]</arg_value></tool_call>"
    with scripted(service, lambda _: script):
        (call,) = create(claude, stream, "Hello", tools=[{"type": "memory_20250818", "name": "memory"}]).content
    command = TypeAdapter(BetaMemoryTool20250818Command).validate_python(call.input)
    assert (call.name, command.command, command.path, command.view_range) == ("memory", "view", "12", [1, 2])


def test_minus_one_is_no_limit(claude):
    assert create(claude, False, "Hello", max_tokens=-1).stop_reason == "end_turn"


def test_models_are_listed(claude):
    assert [model.id for model in claude.models.list()] == ["toy"]
    with pytest.raises(anthropic.NotFoundError, match="it serves toy"):
        create(claude, False, "Hello", model="other")


@streamed_and_not
def test_a_failed_step_reaches_the_client_as_an_error(claude, service, monkeypatch, stream):
    monkeypatch.setattr(service.runner, "run", lambda plan: 1 / 0)
    with pytest.raises(anthropic.APIError, match="the step failed"):
        create(claude, stream, "Hello")
