"""Conversations to the text of a prompt. Whatever a caller's text spells is guarded, so it stays text."""

import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from headrace.core.errors import RequestError
from headrace.core.fields import Json, check_nesting
from headrace.text.conversation import Content, Conversation, Media, Message, ToolCall
from headrace.text.template import EFFORTS, Template
from headrace.text.tokenizer import Tokenizer
from headrace.text.tools.arguments import read_arguments
from headrace.text.tools.fallback import spell_out_tools

# Arguments of the renderer itself, which a request's template variables must not reach.
_RESERVED = {
    "messages", "conversations", "tools", "documents", "chat_template", "add_generation_prompt",
    "continue_final_message", "return_assistant_tokens_mask",
}  # fmt: skip


@dataclass(frozen=True)
class Rendered:
    text: str
    media: list[Media]  # in the order of their markers in the text, which a template may have changed


def render(conversation: Conversation, template: Template, tokenizer: Tokenizer) -> Rendered:
    if conversation.tools or any(message.calls or message.role == "tool" for message in conversation.messages):
        conversation = conversation if template.call_format else spell_out_tools(conversation)
    *earlier, last = _with_systems_placed(conversation, template)
    writer = _Writer(template, tokenizer)
    messages = [writer.message(message) for message in (earlier if conversation.continues else [*earlier, last])]
    variables = _variables(conversation, template)
    if conversation.tools:
        variables["tools"] = [{"type": "function", "function": vars(tool)} for tool in conversation.tools]
    text = template.render(messages, writer.guarded(variables))
    if conversation.continues:
        if any(isinstance(part, Media) for part in last.content):
            raise RequestError("the message to continue must be only text", "messages")
        closing = "\n</think>\n\n" if text.endswith("\n") else "</think>"  # as Qwen writes it, and as GLM does
        thought = tokenizer.guard(last.reasoning) + closing if text.rstrip().endswith("<think>") else ""
        text += thought + tokenizer.guard("\n".join(map(str, last.content)))
    return writer.finish(text)


def _variables(conversation: Conversation, template: Template) -> dict[str, Any]:
    """A model that cannot be kept from thinking gets its lowest effort instead."""
    given = dict(conversation.variables)
    if reserved := _RESERVED.intersection(given):
        raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs")
    effort = given.get("reasoning_effort") or conversation.effort
    if effort is None and given.get("enable_thinking") is False:
        effort = "none"
    if effort in EFFORTS:
        given = {"enable_thinking": effort != "none"} | given | {"reasoning_effort": template.nearest_effort(effort)}
    return given


def _with_systems_placed(conversation: Conversation, template: Template) -> Iterator[Message]:
    """Where a template takes only one, later ones become the user's: moved to the top, they would spoil the cache."""
    if template.takes_late_systems:
        yield from conversation.messages
        return
    for index, (role, group) in enumerate(groupby(conversation.messages, lambda message: message.role)):
        if role == "system":
            yield Message("user" if index else "system", [part for message in group for part in message.content])
        else:
            yield from group


class _Writer:
    """Messages as templates read them. A tag follows each picture, to show where the template has put it."""

    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer
        self._media: list[Media] = []
        self._tag = secrets.token_hex(12)

    def message(self, message: Message) -> Json:
        fields: Json = {"role": message.role, "content": self._content(message.content)}
        optional = {"reasoning_content": message.reasoning, "tool_call_id": message.call_id, "name": message.name}
        fields |= {name: value for name, value in optional.items() if value}
        fields |= {"tool_calls": [*map(_call, message.calls)]} if message.calls else {}
        return dict(self.guarded(fields))

    def finish(self, text: str) -> Rendered:
        tags = re.compile(rf"{self._tag}(\d+);")
        order = [int(number) for number in tags.findall(text)]
        if sorted(order) != list(range(len(self._media))):
            raise RequestError("the model's chat template has no place for a picture in such a message", "messages")
        return Rendered(tags.sub("", text), [self._media[index] for index in order])

    def guarded(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.guard(value)
        if isinstance(value, Mapping):
            return {self.guarded(key): self.guarded(item) for key, item in value.items()}
        return [*map(self.guarded, value)] if isinstance(value, list | tuple) else value

    def _content(self, content: Content) -> str | list[Json]:
        if not self._template.needs_parts and all(isinstance(part, str) for part in content):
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
    arguments = read_arguments(call.arguments)
    check_nesting(arguments, "a tool call's arguments")
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
