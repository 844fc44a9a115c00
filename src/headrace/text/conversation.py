"""The one conversation that every dialect is read into."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from headrace.core.errors import RequestError
from headrace.core.fields import Json, check_nesting

MAX_MESSAGES = 20_000
MAX_TOOLS = 2048
MAX_TOOL_CALLS = 20_000  # In all of the history.
MAX_MEDIA = 1024  # pictures and videos
# In one tool's schema or one call's arguments. A template writes each as JSON in one step, which holds the GIL.
MAX_NUMBERS = 200_000
TOOL_NAME = r"[A-Za-z0-9_.:/-]{1,256}"

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolChoice = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class Media:
    kind: Literal["image", "video"]
    url: str


class UnsupportedContent(str):
    """The note that a model reads in place of an attachment that it cannot take, such as a PDF or audio."""

    kind: str

    @classmethod
    def of(cls, kind: str) -> "UnsupportedContent":
        note = cls(f"[Left out, because it cannot be read here: {kind[:100]}]")
        note.kind = kind[:100]
        return note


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
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None  # that a tool's message answers
    name: str | None = None
    is_injected: bool = False  # Whether the client's program added this user's message, which then asks nothing new.


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=dict)  # a JSON schema

    def definition(self) -> Json:
        """As the model is shown it. A field that the caller left out is not written."""
        return {name: value for name, value in vars(self).items() if value}


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    forced_tool: str | None = None  # the only one that a required call may be to
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False  # whether the reply goes on with the last message
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # for the template
    enable_thinking: bool = False  # Whether thinking is asked for, though perhaps with no effort named.
    added_tools: Sequence[Tool] = ()  # Tools that a message defines, so that the prompt's opening stays as it was.
    allowed_tools: frozenset[str] | None = None  # The names of the tools that may be called. None allows all.

    def __post_init__(self) -> None:
        media = sum(isinstance(part, Media) for message in self.messages for part in message.content)
        for name, count, most in (
            ("messages", len(self.messages), MAX_MESSAGES),
            ("tools", len(self.tools) + len(self.added_tools), MAX_TOOLS),
            ("tool calls", sum(len(message.tool_calls) for message in self.messages), MAX_TOOL_CALLS),
            ("pictures and videos", media, MAX_MEDIA),
        ):
            if count > most:
                raise RequestError(f"there are {count:,} {name}, and the most is {most:,}")
        if not self.messages:
            raise RequestError("messages must not be empty", "messages")
        if self.tool_choice == "required" and not self.callable_tools:
            wanted = f"the tool {self.forced_tool!r}" if self.forced_tool else "a call"
            raise RequestError(f"tool_choice asks for {wanted}, and no such tool is offered", "tool_choice")
        if self.continue_final_message and (self.messages[-1].role != "assistant" or self.messages[-1].tool_calls):
            raise RequestError("only an assistant's message without tool calls can be continued", "messages")
        for tool in (*self.tools, *self.added_tools):
            check_template_value(tool.parameters, "tools")
        check_template_value(self.template_kwargs, "chat_template_kwargs")
        self._refuse_new_attachments()

    def _refuse_new_attachments(self) -> None:
        """What the user has just attached is refused. Anywhere else a refusal would fail every later turn."""
        last = next((message for message in reversed(self.messages) if message.role != "system"), None)
        if last and last.role == "user":
            for part in last.content:
                if isinstance(part, UnsupportedContent):
                    message = f"{part.kind} is not supported: send text, images or video"
                    raise RequestError(message, "messages", "unsupported_parameter")

    def restricted_to(self, names: Collection[str], is_required: bool) -> "Conversation":
        """For `allowed_tools`. All tools stay in the prompt, so that its opening is still found in the cache."""
        allowed = [tool.name for tool in self.callable_tools if tool.name in names]
        if is_required:
            return replace(self, tool_choice="required", allowed_tools=frozenset(allowed))
        if not allowed:
            return replace(self, tool_choice="none")
        messages = list(self.messages)
        if len(allowed) < len(self.callable_tools):  # No grammar holds the model to them, so it is told.
            note = Message("system", [f"In this turn, call only these tools: {', '.join(allowed)}."])
            messages.insert(len(messages) - 1 if self.continue_final_message else len(messages), note)
        return replace(self, messages=messages, allowed_tools=frozenset(allowed))

    @property
    def callable_tools(self) -> list[Tool]:
        if self.tool_choice == "none":
            return []
        forbidden = self.forbidden_tools
        tools = (*self.tools, *self.added_tools)
        return [tool for tool in tools if tool.name not in forbidden and self.forced_tool in (None, tool.name)]

    @property
    def forbidden_tools(self) -> set[str]:
        """The names of the tools that the model is shown, but that are not allowed."""
        if self.allowed_tools is None:
            return set()
        return {tool.name for tool in (*self.tools, *self.added_tools)} - self.allowed_tools

    @property
    def allows_parallel_calls(self) -> bool:
        return self.parallel_tool_calls and not self.forced_tool


def check_template_value(value: Any, name: str) -> None:
    """Refuses JSON that a template could not write quickly."""
    check_nesting(value, name)
    if _count_numbers(value) > MAX_NUMBERS:
        raise RequestError(f"a value in {name} may hold at most {MAX_NUMBERS:,} numbers", name)


def _count_numbers(value: Any) -> int:
    """A long integer counts once for every 64 bits."""
    if isinstance(value, int):
        return 1 + value.bit_length() // 64
    if isinstance(value, float):
        return 1
    if isinstance(value, Mapping):
        return sum(map(_count_numbers, value.values()))
    return sum(map(_count_numbers, value)) if isinstance(value, list | tuple) else 0
