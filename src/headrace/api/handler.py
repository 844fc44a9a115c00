"""One request for replies and its response, streamed or not: all that the dialects have in common."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Generic, TypeVar

from fastapi import Request, Response

from headrace.api import output_collector
from headrace.api.admission import RequestContext
from headrace.api.bodies import GenerationBody
from headrace.api.errors import UnknownModelError
from headrace.api.http import large_json_response, parse_body, read_body, sse_response
from headrace.api.json_output import in_chunks
from headrace.core.errors import EngineError
from headrace.core.fields import Json
from headrace.service.service import GenerationJob, Service
from headrace.text.output import Output

Body = TypeVar("Body", bound=GenerationBody)
OutputsByJob = Mapping[int, Output]  # by job

LARGE_PIECE_TOKENS = 256  # Events about more tokens than this are written off the event loop.


class GenerationHandler(ABC, Generic[Body]):
    body_type: type[Body]

    def __init__(self, service: Service, body: Body) -> None:
        self.service, self.body = service, body
        self.jobs: list[GenerationJob] = []
        self.generated = self.reasoning_tokens = self.cached_tokens = 0

    @abstractmethod
    def make_jobs(self) -> list[GenerationJob]:
        """Those of one prompt follow one another."""

    @abstractmethod
    def whole(self, outputs: OutputsByJob) -> Json: ...

    @abstractmethod
    def events(self, arrived: OutputsByJob) -> Iterable[bytes]: ...

    @abstractmethod
    def keep_alive(self) -> Iterable[bytes]: ...

    @abstractmethod
    def closing(self, error: EngineError | None) -> Iterable[bytes]: ...

    def opening(self) -> Iterable[bytes]:
        return ()

    def is_large(self, arrived: OutputsByJob) -> bool:
        """Whether writing the events of these pieces would hold up the event loop."""
        return sum(len(piece.token_ids) for piece in arrived.values()) > LARGE_PIECE_TOKENS

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.tokens) for prompt in {job.prompt for job in self.jobs})

    @classmethod
    async def handle(cls, service: Service, request: Request) -> Response:
        # Parsing, fetching, rendering and tokenising can take seconds, which must not stop the other streams.
        body = await asyncio.to_thread(parse_body, cls.body_type, await read_body(request))
        if body.model not in (None, "", service.name):
            raise UnknownModelError(service.name)
        return await cls(service, body).respond(request)

    async def respond(self, request: Request) -> Response:
        ticket: RequestContext = request.scope["ticket"]
        self.jobs = await asyncio.to_thread(self.make_jobs)
        ticket.hold(sum(placement.image.patches.nbytes for placement in self.jobs[0].prompt.images))
        replies = output_collector.OutputCollector(len(self.jobs), self.body.stream)
        ticket.unfinished, ticket.summary = lambda: replies.unfinished, self._summary
        await replies.start(self.service, self.jobs, request)
        if self.body.stream:
            return sse_response(self._stream(replies))
        outputs = self._counted(await replies.outputs())
        return await asyncio.to_thread(lambda: large_json_response(self.whole(outputs)))

    async def _stream(self, replies: output_collector.OutputCollector) -> AsyncIterator[bytes]:
        yield b"".join(self.opening())
        error = None
        last_sent = time.monotonic()
        try:
            async for arrived in replies.pieces():
                is_large = self.is_large(arrived)
                chunks = in_chunks(self.events(self._counted(arrived)))
                while chunk := await asyncio.to_thread(next, chunks, b"") if is_large else next(chunks, b""):
                    yield chunk
                    last_sent = time.monotonic()
                # Tokens may come for a long time and give nothing to send, as within a call's JSON argument.
                if not arrived or time.monotonic() - last_sent > output_collector.KEEP_ALIVE_SECONDS:
                    yield b"".join(self.keep_alive())
                    last_sent = time.monotonic()
        except EngineError as failure:
            error = failure
        yield b"".join(self.closing(error))

    def _counted(self, pieces: OutputsByJob) -> OutputsByJob:
        for index, piece in pieces.items():
            self.generated += len(piece.token_ids)
            self.reasoning_tokens += piece.reasoning_tokens
            if index == 0 or self.jobs[index].prompt is not self.jobs[index - 1].prompt:  # a prompt counts once
                self.cached_tokens += piece.cached_tokens
        return pieces

    def _summary(self) -> str:
        return f": {self.prompt_tokens} tokens in, {self.cached_tokens} of them cached, {self.generated} out"
