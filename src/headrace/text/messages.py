"""Conversations as OpenAI's chat API spells them, which is also how Python callers do."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from headrace.core.errors import RequestError
from headrace.core.fields import FailFastList, Json, RequestModel, string_as_list
from headrace.text.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    TOOL_NAME,
    Conversation,
    Effort,
    Media,
    Message,
    Tool,
    ToolCall,
    ToolChoice,
    UnsupportedContent,
    check_template_value,
)
from headrace.text.other_types import UnknownPart, wrap_unknown_types

ToolName = Annotated[str, Field(pattern=f"^{TOOL_NAME}$")]
CUSTOM_INPUT = "input"  # A custom tool takes free text, which the model is shown as this one argument.
CALL_FAILED = "Error: the tool call failed."  # No template has a field for this, so it is said in words.
# Templates silently drop a message whose role they do not know.
ROLES: dict[str, Literal["system", "user", "assistant", "tool"]] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class Url(RequestModel):
    url: str


class TextPart(RequestModel):
    type: Literal["text"]
    text: str

    def read(self) -> str:
        return self.text


class RefusalPart(RequestModel):
    type: Literal["refusal"]
    refusal: str

    def read(self) -> str:
        return self.refusal


class ImagePart(RequestModel):
    type: Literal["image_url"]
    image_url: Url | str

    def read(self) -> Media:
        return Media("image", _address(self.image_url))


class VideoPart(RequestModel):
    type: Literal["video_url"]
    video_url: Url | str

    def read(self) -> Media:
        return Media("video", _address(self.video_url))


class ThinkingPart(RequestModel):
    """As clients keep the reasoning of other providers' models."""

    type: Literal["thinking", "redacted_thinking", "reasoning"]
    thinking: Annotated[FailFastList[TextPart], string_as_list(TextPart, "text", type="text")] = []
    text: str = ""

    def read(self) -> str:
        return self.text + "".join(part.text for part in self.thinking)


_Part = TextPart | RefusalPart | ImagePart | VideoPart | ThinkingPart | UnknownPart
ChatPart = Annotated[_Part, Field(discriminator="type"), wrap_unknown_types(_Part)]


def _as_text(arguments: str | Json) -> str:
    if isinstance(arguments, str):
        return arguments
    check_template_value(arguments, "a tool call's arguments")
    return json.dumps(arguments, ensure_ascii=False)


class FunctionCall(RequestModel):
    name: str
    arguments: Annotated[str | Json, AfterValidator(_as_text)] = ""


class CustomCall(RequestModel):
    name: str
    input: str = ""


class ChatToolCall(RequestModel):
    """Its type is not read, because other providers give a function's call other types."""

    id: str = ""
    function: FunctionCall | None = None
    custom: CustomCall | None = None

    def read(self) -> ToolCall:
        if self.function:
            return ToolCall(self.id, self.function.name, str(self.function.arguments))
        if self.custom:
            return ToolCall(self.id, self.custom.name, _as_text({CUSTOM_INPUT: self.custom.input}))
        raise RequestError("each of tool_calls needs a function", "messages")


class ChatMessage(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[FailFastList[ChatPart], string_as_list(ChatPart, "text", type="text")] = []
    refusal: str = ""
    audio: Json | None = None
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: FailFastList[ChatToolCall] = []
    function_call: FunctionCall | None = None  # With the role `function`, the older form of a call and its result.
    tool_call_id: str | None = None
    is_error: bool = False
    name: str | None = None

    def read(self) -> Message:
        content = [part.read() for part in self.content if not isinstance(part, ThinkingPart)]
        thoughts = [part.read() for part in self.content if isinstance(part, ThinkingPart)]
        if self.is_error:
            content.insert(0, CALL_FAILED)
        if self.refusal:
            content.append(self.refusal)
        if self.audio:
            content.append(UnsupportedContent.of("audio"))
        calls = [call.read() for call in self.tool_calls]
        if self.function_call and not calls:
            calls.append(ToolCall("", self.function_call.name, str(self.function_call.arguments)))
        reasoning = self.reasoning_content or self.reasoning or "".join(thoughts)
        return Message(ROLES[self.role], content, reasoning, calls, self.tool_call_id, self.name)


class Function(RequestModel):
    name: ToolName
    description: str = ""
    parameters: Json = {}


class ChatTool(RequestModel):
    type: Literal["function"] = "function"
    function: Function

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_types(cls, fields: Any) -> Any:
        if isinstance(fields, Mapping) and fields.get("type") not in (None, "function"):
            raise unsupported_tool(str(fields["type"]))
        return fields

    def read(self) -> Tool:
        return Tool(self.function.name, self.function.description, self.function.parameters)


class FunctionName(RequestModel):
    name: str


class NamedChoice(RequestModel):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(RequestModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[FailFastList[NamedChoice], Field(max_length=MAX_TOOLS)]


class AllowedChoice(RequestModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatFields(RequestModel):
    messages: Annotated[FailFastList[ChatMessage], Field(max_length=MAX_MESSAGES)]
    tools: Annotated[FailFastList[ChatTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def conversation(self) -> Conversation:
        choice = self.tool_choice
        conversation = Conversation(
            [message.read() for message in self.messages],
            [tool.read() for tool in self.tools],
            choice if isinstance(choice, str) else "auto",
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort,
            continue_final_message=self.continue_final_message,
            template_kwargs=self.chat_template_kwargs,
        )
        if isinstance(choice, NamedChoice):
            return replace(conversation, tool_choice="required", forced_tool=choice.function.name)
        if isinstance(choice, AllowedChoice):
            names = {tool.function.name for tool in choice.allowed_tools.tools}
            return conversation.restricted_to(names, is_required=choice.allowed_tools.mode == "required")
        return conversation


def unsupported_tool(kind: str) -> RequestError:
    return RequestError(f"a tool of the type {kind[:100]} is not supported", "tools", "unsupported_parameter")


def _address(url: Url | str) -> str:
    return url if isinstance(url, str) else url.url
