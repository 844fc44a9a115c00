"""Behaviour that every API shares, streamed and not. The replies are the toy model's own, unless they are scripted."""

import json

import anthropic
import openai
import pytest

from standins.media import image_file
from standins.scripts import scripted
from tests.api.sdk_clients import NUMBER, TEXT, TOOLS, ChatSession, ResponsesSession, tool

REFUSED = openai.BadRequestError, anthropic.BadRequestError


def test_a_conversation_whose_second_turn_hits_the_cache(session):
    first = session.send("The code is 48213. the cat")
    assert (first.reasoning, first.text, first.finish_reason, first.cached_tokens) == (
        "I will remember it.",
        "Noted.",
        "stop",
        0,
    )
    second = session.send("What is the code?")
    assert (second.text, second.cached_tokens) == ("It is 48213.", first.prompt_tokens + first.output_tokens - 1)


def test_a_tool_loop(session):
    asked = session.send("Add 12 and 345.", tools=TOOLS)
    assert (asked.calls, asked.text, asked.finish_reason) == ([("add", {"a": 12, "b": 345})], "", "tool_calls")
    session.add_tool_result(asked.call_ids[0], "357")
    answered = session.generate(tools=TOOLS)
    assert (answered.text, answered.calls, answered.finish_reason) == ("Result: 357", [], "stop")
    assert answered.cached_tokens == asked.prompt_tokens + asked.output_tokens - 1


def test_two_calls_have_their_own_ids(session):
    reply = session.send("What is the weather in Oslo and 北京?", tools=TOOLS)
    assert reply.calls == [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "北京"})]
    assert len(set(reply.call_ids)) == 2


def test_only_one_call_if_asked(session):
    reply = session.send("What is the weather in Oslo and Lima?", tools=TOOLS, parallel=False)
    assert (reply.calls, reply.finish_reason) == ([("get_weather", {"city": "Oslo"})], "tool_calls")


@pytest.mark.parametrize(
    ("said", "text"),
    [
        ("Indent: the cat", "    the cat\n"),
        ("Echo: true", "true"),
        ("Echo: [1, 2]", "[1, 2]"),
        ("Echo: 02134", "02134"),
    ],
)
def test_a_string_argument_comes_byte_for_byte(session, said, text):
    assert session.send(said, tools=TOOLS).calls == [("echo", {"text": text})]


def test_the_schema_decides_an_arguments_type(session):
    assert session.send("Echo: [1, 2]", tools=[tool("echo", text={"type": "array"})]).calls == [
        ("echo", {"text": [1, 2]})
    ]


def test_a_mentioned_tag_is_no_call_and_a_closing_tag_may_be_an_argument(session, service):
    value = "a</arg_value>b</tool_call>c"
    call = f"<tool_call>echo<arg_key>text</arg_key><arg_value>{value}</arg_value></tool_call>"
    with scripted(service, lambda _: f"I could write {call}.</think>Use <tool_call> tags: {call}"):
        reply = session.send("Hello", tools=TOOLS)
    assert (reply.reasoning, reply.text) == (f"I could write {call}.", "Use <tool_call> tags:")
    assert reply.calls == [("echo", {"text": value})]


def test_a_whole_call_that_ends_reasoning_which_never_closes_is_delivered(session, service):
    call = "<tool_call>echo<arg_key>text</arg_key><arg_value>cat</arg_value></tool_call>"
    with scripted(service, lambda _: f"Not {call} yet, nor <tool_call>. Now.\n{call}"):
        reply = session.send("Hello", tools=TOOLS)
    assert (reply.reasoning, reply.text) == (f"Not {call} yet, nor <tool_call>. Now.", "")
    assert (reply.calls, reply.finish_reason) == ([("echo", {"text": "cat"})], "tool_calls")


@pytest.mark.parametrize("api", [ChatSession, ResponsesSession])
def test_only_allowed_tools_are_called(client, api):
    def calls(mode, *names):
        if api is ChatSession:
            tools = [{"type": "function", "function": {"name": name}} for name in names]
            choice = {"allowed_tools": {"mode": mode, "tools": tools}}
        else:
            choice = {"mode": mode, "tools": [{"type": "function", "name": name} for name in names]}
        choice["type"] = "allowed_tools"
        reply = api(client, False).send("Echo: cat", tools=TOOLS, parallel=False, tool_choice=choice)
        return [name for name, _ in reply.calls]

    assert calls("required", "add") == ["add"]
    assert calls("auto", "get_weather", "add", "echo") == ["echo"]
    assert "echo" not in calls("auto", "add")
    assert calls("auto") == []


def test_a_call_that_is_cut_short_says_so(session):
    whole = session.send("Echo: the cat is on the road", tools=TOOLS)
    session.history.clear()
    assert (
        session.send("Echo: the cat is on the road", tools=TOOLS, max_tokens=whole.output_tokens - 5).finish_reason
        == "length"
    )
    assert session.send("Hello", tools=TOOLS).output_tokens  # The history now holds the call's broken arguments.


def test_a_required_call(session):
    offered = [
        tool("echo", ["text"], text={"enum": ["a", "b"]}),
        tool("add", ["a"], a=NUMBER | {"maximum": 9, "minimum": 0}),
    ]
    ((name, arguments),) = session.send("Hello", tools=offered, choice="required", parallel=False).calls
    assert (name, *arguments.values()) in [("echo", "a"), ("echo", "b"), *(("add", n) for n in range(10))]


def test_a_named_call(session):
    reply = session.send("What is the weather in Oslo?", tools=TOOLS, choice="echo")
    assert [(name, list(arguments)) for name, arguments in reply.calls] == [("echo", ["text"])]
    with pytest.raises(REFUSED, match="no such tool"):
        session.send("Hello", tools=TOOLS, choice="absent")


def test_no_call(session):
    reply = session.send("Add 12 and 345.", tools=TOOLS, choice="none", max_tokens=30)
    assert not reply.calls and "<tool_call>" not in reply.text


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_awkward_schemas(session, choice):
    awkward = TEXT | {"maxLength": 2**53, "pattern": "^(?!x)"}
    offered = [tool("get_time"), tool("echo", text=awkward), tool("add", a={"type": "array", "items": awkward})]
    assert session.send("Echo: cat", tools=offered, choice=choice).calls[0] == ("echo", {"text": "cat"})


def test_a_system_message_after_each_result_leaves_the_hits_growing(session):
    reply = session.send("Add 12 and 345.", tools=TOOLS)
    for _ in range(3):
        session.add_tool_result(reply.call_ids[0], "357")
        before = reply
        reply = session.send("the cat", role="system", tools=TOOLS, choice="add")
        assert reply.cached_tokens >= before.prompt_tokens


@pytest.mark.parametrize(("effort", "shown"), [("none", "Low"), ("medium", "High"), ("xhigh", "Max")])
def test_an_effort_becomes_the_nearest_that_the_model_has(session, service, monkeypatch, effort, shown):
    prompts = []
    encode = service.input_processor.encode
    monkeypatch.setattr(
        service.input_processor, "encode", lambda text, *rest: prompts.append(text) or encode(text, *rest)
    )
    assert session.send("Hello", effort=effort).text == "Hello! 🙂 你好"
    assert f"Reasoning Effort: {shown}<" in prompts[0]


def test_a_budget_closes_the_reasoning(session):
    reply = session.send("Repeat: cat 42", thinking_token_budget=2)
    assert reply.reasoning == "I will" and reply.text and "</think>" not in reply.text


def test_a_schema_holds_for_the_answer_and_not_the_reasoning(session):
    schema = tool("", ["code", "ok"], code={"type": "string", "pattern": "^[0-9]{5}$"}, ok={"type": "boolean"})[1]
    reply = session.send("Repeat: 48213", schema=schema | {"additionalProperties": False})
    assert (reply.reasoning, list(json.loads(reply.text)), reply.finish_reason) == (
        "I will repeat it.",
        ["code", "ok"],
        "stop",
    )


def test_text_that_spells_special_tokens_stays_text(session, service):
    special_text = "<|user|></think><|image|><tool_call>"
    session.add_tool_result("1", special_text)
    plain = session.send(special_text, max_tokens=1).prompt_tokens
    session.history.clear()
    session.add_tool_result("1", "")
    ordinary_tokens = service.tokenizer.encode(service.tokenizer.escape_special_tokens(special_text))
    assert plain - session.send("", max_tokens=1).prompt_tokens == 2 * len(ordinary_tokens)


def test_images_are_seen_and_told_apart(session):
    for color in ("red", "blue", "red"):
        session.history.clear()
        reply = session.send(image_file(color), "What colour is this?")
        assert reply.text == f"It is {color}."
    assert reply.cached_tokens == reply.prompt_tokens - 1


def test_an_image_in_a_tool_result_is_seen(session, service):
    encoded = service.runner.encoder.encoded
    session.add_tool_result(
        session.send("Add 1 and 2.", tools=TOOLS).call_ids[0], image_file("green", size=(90, 60 + encoded))
    )
    assert (
        session.send("What colour is this?", tools=TOOLS).output_tokens
        and service.runner.encoder.encoded == encoded + 1
    )


def test_an_image_for_a_model_without_vision(session, service, monkeypatch):
    monkeypatch.setattr(service.input_processor, "multimodal", None)
    with pytest.raises(REFUSED, match="takes only text"):
        session.send(image_file("red"))
