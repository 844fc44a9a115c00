"""The one conversation that every dialect is read into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from headrace.core.errors import RequestError
from headrace.core.fields import Json, check_nesting

MAX_MESSAGES = 20_000
MAX_TOOLS = 2048
MAX_MEDIA = 1024  # pictures and videos
TOOL_NAME = r"[A-Za-z0-9_.:/-]{1,256}"

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolChoice = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class Media:
    kind: Literal["image", "video"]
    url: str


Content = Sequence[str | Media]


@dataclass(frozen=True)
class ToolCall:
    """In a streamed piece, `arguments` is only what has been added."""

    id: str = field(compare=False)
    name: str
    arguments: str  # JSON, unless the reply was cut short


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: Content = ()
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    call_id: str | None = None  # that a tool's message answers
    name: str | None = None


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=dict)  # a JSON schema


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    forced_tool: str | None = None  # the only one that a required call may be to
    parallel_calls: bool = True
    effort: Effort | None = None
    continues: bool = False  # whether the reply goes on with the last message
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template

    def __post_init__(self) -> None:
        media = sum(isinstance(part, Media) for message in self.messages for part in message.content)
        for name, count, most in (
            ("messages", len(self.messages), MAX_MESSAGES),
            ("tools", len(self.tools), MAX_TOOLS),
            ("pictures and videos", media, MAX_MEDIA),
        ):
            if count > most:
                raise RequestError(f"there are {count:,} {name}, and the most is {most:,}")
        if not self.messages:
            raise RequestError("messages must not be empty", "messages")
        if self.tool_choice == "required" and not self.callable_tools:
            wanted = f"the tool {self.forced_tool!r}" if self.forced_tool else "a call"
            raise RequestError(f"tool_choice asks for {wanted}, and no such tool is offered", "tool_choice")
        if self.continues and (self.messages[-1].role != "assistant" or self.messages[-1].calls):
            raise RequestError("only an assistant's message without tool calls can be continued", "messages")
        check_nesting([tool.parameters for tool in self.tools], "tools")
        check_nesting(self.variables, "chat_template_kwargs")

    @property
    def callable_tools(self) -> list[Tool]:
        return [tool for tool in self.tools if self.tool_choice != "none" and self.forced_tool in (None, tool.name)]

    @property
    def allows_several_calls(self) -> bool:
        return self.parallel_calls and not self.forced_tool
