"""Carries replies from the engine's thread to the event loop."""

import asyncio
import contextlib
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence

from fastapi import Request

from headrace.core.errors import EngineError
from headrace.core.logprobs import FlatLogprobsBuilder
from headrace.service.service import GenerationJob, Service
from headrace.text.output import Output

KEEP_ALIVE_SECONDS = 10.0


class OutputCollector:
    """The jobs of one HTTP request. They are cancelled when its client goes away.

    Pieces that wait are merged, so a slow reader gets fewer and larger ones, and never holds up the engine.
    """

    def __init__(self, jobs: int, streaming: bool) -> None:
        self._loop, self._streaming = asyncio.get_running_loop(), streaming
        self._ready = asyncio.Event()
        self._lock = threading.Lock()  # over the five fields below
        self._waiting: dict[int, Output] = {}
        self._logprobs: defaultdict[int, FlatLogprobsBuilder] = defaultdict(FlatLogprobsBuilder)  # Of those pieces.
        self.unfinished = jobs
        self._error: EngineError | None = None
        self._woken = False

    async def start(self, service: Service, jobs: Sequence[GenerationJob], request: Request) -> None:
        cancel = await asyncio.to_thread(service.start, jobs, self._deliver)
        self._watcher = asyncio.create_task(_cancel_at_disconnect(request, cancel))

    async def pieces(self) -> AsyncIterator[dict[int, Output]]:
        """What has arrived for each job since the last time; nothing at all after a long silence."""
        unfinished = True
        while unfinished:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    await self._ready.wait()
            self._ready.clear()
            arrived, unfinished = self._take()
            yield arrived

    async def outputs(self) -> dict[int, Output]:
        """The whole replies of a request that is not streamed."""
        await self._ready.wait()
        arrived, _ = self._take()
        return dict(sorted(arrived.items()))

    def _take(self) -> tuple[dict[int, Output], bool]:
        """The pieces that wait, and whether more will come."""
        with self._lock:
            if self._error:
                raise self._error
            arrived = self._waiting
            self._waiting = {}
            self._woken = False
            for index, piece in arrived.items():
                piece.logprobs = self._logprobs[index].take()
            return arrived, self.unfinished > 0

    def _deliver(self, index: int, piece: Output | EngineError) -> None:
        with self._lock:
            if isinstance(piece, EngineError):
                self._error = piece
            else:
                self._logprobs[index].extend(piece.logprobs)
                piece.logprobs = ()
                self._waiting.setdefault(index, Output()).extend(piece)
                self.unfinished -= piece.finish_reason is not None
            # Waking the loop takes a core from the model, so it is done only when there is something to send.
            if self._woken or not (self._streaming or self._error or self.unfinished == 0):
                return
            self._woken = True
        with contextlib.suppress(RuntimeError):  # the server has shut down
            self._loop.call_soon_threadsafe(self._ready.set)


async def _cancel_at_disconnect(request: Request, cancel: Callable[[], None]) -> None:
    """ASGI also reports a disconnect when the response is complete, so this covers every way of ending."""
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    finally:
        cancel()
