"""Conversations as OpenAI's chat API spells them, which is also how Python callers do."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from headrace.core.fields import Fields, Items, Json, or_text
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
)

ToolName = Annotated[str, Field(pattern=f"^{TOOL_NAME}$")]


class Url(Fields):
    url: str


class TextPart(Fields):
    type: Literal["text"]
    text: str

    def read(self) -> str:
        return self.text


class RefusalPart(Fields):
    type: Literal["refusal"]
    refusal: str

    def read(self) -> str:
        return self.refusal


class ImagePart(Fields):
    type: Literal["image_url"]
    image_url: Url | str

    def read(self) -> Media:
        return Media("image", _address(self.image_url))


class VideoPart(Fields):
    type: Literal["video_url"]
    video_url: Url | str

    def read(self) -> Media:
        return Media("video", _address(self.video_url))


ChatPart = Annotated[TextPart | RefusalPart | ImagePart | VideoPart, Field(discriminator="type")]


class Called(Fields):
    name: str
    arguments: Annotated[str | Json, AfterValidator(lambda x: x if isinstance(x, str) else json.dumps(x))] = ""


class ChatCall(Fields):
    id: str = ""
    function: Called


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[ChatPart], or_text(ChatPart, type="text", text="")] = []
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Items[ChatCall] = []
    tool_call_id: str | None = None
    name: str | None = None

    def read(self) -> Message:
        return Message(
            "system" if self.role == "developer" else self.role,  # templates silently drop the developer role
            [part.read() for part in self.content],
            self.reasoning_content or self.reasoning,
            [ToolCall(call.id, call.function.name, str(call.function.arguments)) for call in self.tool_calls],
            self.tool_call_id,
            self.name,
        )


class Function(Fields):
    name: ToolName
    description: str = ""
    parameters: Json = {}


class ChatTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class Named(Fields):
    name: str


class NamedChoice(Fields):
    type: Literal["function"] = "function"
    function: Named


class ChatFields(Fields):
    messages: Annotated[Items[ChatMessage], Field(max_length=MAX_MESSAGES)]
    tools: Annotated[Items[ChatTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def conversation(self) -> Conversation:
        choice = self.tool_choice
        return Conversation(
            [message.read() for message in self.messages],
            [Tool(f.name, f.description, f.parameters) for f in (tool.function for tool in self.tools)],
            "required" if isinstance(choice, NamedChoice) else choice,
            choice.function.name if isinstance(choice, NamedChoice) else None,
            self.parallel_tool_calls,
            self.reasoning_effort,
            self.continue_final_message,
            self.chat_template_kwargs,
        )


def _address(url: Url | str) -> str:
    return url if isinstance(url, str) else url.url
