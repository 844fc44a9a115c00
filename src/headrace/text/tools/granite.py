"""Prepares earlier tool calls and results for Granite 3's chat templates, which write only each message's text."""

from collections.abc import Sequence
from dataclasses import replace

from headrace.core.fields import Json
from headrace.text.conversation import Message
from headrace.text.tools.fallback import format_call
from headrace.text.tools.formats import GRANITE


def write_calls_as_text(message: Message) -> Message:
    """Appends a message's tool calls to its text, as one list."""
    if not message.tool_calls:
        return message
    calls = GRANITE.between_calls.join(format_call(call, GRANITE) for call in message.tool_calls)
    content = [part for part in message.content if part]
    content.append(GRANITE.before_calls + calls + GRANITE.after_calls)
    return replace(message, content=content, tool_calls=())


def rename_tool_role(messages: Sequence[Json], template_source: str) -> list[Json]:
    """Granite 3.0's template calls the role of a tool's result `tool_response`, and would skip any other."""
    role = "tool_response" if "tool_response" in template_source else "tool"
    return [message | {"role": role} if message["role"] == "tool" else message for message in messages]
