"""Tool calls in each format, as the released templates write them."""

import json
import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from headrace.text.conversation import Conversation, Message, Tool
from headrace.text.grammar import candidate_grammars
from headrace.text.tokenizer import Tokenizer
from headrace.text.tools.formats import GLM, HERMES, QWEN, TOOL_CALL_TAGS, detect_tool_call_format
from headrace.text.tools.parser import ToolCallParser
from standins import TOY
from standins.templates import released_template

FORMATS = {"glm5_3_flash": GLM, "qwen3_5_think": QWEN, "qwen3": HERMES}
SCHEMAS = {
    "text": {"type": "string"},
    "maybe": {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
}
TOOL = Tool("run", "", {"type": "object", "properties": SCHEMAS, "$defs": {"word": {"type": "string"}}})
WORDS = [
    " ",
    "\n",
    "a",
    "true",
    "12",
    "[",
    '"',
    "\\",
    "}",
    "你",
    "<",
    "</arg_value>x",
    "</tool_call>x",
    "</parameter>x",
]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=6).map("".join)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional=dict(
        text=TEXTS, maybe=TEXTS | st.none(), count=st.integers(), flag=st.booleans(), items=st.lists(TEXTS, max_size=2)
    ),
)
TAGS = [
    *TOOL_CALL_TAGS,
    "<function=",
    "</function>",
    "<parameter=",
    "</parameter>",
    ">",
    "{",
    '"name"',
    ": ",
    '"run"',
    ", ",
]
OPENINGS = [f.before_name + "run" + f.after_name + getattr(f, "before_key", "{") for f in FORMATS.values()]
SOUP = st.lists(st.sampled_from([*TAGS, *WORDS, *OPENINGS, "run", "text", '"arguments"']), max_size=25).map("".join)


@cache
def tokenizer(has_markers):
    tokenizer = Tokenizer(TOY)
    if not has_markers:
        tokenizer.token_id = lambda marker: None
    return tokenizer


class Heard(list):
    """Text and calls in order, as [name, text]; the name of plain text is None."""

    def text(self, text):
        if text and (not self or self[-1][0]):
            self.append([None, ""])
        if text:
            self.arguments(text)

    def call(self, name):
        self.append([name, ""])

    def arguments(self, text):
        self[-1][1] += text

    def call_ended(self, source):
        pass


def parse(format, text, has_markers=True, sizes=(), is_whole=True):
    parser = ToolCallParser(format, tokenizer(has_markers), [TOOL], True, heard := Heard())
    signs = {marker: parser.markers.get(tokenizer(has_markers).token_id(marker), marker) for marker in TOOL_CALL_TAGS}
    text = re.sub("|".join(TOOL_CALL_TAGS), lambda found: signs[found[0]], text)
    for size in sizes:
        parser.feed(text[:size])
        text = text[size:]
    parser.feed(text)
    parser.finish(is_whole)
    return heard


def written(template, calls):
    turn = {"role": "assistant", "content": "Here.", "reasoning_content": "x"}
    turn["tool_calls"] = [{"function": {"name": "run", "arguments": arguments}} for arguments in calls]
    (text,), _ = render_jinja_template(
        [[{"role": "user", "content": "?"}, turn]], chat_template=released_template(template)
    )
    return text[text.index("Here.") :].removesuffix("<|im_end|>\n")


@pytest.mark.parametrize("template", FORMATS)
def test_the_format_is_told_from_the_template(template):
    assert detect_tool_call_format(released_template(template)) is FORMATS[template]


@pytest.mark.parametrize("template", FORMATS)
@given(calls=st.lists(ARGUMENTS, min_size=1, max_size=2), has_markers=st.booleans(), sizes=st.lists(st.integers(1, 9)))
def test_what_the_template_wrote_is_read_back(template, calls, has_markers, sizes):
    text, *heard = parse(FORMATS[template], written(template, calls), has_markers, sizes)
    assert text == [None, "Here."] and [json.loads(arguments) for _, arguments in heard] == calls


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@settings(max_examples=500)
@given(text=SOUP, has_markers=st.booleans(), sizes=st.lists(st.integers(1, 7)), is_whole=st.booleans())
def test_any_text_gives_one_result_however_it_is_cut(format, text, has_markers, sizes, is_whole):
    whole = parse(format, text, has_markers, is_whole=is_whole)
    assert (
        whole
        == parse(format, text, has_markers, sizes, is_whole)
        == parse(format, text, has_markers, [1] * len(text), is_whole)
    )
    if not any(name for name, _ in whole):
        assert "".join(text for _, text in whole) == text
    if is_whole and format is not HERMES:
        assert all(isinstance(json.loads(arguments), dict) for name, arguments in whole if name)


@pytest.mark.parametrize("template", FORMATS)
@pytest.mark.parametrize("key", ["text", "maybe"])
def test_a_string_is_passed_on_as_it_is_written(template, key):
    text = written(template, [{key: "first second"}]).partition("second")[0]
    assert parse(FORMATS[template], text, is_whole=False)[1][1].startswith(f'{{"{key}": "first')


def test_a_marker_that_is_only_spelt_is_not_one():
    parser = ToolCallParser(GLM, tokenizer(True), [TOOL], True, heard := Heard())
    parser.feed(text := "<tool_call>run</tool_call>")
    parser.finish(True)
    assert heard == [[None, text]]


@pytest.mark.parametrize(
    ("format", "text", "arguments"),
    [
        (GLM, "<tool_call>run\n<arg_key>count</arg_key>\n<arg_value> 7 </arg_value>\n</tool_call>\n", {"count": 7}),
        (GLM, "<tool_call>run<arg_key>text</arg_key><arg_value>a</tool_call>", {"text": "a"}),
        (GLM, "<tool_call>run<arg_key>count</arg_key><arg_value>NaN</arg_value>", {"count": "NaN"}),
        (GLM, "<tool_call>run<arg_key>other</arg_key><arg_value>[1]</arg_value></tool_call>", {"other": [1]}),
        (QWEN, "<tool_call><function=run><parameter=text>a</parameter></function></tool_call>", {"text": "a"}),
        (GLM, "<tool_call>run<arg_key>items</arg_key><arg_value>['a', None]</arg_value>", {"items": ["a", None]}),
        (GLM, "<tool_call>run<arg_key>items</arg_key><arg_value>[f(), {1}]</arg_value>", {"items": "[f(), {1}]"}),
        (HERMES, '<tool_call>{"arguments": {"count": 7}, "name": "run"}</tool_call>', {"count": 7}),
        (HERMES, '<tool_call>\n{"name": "run"}\n</tool_call>', {}),
    ],
)
def test_calls_as_models_stray_into_writing_them(format, text, arguments):
    ((name, heard),) = parse(format, text)
    assert (name, json.loads(heard)) == ("run", arguments)


def test_a_call_without_its_closing_tag_does_not_swallow_the_next():
    call = '<tool_call>{"name": "run", "arguments": {}}'
    assert parse(HERMES, f"{call}\n{call}</tool_call>") == [["run", "{}"], ["run", "{}"]]


@pytest.mark.parametrize("template", FORMATS)
@pytest.mark.parametrize("value", ["1" * 200, "1" * 200 + "x", " " * 200 + "x", "[" * 100, None])
def test_a_long_value_that_may_not_be_a_string_is_read_back(template, value):
    text = written(template, [{"maybe": value}])
    assert json.loads(parse(FORMATS[template], text, sizes=[1] * len(text))[1][1]) == {"maybe": value}


@pytest.mark.parametrize("format", [GLM, QWEN], ids=["glm", "qwen"])
def test_a_forced_call_takes_true_as_the_schema_that_allows_anything(format):
    def grammars(schema):
        parameters = {"properties": {"count": schema}, "allOf": [{"properties": {"count": {"type": "integer"}}}]}
        conversation = Conversation([Message("user", ["?"])], [Tool("run", "", parameters)], "required")
        return candidate_grammars(None, conversation, format, tokenizer(True))

    assert grammars(True) == grammars({})
