"""A Responses request, read into a conversation."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Discriminator, Field, Tag

from headrace.api.bodies import Asking
from headrace.core.fields import Fields, Items, Json, or_text
from headrace.core.sampling import SamplingParams
from headrace.core.structure import StructuredOutputs
from headrace.text.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Conversation,
    Effort,
    Media,
    Message,
    Tool,
    ToolCall,
    ToolChoice,
)
from headrace.text.messages import RefusalPart, ToolName

UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "previous_response_id": (),
    "conversation": (),
    "prompt": (),
    "background": (False,),
    "truncation": ("disabled",),
    "top_logprobs": (0,),
    "context_management": ([],),
}
CUSTOM_INPUT = "input"  # a custom tool takes free text, which the model is shown as this one argument


class InputText(Fields):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def read(self) -> str:
        return self.text


class InputImage(Fields):
    type: Literal["input_image"]
    image_url: str

    def read(self) -> Media:
        return Media("image", self.image_url)


InputPart = Annotated[InputText | InputImage | RefusalPart, Field(discriminator="type")]
InputContent = Annotated[Items[InputPart], or_text(InputPart, type="input_text", text="")]


class MessageItem(Fields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: InputContent

    def read(self) -> Message:
        return Message("system" if self.role == "developer" else self.role, [part.read() for part in self.content])


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: Items[InputText] = []
    summary: Items[InputText] = []

    def read(self) -> Message:
        return Message("assistant", reasoning="".join(part.text for part in self.content or self.summary))


class CallItem(Fields):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def read(self) -> Message:
        arguments = self.arguments if self.type == "function_call" else json.dumps({CUSTOM_INPUT: self.input})
        return Message("assistant", calls=[ToolCall(self.call_id, _flat_name(self.namespace, self.name), arguments)])


class CallOutputItem(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: InputContent = []

    def read(self) -> Message:
        return Message("tool", [part.read() for part in self.output], call_id=self.call_id)


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutputItem,
    Field(discriminator="type"),
    BeforeValidator(lambda item: item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item),
]


class InputFormat(Fields):
    syntax: str = ""
    definition: str = ""


class CallableTool(Fields):
    type: Literal["function", "custom"] = "function"
    name: ToolName
    description: str = ""
    parameters: Json = {}
    format: InputFormat = InputFormat()

    def read(self, name: str) -> Tool:
        if self.type == "function":
            return Tool(name, self.description, self.parameters)
        text = {"type": "string"}
        if self.format.definition:
            text["description"] = f"Text that follows this {self.format.syntax} grammar:\n{self.format.definition}"
        schema = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        return Tool(name, self.description, schema)


class Namespace(Fields):
    type: Literal["namespace"]
    name: ToolName
    tools: Annotated[Items[CallableTool], Field(max_length=MAX_TOOLS)] = []


class HostedTool(Fields):
    """One that OpenAI's servers would run. The model is not told of it."""

    type: str


def _tool_kind(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return "namespace" if kind == "namespace" else "callable" if kind in ("function", "custom", None) else "hosted"


AnyTool = Annotated[
    Annotated[CallableTool, Tag("callable")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_tool_kind),
]


class ChosenTool(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class Reasoning(Fields):
    effort: Effort | None = None


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Json = Field(default={}, alias="schema")

    def read(self) -> StructuredOutputs | None:
        if self.type == "text":
            return None
        return (
            StructuredOutputs(json=self.schema_) if self.type == "json_schema" else StructuredOutputs(json_object=True)
        )


class TextConfig(Fields):
    format: TextFormat = TextFormat()


class Offered(NamedTuple):
    namespace: str | None
    tool: CallableTool


class ResponsesBody(Asking):
    input: Annotated[Items[Item], Field(max_length=MAX_MESSAGES), or_text(Item, role="user", content="")]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=0)] | None = None
    tools: Annotated[Items[AnyTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextConfig = TextConfig()

    @cached_property
    def offered(self) -> dict[str, Offered]:
        """By the name that the model knows."""
        listed = [Offered(None, tool) for tool in self.tools if isinstance(tool, CallableTool)]
        listed += [
            Offered(each.name, tool) for each in self.tools if isinstance(each, Namespace) for tool in each.tools
        ]
        return {_flat_name(namespace, tool.name): Offered(namespace, tool) for namespace, tool in listed}

    def conversation(self) -> Conversation:
        self.refuse(UNSUPPORTED)
        opening, choice = [Message("system", [self.instructions])] if self.instructions else [], self.tool_choice
        return Conversation(
            [*opening, *_in_turns(item.read() for item in self.input)],
            [offered.tool.read(name) for name, offered in self.offered.items()],
            "required" if isinstance(choice, ChosenTool) else choice,
            _flat_name(choice.namespace, choice.name) if isinstance(choice, ChosenTool) else None,
            self.parallel_tool_calls,
            self.reasoning.effort,
        )

    def sampling(self) -> SamplingParams:
        return self.params(max_tokens=self.max_output_tokens, structured_outputs=self.text.format.read())


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _in_turns(messages: Iterator[Message]) -> list[Message]:
    """One turn of the assistant's is several items: a thought, and then text and calls."""
    turns: list[Message] = []
    for message in messages:
        if turns and (last := turns[-1]).role == message.role == "assistant" and not message.reasoning:
            turns[-1] = replace(last, content=[*last.content, *message.content], calls=[*last.calls, *message.calls])
        else:
            turns.append(message)
    return turns
