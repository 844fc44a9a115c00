"""Passes outputs from the engine's thread to the event loop."""

import asyncio
import contextlib
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace

from fastapi import Request

from headrace.api.generation_stats import GenerationStats
from headrace.core.errors import EngineError
from headrace.core.logprobs import FlatLogprobsBuilder
from headrace.service.service import GenerationJob, Service
from headrace.text.output import Output

KEEP_ALIVE_SECONDS = 10.0  # A stream that has been silent for this long gets a keep-alive event.


class OutputCollector:
    """Collects the outputs of one HTTP request's jobs, and aborts the jobs when the client disconnects.

    Deltas that have not been read yet are merged. So a slow client gets fewer and larger deltas, and never holds up the
    engine.
    """

    def __init__(self, jobs: Sequence[GenerationJob], is_streaming: bool, streams_progress: bool) -> None:
        self._jobs = [replace(job, return_progress=True) for job in jobs]
        self._streams_progress = streams_progress
        self._loop = asyncio.get_running_loop()
        self._is_streaming = is_streaming
        self._ready = asyncio.Event()
        self._lock = threading.Lock()  # It protects all of the fields below.
        self._unread: dict[int, Output] = {}
        # The log-probabilities of the unread deltas are kept apart from them, in a compact form.
        self._unread_logprobs: defaultdict[int, FlatLogprobsBuilder] = defaultdict(FlatLogprobsBuilder)
        self.stats = GenerationStats(jobs)
        self._error: EngineError | None = None
        self._is_wakeup_pending = False

    async def start(self, service: Service, request: Request) -> None:
        abort = await asyncio.to_thread(service.start, self._jobs, self._on_output, self._is_streaming)
        # The event loop holds only a weak reference to a task, so this one is kept here.
        self._disconnect_task = asyncio.create_task(_abort_on_disconnect(request, abort))

    async def iter_deltas(self) -> AsyncIterator[dict[int, Output]]:
        """Yields each job's new output, by the job's index.

        It yields `{}` after KEEP_ALIVE_SECONDS of silence, and with `streams_progress` whenever a prefill advances.
        """
        has_more = True
        while has_more:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    await self._ready.wait()
            self._ready.clear()
            deltas, has_more = self._take_unread()
            yield deltas

    async def final_outputs(self) -> dict[int, Output]:
        """Waits until all the jobs of an unstreamed request have finished, and returns their outputs in order."""
        await self._ready.wait()
        outputs, _ = self._take_unread()
        return dict(sorted(outputs.items()))

    def _take_unread(self) -> tuple[dict[int, Output], bool]:
        """Returns the unread deltas, and whether more will come. It raises the error of a job that has failed."""
        with self._lock:
            if self._error:
                raise self._error
            deltas = self._unread
            self._unread = {}
            self._is_wakeup_pending = False
            for index, delta in deltas.items():
                delta.logprobs = self._unread_logprobs[index].take()
            return deltas, self.stats.num_unfinished > 0

    def _on_output(self, index: int, delta: Output | EngineError) -> None:
        """Receives a job's next delta. It runs on an output thread, or for a prefill's progress on the engine's."""
        with self._lock:
            if isinstance(delta, EngineError):
                self._error = delta
            else:
                self._record(index, delta)
            # Waking the loop takes a core from the model, so it is done only when there is something to send.
            is_streamed = self._is_streaming and (self._streams_progress or bool(self._unread))
            has_something_to_send = is_streamed or self._error is not None or self.stats.num_unfinished == 0
            if self._is_wakeup_pending or not has_something_to_send:
                return
            self._is_wakeup_pending = True
        with contextlib.suppress(RuntimeError):  # The loop is closed if the server has shut down.
            self._loop.call_soon_threadsafe(self._ready.set)

    def _record(self, index: int, delta: Output) -> None:
        self.stats.record(index, delta)
        if not delta.prompt_progress:
            self._unread_logprobs[index].extend(delta.logprobs)
            delta.logprobs = ()
            self._unread.setdefault(index, Output()).extend(delta)


async def _abort_on_disconnect(request: Request, abort: Callable[[], None]) -> None:
    """Aborts the jobs at a disconnect. ASGI also reports one after a complete response, so this always runs."""
    try:
        while True:
            message = await request.receive()
            if message["type"] == "http.disconnect":
                return
    finally:
        abort()
