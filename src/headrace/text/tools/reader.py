"""A buffer of streamed text, for a parser that is written as a generator and yields whenever it needs more text."""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

# In the buffer, one character stands for the end of a complete output, and one for each tag that arrived as its own
# token. They are lone surrogates, which decoded text never holds. So ordinary tokens that spell a tag do not match it.
END = "\ud800"
FIRST_TAG_CODE = 0xD801

Result = TypeVar("Result")
Parsing = Generator[None, None, Result]  # A step of a parser. It yields while it waits for text, and returns a Result.
Match = regex.Match[str]


class IncrementalReader:
    """Matches patterns against the unread text.

    A pattern must end in a character that it cannot repeat, so that more text could never change a match.
    """

    def __init__(self) -> None:
        self.text = ""  # The text that has arrived and has not been read.
        self.recorded: list[str] | None = None  # While this is a list, all that is read is appended to it.

    def read_until(self, pattern: str, on_text: Callable[[str], object]) -> Parsing[Match]:
        """Reads up to the end of the first match. Text goes to `on_text` as soon as it cannot be part of a match."""
        while True:
            match = regex.search(pattern, self.text, partial=True)
            start = match.start() if match else len(self.text)
            if start:
                on_text(self.text[:start])
            if match and not match.partial:
                self._advance(match.end())
                return match
            self._advance(start)
            yield

    def try_read(self, pattern: str) -> Parsing[Match | None]:
        """Reads the pattern if it comes next. Otherwise it reads nothing, and returns None."""
        while True:
            match = regex.match(pattern, self.text, partial=True)
            if match is None:
                return None
            if not match.partial:
                self._advance(match.end())
                return match
            yield

    def _advance(self, length: int) -> None:
        if self.recorded is not None:
            self.recorded.append(self.text[:length])
        self.text = self.text[length:]
