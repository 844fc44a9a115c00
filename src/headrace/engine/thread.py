"""Runs an engine on its own thread, and takes work for it from any other thread."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Protocol, TypeVar

from headrace.core.errors import EngineError, RankError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1  # The pause after a step that had nothing to do. Any submitted task ends it early.
IDLE_POLL_SECONDS = 1.0  # Without requests, the callbacks still run this often, so that their timeouts expire.
# A step counts as stuck once it has shown no progress for STUCK_SECONDS, and also for STUCK_FACTOR times as long as any
# step before it. Only a step that streams experts shows progress before its end.
STUCK_SECONDS = 120.0
STUCK_FACTOR = 4

Result = TypeVar("Result")
Task = Callable[[], None]


class Steppable(Protocol):
    """What the thread needs of an `Engine`, whose methods document these. An encode worker has them too."""

    @property
    def has_requests(self) -> bool: ...

    def step(self) -> bool: ...

    def tidy(self) -> bool: ...

    def stop(self, error: str, keep_in_cache: bool) -> None: ...


class EngineThread:
    """Runs submitted tasks between steps. Every request that it accepts gets a last output, whatever happens."""

    def __init__(self, engine: Steppable, last_progress_at: Callable[[], float] = lambda: 0.0) -> None:
        self._last_progress_at = last_progress_at
        self.alive = True
        self.failure: RankError | None = None
        self._engine = engine
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()  # None stops the loop.
        self._after_work: list[Task] = []
        self._submitting = threading.Lock()
        self._step_started_at: float | None = None
        self._longest_step = 0.0
        self._thread = threading.Thread(target=self._run, name="headrace-engine", daemon=True)
        self._thread.start()

    @property
    def is_stuck(self) -> bool:
        started_at = self._step_started_at
        if started_at is None:
            return False
        return self._seconds_without_progress(started_at) > max(STUCK_SECONDS, STUCK_FACTOR * self._longest_step)

    def submit(self, task: Task) -> None:
        """Queues a task for the engine's thread. If the task raises an exception, the engine stops."""
        with self._submitting:
            if not self.alive:
                raise EngineError(self._stop_message)
            self._tasks.put(task)

    def between_steps(self, work: Callable[[], Result]) -> Future[Result]:
        """Runs a function on the engine's thread. An exception goes to the future, and does not stop the engine."""
        future: Future[Result] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        self.submit(run)
        return future

    def call_after_work(self, callback: Task) -> None:
        """From now on, calls this on the engine's thread after each step, each run of tasks and each idle pause."""
        self._after_work.append(callback)

    def fail(self, cause: str) -> None:
        """Stops the engine because a rank has failed. The engine would otherwise notice only at its next step."""
        self.failure = self.failure or RankError(cause)
        self._tasks.put(None)

    def close(self) -> None:
        self._tasks.put(None)
        if threading.current_thread() is not self._thread:
            while self._thread.is_alive() and not self.is_stuck:
                self._thread.join(1)

    @property
    def _stop_message(self) -> str:
        if self.failure:
            return f"the engine has stopped: {self.failure}"
        return "the engine has stopped"

    def _run(self) -> None:
        is_healthy = False
        try:
            self._serve()
            is_healthy = not self.failure
        except RankError as error:
            self.failure = error
        except Exception:
            log.exception("The engine failed")
        with self._submitting:
            self.alive = False
        # The tasks that are still queued may add requests, which must get their error too.
        while not self._tasks.empty():
            task = self._tasks.get()
            try:
                if task:
                    task()
            except Exception:
                log.exception("A task failed while the engine was stopping")
        self._engine.stop(self._stop_message, keep_in_cache=is_healthy)
        with contextlib.suppress(RankError):
            while is_healthy and self._engine.tidy():  # This writes what the disk cache still lacks.
                pass

    def _serve(self) -> None:
        while True:
            has_worked = self._step() if self._engine.has_requests else self._engine.tidy()
            if has_worked and self._tasks.empty():
                continue
            for task in self._take_tasks():
                if task is None:
                    return
                task()
            self._run_callbacks()

    def _take_tasks(self) -> Iterator[Task | None]:
        """Waits briefly for a task, and yields it and those queued behind it. Later ones wait for the next step."""
        try:
            first = self._tasks.get(timeout=POLL_SECONDS if self._engine.has_requests else IDLE_POLL_SECONDS)
        except Empty:
            return
        num_queued = self._tasks.qsize()
        yield first
        for _ in range(num_queued):
            yield self._tasks.get()

    def _step(self) -> bool:
        started_at = time.monotonic()
        self._step_started_at = started_at
        has_worked = self._engine.step()
        self._step_started_at = None
        self._longest_step = max(self._longest_step, self._seconds_without_progress(started_at))
        self._run_callbacks()
        return has_worked

    def _seconds_without_progress(self, step_started_at: float) -> float:
        return time.monotonic() - max(step_started_at, self._last_progress_at())

    def _run_callbacks(self) -> None:
        for callback in self._after_work:
            callback()
