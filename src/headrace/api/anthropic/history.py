"""The turns of a Messages request, read into messages."""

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

REMINDER = "<system-reminder>"  # Claude Code sends its own notes as the user's text, in these tags.

Role = Literal["user", "assistant", "system"]


class MessageOutputConfig(RequestModel):
    effort: Effort | None = None


class MessageParam(RequestModel):
    role: Role
    content: Annotated[FailFastList[Block], string_as_list(Block, "text", type="text")] = []
    clear_at: Literal["next_user_message", "never"] = "never"  # This and the next are for a system message.
    output_config: MessageOutputConfig | None = None


def read_turns(turns: list[MessageParam], toolset: Toolset) -> list[Message]:
    """Consecutive turns of one role are one. Changes to the tools are made in `toolset`."""
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    messages: list[Message] = []
    for role, group in groupby(enumerate(turns), lambda numbered: numbered[1].role):
        draft = _MessageBuilder(role)
        for index, turn in group:
            is_cleared = turn.clear_at == "next_user_message" and index < last_user
            for block in turn.content:
                if isinstance(block, ToolChangeBlock):
                    draft.content += block.apply(toolset)
                elif isinstance(block, CompactionBlock):
                    if block.content:
                        notes = [note for change in block.tool_changes for note in change.apply(toolset)]
                        messages = [Message("user", [block.content, *notes])]
                        draft = _MessageBuilder(role, may_be_empty=False)
                elif not is_cleared:
                    messages += draft.add(block, is_new=index >= last_user)
        messages += draft.finish()
    return messages


class _MessageBuilder:
    """The message that is being put together from a turn's blocks."""

    def __init__(self, role: Role, may_be_empty: bool = True) -> None:
        self._role = role
        self._may_be_empty = may_be_empty and role != "system"
        self.content: list[str | Media] = []
        self._thoughts: list[str] = []
        self._calls: list[ToolCall] = []

    def add(self, block: Block, is_new: bool) -> Iterator[Message]:
        """Yields the messages that this block completes."""
        assert not isinstance(block, ToolChangeBlock | CompactionBlock)
        if isinstance(block, ThinkingBlock):
            self._thoughts.append(block.thinking)
        elif isinstance(block, ToolUseBlock):
            self._calls.append(block.read())
        elif isinstance(block, ToolResultBlock):
            yield from self._add_result(block.read())
        elif isinstance(block, UnknownBlock) and (result := block.as_result()):
            yield from self._add_result(result)
        else:
            # As a plain string, the note about an earlier attachment is no longer a reason to refuse the request.
            self.content += (str(p) if isinstance(p, UnsupportedContent) and not is_new else p for p in block.read())

    def _add_result(self, result: Message) -> Iterator[Message]:
        """A hosted tool's result is in the assistant's own turn, and divides it. A user's text follows all results."""
        self._may_be_empty = False
        if self._role == "assistant":
            yield from self.finish()
        yield result

    def finish(self) -> Iterator[Message]:
        if self.content or self._thoughts or self._calls or self._may_be_empty:
            is_injected = self._role == "user" and bool(self.content) and all(map(_is_reminder, self.content))
            yield Message(self._role, self.content, "".join(self._thoughts), self._calls, is_injected=is_injected)
        self.content = []
        self._thoughts = []
        self._calls = []


def _is_reminder(part: str | Media) -> bool:
    return isinstance(part, str) and part.lstrip().startswith(REMINDER)
