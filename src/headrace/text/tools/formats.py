"""The ways that models write a call. Each starts with <tool_call> and ends with </tool_call>."""

from collections.abc import Callable
from dataclasses import dataclass

OPEN, CLOSE = "<tool_call>", "</tool_call>"
MARKERS = (OPEN, CLOSE, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")  # that may be tokens of their own


@dataclass(frozen=True)
class Tagged:
    """Each argument between tags: a string as it is, and anything else as JSON. A reader overlooks the newlines."""

    before_name: str
    after_name: str
    before_key: str
    after_key: str
    after_value: str
    end: str
    between_calls: str = ""


@dataclass(frozen=True)
class InJson:
    """Hermes's format: one object with the `name` and the `arguments`."""

    before_name: str = f'{OPEN}\n{{"name": "'
    after_name: str = '", "arguments": '
    end: str = f"}}\n{CLOSE}"
    between_calls: str = "\n"


CallFormat = Tagged | InJson

GLM = Tagged(OPEN, "", "<arg_key>", "</arg_key><arg_value>", "</arg_value>", CLOSE)
QWEN = Tagged(f"{OPEN}\n<function=", ">\n", "<parameter=", ">\n", "\n</parameter>\n", f"</function>\n{CLOSE}", "\n")
HERMES = InJson()


def call_format_of(template: str) -> CallFormat | None:
    if OPEN not in template or "tools" not in template:
        return None
    return GLM if "<arg_key>" in template else QWEN if "<function=" in template else HERMES


def marker_tokens(token_id: Callable[[str], int | None]) -> dict[str, int]:
    """The markers that a vocabulary has tokens for. A grammar writes these as tokens, and a parser reads only those."""
    return {marker: token for marker in MARKERS if (token := token_id(marker)) is not None}
