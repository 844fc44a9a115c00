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
from headrace.core.errors import EngineError, RequestError
from headrace.core.plan import TokenLogprobs
from headrace.service.service import Job, Service
from headrace.text.reply import Output

MAX_PROMPT_ENTRIES = 4_000_000  # over all choices: token ids, and log-probabilities with their alternatives

Json = dict[str, Any]
BodyT = TypeVar("BodyT", bound=Generation)


class Exchange(ABC, Generic[BodyT]):
    body_type: type[BodyT]
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    has_one_prompt: ClassVar[bool]  # vLLM then puts its fields about the prompt on the response, not on each choice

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
        self._generated = self._reasoning = self._cached = 0
        self._begun: set[int] = set()
        listed = sum(len(job.prompt.tokens) * self.entries_a_prompt_token(job) for job in self.jobs)
        if listed > MAX_PROMPT_ENTRIES:
            raise RequestError(
                f"the response would list {listed:,} entries about prompts; the most is {MAX_PROMPT_ENTRIES:,}"
            )

    @abstractmethod
    def make_jobs(self) -> list[Job]:
        """n for each prompt, in the order of the choices."""

    @abstractmethod
    def choice(self, index: int, piece: Output, is_first: bool) -> Json:
        """The dialect's own fields of a choice, for a whole reply or for its next piece."""

    def entries_a_prompt_token(self, job: Job) -> int:
        alternatives = job.params.prompt_logprobs
        return int(self.body.return_token_ids) if alternatives is None else 1 + alternatives

    @classmethod
    async def handle(cls, service: Service, request: Request) -> Response:
        # Rendering and tokenising a long prompt must not stop the other streams.
        exchange = await asyncio.to_thread(cls, service, await read_body(request))
        run = Run(service, exchange.jobs, request, exchange.body.stream)
        if exchange.body.stream:
            return event_stream(exchange._events(run))
        return await asyncio.to_thread(exchange._whole, await run.outputs())

    def is_hidden(self, token: int) -> bool:
        return self.body.skip_special_tokens and self.tokenizer.is_special(token)

    def token_text(self, token: int) -> str:
        """Half a character is written as escapes, so that different tokens never read the same."""
        return self.tokenizer.token_bytes(token).decode(errors="backslashreplace")

    def _whole(self, outputs: list[Output]) -> Response:
        return json_response(self._message(dict(enumerate(outputs))) | {"usage": self._usage()})

    async def _events(self, run: Run) -> AsyncIterator[bytes]:
        try:
            async for arrived in run.pieces():
                is_large = any(piece.prompt_logprobs for piece in arrived.values())
                yield await asyncio.to_thread(self._chunks, arrived) if is_large else self._chunks(arrived)
            if self.body.stream_options.include_usage:
                yield event(self._head | {"choices": [], "usage": self._usage()})
        except EngineError as error:
            yield event(status_and_body(error)[1])
        yield b"data: [DONE]\n\n"

    def _chunks(self, arrived: dict[int, Output]) -> bytes:
        return b"".join(event(self._message({index: piece})) for index, piece in arrived.items()) or KEEP_ALIVE

    def _message(self, pieces: dict[int, Output]) -> Json:
        message: Json = self._head | {"choices": []}
        for index, piece in pieces.items():
            self._generated += len(piece.token_ids)
            self._reasoning += piece.reasoning_tokens
            self._cached += piece.cached_tokens * (index % self.body.n == 0)  # a prompt counts once, whatever n is
            is_first = index not in self._begun
            self._begun.add(index)
            choice = {"index": index, **self.choice(index, piece, is_first), "finish_reason": piece.finish_reason}
            if is_first:
                (message if self.has_one_prompt else choice).update(self._about_prompt(index, piece))
            message["choices"].append(choice | ({"token_ids": piece.token_ids} if self.body.return_token_ids else {}))
        return message

    def _about_prompt(self, index: int, piece: Output) -> Json:
        fields: Json = (
            {"prompt_token_ids": self.jobs[index].prompt.tokens.tolist()} if self.body.return_token_ids else {}
        )
        if self.body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [None, *map(self._by_token_id, piece.prompt_logprobs)]
        return fields

    def _usage(self) -> Json:
        prompt = sum(len(job.prompt.tokens) for job in self.jobs[:: self.body.n])
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning},
        }

    def _by_token_id(self, entry: TokenLogprobs) -> Json:
        top = entry.top[: self.body.prompt_logprobs]
        ranks = {token: rank for rank, (token, _) in enumerate(top, 1)}
        return {
            str(token): {"logprob": logprob, "rank": ranks.get(token), "decoded_token": self.token_text(token)}
            for token, logprob in ((entry.token, entry.logprob), *top)
        }
