"""The ways that models write a call. Each starts with <tool_call> and ends with </tool_call>."""

from collections.abc import Callable
from dataclasses import dataclass

TOOL_CALL_START, TOOL_CALL_END = "<tool_call>", "</tool_call>"
TOOL_CALL_TAGS = (
    TOOL_CALL_START,
    TOOL_CALL_END,
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
)  # that may be tokens of their own


@dataclass(frozen=True)
class TaggedFormat:
    """Each argument between tags: a string as it is, and anything else as JSON. A reader overlooks the newlines."""

    before_name: str
    after_name: str
    before_key: str
    after_key: str
    after_value: str
    end: str
    between_calls: str = ""


@dataclass(frozen=True)
class JsonFormat:
    """Hermes's format: one object with the `name` and the `arguments`."""

    before_name: str = f'{TOOL_CALL_START}\n{{"name": "'
    after_name: str = '", "arguments": '
    end: str = f"}}\n{TOOL_CALL_END}"
    between_calls: str = "\n"


ToolCallFormat = TaggedFormat | JsonFormat

GLM = TaggedFormat(TOOL_CALL_START, "", "<arg_key>", "</arg_key><arg_value>", "</arg_value>", TOOL_CALL_END)
QWEN = TaggedFormat(
    f"{TOOL_CALL_START}\n<function=",
    ">\n",
    "<parameter=",
    ">\n",
    "\n</parameter>\n",
    f"</function>\n{TOOL_CALL_END}",
    "\n",
)
HERMES = JsonFormat()


def detect_tool_call_format(template: str) -> ToolCallFormat | None:
    if TOOL_CALL_START not in template or "tools" not in template:
        return None
    return GLM if "<arg_key>" in template else QWEN if "<function=" in template else HERMES


def tag_token_ids(token_id: Callable[[str], int | None]) -> dict[str, int]:
    """The markers that a vocabulary has tokens for. A grammar writes these as tokens, and a parser reads only those."""
    return {marker: token for marker in TOOL_CALL_TAGS if (token := token_id(marker)) is not None}
