"""Goes through the input of a Responses request, for its messages and for the settings in force at its end."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from headrace.api.responses.items import ConfigurationItem, InputItem, TextFormat, ToolsItem
from headrace.api.responses.tools import AnyTool, OfferedFunction, group_name, offered_functions
from headrace.text.conversation import Effort, Message
from headrace.text.tools.toolset import Toolset


class History:
    def __init__(self, items: list[InputItem], tools: list[AnyTool]) -> None:
        self.offered: dict[str, OfferedFunction] = {}  # By the name that the model knows.
        self.effort: Effort | None = None
        self.format: TextFormat | None = None
        self.toolset = Toolset(offer.tool for offer in self._offer(tools))
        self.messages = list(_in_turns([message for item in items for message in self._read(item)]))

    @property
    def groups(self) -> dict[str, str]:
        return {name: group_name(offer.namespace) for name, offer in self.offered.items() if offer.namespace}

    def _read(self, item: InputItem) -> list[Message]:
        if isinstance(item, ConfigurationItem):
            notes = self._configure(item)
        elif isinstance(item, ToolsItem):
            offers = self._offer(item.tools)
            notes = self.toolset.define([offer.tool for offer in offers])
            if item.type == "tool_search_output":
                found = ", ".join(offer.tool.name for offer in offers) or "nothing"
                return [Message("tool", notes or [f"Found: {found}"], tool_call_id=item.call_id)]
        else:
            return item.read()
        return [Message("system", notes)] if notes else []

    def _configure(self, item: ConfigurationItem) -> list[str]:
        self.effort = item.reasoning.effort or self.effort
        self.format = item.text.format or self.format
        update = item.tools
        notes = [] if update.replace is None else [self.toolset.clear()]
        notes += (self.toolset.switch(reference.key, is_on=False) for reference in update.remove)
        entries = [*(update.replace or ()), *update.add]
        notes += (self.toolset.switch(entry.reference.key, is_on=True) for entry in entries if entry.reference)
        offers = self._offer([entry.definition for entry in entries if entry.definition])
        return notes + self.toolset.define([offer.tool for offer in offers])

    def _offer(self, tools: list[AnyTool]) -> list[OfferedFunction]:
        offers = {offer.tool.name: offer for offer in offered_functions(tools)}
        self.offered |= offers
        return list(offers.values())


def _in_turns(messages: list[Message]) -> Iterator[Message]:
    """One turn of the assistant's is several items: its thoughts, and then text and calls."""
    for role, group in groupby(messages, lambda message: message.role):
        if role != "assistant":
            yield from group
            continue
        turn: list[Message] = []
        for message in group:
            if message.reasoning and turn and not turn[-1].reasoning:
                yield _joined(turn)
                turn = []
            turn.append(message)
        yield _joined(turn)


def _joined(turn: list[Message]) -> Message:
    return replace(
        turn[0],
        reasoning="\n".join(message.reasoning for message in turn if message.reasoning),
        content=[part for message in turn for part in message.content],
        tool_calls=[call for message in turn for call in message.tool_calls],
    )
