"""The internal form of a chat request. The Chat Completions, Responses and Messages APIs are all parsed into it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from headrace.core.errors import RequestError
from headrace.core.fields import Json, check_nesting

MAX_MESSAGES = 20_000
MAX_TOOLS = 2048
MAX_TOOL_CALLS = 20_000  # The limit over all messages together.
MAX_MEDIA = 1024  # The limit on images and videos together.
# The limit on the numbers in one tool's schema or one call's arguments. A template serialises each of those in a single
# call, which holds the GIL.
MAX_NUMBERS = 200_000
TOOL_NAME = r"[A-Za-z0-9_.:/-]{1,256}"

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolChoice = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class Media:
    """An image or a video in a message, not yet fetched or decoded."""

    kind: Literal["image", "video"]
    url: str


class UnsupportedContent(str):
    """The note that a model reads in place of an attachment that it cannot take, such as a PDF or audio."""

    kind: str

    @classmethod
    def of(cls, kind: str) -> "UnsupportedContent":
        """`kind` describes the attachment. It is cut short, because it may hold the caller's own text."""
        note = cls(f"[Left out, because it cannot be read here: {kind[:100]}]")
        note.kind = kind[:100]
        return note


Content = Sequence[str | Media]


@dataclass(frozen=True)
class ToolCall:
    """A model's call of a tool. In a streamed delta, `arguments` holds only the text that is new."""

    id: str = field(compare=False)
    name: str
    arguments: str  # This is JSON, unless the output was cut short.


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: Content = ()
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None  # In a tool message, the id of the call whose result it is.
    name: str | None = None
    # True for a user message that the client program added, such as a reminder. It does not start a new turn.
    is_injected: bool = False


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=dict)  # A JSON schema.

    def definition(self) -> Json:
        """Returns the definition that goes into the prompt. A field that the caller left out is not written."""
        return {name: value for name, value in vars(self).items() if value}


@dataclass(frozen=True)
class Conversation:
    """The messages of a chat request, with its tools and template settings. It is validated on construction."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    forced_tool: str | None = None  # With a named `tool_choice`, the one tool that must be called.
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False  # Whether the output continues the last message, and starts no new one.
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    enable_thinking: bool = False  # Whether the request asks for reasoning, even if it names no effort.
    # Tools that a later message defines. They are not listed with `tools`, so that the cached prefix stays valid.
    added_tools: Sequence[Tool] = ()
    allowed_tools: frozenset[str] | None = None  # The names of the tools that may be called. None allows all.

    def __post_init__(self) -> None:
        self._check_counts()
        if not self.messages:
            raise RequestError("messages must not be empty", "messages")
        if self.tool_choice == "required" and not self.callable_tools:
            wanted = f"the tool {self.forced_tool!r}" if self.forced_tool else "a call"
            raise RequestError(f"tool_choice asks for {wanted}, and no such tool is offered", "tool_choice")
        last = self.messages[-1]
        if self.continue_final_message and (last.role != "assistant" or last.tool_calls):
            raise RequestError("only an assistant's message without tool calls can be continued", "messages")
        for tool in (*self.tools, *self.added_tools):
            check_template_value(tool.parameters, "tools")
        check_template_value(self.template_kwargs, "chat_template_kwargs")
        self._reject_new_unsupported_content()

    def restricted_to(self, names: Collection[str], is_required: bool) -> "Conversation":
        """Applies a `tool_choice` of the type `allowed_tools`.

        All of the tools stay in the prompt, so that its start still hits the prefix cache.
        """
        allowed = [tool.name for tool in self.callable_tools if tool.name in names]
        if is_required:
            return replace(self, tool_choice="required", allowed_tools=frozenset(allowed))
        if not allowed:
            return replace(self, tool_choice="none")
        messages = list(self.messages)
        if len(allowed) < len(self.callable_tools):
            # Only a required call is constrained by a grammar, so here the model is told in words.
            note = Message("system", [f"In this turn, call only these tools: {', '.join(allowed)}."])
            position = len(messages) - 1 if self.continue_final_message else len(messages)
            messages.insert(position, note)
        return replace(self, messages=messages, allowed_tools=frozenset(allowed))

    @property
    def callable_tools(self) -> list[Tool]:
        """The tools that the model may call in this turn."""
        if self.tool_choice == "none":
            return []
        forbidden = self.forbidden_tools
        tools = (*self.tools, *self.added_tools)
        return [tool for tool in tools if tool.name not in forbidden and self.forced_tool in (None, tool.name)]

    @property
    def forbidden_tools(self) -> set[str]:
        """The names of the tools that are in the prompt, but that may not be called."""
        if self.allowed_tools is None:
            return set()
        return {tool.name for tool in (*self.tools, *self.added_tools)} - self.allowed_tools

    @property
    def allows_parallel_calls(self) -> bool:
        return self.parallel_tool_calls and not self.forced_tool

    def _check_counts(self) -> None:
        num_media = sum(isinstance(part, Media) for message in self.messages for part in message.content)
        for name, count, limit in (
            ("messages", len(self.messages), MAX_MESSAGES),
            ("tools", len(self.tools) + len(self.added_tools), MAX_TOOLS),
            ("tool calls", sum(len(message.tool_calls) for message in self.messages), MAX_TOOL_CALLS),
            ("images and videos", num_media, MAX_MEDIA),
        ):
            if count > limit:
                raise RequestError(f"there are {count:,} {name}, and the most is {limit:,}")

    def _reject_new_unsupported_content(self) -> None:
        """Refuses an unsupported attachment only in the user's newest message.

        Clients send the whole history again with each turn, so refusing an older one would fail every later turn.
        """
        last = next((message for message in reversed(self.messages) if message.role != "system"), None)
        if last and last.role == "user":
            for part in last.content:
                if isinstance(part, UnsupportedContent):
                    message = f"{part.kind} is not supported: send text, images or video"
                    raise RequestError(message, "messages", "unsupported_parameter")


def check_template_value(value: Any, name: str) -> None:
    """Refuses a JSON value that a template could not serialise quickly. `name` is the field, for the error."""
    check_nesting(value, name)
    if _count_numbers(value) > MAX_NUMBERS:
        raise RequestError(f"a value in {name} may hold at most {MAX_NUMBERS:,} numbers", name)


def _count_numbers(value: Any) -> int:
    """Counts the numbers in a JSON value. A long integer counts once for every 64 bits."""
    if isinstance(value, int):
        return 1 + value.bit_length() // 64
    if isinstance(value, float):
        return 1
    if isinstance(value, Mapping):
        return sum(map(_count_numbers, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_count_numbers, value))
    return 0
