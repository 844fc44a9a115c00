"""A thread that wakes now and then, to see how long the GIL keeps it waiting and who else has been running."""

import sys
import threading
import time
from collections.abc import Callable

from headrace.feedback.places import source_of
from headrace.feedback.trace.capture import ENGINE, Suspect, Tick, now
from headrace.ops.native.library import native_sleep

# Each tick takes a core from the kernels for a moment, so they come often only for a while after a long wait.
TICK, CALM_TICK, ALERT_TIME = 10_000_000, 40_000_000, 500_000_000
LONG_WAIT = 4_000_000  # just under the 5 ms after which CPython asks the GIL's holder to let go
# A thread that stands in one of these files is asleep, and has let go of the GIL.
_WAITING_ROOMS = ("threading.py", "selectors.py", "queue.py", "futures/thread.py")


class Watcher:
    def __init__(self, engine: threading.Thread, at_each_tick: Callable[[], None]) -> None:
        self.ticks: list[Tick] = []
        self._engine, self._at_each_tick, self._sleep, self._stopping = engine, at_each_tick, native_sleep(), False
        self._thread = threading.Thread(target=self._watch, name="headrace-watcher", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._thread.join()

    def name_of(self, thread: threading.Thread) -> str:
        return ENGINE if thread is self._engine else "http" if thread is threading.main_thread() else thread.name

    def _watch(self) -> None:
        before: dict[threading.Thread, int] = {}
        resumed = alert_until = 0
        while not self._stopping:
            woke = self._sleep(TICK if resumed < alert_until else CALM_TICK)
            if (resumed := now()) - woke >= LONG_WAIT:
                alert_until = resumed + ALERT_TIME
            # A holder gives up the GIL at the first chance after its call, so it still stands on that line.
            frames = sys._current_frames() if resumed - woke >= LONG_WAIT else {}
            totals = {thread: _cpu_time(thread) for thread in threading.enumerate() if thread is not self._thread}
            used = {thread: max(0, total - before.get(thread, total)) for thread, total in totals.items()}
            suspects = [
                Suspect(self.name_of(thread), source_of(frame), cpu)
                for thread, cpu in used.items()
                if (frame := frames.get(thread.ident or 0)) and not frame.f_code.co_filename.endswith(_WAITING_ROOMS)
            ]
            self.ticks.append(Tick(woke, resumed, {self.name_of(t): cpu for t, cpu in used.items() if cpu}, suspects))
            before, frames = totals, {}
            self._at_each_tick()


def _cpu_time(thread: threading.Thread) -> int:
    """Zero where it cannot be told. `pthread_getcpuclockid` may crash on a thread that has just ended; this cannot."""
    if sys.platform != "linux" or thread.native_id is None:
        return 0
    try:
        return time.clock_gettime_ns(~thread.native_id << 3 | 6)  # Linux's id for a thread's scheduler clock
    except OSError:
        return 0
