"""The base class that handles one generation request, streamed or not. Each API subclasses it."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Generic, TypeVar

from fastapi import Request, Response

from headrace.api import output_collector
from headrace.api.access_log import RequestRecord
from headrace.api.admission import RequestContext
from headrace.api.bodies import GenerationBody
from headrace.api.errors import UnknownModelError
from headrace.api.generation_stats import GenerationStats
from headrace.api.http import large_json_response, parse_body, read_body, sse_response
from headrace.api.json_output import in_chunks
from headrace.api.output_collector import OutputCollector
from headrace.core.errors import EngineError
from headrace.core.fields import Json
from headrace.core.request import PromptProgress
from headrace.service.service import GenerationJob, Service
from headrace.text.output import Output

Body = TypeVar("Body", bound=GenerationBody)
OutputsByJob = Mapping[int, Output]  # The key is an index into the handler's `jobs`.

LARGE_DELTA_TOKENS = 256  # Events about more tokens than this are serialised off the event loop.


class GenerationHandler(ABC, Generic[Body]):
    """Runs the jobs of one HTTP request. A subclass builds the jobs, and formats their outputs for its API.

    A stream consists of `opening`, then any number of `progress_events`, `delta_events` and `keep_alive`, and then
    `closing`.
    """

    body_type: type[Body]
    stats: GenerationStats  # This is set once the jobs have been made.

    def __init__(self, service: Service, body: Body) -> None:
        self.service = service
        self.body = body
        self.jobs: list[GenerationJob] = []
        # These count the usage so far, over all of the jobs.
        self.num_output_tokens = 0
        self.num_reasoning_tokens = 0
        self.num_cached_tokens = 0

    @abstractmethod
    def make_jobs(self) -> list[GenerationJob]:
        """Returns a job for each choice. Jobs that share a prompt must be adjacent. It runs off the event loop."""

    @abstractmethod
    def full_response(self, outputs: OutputsByJob) -> Json:
        """Returns the body of a response that is not streamed."""

    def opening(self) -> Iterable[bytes]:
        """Returns the events that begin a stream, before there is any output."""
        return ()

    @property
    def streams_progress(self) -> bool:
        """Whether the caller has asked for `progress_events`."""
        return False

    def progress_events(self, progress: PromptProgress) -> Iterable[bytes]:
        """Returns the events that say how far the prefill has come."""
        return ()

    @abstractmethod
    def delta_events(self, deltas: OutputsByJob) -> Iterable[bytes]:
        """Returns the events for new output."""

    @abstractmethod
    def keep_alive(self) -> Iterable[bytes]:
        """Returns events that keep the client from timing out while there is nothing else to send."""

    @abstractmethod
    def closing(self, error: EngineError | None) -> Iterable[bytes]:
        """Returns the events that end a stream, normally or with this error."""

    def is_large(self, deltas: OutputsByJob) -> bool:
        """Returns whether serialising the events for these deltas would hold up the event loop."""
        return sum(len(delta.token_ids) for delta in deltas.values()) > LARGE_DELTA_TOKENS

    @property
    def num_prompt_tokens(self) -> int:
        """The total length of the prompts. A prompt that several choices share counts once."""
        return self.stats.num_prompt_tokens

    @classmethod
    async def handle(cls, service: Service, request: Request) -> Response:
        raw_body = await read_body(request)
        # Parsing, fetching, rendering and tokenising can take seconds, so they run on threads and block no stream.
        body = await asyncio.to_thread(parse_body, cls.body_type, raw_body)
        del raw_body  # It may be large, and this coroutine lasts until an unstreamed response is complete.
        if body.model not in (None, "", *service.names):
            raise UnknownModelError(", ".join(service.names))
        return await cls(service, body).respond(request)

    async def respond(self, request: Request) -> Response:
        context: RequestContext = request.scope["request_context"]
        record: RequestRecord = request.scope["request_record"]
        self.jobs = await asyncio.to_thread(self.make_jobs)
        context.hold(self.jobs[0].prompt.image_bytes)
        collector = OutputCollector(self.jobs, self.body.stream, self.streams_progress)
        self.stats = collector.stats
        context.num_unfinished_jobs = lambda: collector.stats.num_unfinished
        await collector.start(self.service, request)
        record.stats = collector.stats
        if self.body.stream:
            return sse_response(self._stream(collector, record))
        outputs = await collector.final_outputs()
        self._count_usage(outputs)
        return await asyncio.to_thread(lambda: large_json_response(self.full_response(outputs)))

    async def _stream(self, collector: OutputCollector, record: RequestRecord) -> AsyncIterator[bytes]:
        yield b"".join(self.opening())
        error = None
        last_sent = time.monotonic()
        sent_progress = None
        try:
            async for deltas in collector.iter_deltas():
                progress = self.stats.progress
                if self.streams_progress and progress and progress is not sent_progress:
                    sent_progress = progress
                    yield b"".join(self.progress_events(progress))
                    if not deltas:
                        continue
                self._count_usage(deltas)
                is_large = self.is_large(deltas)
                chunks = in_chunks(self.delta_events(deltas))
                while True:
                    chunk = await asyncio.to_thread(next, chunks, b"") if is_large else next(chunks, b"")
                    if not chunk:
                        break
                    yield chunk
                    last_sent = time.monotonic()
                # Tokens may come for a long time and give nothing to send, as within a call's buffered JSON argument.
                if not deltas or time.monotonic() - last_sent > output_collector.KEEP_ALIVE_SECONDS:
                    yield b"".join(self.keep_alive())
                    last_sent = time.monotonic()
        except EngineError as failure:
            error = failure
            record.error = failure
        yield b"".join(self.closing(error))

    def _count_usage(self, deltas: OutputsByJob) -> None:
        for index, delta in deltas.items():
            self.num_output_tokens += len(delta.token_ids)
            self.num_reasoning_tokens += delta.reasoning_tokens
            is_first_choice_of_prompt = index == 0 or self.jobs[index].prompt is not self.jobs[index - 1].prompt
            if is_first_choice_of_prompt:
                self.num_cached_tokens += delta.cached_tokens
