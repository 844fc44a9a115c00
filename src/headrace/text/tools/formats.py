"""The formats in which models write a tool call. Each starts with <tool_call>, and most end with </tool_call>."""

from collections.abc import Callable
from dataclasses import dataclass, replace

TOOL_CALL_START = "<tool_call>"
TOOL_CALL_END = "</tool_call>"
GRANITE_CALLS_START = "<|tool_call|>"
# A vocabulary may have a token of its own for each of these tags.
TOOL_CALL_TAGS = (
    TOOL_CALL_START,
    TOOL_CALL_END,
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    GRANITE_CALLS_START,
)


@dataclass(frozen=True)
class TaggedFormat:
    """A format with each argument between tags. A string is written without quotes, and any other value as JSON.

    The fields are the fixed text of a call, in order. The parser does not insist on the newlines in them.
    """

    before_name: str
    after_name: str
    before_key: str
    after_key: str
    after_value: str
    end: str
    between_calls: str = ""
    may_omit_start: bool = False  # Whether a call of an offered tool counts without its <tool_call>.


@dataclass(frozen=True)
class JsonFormat:
    """Hermes's format, in which a call is one JSON object with a `name` and `arguments`."""

    before_name: str = f'{TOOL_CALL_START}\n{{"name": "'
    after_name: str = '", "arguments": '
    end: str = f"}}\n{TOOL_CALL_END}"
    between_calls: str = "\n"


@dataclass(frozen=True)
class JsonListFormat(JsonFormat):
    """Granite 3's format, in which one tag is followed by a JSON list of such objects.

    Its templates ask for the tag <|tool_call|>, but Granite 3.1 writes <tool_call>. The parser takes either.
    """

    before_calls: str = f"{TOOL_CALL_START}["
    before_name: str = '{"name": "'
    end: str = "}"
    between_calls: str = ", "
    after_calls: str = "]"


ToolCallFormat = TaggedFormat | JsonFormat

GLM = TaggedFormat(
    before_name=TOOL_CALL_START,
    after_name="",
    before_key="<arg_key>",
    after_key="</arg_key><arg_value>",
    after_value="</arg_value>",
    end=TOOL_CALL_END,
)
QWEN = TaggedFormat(
    before_name=f"{TOOL_CALL_START}\n<function=",
    after_name=">\n",
    before_key="<parameter=",
    after_key=">\n",
    after_value="\n</parameter>\n",
    end=f"</function>\n{TOOL_CALL_END}",
    between_calls="\n",
)
QWEN_CODER = replace(QWEN, may_omit_start=True)  # Qwen3-Coder often leaves that tag out after some text.
HERMES = JsonFormat()
GRANITE = JsonListFormat()


def detect_tool_call_format(template_source: str) -> ToolCallFormat | None:
    """Returns the format that a chat template writes, or None if it does not support tools."""
    if GRANITE_CALLS_START in template_source and "<|start_of_role|>" in template_source:
        return GRANITE
    if TOOL_CALL_START not in template_source or "tools" not in template_source:
        return None
    if "<arg_key>" in template_source:
        return GLM
    if "<function=" in template_source:
        return QWEN if "<think>" in template_source else QWEN_CODER
    return HERMES


def tag_token_ids(token_id: Callable[[str], int | None]) -> dict[str, int]:
    """Returns the token id of each tag that has one in the vocabulary.

    The grammar allows such a tag only as that token, and the parser recognises it only as that token.
    """
    ids = {tag: token_id(tag) for tag in TOOL_CALL_TAGS}
    return {tag: token for tag, token in ids.items() if token is not None}
