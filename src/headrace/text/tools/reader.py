"""Text that is still arriving, for a parser that is a generator and yields whenever it needs more."""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

# These stand in the text for marker tokens, and for the end of a whole reply. They are lone surrogates, which no
# decoded text can hold, so a model that only spells a marker cannot be taken to have written it.
END, FIRST_TAG_CODE = "\ud800", 0xD801

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Match = regex.Match[str]


class IncrementalReader:
    """Patterns must end in a character that they cannot repeat, so that more text could not change a match."""

    def __init__(self) -> None:
        self.text = ""
        self.recorded: list[str] | None = None  # While this is a list, all that is read is appended to it.

    def until(self, pattern: str, take: Callable[[str], object]) -> Reading[Match]:
        """Hands over the text before the pattern, as soon as it cannot be the start of a match."""
        while True:
            match = regex.search(pattern, self.text, partial=True)
            start = match.start() if match else len(self.text)
            if start:
                take(self.text[:start])
            if match and not match.partial:
                self._advance(match.end())
                return match
            self._advance(start)
            yield

    def expect(self, pattern: str) -> Reading[Match | None]:
        """Takes the pattern if it comes next, and otherwise nothing."""
        while (match := regex.match(pattern, self.text, partial=True)) and match.partial:
            yield
        if match:
            self._advance(match.end())
        return match

    def _advance(self, length: int) -> None:
        if self.recorded is not None:
            self.recorded.append(self.text[:length])
        self.text = self.text[length:]
