"""The streaming tool call parser. Its result does not depend on how the text is cut into pieces."""

import ast
import json
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

import regex

from headrace.text.conversation import TOOL_NAME, Tool
from headrace.text.tokenizer import Tokenizer
from headrace.text.tools.arguments import argument_types, may_be_non_string, parse_arguments, quoted, value_to_json
from headrace.text.tools.formats import (
    GRANITE_CALLS_START,
    TOOL_CALL_END,
    TOOL_CALL_START,
    JsonListFormat,
    TaggedFormat,
    ToolCallFormat,
    tag_token_ids,
)
from headrace.text.tools.reader import END, FIRST_TAG_CODE, IncrementalReader, Match, Parsing

SPACE = r"\s{0,16}"  # It is bounded, so that a long run of white space is not held back and searched again and again.
MAX_UNDECIDED_CHARACTERS = 64  # A value that may still be other than a string at this length is not streamed.
MAX_PYTHON_LITERAL_CHARACTERS = 50_000  # Such a literal is parsed on the engine's thread, so it must be short.

# The start of a call in Hermes's format, up to its arguments.
_JSON_CALL_START = SPACE + SPACE.join(
    [r"\{", '"name"', ":", f'"(?P<name>{TOOL_NAME})"', ",", '"(?:arguments|parameters)"', ":", r"(?=\{)"]
)


class ToolCallListener(Protocol):
    """Receives what a ToolCallParser finds, in order."""

    def on_text(self, text: str) -> None:
        """Receives text that is not part of a call."""

    def on_call_start(self, name: str) -> None:
        """Receives the tool's name when a call begins."""

    def on_arguments(self, text: str) -> None:
        """Receives the next piece of the current call's arguments, as JSON."""

    def on_call_end(self, source: str) -> None:
        """Receives the finished call as the model wrote it, including the white space before it."""


class ToolCallParser:
    """Splits streamed text into plain text and tool calls.

    A <tool_call> tag that no name follows is plain text, and so is a call of a `forbidden` tool. A call of a tool that
    was never offered is still reported, for the client to refuse.
    """

    def __init__(
        self,
        format: ToolCallFormat,
        tokenizer: Tokenizer,
        tools: Sequence[Tool],
        listener: ToolCallListener,
        allow_parallel: bool,
        forbidden: Collection[str] = (),
    ) -> None:
        self._format = format
        self._tools = tools
        self._listener = listener
        self._allow_parallel = allow_parallel
        self._forbidden = forbidden
        # For each tag that has its own token, the caller feeds the character in `tag_characters` in place of its text.
        self.tag_characters: dict[int, str] = {}
        self._tag_texts = {ord(END): ""}  # A table for `str.translate` that turns those characters back into text.
        for code, (tag, token) in enumerate(tag_token_ids(tokenizer.token_id).items(), FIRST_TAG_CODE):
            self.tag_characters[token] = chr(code)
            self._tag_texts[code] = tag
        self.is_done = False  # Set after the first call if parallel calls are not allowed. The output should then stop.
        self._in_call = False
        self._reader = IncrementalReader()
        self._parsing = self._parse()

    @property
    def has_open_tag(self) -> bool:
        """Whether it has read <tool_call>, and not yet the end of the call that this may begin."""
        return self._reader.recorded is not None

    def held_text(self) -> str:
        """Returns the text that has been fed, but reported neither as plain text nor as a finished call."""
        recorded = self._reader.recorded or []
        return self._restore_tags("".join([*recorded, self._reader.text]))

    def feed(self, text: str) -> None:
        self._reader.text += text
        next(self._parsing, None)

    def finish(self, is_complete: bool) -> None:
        """Ends the output. If that was cut short, an open call's JSON stays unfinished, so that no client runs it."""
        if is_complete:
            self.feed(END)
        elif not self._in_call and not self.is_done:
            self._emit_text(self.held_text())

    def _parse(self) -> Parsing[None]:
        reader = self._reader
        is_list = isinstance(self._format, JsonListFormat)
        opening = self._pattern(TOOL_CALL_START)
        if is_list:
            opening = rf"(?:{opening}|{self._pattern(GRANITE_CALLS_START)}){SPACE}\["
        if isinstance(self._format, TaggedFormat) and self._format.may_omit_start:
            opening = f"(?:{opening}|(?P<bare>{self._before_name_pattern(self._format)}))"
        comma: Match | None = None  # In a list of calls, the comma that begins the next one.
        while True:
            match = comma or (yield from reader.read_until(f"{SPACE}{opening}|{END}", self._emit_text))
            comma = None
            if match[0].endswith(END):
                return
            reader.recorded = [match[0]]
            if isinstance(self._format, TaggedFormat):
                yield from self._parse_tagged_call(self._format, is_bare=bool(match.groupdict().get("bare")))
            else:
                yield from self._parse_json_call()
            source = self._restore_tags("".join(reader.recorded))
            reader.recorded = None
            if not self._in_call:  # The tag did not begin a call after all.
                self._listener.on_text(source)
                continue
            self._listener.on_call_end(source)
            if not self._allow_parallel:
                self.is_done = True
                return
            if is_list:
                comma = yield from reader.try_read(f"{SPACE},")
                yield from reader.try_read(rf"{SPACE}\]")
            yield from reader.try_read(f"{SPACE}(?={END})")  # The white space after the last call is dropped.
            self._in_call = False

    def _parse_tagged_call(self, format: TaggedFormat, is_bare: bool) -> Parsing[None]:
        """Parses what follows <tool_call> in GLM's or Qwen's format, and streams the arguments as JSON.

        A bare call lacks that tag, and has been read up to its name.
        """
        reader = self._reader
        emit = self._listener.on_arguments
        before_name = "" if is_bare else self._before_name_pattern(format)
        after_name = self._pattern(format.after_name)
        # A name or a value ends only where the next key or the end of the call follows. So a value can contain a
        # closing tag. In each pattern here, the group `more` matches if an argument comes next.
        key_or_end = f"{SPACE}(?:(?P<more>{self._pattern(format.before_key)})|{self._pattern(format.end)})"
        match = yield from reader.try_read(f"{SPACE}{before_name}(?P<name>{TOOL_NAME}){SPACE}{after_name}{key_or_end}")
        if not match or match["name"] in self._forbidden:
            return
        name = match["name"]
        if is_bare and all(tool.name != name for tool in self._tools):
            return
        self._start_call(name)

        has_newlines = format.after_value.startswith("\n")  # Qwen puts each value on lines of its own.
        key_end = f"(?P<more>{self._pattern(format.after_key)})|(?={END})"
        value_end = f"(?:{self._pattern(format.after_value)}{key_or_end}|{self._unclosed_end_pattern(format)})"
        if has_newlines:
            value_end = r"\n?" + value_end
        has_arguments = False
        while match["more"]:
            key_pieces: list[str] = []
            match = yield from reader.read_until(key_end, key_pieces.append)
            if not match["more"]:
                break
            if has_newlines:
                yield from reader.try_read(r"\n")
            key = self._restore_tags("".join(key_pieces)).strip()
            separator = ", " if has_arguments else "{"
            emit(f"{separator}{quoted(key)}: ")
            has_arguments = True
            schema = next((tool.parameters for tool in reversed(self._tools) if tool.name == name), {})
            value = _ValueWriter(argument_types(schema, key), self._tag_texts, emit)
            match = yield from reader.read_until(value_end, value.add)
            value.end()
        emit("}" if has_arguments else "{}")

    def _before_name_pattern(self, format: TaggedFormat) -> str:
        return self._pattern(format.before_name.removeprefix(TOOL_CALL_START))

    def _unclosed_end_pattern(self, format: TaggedFormat) -> str:
        """Returns a pattern for an output that ends in a value, with any of the call's closing tags left out."""
        closing_tags = _split_tags(format.after_value + format.end)
        optional_tags = "".join(f"(?:{self._pattern(tag)}{SPACE})?" for tag in closing_tags)
        return f"{optional_tags}(?={END})"

    def _parse_json_call(self) -> Parsing[None]:
        """Parses what follows <tool_call> in Hermes's format, or one item of the list in Granite's."""
        reader = self._reader
        emit = self._listener.on_arguments
        match = yield from reader.try_read(_JSON_CALL_START)
        if match:
            if match["name"] in self._forbidden:
                return
            self._start_call(match["name"])
            yield from self._read_json_object(lambda text: emit(self._restore_tags(text)))
            if isinstance(self._format, JsonListFormat):
                yield from self._read_json_object(lambda text: None, depth=1)
        else:
            # An object with its fields in another order cannot be streamed, so it is read whole.
            is_object = yield from reader.try_read(rf"{SPACE}(?=\{{)")
            if not is_object:
                return
            pieces: list[str] = []
            yield from self._read_json_object(pieces.append)
            fields = parse_arguments(self._restore_tags("".join(pieces)))
            name = fields.get("name")
            if not isinstance(name, str) or not regex.fullmatch(TOOL_NAME, name) or name in self._forbidden:
                return
            self._start_call(name)
            arguments = fields.get("arguments") or fields.get("parameters") or {}
            emit(arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
        if isinstance(self._format, JsonListFormat):
            return
        # Without its closing tag, a call ends where the next one opens.
        call_end = f"{self._pattern(TOOL_CALL_END)}|(?={self._pattern(TOOL_CALL_START)}|{END})"
        yield from reader.read_until(call_end, lambda text: None)

    def _read_json_object(self, on_text: Callable[[str], object], depth: int = 0) -> Parsing[None]:
        """Reads up to the end of an object, of which `depth` opening braces have been read.

        Outside a string, </tool_call> also ends the object.
        """
        outside_string = rf'[{{}}"]|(?={self._pattern(TOOL_CALL_END)}|{END})'
        inside_string = rf'\\[^{END}]|"|(?={END})'
        in_string = False
        while True:
            match = yield from self._reader.read_until(inside_string if in_string else outside_string, on_text)
            symbol = match[0]
            if not symbol:  # The lookahead matched, so the call or the output has ended.
                return
            on_text(symbol)
            if symbol == '"':
                in_string = not in_string
            elif symbol == "{":
                depth += 1
            elif symbol == "}":
                depth -= 1
            if depth == 0:
                return

    def _start_call(self, name: str) -> None:
        self._in_call = True
        self._listener.on_call_start(name)

    def _emit_text(self, text: str) -> None:
        self._listener.on_text(self._restore_tags(text))

    def _restore_tags(self, text: str) -> str:
        return text.translate(self._tag_texts)

    def _pattern(self, fixed_text: str) -> str:
        """Returns a regex for a format's fixed text, which allows white space between its tags."""
        for code, tag in self._tag_texts.items():
            if tag:
                fixed_text = fixed_text.replace(tag, f" {chr(code)} ")
        return SPACE.join(map(regex.escape, _split_tags(fixed_text)))


class _ValueWriter:
    """Converts one argument's value from a tagged format to JSON.

    A string is streamed as it arrives. Any other value is buffered until its end, so that it is sure to be valid JSON.
    """

    def __init__(self, types: frozenset[str], tag_texts: dict[int, str], emit: Callable[[str], None]) -> None:
        self._types = types
        self._tag_texts = tag_texts
        self._emit = emit
        self._buffer: list[str] | None = []  # None once the value is known to be a string.
        self._length = 0

    def add(self, text: str) -> None:
        text = text.translate(self._tag_texts)
        if self._buffer is None:
            self._emit(quoted(text)[1:-1])
            return
        self._buffer.append(text)
        was_short = self._length <= MAX_UNDECIDED_CHARACTERS
        self._length += len(text)
        if was_short:
            prefix = "".join(self._buffer)
            if not may_be_non_string(prefix, self._types):
                self._buffer = None
                self._emit(quoted(prefix)[:-1])  # The closing quote follows in `end`.

    def end(self) -> None:
        if self._buffer is None:
            self._emit('"')
            return
        written = "".join(self._buffer)
        value = value_to_json(written, self._types)
        if value.startswith('"') and "string" not in self._types:
            value = _python_literal_to_json(written.strip()) or value
        self._emit(value)


def _split_tags(text: str) -> list[str]:
    """Splits text at white space, and between adjacent tags."""
    return text.replace("><", "> <").split()


def _python_literal_to_json(text: str) -> str | None:
    """Converts a list or dict in Python's syntax, which is how one of Qwen3-Coder's templates writes lists."""
    if not text.startswith(("[", "{")) or len(text) > MAX_PYTHON_LITERAL_CHARACTERS:
        return None
    try:
        return json.dumps(ast.literal_eval(text), allow_nan=False)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError, OverflowError):
        return None
