"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence


class StopChecker:
    """Passes text on up to the first stop string, and holds back any text that might be the start of one."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = sorted(stop_strings)
        self._max_length = max(map(len, stop_strings), default=0)
        self._held_text = ""
        self.matched: str | None = None  # The stop string that was found, once there is one.

    def feed(self, text: str) -> str:
        """Returns the text that is now safe to show. The stop string that ends first wins, and is never shown."""
        if self.matched:
            return ""
        text = self._held_text + text
        matches = []
        for stop in self._stop_strings:
            start = text.find(stop)
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if matches:
            _, start, self.matched = min(matches)
            self._held_text = ""
            return text[:start]
        safe_length = self._find_partial_match(text)
        self._held_text = text[safe_length:]
        return text[:safe_length]

    def flush(self) -> str:
        """Returns the text that was held back, once no more text can complete a stop string."""
        text = self._held_text
        self._held_text = ""
        return text

    def _find_partial_match(self, text: str) -> int:
        """Returns the start of the longest suffix of `text` that begins a stop string, or `len(text)` if none does.

        The text before that is released, so a position that fails is never tried again.
        """
        for start in range(max(len(text) - self._max_length + 1, 0), len(text)):
            suffix = text[start:]
            index = bisect_left(self._stop_strings, suffix)
            if index < len(self._stop_strings) and self._stop_strings[index].startswith(suffix):
                return start
        return len(text)
