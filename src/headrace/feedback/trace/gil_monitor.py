"""A thread that wakes at intervals, and measures how long it waits for the GIL and which other threads have run."""

import sys
import threading
import time
from collections.abc import Callable

from headrace.feedback.places import source_of
from headrace.feedback.trace.capture import ENGINE, GilSample, GilSuspect, now
from headrace.ops.native.library import native_sleep

# These times are in nanoseconds. Each sample takes a core from the kernels for a moment, so the monitor samples slowly,
# except for a while after it has seen a long wait.
SLOW_INTERVAL = 40_000_000
FAST_INTERVAL = 10_000_000
FAST_SAMPLING_TIME = 500_000_000
LONG_WAIT = 4_000_000  # This is just under the 5 ms after which CPython asks the GIL's holder to release it.
# A thread whose innermost frame is in one of these files is blocked, and has released the GIL.
_BLOCKING_FILES = ("threading.py", "selectors.py", "queue.py", "futures/thread.py")


class GilMonitor:
    """Samples from when it is made until it is stopped."""

    def __init__(self, engine_thread: threading.Thread, after_sample: Callable[[], None]) -> None:
        """`after_sample` is called on the monitor's thread, for other work that must be done at intervals."""
        self.samples: list[GilSample] = []
        self._engine_thread = engine_thread
        self._after_sample = after_sample
        self._sleep = native_sleep()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="headrace-gil-monitor", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._is_stopping = True
        self._thread.join()

    def _run(self) -> None:
        previous_cpu_times: dict[threading.Thread, int] = {}
        resumed = 0
        fast_until = 0
        while not self._is_stopping:
            woke = self._sleep(FAST_INTERVAL if resumed < fast_until else SLOW_INTERVAL)
            resumed = now()
            sources: dict[int, str] = {}
            if resumed - woke >= LONG_WAIT:
                # A thread gives up the GIL as soon as its long call returns, so it still stands on that call's line.
                sources = _unblocked_thread_sources()
                fast_until = resumed + FAST_SAMPLING_TIME

            cpu_times = {thread: _cpu_time(thread) for thread in threading.enumerate() if thread is not self._thread}
            sample = GilSample(woke, resumed, cpu={}, suspects=[])
            for thread, cpu_time in cpu_times.items():
                name = thread_name(thread, self._engine_thread)
                used = max(0, cpu_time - previous_cpu_times.get(thread, cpu_time))
                if used:
                    sample.cpu[name] = used
                if thread.ident in sources:
                    sample.suspects.append(GilSuspect(name, sources[thread.ident], used))
            self.samples.append(sample)
            previous_cpu_times = cpu_times
            self._after_sample()


def thread_name(thread: threading.Thread, engine_thread: threading.Thread) -> str:
    """Returns the name that a capture gives to a thread. In a server, the main thread runs the HTTP event loop."""
    if thread is engine_thread:
        return ENGINE
    return "http" if thread is threading.main_thread() else thread.name


def _unblocked_thread_sources() -> dict[int, str]:
    """Returns the current file and line of every thread that is not blocked, by the thread's identifier."""
    frames = sys._current_frames()
    # This function's own frame would refer to itself through `frames`, and keep every other frame's tensors alive.
    del frames[threading.get_ident()]
    return {
        ident: source_of(frame)
        for ident, frame in frames.items()
        if not frame.f_code.co_filename.endswith(_BLOCKING_FILES)
    }


def _cpu_time(thread: threading.Thread) -> int:
    """Returns the CPU time that a thread has used, or 0 if that cannot be read, as on any system but Linux."""
    if sys.platform != "linux" or thread.native_id is None:
        return 0
    # This is how Linux derives a thread's CPU clock from its id. `pthread_getcpuclockid` would return the same number,
    # but it can crash on a thread that has just ended.
    clock_id = (~thread.native_id << 3) | 6
    try:
        return time.clock_gettime_ns(clock_id)
    except OSError:
        return 0
