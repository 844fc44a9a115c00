"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence


class StopChecker:
    """Holds back text for as long as it might be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(stops)
        self._longest = max(map(len, stops), default=0)
        self._held = ""
        self.stopped: str | None = None  # by this one

    def feed(self, text: str) -> str:
        """The text that is now safe to show. The stop string that is completed first wins, and is never shown."""
        if self.stopped:
            return ""
        text = self._held + text
        if found := [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            (_, start, self.stopped), self._held = min(found), ""
            return text[:start]
        safe = self._start_of_overlap(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _start_of_overlap(self, text: str) -> int:
        """Where the longest ending that begins a stop string starts. Each position that fails is never tried again."""
        for start in range(max(len(text) - self._longest + 1, 0), len(text)):
            ending = text[start:]
            index = bisect_left(self._stops, ending)
            if index < len(self._stops) and self._stops[index].startswith(ending):
                return start
        return len(text)
