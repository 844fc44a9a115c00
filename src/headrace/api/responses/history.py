"""Converts the `input` items of a Responses request to internal messages."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from headrace.api.responses.items import ConfigurationItem, InputItem, TextFormat, ToolsItem
from headrace.api.responses.tools import AnyTool, OfferedFunction, group_name, offered_functions
from headrace.text.conversation import Effort, Message
from headrace.text.tools.toolset import Toolset


class History:
    """The messages of a request's `input`, with the tools, effort and format that are in force at its end."""

    def __init__(self, items: list[InputItem], tools: list[AnyTool]) -> None:
        self.offered: dict[str, OfferedFunction] = {}  # The key is the tool's name in the prompt.
        self.effort: Effort | None = None
        self.format: TextFormat | None = None
        self.toolset = Toolset(offer.tool for offer in self._register_tools(tools))
        messages = [message for item in items for message in self._read(item)]
        self.messages = list(_merge_assistant_turns(messages))

    @property
    def groups(self) -> dict[str, str]:
        """Maps each tool in a namespace to the name of that namespace's group in the Toolset."""
        return {name: group_name(offer.namespace) for name, offer in self.offered.items() if offer.namespace}

    def _read(self, item: InputItem) -> list[Message]:
        if isinstance(item, ConfigurationItem):
            notes = self._configure(item)
        elif isinstance(item, ToolsItem):
            offers = self._register_tools(item.tools)
            notes = self.toolset.define([offer.tool for offer in offers])
            if item.type == "tool_search_output":
                found = ", ".join(offer.tool.name for offer in offers) or "nothing"
                return [Message("tool", notes or [f"Found: {found}"], tool_call_id=item.call_id)]
        else:
            return item.read()
        return [Message("system", notes)] if notes else []

    def _configure(self, item: ConfigurationItem) -> list[str]:
        """Applies a `configuration_update`, and returns the notes that tell the model which tools have changed."""
        self.effort = item.reasoning.effort or self.effort
        self.format = item.text.format or self.format
        update = item.tools
        notes = [] if update.replace is None else [self.toolset.clear()]
        for reference in update.remove:
            notes.append(self.toolset.switch(reference.key, is_on=False))
        entries = [*(update.replace or ()), *update.add]
        for entry in entries:
            if entry.reference:
                notes.append(self.toolset.switch(entry.reference.key, is_on=True))
        offers = self._register_tools([entry.definition for entry in entries if entry.definition])
        return notes + self.toolset.define([offer.tool for offer in offers])

    def _register_tools(self, tools: list[AnyTool]) -> list[OfferedFunction]:
        offers = {offer.tool.name: offer for offer in offered_functions(tools)}
        self.offered |= offers
        return list(offers.values())


def _merge_assistant_turns(messages: list[Message]) -> Iterator[Message]:
    """Merges the items of each assistant turn, which are its reasoning and then its text and calls, into one."""
    for role, group in groupby(messages, lambda message: message.role):
        if role != "assistant":
            yield from group
            continue
        turn: list[Message] = []
        for message in group:
            if message.reasoning and turn and not turn[-1].reasoning:
                yield _merge_messages(turn)
                turn = []
            turn.append(message)
        yield _merge_messages(turn)


def _merge_messages(turn: list[Message]) -> Message:
    return replace(
        turn[0],
        reasoning="\n".join(message.reasoning for message in turn if message.reasoning),
        content=[part for message in turn for part in message.content],
        tool_calls=[call for message in turn for call in message.tool_calls],
    )
