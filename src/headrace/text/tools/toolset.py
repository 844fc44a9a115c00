"""Tracks the available tools in a conversation whose messages add and remove some."""

import json
from collections.abc import Iterable, Mapping

from headrace.text.conversation import Tool, check_template_value


class Toolset:
    """The tools of a conversation, as its changes are applied in order.

    Each change returns a note that tells the model of it. The note goes into the prompt where the change was made, and
    the list at the top stays as it was, so that the prefix cache still hits.
    """

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.listed = list(tools)  # The template writes these at the top of the prompt.
        self._added: dict[str, Tool] = {}
        self._listed_by_name = {tool.name: tool for tool in self.listed}
        self._num_changes = 0  # Changes are numbered from 1, and the latest one that covers a tool decides its state.
        self._cleared_at = 0  # The number of the last `clear`, or 0.
        # For each tool or group that was switched, the number of its last switch and whether that enabled it.
        self._switched: dict[str, tuple[int, bool]] = {}

    @property
    def added(self) -> list[Tool]:
        return list(self._added.values())

    def define(self, tools: list[Tool]) -> list[str]:
        """Adds or redefines these tools, and enables them."""
        if not self.listed:  # Only a list at the top makes a template explain how to call a tool.
            self.listed = tools
            self._listed_by_name = {tool.name: tool for tool in tools}
            for tool in tools:
                self.switch(tool.name, is_on=True)
            return []
        notes = []
        for tool in tools:
            note = self.switch(tool.name, is_on=True)
            if tool != self._added.get(tool.name, self._listed_by_name.get(tool.name)):
                check_template_value(tool.parameters, "tools")
                self._added[tool.name] = tool
                note = f"You can now call this tool: {json.dumps(tool.definition(), ensure_ascii=False)}"
            notes.append(note)
        return notes

    def switch(self, name: str, is_on: bool) -> str:
        """Enables or disables the tool, or the group of tools, with this name."""
        self._num_changes += 1
        self._switched[name] = self._num_changes, is_on
        return f"You can now call {name}." if is_on else f"You can no longer call {name}."

    def clear(self) -> str:
        """Disables all of the tools so far."""
        self._num_changes += 1
        self._cleared_at = self._num_changes
        return "You can no longer call the tools that were offered until now."

    def allowed(self, groups: Mapping[str, str]) -> frozenset[str]:
        """Returns the names of the tools that are now enabled. `groups` gives the group of each tool that has one."""
        was_never_cleared = self._cleared_at == 0
        initial = (self._cleared_at, was_never_cleared)
        names = []
        for name in (*self._listed_by_name, *self._added):
            of_tool = self._switched.get(name, initial)
            of_group = self._switched.get(groups[name], initial) if name in groups else initial
            _, is_on = max(initial, of_tool, of_group)
            if is_on:
                names.append(name)
        return frozenset(names)
