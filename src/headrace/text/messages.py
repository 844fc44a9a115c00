"""Parses the messages and tools of OpenAI's Chat Completions API, which `LLM.chat` also takes.

Each model's `read` method converts it to its internal form in text/conversation.py.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from headrace.core.errors import RequestError
from headrace.core.fields import FailFastList, Json, RequestModel, TemplateKwargs, string_as_list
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
# Maps each role to one that every chat template knows. Templates silently drop a message with any other role.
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
        return Media("image", _url_text(self.image_url))


class VideoPart(RequestModel):
    type: Literal["video_url"]
    video_url: Url | str

    def read(self) -> Media:
        return Media("video", _url_text(self.video_url))


class ThinkingPart(RequestModel):
    """Reasoning as a content part, which is how clients store it for other providers' models."""

    type: Literal["thinking", "redacted_thinking", "reasoning"]
    thinking: Annotated[FailFastList[TextPart], string_as_list(TextPart, "text", type="text")] = []
    text: str = ""

    def read(self) -> str:
        return self.text + "".join(part.text for part in self.thinking)


_Part = TextPart | RefusalPart | ImagePart | VideoPart | ThinkingPart | UnknownPart
ChatPart = Annotated[_Part, Field(discriminator="type"), wrap_unknown_types(_Part)]


def _arguments_as_text(arguments: str | Json) -> str:
    if isinstance(arguments, str):
        return arguments
    check_template_value(arguments, "a tool call's arguments")
    return json.dumps(arguments, ensure_ascii=False)


class FunctionCall(RequestModel):
    name: str
    arguments: Annotated[str | Json, AfterValidator(_arguments_as_text)] = ""


class CustomCall(RequestModel):
    name: str
    input: str = ""


class ChatToolCall(RequestModel):
    """A tool call in the history. Its `type` is ignored, because other providers give function calls other types."""

    id: str = ""
    function: FunctionCall | None = None
    custom: CustomCall | None = None

    def read(self) -> ToolCall:
        if self.function:
            return ToolCall(self.id, self.function.name, str(self.function.arguments))
        if self.custom:
            return ToolCall(self.id, self.custom.name, _arguments_as_text({CUSTOM_INPUT: self.custom.input}))
        raise RequestError("each of tool_calls needs a function", "messages")


class ChatMessage(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[FailFastList[ChatPart], string_as_list(ChatPart, "text", type="text")] = []
    refusal: str = ""
    audio: Json | None = None
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: FailFastList[ChatToolCall] = []
    function_call: FunctionCall | None = None  # The older form of a call. Its result has the role `function`.
    tool_call_id: str | None = None
    is_error: bool = False
    name: str | None = None

    def read(self) -> Message:
        content = [part.read() for part in self.content if not isinstance(part, ThinkingPart)]
        thinking_texts = [part.read() for part in self.content if isinstance(part, ThinkingPart)]
        if self.is_error:
            content.insert(0, CALL_FAILED)
        if self.refusal:
            content.append(self.refusal)
        if self.audio:
            content.append(UnsupportedContent.of("audio"))
        calls = [call.read() for call in self.tool_calls]
        if self.function_call and not calls:
            calls.append(ToolCall("", self.function_call.name, str(self.function_call.arguments)))
        reasoning = self.reasoning_content or self.reasoning or "".join(thinking_texts)
        return Message(
            role=ROLES[self.role],
            content=content,
            reasoning=reasoning,
            tool_calls=calls,
            tool_call_id=self.tool_call_id,
            name=self.name,
        )


class Function(RequestModel):
    name: ToolName
    description: str = ""
    parameters: Json = {}


class ChatTool(RequestModel):
    type: Literal["function"] = "function"
    function: Function

    @model_validator(mode="before")
    @classmethod
    def _reject_other_types(cls, fields: Any) -> Any:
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
    """The fields of a chat request that decide its prompt."""

    messages: Annotated[FailFastList[ChatMessage], Field(max_length=MAX_MESSAGES)]
    tools: Annotated[FailFastList[ChatTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    chat_template_kwargs: TemplateKwargs = {}

    def conversation(self) -> Conversation:
        choice = self.tool_choice
        conversation = Conversation(
            messages=[message.read() for message in self.messages],
            tools=[tool.read() for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else "auto",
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


def _url_text(url: Url | str) -> str:
    return url if isinstance(url, str) else url.url
