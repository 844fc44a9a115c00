"""Tool calls at the end of reasoning that the model never closes, in each format."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import SamplingParams
from headrace.core.request import EngineOutput
from headrace.text.conversation import Conversation, Message, Tool
from headrace.text.output import Output, OutputPart
from headrace.text.output_parser import OutputParser
from headrace.text.tokenizer import Tokenizer
from headrace.text.tools.formats import GLM, HERMES, QWEN
from standins import TOY

TOKENIZER = Tokenizer(TOY)
CONVERSATION = Conversation([Message("user")], [Tool("run"), Tool("other")])
CALLS = {
    GLM: "<tool_call>run<arg_key>a</arg_key><arg_value>你</arg_value></tool_call>",
    QWEN: "<tool_call>\n<function=run>\n<parameter=a>\n你\n</parameter>\n</function>\n</tool_call>",
    HERMES: '<tool_call>\n{"name": "run", "arguments": {"a": "你"}}\n</tool_call>',
}
CALLED = "run", '{"a": "你"}'
each_format = pytest.mark.parametrize("format", CALLS, ids=["glm", "qwen", "hermes"])


def deltas_of(format, text, finish="stop", conversation=CONVERSATION):
    parser = OutputParser(TOKENIZER, TOKENIZER.encode("<think>"), SamplingParams(), conversation, format)
    pieces = [parser.feed(EngineOutput(token)) for token in TOKENIZER.encode(text)]
    return [*pieces, parser.feed(EngineOutput(TOKENIZER.token_id("<|user|>"), finish_reason=finish))]


def parse(*arguments, **options):
    whole = Output()
    for piece in deltas_of(*arguments, **options):
        whole.extend(piece)
    return whole


def calls_of(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


@each_format
@pytest.mark.parametrize("count", [1, 2])
def test_calls_that_end_the_output_are_delivered_and_are_not_reasoning(format, count):
    reply = parse(format, "So." + f"\n{CALLS[format]}" * count + "\n")
    assert (reply.reasoning, reply.text, calls_of(reply)) == ("So.", "", [CALLED] * count)
    assert (reply.finish_reason, reply.reasoning_tokens) == ("tool_calls", len(TOKENIZER.encode("So.\n")))


@each_format
def test_only_the_first_is_delivered_if_one_is_asked_for(format):
    reply = parse(format, CALLS[format] * 2, conversation=replace(CONVERSATION, parallel_tool_calls=False))
    assert calls_of(reply) == [CALLED]


@each_format
@pytest.mark.parametrize("closing", ["", "</think>"])
def test_a_call_of_a_tool_that_is_not_allowed_is_not_delivered(format, closing):
    reply = parse(format, closing + CALLS[format], conversation=CONVERSATION.restricted_to({"other"}, False))
    assert (reply.reasoning + reply.text, reply.tool_calls) == (CALLS[format], [])


@each_format
def test_reasoning_streams_on_after_a_mention(format):
    reasoning = f"Not {CALLS[format]}, nor <tool_call> alone. So."
    assert "".join(piece.reasoning for piece in deltas_of(format, reasoning)[:-1]) == reasoning


@each_format
@settings(max_examples=150)
@given(data=st.data(), ending=st.sampled_from(["words", "closed", "length", "no closing tag"]))
def test_reasoning_that_does_not_end_with_a_whole_call_is_all_reasoning(format, data, ending):
    call = CALLS[format]
    words = [call, call[: len(call) // 2], "<tool_call>", "</tool_call>", " ", "\n", "run", "so"]
    reasoning = "".join(data.draw(st.lists(st.sampled_from(words), max_size=6)))
    reasoning += {"words": ". So.", "no closing tag": call.removesuffix("</tool_call>")}.get(ending, "")
    reply = parse(
        format, reasoning + ("</think>" if ending == "closed" else ""), ending if ending == "length" else "stop"
    )
    assert (reply.reasoning, reply.text, reply.tool_calls) == (reasoning, "", [])
    assert reply.reasoning_tokens == len(reply.token_ids) - (1 if ending == "closed" else 0)


def test_an_output_joins_its_parts_whenever_it_is_read():
    output = Output()
    for index, text in [(0, "a"), (0, "b"), (1, "c"), (1, "d")]:
        output.add(OutputPart(index, "text", text))
    assert output == Output([OutputPart(0, "text", "ab"), OutputPart(1, "text", "cd")]) != Output()
    output.add(OutputPart(1, "text", "e"))
    assert replace(output).text == "abcde"
