"""The content blocks of a Messages request. Each block's `read` converts it to its internal form."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from headrace.api.anthropic.tools import OfferedTool
from headrace.core.fields import FailFastList, RequestModel, string_as_list
from headrace.text.conversation import Content, Media, Message, ToolCall, UnsupportedContent
from headrace.text.messages import CALL_FAILED
from headrace.text.other_types import UnknownItem, arguments_text, wrap_unknown_types
from headrace.text.tools.toolset import Toolset


class TextBlock(RequestModel):
    type: Literal["text"] = "text"
    text: str

    def read(self) -> Content:
        return [self.text]


class InlineSource(RequestModel):
    type: Literal["base64"]
    data: str


class UrlSource(RequestModel):
    type: Literal["url"]
    url: str


_ImageSource = InlineSource | UrlSource | UnknownItem


class ImageBlock(RequestModel):
    type: Literal["image"]
    source: Annotated[_ImageSource, Field(discriminator="type"), wrap_unknown_types(_ImageSource)]

    def read(self) -> Content:
        if isinstance(self.source, UnknownItem):
            return [UnsupportedContent.of(f"an image whose source has the type {self.source.kind}")]
        if isinstance(self.source, UrlSource):
            return [Media("image", self.source.url)]
        return [Media("image", f"data:;base64,{self.source.data}")]


class TextSource(RequestModel):
    type: Literal["text"]
    data: str


_DocumentPart = Annotated[TextBlock | ImageBlock, Field(discriminator="type")]


class ContentSource(RequestModel):
    type: Literal["content"]
    content: Annotated[FailFastList[_DocumentPart], string_as_list(_DocumentPart, "text", type="text")]


_DocumentSource = TextSource | ContentSource | UnknownItem


class DocumentBlock(RequestModel):
    type: Literal["document"]
    source: Annotated[_DocumentSource, Field(discriminator="type"), wrap_unknown_types(_DocumentSource)]
    title: str = ""
    context: str = ""

    def read(self) -> Content:
        heading = [text for text in (self.title, self.context) if text]
        if isinstance(self.source, TextSource):
            return [*heading, self.source.data]
        if isinstance(self.source, ContentSource):
            return [*heading, *(part for block in self.source.content for part in block.read())]
        return [
            *heading,
            UnsupportedContent.of(f"a PDF or other document whose source has the type {self.source.kind}"),
        ]


class SearchResultBlock(RequestModel):
    type: Literal["search_result"]
    title: str = ""
    source: str = ""
    content: FailFastList[TextBlock] = []

    def read(self) -> Content:
        return [text for text in (self.title, self.source, *(block.text for block in self.content)) if text]


class ToolReferenceBlock(RequestModel):
    type: Literal["tool_reference"]
    tool_name: str

    def read(self) -> Content:
        return [self.tool_name]


class UnknownBlock(UnknownItem):
    """A block of an unknown type, which goes into the prompt as JSON."""

    def read(self) -> Content:
        if self.kind == "container_upload":
            return [UnsupportedContent.of("a block of the type container_upload")]
        if self.kind == "fallback":  # It only records that one of Anthropic's models took over from another.
            return []
        return [self.text()]

    def as_result(self) -> Message | None:
        """Returns a tool message if this is a hosted tool's result. Each hosted tool has its own block type."""
        if not self.kind.endswith("_tool_result"):
            return None
        return Message(
            "tool", [self.text(("type", "tool_use_id"))], tool_call_id=str(self.fields.get("tool_use_id", ""))
        )


_ContentBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock | UnknownBlock
ContentBlock = Annotated[_ContentBlock, Field(discriminator="type"), wrap_unknown_types(_ContentBlock)]


class ToolResultBlock(RequestModel):
    type: Literal["tool_result", "mcp_tool_result"]
    tool_use_id: str = ""
    content: Annotated[FailFastList[ContentBlock], string_as_list(ContentBlock, "text", type="text")] = []
    is_error: bool = False
    status: str = "completed"

    def read(self) -> Message:
        content = [part for block in self.content for part in block.read()]
        if self.is_error or self.status == "failed":
            content.insert(0, CALL_FAILED)
        elif self.status == "running":
            content.insert(0, "The tool call is still running.")
        return Message("tool", content, tool_call_id=self.tool_use_id)


class ToolUseBlock(RequestModel):
    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str = ""
    name: str
    # Only the text is kept, so that a large input is not held twice.
    input: Annotated[Any, AfterValidator(arguments_text)] = "{}"

    def read(self) -> ToolCall:
        return ToolCall(self.id, self.name, self.input)


class ThinkingBlock(RequestModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ChangedTool(RequestModel):
    type: str
    name: str = ""
    definition: OfferedTool | None = None


class ToolChangeBlock(RequestModel):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool

    def apply(self, toolset: Toolset) -> list[str]:
        """Applies the change, and returns notes for the model. Hosted and MCP tools are never offered to it."""
        if self.tool.type == "tool_reference":
            return [toolset.switch(self.tool.name, is_on=self.type == "tool_addition")]
        definition = self.tool.definition
        if definition is None or self.type == "tool_removal":
            return []
        if isinstance(definition, UnknownItem):
            return [str(UnsupportedContent.of(f"a tool of the type {definition.kind}"))]
        return toolset.define([definition.read()])


class CompactionBlock(RequestModel):
    """A summary that replaces all of the conversation before it. If it is empty, the compaction failed."""

    type: Literal["compaction"]
    content: str = ""
    tool_changes: FailFastList[ToolChangeBlock] = []


_Block = _ContentBlock | ToolResultBlock | ToolUseBlock | ThinkingBlock | ToolChangeBlock | CompactionBlock
Block = Annotated[_Block, Field(discriminator="type"), wrap_unknown_types(_Block)]
