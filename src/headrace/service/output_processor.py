"""Detokenises and parses the engine's outputs on other threads, so that no request's text holds up the engine."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from headrace.core.errors import EngineError
from headrace.core.request import EngineOutput, PromptProgress
from headrace.text.output import Output
from headrace.text.output_parser import OutputParser

log = logging.getLogger(__name__)

# An API call occupies at most one thread, and gives it up after OUTPUTS_PER_TURN, so a slow one barely delays others.
NUM_THREADS = 4
OUTPUTS_PER_TURN = 64
# Waking a thread in every step takes a core from the kernels, for about 0.2 ms with cold caches. So if nothing depends
# on when a request's outputs are parsed, they are handed over this many at a time.
OUTPUTS_PER_GROUP = 16


class OutputProcessor:
    """One service's parsing threads."""

    def __init__(self) -> None:
        self._ready: SimpleQueue[CallOutputs | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._run, name="headrace-output", daemon=True) for _ in range(NUM_THREADS)
        ]
        self._starting = threading.Lock()
        self._has_started = False

    def new_call(self) -> "CallOutputs":
        with self._starting:
            if not self._has_started:  # A service that fails to load, or a worker, never needs the threads.
                self._has_started = True
                for thread in self._threads:
                    thread.start()
        return CallOutputs(self._ready.put)

    def close(self) -> None:
        """Ends the threads, once they have delivered the outputs that are still queued."""
        for _ in self._threads:
            self._ready.put(None)

    def _run(self) -> None:
        while call := self._ready.get():
            call.parse_pending()
            del call  # An idle thread must not keep a finished call's prompt alive.


class CallOutputs:
    """The unparsed outputs of one call's requests. They are parsed in order, by one thread at a time."""

    def __init__(self, schedule: Callable[["CallOutputs"], None]) -> None:
        self._schedule = schedule
        self._pending: deque[tuple[RequestParser, EngineOutput]] = deque()
        self._lock = threading.Lock()
        self._is_scheduled = False

    def put(self, request: "RequestParser", outputs: list[EngineOutput]) -> None:
        with self._lock:
            self._pending.extend([(request, output) for output in outputs])
            if self._is_scheduled:
                return
            self._is_scheduled = True
        self._schedule(self)

    def parse_pending(self) -> None:
        for _ in range(OUTPUTS_PER_TURN):
            with self._lock:
                if not self._pending:
                    self._is_scheduled = False
                    return
                request, output = self._pending.popleft()
            request.parse(output)
        self._schedule(self)


class RequestParser:
    """Carries one request's outputs from the engine, through its parser, to its caller.

    A stop string or a finished tool call is found only by the parser, so the engine may compute a step too many. The
    tokens after the end are dropped here, and the request ends when the engine next hands over an output.
    """

    def __init__(
        self,
        call: CallOutputs,
        parser: OutputParser,
        deliver: Callable[[Output | EngineError], None],
        is_streamed: bool = True,
    ) -> None:
        self._call = call
        self._parser = parser
        self._deliver = deliver
        self._group_size = 1 if is_streamed or parser.can_stop_early else OUTPUTS_PER_GROUP
        self._held: list[EngineOutput] = []
        self.is_finished = False

    def put(self, output: EngineOutput) -> bool:
        """Runs on the engine's thread. Returns True if the request has finished, so that the engine should stop it."""
        if self.is_finished:
            return True
        self._held.append(output)
        if output.finish_reason or len(self._held) == self._group_size:
            self._call.put(self, self._held)
            self._held.clear()
        return False

    def put_progress(self, progress: PromptProgress) -> None:
        """Runs on the engine's thread. There is nothing to parse and no earlier output, so no other thread is woken."""
        self._deliver(Output(prompt_progress=progress))

    def parse(self, output: EngineOutput) -> None:
        if self.is_finished:
            return
        piece: Output | EngineError
        try:
            piece = EngineError(output.error) if output.error else self._parser.feed(output)
        except Exception:
            log.exception("Parsing a request's output failed")
            piece = EngineError("the reply could not be read; see the server's log")
        self.is_finished = isinstance(piece, EngineError) or piece.finish_reason is not None
        try:
            self._deliver(piece)
        except Exception:
            log.exception("Delivering a request's output failed")
            self.is_finished = True
