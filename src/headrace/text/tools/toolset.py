"""The tools of a conversation whose history adds and removes some."""

import json
from collections.abc import Iterable, Mapping

from headrace.text.conversation import Tool, check_template_value


class Toolset:
    """Each change returns a note for the model. It goes where the change was made, so that the cache still hits."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.listed = list(tools)  # The template writes these at the top of the prompt.
        self._added: dict[str, Tool] = {}
        self._listed_by_name = {tool.name: tool for tool in self.listed}
        self._changes = 0
        self._cleared_at = 0
        self._switched: dict[str, tuple[int, bool]] = {}  # For a tool or a group: its last change, and if it is on.

    @property
    def added(self) -> list[Tool]:
        return list(self._added.values())

    def define(self, tools: list[Tool]) -> list[str]:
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
        """`name` is a tool's or a group's."""
        self._changes += 1
        self._switched[name] = self._changes, is_on
        return f"You can now call {name}." if is_on else f"You can no longer call {name}."

    def clear(self) -> str:
        self._changes += 1
        self._cleared_at = self._changes
        return "You can no longer call the tools that were offered until now."

    def allowed(self, groups: Mapping[str, str]) -> frozenset[str]:
        """The tools that are on after all changes. `groups` gives the group of each tool that has one."""
        initial = self._cleared_at, self._cleared_at == 0
        names = []
        for name in (*self._listed_by_name, *self._added):
            own = self._switched.get(name, initial)
            of_group = self._switched.get(groups[name], initial) if name in groups else initial
            _, is_on = max(initial, own, of_group)
            if is_on:
                names.append(name)
        return frozenset(names)
