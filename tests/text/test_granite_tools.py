"""Tests tool calls in Granite 3's format, which is one tag and then a JSON list of calls."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend

from headrace.text.chat import render_chat
from headrace.text.conversation import Conversation, Message, ToolCall
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer
from headrace.text.tools.formats import GRANITE
from headrace.text.tools.parser import ToolCallParser
from standins import TOY
from tests.text.test_grammars import accepts, grammar_spec
from tests.text.test_tool_call_parser import ARGUMENTS, TOOL, WORDS, Recorder, parse

# Like Granite 3.1's template, this one names the tag and the tools, and writes only the role and text of each message.
TEMPLATE = (
    "{% if tools %}Use <|tool_call|> for {{ tools[0].function.name }}.\n{% endif %}"
    "{% for message in messages %}<|start_of_role|>{{ message.role }}: {{ message.content }}\n{% endfor %}"
)
CALL = '{"name": "run", "arguments": {"count": 7}}'
PARSED = ["run", '{"count": 7}']
PIECES = ["<tool_call>[", "<|tool_call|>[", "</tool_call>", CALL, '{"name": "run", "arguments": {', ",", "]", *WORDS]
SIZES = st.lists(st.integers(1, 9))


@given(
    tag=st.sampled_from(["<tool_call>", "<|tool_call|>"]),
    calls=st.lists(ARGUMENTS, min_size=1, max_size=3),
    sort_keys=st.booleans(),  # Granite 3.1 writes the arguments before the name.
    indent=st.sampled_from([None, 4]),
    sizes=SIZES,
)
def test_a_list_of_calls_is_read_back(tag, calls, sort_keys, indent, sizes):
    items = [{"name": "run", "arguments": arguments} for arguments in calls]
    output = f"Here. {tag}{json.dumps(items, sort_keys=sort_keys, indent=indent)}\n"
    text, *recorded = parse(GRANITE, output, has_tag_tokens=False, sizes=sizes)
    assert text == [None, "Here."]
    assert [(name, json.loads(arguments)) for name, arguments in recorded] == [("run", each) for each in calls]


@settings(max_examples=200)
@given(text=st.lists(st.sampled_from(PIECES), max_size=15).map("".join), sizes=SIZES, is_complete=st.booleans())
def test_any_text_gives_one_result_however_it_is_cut(text, sizes, is_complete):
    whole = parse(GRANITE, text, is_complete=is_complete)
    assert whole == parse(GRANITE, text, sizes=sizes, is_complete=is_complete)
    assert whole == parse(GRANITE, text, sizes=[1] * len(text), is_complete=is_complete)
    if not any(name for name, _ in whole):
        assert "".join(piece for _, piece in whole) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"<tool_call>[{CALL}], and so on", [PARSED, [None, ", and so on"]]),
        (f'<tool_call>[{CALL[:-1]}, "id": "}}"}}, {CALL}', [PARSED, PARSED]),
        ("<tool_call>[1, 2]", [[None, "<tool_call>[1, 2]"]]),
    ],
)
def test_what_is_not_a_call_is_not_taken_for_one(text, expected):
    assert parse(GRANITE, text) == expected


def test_the_special_token_opens_a_list_and_its_spelling_does_not(tmp_path):
    backend = Backend.from_file(str(TOY / "tokenizer.json"))
    backend.add_special_tokens(["<|tool_call|>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    recorded = Recorder()
    parser = ToolCallParser(GRANITE, Tokenizer(tmp_path), [TOOL], recorded, allow_parallel=False)
    token = parser.tag_characters[backend.token_to_id("<|tool_call|>")]
    parser.feed(f"<|tool_call|>[{CALL}]{token}[{CALL}, {CALL}]")
    assert recorded == [[None, f"<|tool_call|>[{CALL}]"], PARSED]
    assert parser.is_done


def test_a_required_call_is_held_to_a_list():
    spec = grammar_spec(Conversation([Message("user", ["a"])], [TOOL], "required"), GRANITE)
    assert accepts(spec, f"<tool_call>[{CALL}, {CALL}]")
    assert not accepts(spec, f"<tool_call>[{CALL}")
    assert not accepts(spec, "<tool_call>[]")


@pytest.mark.parametrize(("mention", "role"), [("", "tool"), ("{# tool_response #}", "tool_response")])
def test_earlier_calls_and_results_reach_the_prompt(tmp_path, mention, role):
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE + mention)
    call = ToolCall(id="a", name="run", arguments='{"count":7}')
    messages = [Message("user", ["Go."]), Message("assistant", [""], tool_calls=[call, call]), Message("tool", ["8"])]
    text = render_chat(Conversation(messages, [TOOL]), ChatTemplate(tmp_path), Tokenizer(TOY)).text
    assert Tokenizer(TOY).decode(Tokenizer(TOY).encode(text)).splitlines() == [
        "Use <|tool_call|> for run.",
        "<|start_of_role|>user: Go.",
        f"<|start_of_role|>assistant: <tool_call>[{CALL}, {CALL}]",
        f"<|start_of_role|>{role}: 8",
    ]
