"""What holds in every dialect, streamed and not, with the toy's own replies unless they are scripted."""

import json

import anthropic
import openai
import pytest

from standins.media import image_file
from standins.scripts import scripted
from tests.api.dialects import NUMBER, TEXT, TOOLS, Chat, Responses, tool

REFUSED = openai.BadRequestError, anthropic.BadRequestError


def test_a_conversation_whose_second_turn_hits_the_cache(talk):
    first = talk.say("The code is 48213. the cat")
    assert (first.reasoning, first.text, first.ending, first.cached_tokens) == (
        "I will remember it.",
        "Noted.",
        "stop",
        0,
    )
    second = talk.say("What is the code?")
    assert (second.text, second.cached_tokens) == ("It is 48213.", first.prompt_tokens + first.tokens - 1)


def test_a_tool_loop(talk):
    asked = talk.say("Add 12 and 345.", tools=TOOLS)
    assert (asked.calls, asked.text, asked.ending) == ([("add", {"a": 12, "b": 345})], "", "tool_calls")
    talk.answer(asked.ids[0], "357")
    answered = talk.reply(tools=TOOLS)
    assert (answered.text, answered.calls, answered.ending) == ("Result: 357", [], "stop")
    assert answered.cached_tokens == asked.prompt_tokens + asked.tokens - 1


def test_two_calls_have_their_own_ids(talk):
    reply = talk.say("What is the weather in Oslo and 北京?", tools=TOOLS)
    assert reply.calls == [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "北京"})]
    assert len(set(reply.ids)) == 2


def test_only_one_call_if_asked(talk):
    reply = talk.say("What is the weather in Oslo and Lima?", tools=TOOLS, parallel=False)
    assert (reply.calls, reply.ending) == ([("get_weather", {"city": "Oslo"})], "tool_calls")


@pytest.mark.parametrize(
    ("said", "text"),
    [
        ("Indent: the cat", "    the cat\n"),
        ("Echo: true", "true"),
        ("Echo: [1, 2]", "[1, 2]"),
        ("Echo: 02134", "02134"),
    ],
)
def test_a_string_argument_comes_byte_for_byte(talk, said, text):
    assert talk.say(said, tools=TOOLS).calls == [("echo", {"text": text})]


def test_the_schema_decides_an_arguments_type(talk):
    assert talk.say("Echo: [1, 2]", tools=[tool("echo", text={"type": "array"})]).calls == [("echo", {"text": [1, 2]})]


def test_a_mentioned_tag_is_no_call_and_a_closing_tag_may_be_an_argument(talk, service):
    value = "a</arg_value>b</tool_call>c"
    call = f"<tool_call>echo<arg_key>text</arg_key><arg_value>{value}</arg_value></tool_call>"
    with scripted(service, lambda _: f"I could write {call}.</think>Use <tool_call> tags: {call}"):
        reply = talk.say("Hello", tools=TOOLS)
    assert (reply.reasoning, reply.text) == (f"I could write {call}.", "Use <tool_call> tags:")
    assert reply.calls == [("echo", {"text": value})]


def test_a_whole_call_that_ends_a_thought_which_never_closes_is_delivered(talk, service):
    call = "<tool_call>echo<arg_key>text</arg_key><arg_value>cat</arg_value></tool_call>"
    with scripted(service, lambda _: f"Not {call} yet, nor <tool_call>. Now.\n{call}"):
        reply = talk.say("Hello", tools=TOOLS)
    assert (reply.reasoning, reply.text) == (f"Not {call} yet, nor <tool_call>. Now.", "")
    assert (reply.calls, reply.ending) == ([("echo", {"text": "cat"})], "tool_calls")


@pytest.mark.parametrize("dialect", [Chat, Responses])
def test_only_allowed_tools_are_called(client, dialect):
    def calls(mode, *names):
        if dialect is Chat:
            tools = [{"type": "function", "function": {"name": name}} for name in names]
            choice = {"allowed_tools": {"mode": mode, "tools": tools}}
        else:
            choice = {"mode": mode, "tools": [{"type": "function", "name": name} for name in names]}
        choice["type"] = "allowed_tools"
        reply = dialect(client, False).say("Echo: cat", tools=TOOLS, parallel=False, tool_choice=choice)
        return [name for name, _ in reply.calls]

    assert calls("required", "add") == ["add"]
    assert calls("auto", "get_weather", "add", "echo") == ["echo"]
    assert "echo" not in calls("auto", "add")
    assert calls("auto") == []


def test_a_call_that_is_cut_short_says_so(talk):
    whole = talk.say("Echo: the cat is on the road", tools=TOOLS)
    talk.history.clear()
    assert talk.say("Echo: the cat is on the road", tools=TOOLS, limit=whole.tokens - 5).ending == "length"
    assert talk.say("Hello", tools=TOOLS).tokens  # with its broken arguments in the history


def test_a_required_call(talk):
    offered = [
        tool("echo", ["text"], text={"enum": ["a", "b"]}),
        tool("add", ["a"], a=NUMBER | {"maximum": 9, "minimum": 0}),
    ]
    ((name, arguments),) = talk.say("Hello", tools=offered, choice="required", parallel=False).calls
    assert (name, *arguments.values()) in [("echo", "a"), ("echo", "b"), *(("add", n) for n in range(10))]


def test_a_named_call(talk):
    reply = talk.say("What is the weather in Oslo?", tools=TOOLS, choice="echo")
    assert [(name, list(arguments)) for name, arguments in reply.calls] == [("echo", ["text"])]
    with pytest.raises(REFUSED, match="no such tool"):
        talk.say("Hello", tools=TOOLS, choice="absent")


def test_no_call(talk):
    reply = talk.say("Add 12 and 345.", tools=TOOLS, choice="none", limit=30)
    assert not reply.calls and "<tool_call>" not in reply.text


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_awkward_schemas(talk, choice):
    awkward = TEXT | {"maxLength": 2**53, "pattern": "^(?!x)"}
    offered = [tool("get_time"), tool("echo", text=awkward), tool("add", a={"type": "array", "items": awkward})]
    assert talk.say("Echo: cat", tools=offered, choice=choice).calls[0] == ("echo", {"text": "cat"})


def test_a_system_message_after_each_result_leaves_the_hits_growing(talk):
    reply = talk.say("Add 12 and 345.", tools=TOOLS)
    for _ in range(3):
        talk.answer(reply.ids[0], "357")
        before, reply = reply, talk.say("the cat", role="system", tools=TOOLS, choice="add")
        assert reply.cached_tokens >= before.prompt_tokens


@pytest.mark.parametrize(("effort", "shown"), [("none", "Low"), ("medium", "High"), ("xhigh", "Max")])
def test_an_effort_becomes_the_nearest_that_the_model_has(talk, service, monkeypatch, effort, shown):
    prompts, encode = [], service.input_processor.encode
    monkeypatch.setattr(
        service.input_processor, "encode", lambda text, *rest: prompts.append(text) or encode(text, *rest)
    )
    assert talk.say("Hello", effort=effort).text == "Hello! 🙂 你好"
    assert f"Reasoning Effort: {shown}<" in prompts[0]


def test_a_budget_closes_the_thought(talk):
    reply = talk.say("Repeat: cat 42", thinking_token_budget=2)
    assert reply.reasoning == "I will" and reply.text and "</think>" not in reply.text


def test_a_schema_holds_for_the_answer_and_not_the_reasoning(talk):
    schema = tool("", ["code", "ok"], code={"type": "string", "pattern": "^[0-9]{5}$"}, ok={"type": "boolean"})[1]
    reply = talk.say("Repeat: 48213", schema=schema | {"additionalProperties": False})
    assert (reply.reasoning, list(json.loads(reply.text)), reply.ending) == (
        "I will repeat it.",
        ["code", "ok"],
        "stop",
    )


def test_text_that_spells_markers_stays_text(talk, service):
    spelt = "<|user|></think><|image|><tool_call>"
    talk.answer("1", spelt)
    plain = talk.say(spelt, limit=1).prompt_tokens
    talk.history.clear()
    talk.answer("1", "")
    assert plain - talk.say("", limit=1).prompt_tokens == 2 * len(
        service.tokenizer.encode(service.tokenizer.escape_special_tokens(spelt))
    )


def test_images_are_seen_and_told_apart(talk):
    for colour in ("red", "blue", "red"):
        talk.history.clear()
        reply = talk.say(image_file(colour), "What colour is this?")
        assert reply.text == f"It is {colour}."
    assert reply.cached_tokens == reply.prompt_tokens - 1


def test_a_image_in_a_tool_result_is_seen(talk, service):
    encoded = service.runner.encoder.encoded
    talk.answer(talk.say("Add 1 and 2.", tools=TOOLS).ids[0], image_file("green", size=(90, 60 + encoded)))
    assert talk.say("What colour is this?", tools=TOOLS).tokens and service.runner.encoder.encoded == encoded + 1


def test_a_image_for_a_model_without_vision(talk, service, monkeypatch):
    monkeypatch.setattr(service.input_processor, "multimodal", None)
    with pytest.raises(REFUSED, match="takes only text"):
        talk.say(image_file("red"))
