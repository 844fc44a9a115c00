"""The input items of a Responses request. Each item's `read` converts it to internal messages."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from headrace.api.responses.tools import AnyTool, ToolReference, flat_name
from headrace.core.fields import FailFastList, Json, RequestModel, string_as_list
from headrace.core.structured_outputs import StructuredOutputs
from headrace.text.conversation import MAX_TOOLS, Content, Effort, Media, Message, ToolCall, UnsupportedContent
from headrace.text.messages import CUSTOM_INPUT, ROLES, RefusalPart
from headrace.text.other_types import (
    UnknownItem,
    UnknownPart,
    arguments_text,
    json_text,
    readable_json,
    wrap_unknown_types,
)

# These fields identify an item, and tell the model nothing.
_ID_FIELDS = ("type", "id", "call_id", "agent")
_RESULT_FIELDS = ("status", "output", "outputs", "result", "results", "error")  # The fields of a hosted call's result.


class InputText(RequestModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def read(self) -> str:
        return self.text


class InputImage(RequestModel):
    type: Literal["input_image", "computer_screenshot"]
    image_url: str = ""

    def read(self) -> Media | str:
        return (
            Media("image", self.image_url) if self.image_url else UnsupportedContent.of("an image without an image_url")
        )


_Part = InputText | InputImage | RefusalPart | UnknownPart
InputPart = Annotated[_Part, Field(discriminator="type"), wrap_unknown_types(_Part)]
InputContent = Annotated[FailFastList[InputPart], string_as_list(InputPart, "text", type="input_text")]


def _read_parts(content: list[InputPart]) -> Content:
    return [part.read() for part in content]


class MessageItem(RequestModel):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: InputContent = []

    def read(self) -> list[Message]:
        return [Message(ROLES[self.role], _read_parts(self.content))]


class AgentMessageItem(RequestModel):
    """A message from one agent to another, such as a subagent's task or its report."""

    type: Literal["agent_message"]
    author: str = "another agent"
    recipient: str = "you"
    content: InputContent = []

    def read(self) -> list[Message]:
        # The user cannot remove an encrypted part, so its note becomes a plain string, which is never refused.
        parts = (str(part) if isinstance(part, UnsupportedContent) else part for part in _read_parts(self.content))
        return [Message("user", [f"From {self.author} to {self.recipient}:", *parts])]


class ReasoningPart(RequestModel):
    text: str = ""


class ReasoningItem(RequestModel):
    type: Literal["reasoning"]
    content: FailFastList[ReasoningPart] = []
    summary: FailFastList[ReasoningPart] = []

    def read(self) -> list[Message]:
        reasoning = "".join(part.text for part in self.content or self.summary)
        return [Message("assistant", reasoning=reasoning)] if reasoning else []


class CallItem(RequestModel):
    type: Literal["function_call", "custom_tool_call", "tool_search_call"]
    call_id: str = ""
    name: str = "tool_search"
    namespace: str | None = None
    arguments: Any = ""
    input: str = ""

    def read(self) -> list[Message]:
        arguments = {CUSTOM_INPUT: self.input} if self.type == "custom_tool_call" else self.arguments
        text = arguments_text(arguments)
        return [Message("assistant", tool_calls=[ToolCall(self.call_id, flat_name(self.namespace, self.name), text)])]


class BuiltInCallItem(RequestModel):
    type: Literal["shell_call", "local_shell_call", "apply_patch_call"]
    call_id: str = ""
    action: Json = {}
    operation: Json = {}

    def read(self) -> list[Message]:
        """Leaves out the fields that the model did not write, so that its own output hits the prefix cache."""
        fields = self.operation or {name: value for name, value in self.action.items() if name != "type"}
        arguments = json_text({name: value for name, value in fields.items() if value not in (None, {})})
        return [Message("assistant", tool_calls=[ToolCall(self.call_id, self.type.removesuffix("_call"), arguments)])]


def _as_parts(output: Any) -> Any:
    """Accepts an object as a call's output. It is a screenshot, or a tool's JSON that the client did not serialise."""
    if not isinstance(output, dict):
        return output
    return [output] if output.get("type") == "computer_screenshot" else readable_json(output)


class CallOutputItem(RequestModel):
    type: Literal["function_call_output", "custom_tool_call_output", "local_shell_call_output", "computer_call_output"]
    call_id: str | None = None
    id: str | None = None  # The output of a local shell has its call's id here.
    name: str | None = None
    output: Annotated[InputContent, BeforeValidator(_as_parts)] = []

    def read(self) -> list[Message]:
        call_id = self.call_id or (self.id if self.type == "local_shell_call_output" else None)
        return [Message("tool", _read_parts(self.output), tool_call_id=call_id, name=self.name)]


class ToolsItem(RequestModel):
    type: Literal["additional_tools", "tool_search_output"]
    call_id: str | None = None
    tools: Annotated[FailFastList[AnyTool], Field(max_length=MAX_TOOLS)] = []


class Reasoning(RequestModel):
    effort: Effort | None = None


class TextFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Json = Field(default={}, alias="schema")

    def read(self) -> StructuredOutputs | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return StructuredOutputs(json_object=True)
        return StructuredOutputs(json=self.schema_)


class TextOptions(RequestModel):
    format: TextFormat | None = None


class ToolEntry(RequestModel):
    definition: AnyTool | None = None
    reference: ToolReference | None = None


class ToolUpdate(RequestModel):
    replace: FailFastList[ToolEntry] | None = None
    add: FailFastList[ToolEntry] = []
    remove: FailFastList[ToolReference] = []


class ConfigurationItem(RequestModel):
    type: Literal["configuration_update"]
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    tools: ToolUpdate = ToolUpdate()


class UnknownInputItem(UnknownItem):
    """An item of an unknown type. It goes into the prompt as JSON, in a tool call, a tool result or a user message."""

    def read(self) -> list[Message]:
        kind = self.kind
        call_id = str(self.fields.get("call_id") or "")
        if kind in ("item_reference", "compaction", "context_compaction"):  # Only its provider has the content.
            return [
                Message("user", [str(UnsupportedContent.of(f"an earlier item of the type {kind}"))], is_injected=True)
            ]
        if kind == "compaction_trigger":
            return []
        if kind.endswith("_output"):
            return [Message("tool", [self.text(_ID_FIELDS)], tool_call_id=call_id)]
        if not kind.endswith("_call") and not call_id:
            return [Message("user", [self.text(("id", "agent"))], is_injected=True)]
        call = ToolCall(call_id, kind.removesuffix("_call"), self.text((*_ID_FIELDS, *_RESULT_FIELDS)))
        if call_id:  # Its result is another item.
            return [Message("assistant", tool_calls=[call])]
        outcome = {name: self.fields.get(name) for name in _RESULT_FIELDS}
        if kind == "image_generation_call":
            outcome["result"] = str(UnsupportedContent.of("the generated image"))
        return [Message("assistant", tool_calls=[call]), Message("tool", [readable_json(outcome)])]


def _add_reference_type(item: Any) -> Any:
    """Gives an item reference its `type` if it has none. Any other item without a type is a message."""
    if isinstance(item, dict) and not item.get("type") and "id" in item and "role" not in item:
        return item | {"type": "item_reference"}
    return item


_Item = (
    MessageItem
    | AgentMessageItem
    | ReasoningItem
    | CallItem
    | BuiltInCallItem
    | CallOutputItem
    | ToolsItem
    | ConfigurationItem
    | UnknownInputItem
)
InputItem = Annotated[
    _Item,
    Field(discriminator="type"),
    wrap_unknown_types(_Item, default="message"),
    BeforeValidator(_add_reference_type),
]
