"""One request and its response, streamed or not: all that chat and completions have in common."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any, ClassVar, Generic, TypeVar

from fastapi import Request, Response

from headrace.api.http import KEEP_ALIVE, event, event_stream, json_response, parse, read_body
from headrace.api.openai.bodies import Generation
from headrace.api.openai.errors import UnknownModelError, status_and_body
from headrace.api.run import Run
from headrace.core.errors import EngineError
from headrace.core.plan import TokenLogprobs
from headrace.service.service import Job, Service
from headrace.text.reply import Output

Json = dict[str, Any]
BodyT = TypeVar("BodyT", bound=Generation)


class Exchange(ABC, Generic[BodyT]):
    body_type: type[BodyT]
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, raw_body: bytes) -> None:
        self.service, self.tokenizer = service, service.tokenizer
        self.body = body = parse(self.body_type, raw_body)
        if body.model not in (None, "", service.name):
            raise UnknownModelError(
                f"this server has no such model; it serves {service.name}", "model", "model_not_found"
            )
        body.refuse_unsupported()
        self.jobs = self.make_jobs()
        kind = self.chunk_object if body.stream else self.whole_object
        self._head = {
            "id": self.id_prefix + uuid.uuid4().hex,
            "object": kind,
            "created": int(time.time()),
            "model": service.name,
        }
        self._generated = self._reasoning = 0

    @abstractmethod
    def make_jobs(self) -> list[Job]:
        """n for each prompt, in the order of the choices."""

    @abstractmethod
    def choice(self, index: int, piece: Output) -> Json:
        """The dialect's own fields of a choice, for a whole reply or for its next piece."""

    def about_prompt(self, piece: Output) -> tuple[Json, Json]:
        """vLLM's fields about the prompt: those that go on the response, and those on the choice."""
        return {}, self.prompt_fields(piece)

    @classmethod
    async def handle(cls, service: Service, request: Request) -> Response:
        # Rendering and tokenising a long prompt must not stop the other streams.
        exchange = await asyncio.to_thread(cls, service, await read_body(request))
        run = Run(service, exchange.jobs, request, exchange.body.stream)
        if exchange.body.stream:
            return event_stream(exchange._events(run))
        return json_response(exchange._message(dict(enumerate(await run.outputs()))) | {"usage": exchange._usage()})

    def prompt_fields(self, piece: Output) -> Json:
        fields: Json = {}
        if piece.prompt_token_ids and self.body.return_token_ids:
            fields["prompt_token_ids"] = piece.prompt_token_ids
        if piece.prompt_token_ids and self.body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [None, *map(self._by_token_id, piece.prompt_logprobs)]
        return fields

    def token_text(self, token: int) -> str:
        """Half a character is written as escapes, so that different tokens never read the same."""
        return self.tokenizer.token_bytes(token).decode(errors="backslashreplace")

    async def _events(self, run: Run) -> AsyncIterator[bytes]:
        try:
            async for arrived in run.pieces():
                yield b"".join(event(self._message({index: piece})) for index, piece in arrived.items()) or KEEP_ALIVE
            if self.body.stream_options.include_usage:
                yield event(self._head | {"choices": [], "usage": self._usage()})
        except EngineError as error:
            yield event(status_and_body(error)[1])
        yield b"data: [DONE]\n\n"

    def _message(self, pieces: dict[int, Output]) -> Json:
        message: Json = self._head | {"choices": []}
        for index, piece in pieces.items():
            self._generated += len(piece.token_ids)
            self._reasoning += piece.reasoning_tokens
            on_message, on_choice = self.about_prompt(piece)
            choice = {"index": index, **self.choice(index, piece), "finish_reason": piece.finish_reason, **on_choice}
            message["choices"].append(choice | ({"token_ids": piece.token_ids} if self.body.return_token_ids else {}))
            message |= on_message
        return message

    def _usage(self) -> Json:
        prompt = sum(len(job.prompt) for job in self.jobs[:: self.body.n])
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "completion_tokens_details": {"reasoning_tokens": self._reasoning},
        }

    def _by_token_id(self, entry: TokenLogprobs) -> Json:
        top = entry.top[: self.body.prompt_logprobs]
        ranks = {token: rank for rank, (token, _) in enumerate(top, 1)}
        return {
            str(token): {"logprob": logprob, "rank": ranks.get(token), "decoded_token": self.token_text(token)}
            for token, logprob in ((entry.token, entry.logprob), *top)
        }
