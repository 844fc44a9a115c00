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
from headrace.text.tools.formats import GLM, HERMES, QWEN, QWEN_CODER, TOOL_CALL_TAGS, detect_tool_call_format
from headrace.text.tools.parser import ToolCallParser
from standins import TOY
from standins.templates import released_template

FORMATS = {"glm5_3_flash": GLM, "qwen3_5_think": QWEN, "qwen3_coder_next": QWEN_CODER, "qwen3": HERMES}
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
RANDOM_OUTPUTS = st.lists(st.sampled_from([*TAGS, *WORDS, *OPENINGS, "run", "text", '"arguments"']), max_size=25).map(
    "".join
)


@cache
def tokenizer(has_tag_tokens):
    tokenizer = Tokenizer(TOY)
    if not has_tag_tokens:
        tokenizer.token_id = lambda tag: None
    return tokenizer


class Recorder(list):
    """A listener that records text and calls in order, each as [name, text]. Plain text has the name None."""

    def on_text(self, text):
        if text and (not self or self[-1][0]):
            self.append([None, ""])
        if text:
            self.on_arguments(text)

    def on_call_start(self, name):
        self.append([name, ""])

    def on_arguments(self, text):
        self[-1][1] += text

    def on_call_end(self, source):
        pass


def parse(format, text, has_tag_tokens=True, sizes=(), is_complete=True):
    recorded = Recorder()
    parser = ToolCallParser(format, tokenizer(has_tag_tokens), [TOOL], recorded, allow_parallel=True)
    characters = {
        tag: parser.tag_characters.get(tokenizer(has_tag_tokens).token_id(tag), tag) for tag in TOOL_CALL_TAGS
    }
    text = re.sub("|".join(map(re.escape, TOOL_CALL_TAGS)), lambda found: characters[found[0]], text)
    for size in sizes:
        parser.feed(text[:size])
        text = text[size:]
    parser.feed(text)
    parser.finish(is_complete)
    return recorded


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
@given(
    calls=st.lists(ARGUMENTS, min_size=1, max_size=2), has_tag_tokens=st.booleans(), sizes=st.lists(st.integers(1, 9))
)
def test_what_the_template_wrote_is_read_back(template, calls, has_tag_tokens, sizes):
    text, *recorded = parse(FORMATS[template], written(template, calls), has_tag_tokens, sizes)
    assert text == [None, "Here."] and [json.loads(arguments) for _, arguments in recorded] == calls


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@settings(max_examples=500)
@given(text=RANDOM_OUTPUTS, has_tag_tokens=st.booleans(), sizes=st.lists(st.integers(1, 7)), is_complete=st.booleans())
def test_any_text_gives_one_result_however_it_is_cut(format, text, has_tag_tokens, sizes, is_complete):
    whole = parse(format, text, has_tag_tokens, is_complete=is_complete)
    assert (
        whole
        == parse(format, text, has_tag_tokens, sizes, is_complete)
        == parse(format, text, has_tag_tokens, [1] * len(text), is_complete)
    )
    if not any(name for name, _ in whole):
        assert "".join(text for _, text in whole) == text
    if is_complete and format is not HERMES:
        assert all(isinstance(json.loads(arguments), dict) for name, arguments in whole if name)


@pytest.mark.parametrize("template", FORMATS)
@pytest.mark.parametrize("key", ["text", "maybe"])
def test_a_string_is_passed_on_as_it_is_written(template, key):
    text = written(template, [{key: "first second"}]).partition("second")[0]
    assert parse(FORMATS[template], text, is_complete=False)[1][1].startswith(f'{{"{key}": "first')


def test_ordinary_tokens_that_spell_a_tag_stay_text():
    recorded = Recorder()
    parser = ToolCallParser(GLM, tokenizer(True), [TOOL], recorded, allow_parallel=True)
    text = "<tool_call>run</tool_call>"
    parser.feed(text)
    parser.finish(True)
    assert recorded == [[None, text]]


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
    ((name, recorded),) = parse(format, text)
    assert (name, json.loads(recorded)) == ("run", arguments)


@pytest.mark.parametrize("size", [1, 1000])
def test_only_qwen3_coder_may_leave_out_the_opening_tag_and_only_for_an_offered_tool(size):
    text = "Here.\n\n<function=run>\n<parameter=count>\n7\n</parameter>\n</function>\n</tool_call>"
    sizes = [size] * 100
    assert parse(QWEN_CODER, text, sizes=sizes) == [[None, "Here."], ["run", '{"count": 7}']]
    assert parse(QWEN, text, sizes=sizes) == [[None, text]]
    for other in (text.replace("=run", "=walk"), "#include <functional>\n", "Write <function=run> first."):
        assert parse(QWEN_CODER, other, sizes=sizes) == [[None, other]]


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
