"""The content blocks of a Messages request."""

from typing import Annotated, Any, Literal

from pydantic import Field

from headrace.api.anthropic.tools import OfferedTool
from headrace.core.fields import Fields, Items, or_text
from headrace.text.conversation import Content, Media, Message, ToolCall, Unreadable
from headrace.text.messages import CALL_FAILED
from headrace.text.other_types import Other, json_text, or_other
from headrace.text.tools.toolset import Toolset


class TextBlock(Fields):
    type: Literal["text"] = "text"
    text: str

    def read(self) -> Content:
        return [self.text]


class InlineSource(Fields):
    type: Literal["base64"]
    data: str


class UrlSource(Fields):
    type: Literal["url"]
    url: str


_ImageSource = InlineSource | UrlSource | Other


class ImageBlock(Fields):
    type: Literal["image"]
    source: Annotated[_ImageSource, Field(discriminator="type"), or_other(_ImageSource)]

    def read(self) -> Content:
        if isinstance(self.source, Other):
            return [Unreadable.of(f"an image whose source has the type {self.source.kind}")]
        return [Media("image", self.source.url if self.source.type == "url" else f"data:;base64,{self.source.data}")]


class TextSource(Fields):
    type: Literal["text"]
    data: str


_DocumentPart = Annotated[TextBlock | ImageBlock, Field(discriminator="type")]


class ContentSource(Fields):
    type: Literal["content"]
    content: Annotated[Items[_DocumentPart], or_text(_DocumentPart, type="text", text="")]


_DocumentSource = TextSource | ContentSource | Other


class DocumentBlock(Fields):
    type: Literal["document"]
    source: Annotated[_DocumentSource, Field(discriminator="type"), or_other(_DocumentSource)]
    title: str = ""
    context: str = ""

    def read(self) -> Content:
        heading = [text for text in (self.title, self.context) if text]
        if isinstance(self.source, TextSource):
            return [*heading, self.source.data]
        if isinstance(self.source, ContentSource):
            return [*heading, *(part for block in self.source.content for part in block.read())]
        return [*heading, Unreadable.of(f"a PDF or other document whose source has the type {self.source.kind}")]


class SearchResultBlock(Fields):
    type: Literal["search_result"]
    title: str = ""
    source: str = ""
    content: Items[TextBlock] = []

    def read(self) -> Content:
        return [text for text in (self.title, self.source, *(block.text for block in self.content)) if text]


class ToolReferenceBlock(Fields):
    type: Literal["tool_reference"]
    tool_name: str

    def read(self) -> Content:
        return [self.tool_name]


class OtherBlock(Other):
    """The model reads it as JSON."""

    def read(self) -> Content:
        if self.kind == "container_upload":
            return [Unreadable.of("a block of the type container_upload")]
        if self.kind == "fallback":  # It only records that one of Anthropic's models took over from another.
            return []
        return [self.text()]

    def as_result(self) -> Message | None:
        """Each tool on Anthropic's servers has a type of result of its own."""
        if not self.kind.endswith("_tool_result"):
            return None
        return Message("tool", [self.text(("type", "tool_use_id"))], call_id=str(self.fields.get("tool_use_id", "")))


Shown = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock | OtherBlock
ShownBlock = Annotated[Shown, Field(discriminator="type"), or_other(Shown)]


class ToolResultBlock(Fields):
    type: Literal["tool_result", "mcp_tool_result"]
    tool_use_id: str = ""
    content: Annotated[Items[ShownBlock], or_text(ShownBlock, type="text", text="")] = []
    is_error: bool = False
    status: str = "completed"

    def read(self) -> Message:
        content = [part for block in self.content for part in block.read()]
        if self.is_error or self.status == "failed":
            content.insert(0, CALL_FAILED)
        elif self.status == "running":
            content.insert(0, "The tool call is still running.")
        return Message("tool", content, call_id=self.tool_use_id)


class ToolUseBlock(Fields):
    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str = ""
    name: str
    input: Any = {}

    def read(self) -> ToolCall:
        return ToolCall(self.id, self.name, self.input if isinstance(self.input, str) else json_text(self.input))


class ThinkingBlock(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ChangedTool(Fields):
    type: str
    name: str = ""
    definition: OfferedTool | None = None


class ToolChangeBlock(Fields):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool

    def apply(self, toolset: Toolset) -> list[str]:
        """Returns a note for the model. Hosted tools, and MCP servers' tools, are never offered to it."""
        if self.tool.type == "tool_reference":
            return [toolset.switch(self.tool.name, is_on=self.type == "tool_addition")]
        definition = self.tool.definition
        if definition is None or self.type == "tool_removal":
            return []
        if isinstance(definition, Other):
            return [str(Unreadable.of(f"a tool of the type {definition.kind}"))]
        return toolset.define([definition.read()])


class CompactionBlock(Fields):
    """Its summary stands for all that came before it. Without one, the compaction failed."""

    type: Literal["compaction"]
    content: str = ""
    tool_changes: Items[ToolChangeBlock] = []


_Block = Shown | ToolResultBlock | ToolUseBlock | ThinkingBlock | ToolChangeBlock | CompactionBlock
Block = Annotated[_Block, Field(discriminator="type"), or_other(_Block)]
