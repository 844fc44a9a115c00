"""Finds the calls in an answer as it is written. The result does not depend on how the text is cut into pieces."""

import ast
import json
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

import regex

from headrace.core.fields import Json
from headrace.text.conversation import TOOL_NAME, Tool
from headrace.text.tokenizer import Tokenizer
from headrace.text.tools.arguments import argument_types, as_json, may_be_other_than_text, parse_arguments, quoted
from headrace.text.tools.formats import TOOL_CALL_END, TOOL_CALL_START, TaggedFormat, ToolCallFormat, tag_token_ids
from headrace.text.tools.reader import END, FIRST_TAG_CODE, IncrementalReader, Reading

SPACE = r"\s{0,16}"  # bounded, so that a long run of it is not held back and searched again and again
MAX_UNDECIDED = 64  # A value that may still be other than a string after this many characters waits for its end.
MAX_PYTHON_LITERAL = 50_000  # Characters. It is parsed on the engine's thread.


class ToolCallListener(Protocol):
    def text(self, text: str) -> None: ...

    def call(self, name: str) -> None: ...

    def arguments(self, text: str) -> None:
        """More of the last call's, as JSON."""

    def call_ended(self, source: str) -> None:
        """`source` is the call as the model wrote it, with the space before it."""


class ToolCallParser:
    """A tag that no call's name follows is only text, and so is a call of a forbidden tool.

    A tool that was never offered is the client's to refuse.
    """

    def __init__(
        self,
        format: ToolCallFormat,
        tokenizer: Tokenizer,
        tools: Sequence[Tool],
        several: bool,
        listener: ToolCallListener,
        forbidden: Collection[str] = (),
    ) -> None:
        self._forbidden = forbidden
        self._format, self._several, self._listener = format, several, listener
        self._schemas = {tool.name: tool.parameters for tool in tools}
        known = tag_token_ids(tokenizer.token_id).items()
        self.markers = {
            token: chr(FIRST_TAG_CODE + index) for index, (_, token) in enumerate(known)
        }  # to feed for each
        self._spellings = {ord(END): ""} | {ord(self.markers[token]): marker for marker, token in known}
        self._reader = IncrementalReader()
        self._in_call = self.is_done = False
        self._reading = self._read()

    @property
    def has_open_tag(self) -> bool:
        """Whether it has read an opening tag, and not yet the end of what that opens."""
        return self._reader.recorded is not None

    def held_text(self) -> str:
        """All that it was fed and has reported neither as text nor as a call that has ended."""
        return "".join([*(self._reader.recorded or ()), self._reader.text]).translate(self._spellings)

    def feed(self, text: str) -> None:
        self._reader.text += text
        next(self._reading, None)

    def finish(self, is_whole: bool) -> None:
        """A call in a reply that was cut short stays unfinished, so that nobody runs it."""
        if is_whole:
            self.feed(END)
        elif not self._in_call and not self.is_done:
            self._text(self.held_text())

    def _read(self) -> Reading[None]:
        reader, opening = self._reader, self._pattern(TOOL_CALL_START)
        while not (tag := (yield from reader.until(f"{SPACE}{opening}|{END}", self._text)))[0].endswith(END):
            reader.recorded = [tag[0]]
            yield from self._tagged(self._format) if isinstance(self._format, TaggedFormat) else self._in_json()
            source = "".join(reader.recorded).translate(self._spellings)
            reader.recorded = None
            if not self._in_call:
                self._listener.text(source)
                continue
            self._listener.call_ended(source)
            if not self._several:
                self.is_done = True
                return
            yield from reader.expect(f"{SPACE}(?={END})")  # The space after the last call is not text.
            self._in_call = False

    def _begin(self, name: str) -> None:
        self._in_call = True
        self._listener.call(name)

    def _text(self, text: str) -> None:
        self._listener.text(text.translate(self._spellings))

    def _pattern(self, spelling: str) -> str:
        """For a format's tags, with any space between them."""
        for code, marker in self._spellings.items():
            spelling = spelling.replace(marker, f" {chr(code)} ") if marker else spelling
        return SPACE.join(map(regex.escape, spelling.replace("><", "> <").split()))

    def _tagged(self, f: TaggedFormat) -> Reading[None]:
        reader, emit = self._reader, self._listener.arguments
        before, after = self._pattern(f.before_name.removeprefix(TOOL_CALL_START)), self._pattern(f.after_name)
        # What ends a name or a value. Any tag but these is part of the value, so it can hold a closing one.
        onward = f"{SPACE}(?:(?P<more>{self._pattern(f.before_key)})|{self._pattern(f.end)})"
        tag = yield from reader.expect(f"{SPACE}{before}(?P<name>{TOOL_NAME}){SPACE}{after}{onward}")
        if not tag or tag["name"] in self._forbidden:
            return
        self._begin(name := tag["name"])
        separator, newline = "{", r"\n?" * f.after_value.startswith("\n")
        while tag["more"]:
            key: list[str] = []
            tag = yield from reader.until(f"(?P<more>{self._pattern(f.after_key)})|(?={END})", key.append)
            if tag["more"]:
                if newline:
                    yield from reader.expect(r"\n")
                spelt = "".join(key).translate(self._spellings).strip()
                emit(f"{separator}{quoted(spelt)}: ")
                value, separator = _Value(self._schemas.get(name, {}), spelt, self._spellings, emit), ", "
                closing = f"{newline}(?:{self._pattern(f.after_value)}{onward}|{self._loose_end(f)})"
                tag = yield from reader.until(closing, value.add)
                value.end()
        emit("{}" if separator == "{" else "}")

    def _loose_end(self, f: TaggedFormat) -> str:
        """A reply may end without some of its closing tags."""
        return (
            "".join(f"(?:{self._pattern(tag)}{SPACE})?" for tag in (f.after_value + f.end).replace("><", "> <").split())
            + f"(?={END})"
        )

    def _in_json(self) -> Reading[None]:
        reader, emit = self._reader, self._listener.arguments
        words = [
            "",
            r"\{",
            '"name"',
            ":",
            f'"(?P<name>{TOOL_NAME})"',
            ",",
            '"(?:arguments|parameters)"',
            ":",
            r"(?=\{)",
        ]
        if head := (yield from reader.expect(SPACE.join(words))):
            if head["name"] in self._forbidden:
                return
            self._begin(head["name"])
            yield from self._object(lambda text: emit(text.translate(self._spellings)))
        elif (yield from reader.expect(rf"{SPACE}(?=\{{)")):  # in another order, so it cannot be streamed
            pieces: list[str] = []
            yield from self._object(pieces.append)
            fields = parse_arguments("".join(pieces).translate(self._spellings))
            name = fields.get("name")
            if not isinstance(name, str) or not regex.fullmatch(TOOL_NAME, name) or name in self._forbidden:
                return
            self._begin(name)
            arguments = fields.get("arguments") or fields.get("parameters") or {}
            emit(arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
        else:
            return
        # Without its closing tag, a call ends where the next one opens.
        yield from reader.until(
            f"{self._pattern(TOOL_CALL_END)}|(?={self._pattern(TOOL_CALL_START)}|{END})", lambda text: None
        )

    def _object(self, take: Callable[[str], object]) -> Reading[None]:
        """Up to the brace that matches the first. Outside its strings, the closing tag ends it too."""
        depth, in_string = 0, False
        outside, inside = rf'[{{}}"]|(?={self._pattern(TOOL_CALL_END)}|{END})', rf'\\[^{END}]|"|(?={END})'
        while sign := (yield from self._reader.until(inside if in_string else outside, take))[0]:
            take(sign)
            in_string ^= sign == '"'
            depth += (sign == "{") - (sign == "}")
            if not depth:
                return


class _Value:
    """A string is passed on as it is written. Anything else waits for its end, so that it is sure to be JSON."""

    def __init__(self, parameters: Json, key: str, spellings: dict[int, str], emit: Callable[[str], None]) -> None:
        self._types, self._spellings, self._emit = argument_types(parameters, key), spellings, emit
        self._waiting: list[str] | None = []  # None once the value is known to be a string.
        self._length = 0

    def add(self, text: str) -> None:
        text = text.translate(self._spellings)
        if self._waiting is None:
            self._emit(quoted(text)[1:-1])
            return
        self._waiting.append(text)
        was_short = self._length <= MAX_UNDECIDED
        self._length += len(text)
        if was_short:
            beginning = "".join(self._waiting)
            if not may_be_other_than_text(beginning, self._types):
                self._waiting = None
                self._emit(quoted(beginning)[:-1])

    def end(self) -> None:
        if self._waiting is None:
            self._emit('"')
            return
        written = "".join(self._waiting)
        value = as_json(written, self._types)
        if value.startswith('"') and "string" not in self._types:
            value = _from_python(written.strip()) or value
        self._emit(value)


def _from_python(text: str) -> str | None:
    """The JSON of a list or dict in Python's syntax, which is how one of Qwen3-Coder's templates writes lists."""
    if not text.startswith(("[", "{")) or len(text) > MAX_PYTHON_LITERAL:
        return None
    try:
        return json.dumps(ast.literal_eval(text), allow_nan=False)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError, OverflowError):
        return None
