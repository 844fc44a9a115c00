"""Conversations to the text of a prompt. Whatever a caller's text spells is guarded, so it stays text."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from headrace.core.errors import RequestError
from headrace.core.fields import Json
from headrace.text.conversation import Content, Conversation, Media, Message, ToolCall, check_template_value
from headrace.text.history import place_injected_messages, sort_tool_results, split_off_reasoning
from headrace.text.template import EFFORTS, ChatTemplate
from headrace.text.tokenizer import Tokenizer
from headrace.text.tools.arguments import parse_arguments
from headrace.text.tools.fallback import describe_tools_in_messages

# Arguments of the renderer itself, which a request's template variables must not reach.
_RESERVED = {
    "messages", "conversations", "tools", "documents", "chat_template", "add_generation_prompt",
    "continue_final_message", "return_assistant_tokens_mask",
}  # fmt: skip


@dataclass(frozen=True)
class RenderedChat:
    text: str
    media: list[Media]  # in the order of their markers in the text, which a template may have changed


def render_chat(conversation: Conversation, template: ChatTemplate, tokenizer: Tokenizer) -> RenderedChat:
    has_think_tokens = None not in tokenizer.reasoning_token_ids
    if has_think_tokens:
        conversation = replace(conversation, messages=[*map(split_off_reasoning, conversation.messages)])
    if conversation.tools or any(message.tool_calls or message.role == "tool" for message in conversation.messages):
        conversation = conversation if template.tool_call_format else describe_tools_in_messages(conversation)
    writer = _MessageWriter(template, tokenizer)
    variables = writer.guarded(_variables(conversation, template))
    history = place_injected_messages(conversation.messages, template, variables)
    continued = history.pop() if conversation.continue_final_message else None
    messages = [writer.message(message) for message in history]
    if template.sorts_tool_results:
        messages = sort_tool_results(messages)
    if conversation.tools:
        tools = [{"type": "function", "function": tool.definition()} for tool in conversation.tools]
        variables["tools"] = writer.guarded(tools)
    text = template.render(messages, variables)
    if continued:
        if continued.reasoning and has_think_tokens and not text.rstrip().endswith(("<think>", "</think>")):
            text += "<think>\n"  # This template leaves it to the model to open its thought.
        text += _beginning_of_reply(continued, text, tokenizer)
    return writer.finish(text)


def _beginning_of_reply(message: Message, prompt: str, tokenizer: Tokenizer) -> str:
    if any(isinstance(part, Media) for part in message.content):
        raise RequestError("the message to continue must be only text", "messages")
    answer = tokenizer.escape_special_tokens("\n".join(map(str, message.content)))
    if not prompt.rstrip().endswith("<think>"):
        return answer
    if prompt.endswith("\n"):  # As Qwen writes a thought.
        return tokenizer.escape_special_tokens(message.reasoning.strip("\n")) + "\n</think>\n\n" + answer
    return tokenizer.escape_special_tokens(message.reasoning) + "</think>" + answer


def _variables(conversation: Conversation, template: ChatTemplate) -> dict[str, Any]:
    """The caller's variables win over the request's own fields. A model that always thinks gets its lowest effort."""
    given = dict(conversation.template_kwargs)
    if reserved := _RESERVED.intersection(given):
        raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs")
    effort = conversation.reasoning_effort
    if given.get("enable_thinking") is False:
        effort = "none"
    elif given.get("enable_thinking") is True and effort == "none":
        effort = "minimal"
    effort = given.get("reasoning_effort") or effort
    if effort in EFFORTS:
        given.setdefault("enable_thinking", effort != "none")
        given["reasoning_effort"] = template.nearest_effort(effort)
    elif conversation.enable_thinking:
        given.setdefault("enable_thinking", True)
    return given


class _MessageWriter:
    """Messages as templates read them. A tag follows each picture, to show where the template has put it."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer
        self._media: list[Media] = []
        self._tag = secrets.token_hex(12)

    def message(self, message: Message) -> Json:
        fields: Json = {"role": message.role, "content": self._content(message.content)}
        optional = {"reasoning_content": message.reasoning, "tool_call_id": message.tool_call_id, "name": message.name}
        fields |= {name: value for name, value in optional.items() if value}
        fields |= {"tool_calls": [*map(_call, message.tool_calls)]} if message.tool_calls else {}
        return dict(self.guarded(fields))

    def finish(self, text: str) -> RenderedChat:
        if not self._media:
            return RenderedChat(text, [])
        tags = re.compile(rf"{self._tag}(\d+);")
        order = [int(number) for number in tags.findall(text)]
        if sorted(order) != list(range(len(self._media))):
            raise RequestError("the model's chat template has no place for a picture in such a message", "messages")
        return RenderedChat(tags.sub("", text), [self._media[index] for index in order])

    def guarded(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.escape_special_tokens(value)
        if isinstance(value, Mapping):
            return {self.guarded(key): self.guarded(item) for key, item in value.items()}
        return [*map(self.guarded, value)] if isinstance(value, list | tuple) else value

    def _content(self, content: Content) -> str | list[Json]:
        if not self._template.needs_content_parts and all(isinstance(part, str) for part in content):
            return "\n".join(map(str, content))
        parts: list[Json] = []
        for is_text, group in groupby(content, lambda part: isinstance(part, str)):
            run = list(group)
            parts += [{"type": "text", "text": "\n".join(map(str, run))}] * is_text
            for media in (part for part in run if isinstance(part, Media)):
                parts += {"type": media.kind}, {"type": "text", "text": f"{self._tag}{len(self._media)};"}
                self._media.append(media)
        return parts or [{"type": "text", "text": ""}]


def _call(call: ToolCall) -> Json:
    arguments = parse_arguments(call.arguments)
    check_template_value(arguments, "a tool call's arguments")
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
