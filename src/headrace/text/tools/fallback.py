"""Tool calling for a chat template that does not support it, in Hermes's format."""

import json
from dataclasses import replace
from itertools import groupby

from headrace.text.conversation import Content, Conversation, Message, ToolCall, check_template_value
from headrace.text.tools.arguments import parse_arguments
from headrace.text.tools.formats import HERMES, JsonFormat


def describe_tools_in_messages(conversation: Conversation) -> Conversation:
    """Returns a conversation without tools, in which the definitions, calls and results are ordinary text."""
    messages: list[Message] = []
    for role, group in groupby(conversation.messages, lambda message: message.role):
        if role == "tool":
            messages.append(Message("user", [part for message in group for part in _format_result(message)]))
            continue
        for message in group:
            content = [part for part in message.content if part]
            content += [format_call(call, HERMES) for call in message.tool_calls]
            messages.append(replace(message, content=content, tool_calls=()))
    if conversation.tools:
        definitions = "\n".join(json.dumps(tool.definition(), ensure_ascii=False) for tool in conversation.tools)
        example = format_call(ToolCall(id="", name="NAME", arguments='{"KEY": "VALUE"}'), HERMES)
        instructions = f"You can call these tools:\n{definitions}\n\nTo call one, write:\n{example}"
        system_content: Content = ()
        if messages[0].role == "system":
            system_content = messages.pop(0).content
        messages.insert(0, Message("system", [*system_content, instructions]))
    return replace(conversation, messages=messages, tools=(), tool_choice="auto", forced_tool=None)


def format_call(call: ToolCall, format: JsonFormat) -> str:
    values = parse_arguments(call.arguments)
    check_template_value(values, "a tool call's arguments")
    arguments = json.dumps(values, ensure_ascii=False)
    return f"{format.before_name}{call.name}{format.after_name}{arguments}{format.end}"


def _format_result(message: Message) -> Content:
    return ["<tool_response>", *message.content, "</tool_response>"]
