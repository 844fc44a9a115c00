"""The tools of a Messages request.

A request names a built-in tool such as `bash` only by its type, because Anthropic's models are trained on its schema.
Other models are not, so the schemas of the built-in tools that the client runs are written out here.
"""

from typing import Annotated, Any, Literal

from pydantic import Field

from headrace.core.fields import FailFastList, Json, RequestModel
from headrace.text.conversation import Tool
from headrace.text.messages import ToolName, unsupported_tool
from headrace.text.other_types import UnknownItem, json_text, wrap_unknown_types

# The types of the tools that run on Anthropic's servers begin with these. The model is not told of them.
HOSTED_TOOL_PREFIXES = ("web_search_", "web_fetch_", "code_execution_", "tool_search_tool_", "advisor_", "mcp_toolset")


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


def _integer(description: str) -> Json:
    return {"type": "integer", "description": description}


def _integers(description: str) -> Json:
    return {"type": "array", "items": {"type": "integer"}, "description": description}


def _one_of(values: list[str]) -> Json:
    return {"type": "string", "enum": values}


def _schema(properties: Json, required: list[str]) -> Json:
    return {"type": "object", "properties": properties, "required": required}


_FILE_COMMANDS = ["view", "create", "str_replace", "insert"]
_FILE_ARGUMENTS = {
    "path": _text("The file, or for view also a directory."),
    "view_range": _integers("For view: the first and last line, counted from 1. A last line of -1 is the end."),
    "file_text": _text("For create: the whole content of the file."),
    "old_str": _text("For str_replace: the exact text to replace, which must occur only once."),
    "new_str": _text("For str_replace: the new text."),
    "insert_line": _integer("For insert: the line to insert after. 0 is the start of the file."),
    "insert_text": _text("For insert: the new text."),
}


class CustomTool(RequestModel):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: Json = {}
    input_examples: FailFastList[Any] = []

    def read(self) -> Tool:
        description = self.description
        if self.input_examples:
            description += f"\nExamples of its arguments: {json_text(self.input_examples)}"
        return Tool(self.name, description, self.input_schema)


class BashTool(RequestModel):
    type: Literal["bash_20241022", "bash_20250124"]
    name: ToolName

    def read(self) -> Tool:
        properties = {
            "command": _text("The command to run. Give it unless you restart the shell."),
            "restart": {"type": "boolean", "description": "True starts a new shell."},
        }
        description = "Runs a command in a bash shell, which keeps its state from one call to the next."
        return Tool(self.name, description, _schema(properties, []))


class TextEditorTool(RequestModel):
    type: Literal["text_editor_20241022", "text_editor_20250124", "text_editor_20250429", "text_editor_20250728"]
    name: ToolName
    max_characters: int | None = None

    def read(self) -> Tool:
        # A type ends in the date of its version, so comparing the strings compares the versions.
        can_undo = self.type < "text_editor_20250429"
        commands = [*_FILE_COMMANDS, "undo_edit"] if can_undo else _FILE_COMMANDS
        properties = {"command": _one_of(commands)} | _FILE_ARGUMENTS
        if self.type < "text_editor_20250728":
            del properties["insert_text"]
            properties["new_str"] = _text("For str_replace and insert: the new text.")
        description = "Views, creates and edits text files."
        if self.max_characters:
            description += f" A view shows at most {self.max_characters} characters."
        return Tool(self.name, description, _schema(properties, ["command", "path"]))


class MemoryTool(RequestModel):
    type: Literal["memory_20250818"]
    name: ToolName

    def read(self) -> Tool:
        properties = {"command": _one_of([*_FILE_COMMANDS, "delete", "rename"])} | _FILE_ARGUMENTS
        properties["old_path"] = _text("For rename, in place of path: the present path.")
        properties["new_path"] = _text("For rename: the new path.")
        description = (
            "Reads and writes your notes under /memories, which outlast this conversation. "
            "View that directory before you begin a task, and record your progress there."
        )
        return Tool(self.name, description, _schema(properties, ["command"]))


class ComputerTool(RequestModel):
    type: Literal["computer_20241022", "computer_20250124", "computer_20251124"]
    name: ToolName
    display_width_px: int
    display_height_px: int
    enable_zoom: bool = False

    def read(self) -> Tool:
        actions = ["screenshot", "cursor_position", "mouse_move", "key", "type"]
        actions += ["left_click", "right_click", "middle_click", "double_click", "left_click_drag"]
        properties = {
            "coordinate": _integers("The x and y to move or drag the mouse to, in pixels from the top left."),
            "text": _text("For type: the text. For key: a key or a combination in xdotool's syntax, such as ctrl+s."),
        }
        if self.type != "computer_20241022":
            actions += ["triple_click", "left_mouse_down", "left_mouse_up", "scroll", "hold_key", "wait"]
            properties["coordinate"] = _integers("The x and y of a mouse action, in pixels from the top left.")
            properties["start_coordinate"] = _integers("For left_click_drag: the x and y where the drag begins.")
            properties["scroll_direction"] = _one_of(["up", "down", "left", "right"])
            properties["scroll_amount"] = _integer("For scroll: the number of clicks of the wheel.")
            properties["duration"] = _integer("For wait, and for hold_key with the key in text: seconds.")
        if self.enable_zoom:
            actions.append("zoom")
            properties["region"] = _integers("For zoom: the left, top, right and bottom of the area to enlarge.")
        size = f"{self.display_width_px}x{self.display_height_px}"
        description = f"Uses the mouse and keyboard of a computer whose screen has {size} pixels, or takes screenshots."
        return Tool(self.name, description, _schema({"action": _one_of(actions)} | properties, ["action"]))


class WaitTool(RequestModel):
    type: Literal["wait_20261101"]
    name: ToolName
    max_wait_seconds: int | None = None

    def read(self) -> Tool:
        description = "Waits until a tool call that is still running has a result."
        if self.max_wait_seconds:
            description += f" One wait lasts at most {self.max_wait_seconds} seconds."
        return Tool(self.name, description, _schema({"timeout_seconds": _integer("The longest time to wait.")}, []))


_Tool = CustomTool | BashTool | TextEditorTool | MemoryTool | ComputerTool | WaitTool | UnknownItem
OfferedTool = Annotated[_Tool, Field(discriminator="type"), wrap_unknown_types(_Tool, default="custom")]


def read_tools(offered: list[OfferedTool]) -> list[Tool]:
    """Returns the tools for the prompt. A hosted tool is skipped, and one of any other unknown type is refused."""
    tools = []
    for tool in offered:
        if not isinstance(tool, UnknownItem):
            tools.append(tool.read())
        elif not tool.kind.startswith(HOSTED_TOOL_PREFIXES):
            raise unsupported_tool(tool.kind)
    return tools
