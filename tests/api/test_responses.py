"""Tests of /v1/responses that go beyond test_every_api.py. Most are behaviour that Codex relies on."""

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from standins.scripts import scripted
from tests.api.sdk_clients import TOOLS
from tests.api.support import typed_events

ROUTE = "/v1/responses"
OFFERED = [dict(type="function", name=name, parameters=schema) for name, schema in TOOLS]


def events_of(http, **fields):
    return list(typed_events(http.post(ROUTE, json={"temperature": 0, "stream": True} | fields).text.splitlines()))


@pytest.mark.parametrize("text", ["Hello", "What is the weather in Oslo and Lima?"])
def test_every_event_is_as_the_sdk_declares_it_and_ids_never_change(http, text):
    events = events_of(http, input=text, tools=OFFERED)
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    added = [event["item"] for event in events if event["type"] == "response.output_item.added"]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"] and len({item["id"] for item in done}) == len(done) > 1
    assert [(item["id"], item.get("call_id")) for item in added] == [(item["id"], item.get("call_id")) for item in done]
    assert all(event["item_id"] == done[event["output_index"]]["id"] for event in events if "item_id" in event)


def test_a_long_prefill_sends_real_events(http, monkeypatch):
    monkeypatch.setattr("headrace.api.output_collector.KEEP_ALIVE_SECONDS", 0.001)
    with http.stream("POST", ROUTE, json={"input": "the dog " * 40_000, "stream": True}) as response:
        events = typed_events(response.iter_lines())
        assert [next(events)["type"] for _ in range(4)] == ["response.created", *["response.in_progress"] * 3]


def test_overflow_is_an_event_in_a_stream_and_otherwise_a_400(http, client):
    last = events_of(http, input="1" * 200_000)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    with pytest.raises(openai.BadRequestError, match="maximum context length is 200000 tokens"):
        client.responses.create(model="toy", input="1" * 200_000)


def test_instructions_and_developer_messages_all_reach_the_model(client, service):
    seen = []
    said = [("developer", "one"), ("developer", "two"), ("user", "three")]
    with scripted(
        service, lambda conversation: seen.append(service.input_processor.process_chat(conversation).tokens) or ""
    ):
        client.responses.create(model="toy", instructions="zero", input=[dict(role=r, content=c) for r, c in said])
    assert "<|system|>zero<|system|>one<|system|>two<|user|>three" in service.tokenizer.decode(seen[0])


@pytest.mark.parametrize("stream", [False, True])
def test_namespaced_and_custom_tools_are_called_and_hosted_ones_skipped(client, service, stream):
    patch = '*** Begin Patch\n+ "x"\n'
    offered = []
    tools = [
        {"type": "web_search"},
        {"type": "namespace", "name": "sums", "description": "", "tools": [OFFERED[1]]},
        {
            "type": "custom",
            "name": "apply_patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: x"},
        },
    ]
    script = "</think><tool_call>sums__add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"
    script += f"<tool_call>apply_patch<arg_key>input</arg_key><arg_value>{patch}</arg_value></tool_call>"

    def respond(items):
        with scripted(service, lambda conversation: offered.append(conversation.tools) or script):
            reply = client.responses.create(model="toy", input=items, tools=tools, stream=stream)
            return list(reply)[-1].response if stream else reply

    opening = [{"role": "user", "content": f"Go {stream}"}]
    first = respond(opening)
    add, custom = first.output
    assert [each.name for each in offered[0]] == ["apply_patch", "sums__add"]
    assert (add.namespace, add.name, add.arguments) == ("sums", "add", '{"a": 1}')
    assert (custom.type, custom.input) == ("custom_tool_call", patch)
    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "done"}
    cached = respond([*opening, add, custom, result]).usage.input_tokens_details.cached_tokens
    assert cached == first.usage.total_tokens - 1


def call_script(name, **arguments):
    written = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"</think><tool_call>{name}{written}</tool_call>"


@pytest.mark.parametrize(
    ("tool", "arguments", "field", "expected", "output"),
    [
        (
            {"type": "shell"},
            {"commands": '["ls"]'},
            "action",
            {"commands": ["ls"]},
            {"output": [{"stdout": "done", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]},
        ),
        ({"type": "local_shell"}, {"command": '["ls"]'}, "action", {"command": ["ls"], "type": "exec"}, {"output": ""}),
        (
            {"type": "apply_patch"},
            {"diff": "+a\n", "path": "12", "type": "create_file"},
            "operation",
            {"diff": "+a\n", "path": "12", "type": "create_file"},
            {"status": "failed"},
        ),
        ({"type": "tool_search", "execution": "client"}, {"query": "a"}, "arguments", {"query": "a"}, {"tools": []}),
    ],
    ids=["shell", "local_shell", "apply_patch", "tool_search"],
)
def test_a_tool_that_the_client_runs_has_items_of_its_own(http, service, tool, arguments, field, expected, output):
    name = tool["type"]
    history = [{"role": "user", "content": "Go"}]
    with scripted(service, lambda _: call_script(name, **arguments)):
        events = events_of(http, input=history, tools=[tool])
        first = events[-1]["response"]
        (call,) = first["output"]
        result_type = "tool_search_output" if name == "tool_search" else f"{name}_call_output"
        history += call, {"type": result_type, "call_id": call["call_id"]} | output
        second = http.post(ROUTE, json={"input": history, "tools": [tool]}).json()
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert call["type"] == f"{name}_call" and expected.items() <= call[field].items()
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == [call]
    assert second["output"][0][field] == call[field]
    assert second["usage"]["input_tokens_details"]["cached_tokens"] == first["usage"]["total_tokens"] - 1


def test_a_shell_call_whose_arguments_do_not_fit_comes_as_a_function_call(client, service):
    with (
        scripted(service, lambda _: call_script("shell", wrong="ls")),
        client.responses.stream(model="toy", input="Go", tools=[{"type": "shell"}]) as stream,
    ):
        (call,) = stream.get_final_response().output
    assert (call.type, call.name, call.arguments) == ("function_call", "shell", '{"wrong": "ls"}')


def test_minus_one_is_no_limit(http):
    assert events_of(http, input="Hello", max_output_tokens=-1)[-1]["type"] == "response.completed"


@pytest.mark.parametrize("field", ["previous_response_id", "conversation", "truncation"])
def test_stored_state_is_refused_by_name(client, field):
    with pytest.raises(openai.BadRequestError, match=f"{field} is not supported"):
        client.responses.create(model="toy", input="Hello", **{field: "auto"})


def test_a_failed_step_fails_the_response(http, service, monkeypatch):
    monkeypatch.setattr(service.runner, "run", lambda plan: 1 / 0)
    last = events_of(http, input="Hello")[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "server_error")
