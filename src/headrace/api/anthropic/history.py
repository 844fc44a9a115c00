"""Converts the `messages` of a Messages request, here called turns, to internal messages."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Literal

from headrace.api.anthropic.blocks import (
    Block,
    CompactionBlock,
    ThinkingBlock,
    ToolChangeBlock,
    ToolResultBlock,
    ToolUseBlock,
    UnknownBlock,
)
from headrace.core.fields import FailFastList, RequestModel, string_as_list
from headrace.text.conversation import Effort, Media, Message, ToolCall, UnsupportedContent
from headrace.text.tools.toolset import Toolset

REMINDER_TAG = "<system-reminder>"  # Claude Code sends its own notes as the user's text, in these tags.

Role = Literal["user", "assistant", "system"]


class MessageOutputConfig(RequestModel):
    effort: Effort | None = None


class MessageParam(RequestModel):
    role: Role
    content: Annotated[FailFastList[Block], string_as_list(Block, "text", type="text")] = []
    # Only a system message has these two fields.
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: MessageOutputConfig | None = None


def read_turns(turns: list[MessageParam], toolset: Toolset) -> list[Message]:
    """Converts turns, and merges consecutive ones of the same role. Tool changes in them are applied to `toolset`."""
    last_user_index = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    messages: list[Message] = []
    for role, group in groupby(enumerate(turns), lambda numbered: numbered[1].role):
        builder = _MessageBuilder(role)
        for index, turn in group:
            is_cleared = turn.clear_at == "next_user_message" and index < last_user_index
            for block in turn.content:
                if isinstance(block, ToolChangeBlock):
                    builder.content += block.apply(toolset)
                elif isinstance(block, CompactionBlock):
                    if block.content:
                        notes = [note for change in block.tool_changes for note in change.apply(toolset)]
                        messages = [Message("user", [block.content, *notes])]
                        builder = _MessageBuilder(role, may_be_empty=False)
                elif not is_cleared:
                    messages += builder.add(block, is_new=index >= last_user_index)
        messages += builder.finish()
    return messages


class _MessageBuilder:
    """Collects a turn's blocks into a message. Each tool result among them becomes a message of its own."""

    def __init__(self, role: Role, may_be_empty: bool = True) -> None:
        self._role = role
        self._may_be_empty = may_be_empty and role != "system"
        self.content: list[str | Media] = []
        self._reasoning: list[str] = []
        self._calls: list[ToolCall] = []

    def add(self, block: Block, is_new: bool) -> Iterator[Message]:
        """Yields the messages that this block completes. `is_new` is True from the last user turn on."""
        assert not isinstance(block, ToolChangeBlock | CompactionBlock)
        if isinstance(block, ThinkingBlock):
            self._reasoning.append(block.thinking)
        elif isinstance(block, ToolUseBlock):
            self._calls.append(block.read())
        elif isinstance(block, ToolResultBlock):
            yield from self._add_result(block.read())
        elif isinstance(block, UnknownBlock) and (result := block.as_result()):
            yield from self._add_result(result)
        else:
            for part in block.read():
                if isinstance(part, UnsupportedContent) and not is_new:
                    part = str(part)  # As a plain string, the note no longer causes the request to be refused.
                self.content.append(part)

    def _add_result(self, result: Message) -> Iterator[Message]:
        """Yields a tool result.

        A hosted tool's result is inside an assistant turn, and splits that into two messages. In a user turn, the text
        is held back so that it follows all of the results.
        """
        self._may_be_empty = False
        if self._role == "assistant":
            yield from self.finish()
        yield result

    def finish(self) -> Iterator[Message]:
        if self.content or self._reasoning or self._calls or self._may_be_empty:
            is_injected = self._role == "user" and bool(self.content) and all(map(_is_reminder, self.content))
            yield Message(self._role, self.content, "".join(self._reasoning), self._calls, is_injected=is_injected)
        self.content = []
        self._reasoning = []
        self._calls = []


def _is_reminder(part: str | Media) -> bool:
    return isinstance(part, str) and part.lstrip().startswith(REMINDER_TAG)
