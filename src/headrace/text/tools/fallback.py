"""For a template that knows nothing of tools: they are spelt out in ordinary messages, in Hermes's format."""

import json
from dataclasses import replace
from itertools import groupby

from headrace.text.conversation import Content, Conversation, Message, ToolCall, check_template_value
from headrace.text.tools.arguments import parse_arguments
from headrace.text.tools.formats import HERMES


def describe_tools_in_messages(conversation: Conversation) -> Conversation:
    messages: list[Message] = []
    for role, group in groupby(conversation.messages, lambda message: message.role):
        if role == "tool":
            messages.append(Message("user", [part for message in group for part in _result(message)]))
        else:
            messages += (
                replace(m, content=[*filter(None, m.content), *map(_call, m.tool_calls)], tool_calls=()) for m in group
            )
    if conversation.tools:
        listed = "\n".join(json.dumps(tool.definition(), ensure_ascii=False) for tool in conversation.tools)
        example = _call(ToolCall("", "NAME", '{"KEY": "VALUE"}'))
        offer = f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}"
        opening = messages.pop(0).content if messages[0].role == "system" else ()
        messages.insert(0, Message("system", [*opening, offer]))
    return replace(conversation, messages=messages, tools=(), tool_choice="auto", forced_tool=None)


def _call(call: ToolCall) -> str:
    values = parse_arguments(call.arguments)
    check_template_value(values, "a tool call's arguments")
    arguments = json.dumps(values, ensure_ascii=False)
    return f"{HERMES.before_name}{call.name}{HERMES.after_name}{arguments}{HERMES.end}"


def _result(message: Message) -> Content:
    return ["<tool_response>", *message.content, "</tool_response>"]
