"""Records the named spans of one process's threads."""

import contextlib
import threading
from collections.abc import Iterator

from headrace.feedback.trace.capture import Interval, now
from headrace.feedback.trace.gil_monitor import thread_name


class SpanRecorder:
    """Make it on the thread that runs the steps."""

    def __init__(self) -> None:
        self._engine_thread = threading.current_thread()
        self.intervals: list[Interval] = []

    @contextlib.contextmanager
    def span(self, name: str) -> Iterator[None]:
        """Records the `with` block as an interval of the calling thread."""
        start = now()
        try:
            yield
        finally:
            thread = thread_name(threading.current_thread(), self._engine_thread)
            self.intervals.append(Interval(name, thread, start, now()))

    def intervals_until(self, end: int) -> list[Interval]:
        return [interval for interval in self.intervals if interval.end <= end]
