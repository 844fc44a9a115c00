"""Walks the unions of the installed SDKs, so that no type of item, block or tool is missed when they grow."""

import collections.abc
import re
import types
import typing
from typing import Required

import pytest
from anthropic.types import MessageParam, ToolUnionParam
from anthropic.types.beta import BetaMessageParam, BetaToolUnionParam
from openai.types.beta import BetaResponseInputItemParam
from openai.types.chat import ChatCompletionMessageParam, ChatCompletionToolUnionParam
from openai.types.responses import ResponseInputItemParam, ToolParam
from pydantic import ValidationError
from typing_extensions import get_type_hints, is_typeddict

from headrace.api.anthropic.bodies import MessagesBody
from headrace.api.openai.bodies import ChatBody
from headrace.api.responses.bodies import ResponsesBody
from headrace.core.errors import RequestError
from headrace.text.chat import render_chat
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer
from standins import TOY

TOKENIZER = Tokenizer(TOY)
TEMPLATE = ChatTemplate(TOY)
QUESTION = {"role": "user", "content": "?"}


def examples(annotation, is_full):
    """Returns values of a type that cover every member of every union in it. `is_full` adds the optional fields."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin in (Required, typing.Annotated):
        return examples(arguments[0], is_full)
    if origin in (typing.Union, types.UnionType):
        return [value for member in arguments for value in examples(member, is_full)]
    if origin is typing.Literal:
        return list(arguments)
    if origin is dict or annotation is object:
        return [{"key": "word"}]
    if origin in (list, collections.abc.Iterable) or getattr(origin, "__name__", "") == "SequenceNotStr":
        return [[value] for value in examples(arguments[0], is_full)] or [[]]
    if not is_typeddict(annotation):
        return {str: ["word"], int: [1], float: [1.5], bool: [True]}.get(annotation, [])
    fields = {}
    for name, hint in get_type_hints(annotation, include_extras=True).items():
        if (is_full or typing.get_origin(hint) is Required) and (values := examples(hint, is_full)):
            fields[name] = values
    first = {name: values[0] for name, values in fields.items()}
    return [first, *(first | {name: value} for name, values in fields.items() for value in values[1:])]


def kind_of(item):
    """Returns the type of an item, or of a message's first block."""
    content = item.get("content")
    if "role" in item and isinstance(content, list) and content:
        return content[0]["type"]
    return item.get("type") or item.get("role")


@pytest.mark.parametrize(
    ("body", "field", "union", "without_content"),
    [
        (ChatBody, "messages", ChatCompletionMessageParam, set()),
        (MessagesBody, "messages", MessageParam, {"redacted_thinking"}),
        (
            MessagesBody,
            "messages",
            BetaMessageParam,
            {"redacted_thinking", "fallback", "tool_addition", "tool_removal", "system"},
        ),
        (ResponsesBody, "input", ResponseInputItemParam, {"compaction_trigger"}),
        (ResponsesBody, "input", BetaResponseInputItemParam, {"compaction_trigger"}),
    ],
    ids=["chat", "messages", "beta-messages", "responses", "beta-responses"],
)
def test_every_item_of_a_history_is_taken_and_reaches_the_model(body, field, union, without_content):
    for item in examples(union, is_full=False):
        assert body.model_validate({field: [QUESTION, item, QUESTION]}).conversation().messages
    kinds = set()
    shown = set()
    for item in examples(union, is_full=True):
        kinds.add(kind_of(item))
        conversation = body.model_validate({field: [QUESTION, item, QUESTION]}).conversation()
        if kind_of(item) not in shown:
            text = render_chat(conversation, TEMPLATE, TOKENIZER).text
            if any(sign in text for sign in ("word", "[Left out", "<|image|>", "<tool_call>", "<tool_response>")):
                shown.add(kind_of(item))
    assert len(kinds) > 5
    assert kinds - shown <= without_content


@pytest.mark.parametrize(
    ("body", "field", "union", "hosted", "refused"),
    [
        (ChatBody, "messages", ChatCompletionToolUnionParam, set(), {"custom"}),
        (
            MessagesBody,
            "messages",
            ToolUnionParam | BetaToolUnionParam,
            {"web_search", "web_fetch", "code_execution", "advisor", "mcp_toolset"}
            | {"tool_search_tool_bm25", "tool_search_tool_regex"},
            {"browser_toolset", "computer_toolset"},
        ),
        (
            ResponsesBody,
            "input",
            ToolParam,
            {"web_search", "web_search_preview", "file_search", "code_interpreter", "image_generation", "mcp"}
            | {"clock", "programmatic_tool_calling", "tool_search"},
            {"computer", "computer_use_preview", "video_read"},
        ),
    ],
    ids=["chat", "messages", "responses"],
)
def test_every_tool_is_offered_or_hosted_or_refused_by_name(body, field, union, hosted, refused):
    found_hosted = set()
    found_refused = set()
    for tool in examples(union, is_full=False):
        kind = re.sub(r"(_\d+)+$", "", tool.get("type", "custom"))
        if tool.get("execution") == "server":
            continue
        try:
            tools = body.model_validate({field: [QUESTION], "tools": [tool]}).conversation().callable_tools
        except (RequestError, ValidationError) as error:
            assert f"the type {tool['type']} is not supported" in str(error)
            found_refused.add(kind)
        else:
            if not tools:
                found_hosted.add(kind)
    assert (found_hosted, found_refused) == (hosted, refused)
