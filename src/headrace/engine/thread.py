"""Runs an engine on its own thread, for callers on any other."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Protocol, TypeVar

from headrace.core.errors import EngineError, RankError

log = logging.getLogger(__name__)

IDLE_SECONDS = 1.0
WAITING_SECONDS = 0.1  # between steps that find nothing to do; any order ends the wait
# A step is stuck once it has taken this long, and also this many times as long as any before it.
STUCK_SECONDS, STUCK_FACTOR = 120.0, 4

Result = TypeVar("Result")


class Steppable(Protocol):
    """As `Engine`."""

    @property
    def has_requests(self) -> bool: ...

    def step(self) -> bool: ...

    def tidy(self) -> bool: ...

    def stop(self, error: str, keep_in_cache: bool) -> None: ...


class EngineThread:
    """Takes orders between steps. Every request that it accepts gets a last update, whatever happens."""

    def __init__(self, engine: Steppable) -> None:
        self._engine = engine
        self.after_work: Callable[[], None] = lambda: None  # on this thread, after each step and each run of orders
        self._orders: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None stops the loop
        self._accepting = threading.Lock()
        self.alive = True
        self.failure: RankError | None = None
        self._step_began: float | None = None
        self._longest_step = 0.0
        self._thread = threading.Thread(target=self._run, name="headrace-engine", daemon=True)
        self._thread.start()

    @property
    def is_stuck(self) -> bool:
        began, patience = self._step_began, max(STUCK_SECONDS, STUCK_FACTOR * self._longest_step)
        return began is not None and time.monotonic() - began > patience

    @property
    def _last_words(self) -> str:
        return "the engine has stopped" + f": {self.failure}" * bool(self.failure)

    def submit(self, order: Callable[[], None]) -> None:
        """Its failure stops the engine."""
        with self._accepting:
            if not self.alive:
                raise EngineError(self._last_words)
            self._orders.put(order)

    def between_steps(self, work: Callable[[], Result]) -> Future[Result]:
        """Runs something on the engine's thread. Its failure is the caller's, and does not stop the engine."""
        future: Future[Result] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        self.submit(run)
        return future

    def fail(self, cause: str) -> None:
        """For ranks that fail while the engine is not looking."""
        self.failure = self.failure or RankError(cause)
        self._orders.put(None)

    def close(self) -> None:
        self._orders.put(None)
        if threading.current_thread() is not self._thread:
            while self._thread.is_alive() and not self.is_stuck:
                self._thread.join(1)

    def _run(self) -> None:
        healthy = False
        try:
            self._serve()
            healthy = not self.failure
        except RankError as error:
            self.failure = error
        except Exception:
            log.exception("The engine failed")
        with self._accepting:
            self.alive = False
        while not self._orders.empty():
            if order := self._orders.get():
                order()
        self._engine.stop(self._last_words, keep_in_cache=healthy)
        with contextlib.suppress(RankError):
            while healthy and self._engine.tidy():
                pass

    def _serve(self) -> None:
        patience: float | None = None  # how long to wait for an order before tidying; None if all is tidy
        while True:
            if self._engine.has_requests and self._orders.empty() and self._step():
                continue
            try:
                order = self._orders.get(timeout=WAITING_SECONDS if self._engine.has_requests else patience)
            except Empty:
                patience = patience if self._engine.has_requests else 0 if self._engine.tidy() else None
                continue
            if order is None:
                return
            order()
            patience = IDLE_SECONDS
            if self._orders.empty():
                self.after_work()

    def _step(self) -> bool:
        self._step_began = began = time.monotonic()
        has_worked = self._engine.step()
        self._step_began, self._longest_step = None, max(self._longest_step, time.monotonic() - began)
        self.after_work()
        return has_worked
