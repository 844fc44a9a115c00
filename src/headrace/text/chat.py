"""Applies a chat template to a conversation. Special tokens in a caller's text are escaped, so they stay text."""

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
from headrace.text.template import EFFORTS, REASONING_KWARGS, RESERVED_KWARGS, ChatTemplate
from headrace.text.tokenizer import Tokenizer
from headrace.text.tools.arguments import parse_arguments
from headrace.text.tools.fallback import describe_tools_in_messages
from headrace.text.tools.formats import GRANITE
from headrace.text.tools.granite import rename_tool_role, write_calls_as_text


@dataclass(frozen=True)
class RenderedChat:
    """The text of a prompt, with one placeholder for each image or video."""

    text: str
    media: list[Media]  # In the order of their placeholders. A template may have reordered the messages.


def render_chat(conversation: Conversation, template: ChatTemplate, tokenizer: Tokenizer) -> RenderedChat:
    has_think_tokens = None not in tokenizer.reasoning_token_ids
    if has_think_tokens:
        conversation = replace(conversation, messages=list(map(split_off_reasoning, conversation.messages)))
    if not template.tool_call_format and _uses_tools(conversation):
        conversation = describe_tools_in_messages(conversation)

    writer = _MessageWriter(template, tokenizer)
    kwargs = writer.escape(_template_kwargs(conversation, template))
    history = place_injected_messages(conversation.messages, template, kwargs)
    continued = history.pop() if conversation.continue_final_message else None
    if template.tool_call_format is GRANITE:
        messages = [writer.write(write_calls_as_text(message)) for message in history]
        messages = rename_tool_role(messages, template.source)
    else:
        messages = [writer.write(message) for message in history]
    if template.sorts_tool_results:
        messages = sort_tool_results(messages)
    if conversation.tools:
        tools = [{"type": "function", "function": tool.definition()} for tool in conversation.tools]
        kwargs["tools"] = writer.escape(tools)

    text = template.render(messages, kwargs)
    if continued:
        if continued.reasoning and has_think_tokens and not text.rstrip().endswith(("<think>", "</think>")):
            text += "<think>\n"  # This template leaves it to the model to open its reasoning.
        text += _render_continued_message(continued, text, tokenizer)
    return writer.finish(text)


def _uses_tools(conversation: Conversation) -> bool:
    if conversation.tools:
        return True
    return any(message.tool_calls or message.role == "tool" for message in conversation.messages)


def _render_continued_message(message: Message, prompt: str, tokenizer: Tokenizer) -> str:
    """Returns an unfinished assistant message as the model would have generated it after `prompt`."""
    if any(isinstance(part, Media) for part in message.content):
        raise RequestError("the message to continue must be only text", "messages")
    answer = tokenizer.escape_special_tokens("\n".join(map(str, message.content)))
    if not prompt.rstrip().endswith("<think>"):
        return answer
    if prompt.endswith("\n"):  # Qwen puts newlines around the think tags.
        return tokenizer.escape_special_tokens(message.reasoning.strip("\n")) + "\n</think>\n\n" + answer
    return tokenizer.escape_special_tokens(message.reasoning) + "</think>" + answer


def _template_kwargs(conversation: Conversation, template: ChatTemplate) -> dict[str, Any]:
    """Returns the template's variables, with `enable_thinking` and `reasoning_effort` filled in from the request.

    The caller's `chat_template_kwargs` win over the request's other fields. A model that cannot stop reasoning gets
    its lowest effort when reasoning is switched off.
    """
    kwargs = _with_defaults(conversation, template.default_kwargs)
    reserved = RESERVED_KWARGS.intersection(kwargs)
    if reserved:
        raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs")
    effort = conversation.reasoning_effort
    if kwargs.get("enable_thinking") is False:
        effort = "none"
    elif kwargs.get("enable_thinking") is True and effort == "none":
        effort = "minimal"
    effort = kwargs.get("reasoning_effort") or effort
    if effort in EFFORTS:
        kwargs.setdefault("enable_thinking", effort != "none")
        kwargs["reasoning_effort"] = template.nearest_effort(effort)
    elif conversation.enable_thinking:
        kwargs.setdefault("enable_thinking", True)
    return kwargs


def _with_defaults(conversation: Conversation, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the request's variables, and the operator's defaults for those that it leaves out or sets to null.

    What a request says about reasoning wins, in whichever field it says it. One that only switches reasoning on still
    gets the default effort.
    """
    given = conversation.template_kwargs
    unset_by_null = {*defaults, *REASONING_KWARGS}  # Qwen3.8's template would refuse an effort of null.
    requested = {name: value for name, value in given.items() if value is not None or name not in unset_by_null}
    defaults = dict(defaults)
    names_effort = conversation.reasoning_effort or requested.get("reasoning_effort")
    if names_effort or requested.get("enable_thinking") is False:
        for name in REASONING_KWARGS:
            defaults.pop(name, None)
    elif conversation.enable_thinking or requested.get("enable_thinking"):
        defaults.pop("enable_thinking", None)
        if defaults.get("reasoning_effort") == "none":
            del defaults["reasoning_effort"]
    return defaults | requested


class _MessageWriter:
    """Converts messages to the dicts that chat templates read.

    It writes a random, numbered tag after each image or video. Finding those tags in the rendered text shows the order
    in which the template has put the media.
    """

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._media: list[Media] = []
        self._media_tag = secrets.token_hex(12)

    def write(self, message: Message) -> Json:
        fields: Json = {"role": message.role, "content": self._write_content(message.content)}
        optional = {"reasoning_content": message.reasoning, "tool_call_id": message.tool_call_id, "name": message.name}
        fields |= {name: value for name, value in optional.items() if value}
        if message.tool_calls:
            fields["tool_calls"] = [_write_tool_call(call) for call in message.tool_calls]
        return dict(self.escape(fields))

    def finish(self, text: str) -> RenderedChat:
        """Removes the tags from the rendered text, and lists the media in the order in which their tags appear."""
        if not self._media:
            return RenderedChat(text, [])
        tags = re.compile(rf"{self._media_tag}(\d+);")
        order = [int(number) for number in tags.findall(text)]
        if sorted(order) != list(range(len(self._media))):
            raise RequestError("the model's chat template has no place for an image in such a message", "messages")
        return RenderedChat(tags.sub("", text), [self._media[index] for index in order])

    def escape(self, value: Any) -> Any:
        """Returns a copy of a JSON value, with the special tokens in all of its strings and keys escaped."""
        if isinstance(value, str):
            return self._tokenizer.escape_special_tokens(value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def _write_content(self, content: Content) -> str | list[Json]:
        if not self._template.needs_content_parts and all(isinstance(part, str) for part in content):
            return "\n".join(map(str, content))
        parts: list[Json] = []
        for is_text, group in groupby(content, lambda part: isinstance(part, str)):
            if is_text:
                parts.append({"type": "text", "text": "\n".join(map(str, group))})
                continue
            for media in group:
                assert isinstance(media, Media)
                parts.append({"type": media.kind})
                parts.append({"type": "text", "text": f"{self._media_tag}{len(self._media)};"})
                self._media.append(media)
        return parts or [{"type": "text", "text": ""}]


def _write_tool_call(call: ToolCall) -> Json:
    arguments = parse_arguments(call.arguments)
    check_template_value(arguments, "a tool call's arguments")
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
