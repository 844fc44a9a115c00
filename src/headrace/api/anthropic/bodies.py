"""A Messages request, read into a conversation."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field

from headrace.api.bodies import Asking
from headrace.core.errors import RequestError
from headrace.core.fields import Fields, Items, Json, or_text
from headrace.core.sampling import SamplingParams
from headrace.core.structure import StructuredOutputs
from headrace.text.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation, Effort, Media, Message, Tool, ToolCall
from headrace.text.messages import ToolName

# Claude Code's first system block. It changes with every request, and would keep the rest from being cached.
BILLING_HEADER = "x-anthropic-billing-header"
UNSUPPORTED: dict[str, tuple[Any, ...]] = {"container": (), "mcp_servers": ([],)}


class TextBlock(Fields):
    type: Literal["text"] = "text"
    text: str

    def read(self) -> str:
        return self.text


class InlineSource(Fields):
    type: Literal["base64"]
    data: str


class UrlSource(Fields):
    type: Literal["url"]
    url: str


class ImageBlock(Fields):
    type: Literal["image"]
    source: Annotated[InlineSource | UrlSource, Field(discriminator="type")]

    def read(self) -> Media:
        return Media("image", self.source.url if self.source.type == "url" else f"data:;base64,{self.source.data}")


class TextSource(Fields):
    type: Literal["text"]
    data: str


class DocumentBlock(Fields):
    type: Literal["document"]
    source: TextSource
    title: str = ""
    context: str = ""

    def read(self) -> str:
        return "\n".join(filter(None, (self.title, self.context, self.source.data)))


class ToolReferenceBlock(Fields):
    type: Literal["tool_reference"]
    tool_name: str

    def read(self) -> str:
        return self.tool_name


Shown = TextBlock | ImageBlock | DocumentBlock | ToolReferenceBlock
ShownBlock = Annotated[Shown, Field(discriminator="type")]


class ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[ShownBlock], or_text(ShownBlock, type="text", text="")] = []


class ToolUseBlock(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = {}

    def read(self) -> ToolCall:
        return ToolCall(self.id, self.name, self.input if isinstance(self.input, str) else json.dumps(self.input))


class ThinkingBlock(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


Block = Annotated[Shown | ToolResultBlock | ToolUseBlock | ThinkingBlock, Field(discriminator="type")]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Block], or_text(Block, type="text", text="")]


class OfferedTool(Fields):
    type: str = "custom"  # the others run on Anthropic's servers, or have schemas that only its models know
    name: ToolName
    description: str = ""
    input_schema: Json = {}


class Choice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: str = "adaptive"
    budget_tokens: int | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(Asking):
    messages: Annotated[Items[Turn], Field(max_length=MAX_MESSAGES)]
    system: Annotated[Items[TextBlock], or_text(TextBlock, text="")] = []
    max_tokens: int | None = None
    stop_sequences: Items[str] = []
    tools: Annotated[Items[OfferedTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Choice = Choice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older name of output_config.format

    @property
    def shows_thinking(self) -> bool:
        return self.thinking.type != "disabled"

    def conversation(self) -> Conversation:
        self.refuse(UNSUPPORTED)
        texts = (b.text.partition("\n")[2] if b.text.startswith(BILLING_HEADER) else b.text for b in self.system)
        messages = [Message("system", system)] if (system := [text for text in texts if text]) else []
        for role, turns in groupby(self.messages, lambda turn: turn.role):  # consecutive turns of one role are one
            messages += _messages(role, [block for turn in turns for block in turn.content])
        choice, last = self.tool_choice, messages[-1] if self.messages else None
        if choice.type == "tool" and not choice.name:
            raise RequestError("tool_choice of the type `tool` needs a name", "tool_choice")
        return Conversation(
            messages if last else [],
            [Tool(tool.name, tool.description, tool.input_schema) for tool in self.tools if tool.type == "custom"],
            "required" if choice.type == "any" or choice.type == "tool" else choice.type,
            choice.name if choice.type == "tool" else None,
            not choice.disable_parallel_tool_use,
            self.output_config.effort if self.shows_thinking else "none",
            continues=bool(last and last.role == "assistant"),
        )

    def sampling(self) -> SamplingParams:
        format, budget = self.output_config.format or self.output_format, self.thinking.budget_tokens
        return self.params(
            stop=self.stop_sequences,
            structured_outputs=StructuredOutputs(json=format.schema_) if format else None,
            thinking_token_budget=self.thinking_token_budget if budget is None else budget,
        )


def _messages(role: Literal["user", "assistant", "system"], blocks: list[Block]) -> Iterator[Message]:
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    for result in results:
        yield Message("tool", [block.read() for block in result.content], call_id=result.tool_use_id)
    content = [block.read() for block in blocks if isinstance(block, Shown)]
    if content or role == "assistant" or not results:
        thought = "".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
        yield Message(role, content, thought, [block.read() for block in blocks if isinstance(block, ToolUseBlock)])
