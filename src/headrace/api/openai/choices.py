"""A response that is a list of choices: all that chat and completions have in common."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from itertools import chain
from typing import ClassVar, TypeVar

from headrace.api.errors import openai_error
from headrace.api.handler import GenerationHandler, OutputsByJob
from headrace.api.http import large_sse_event, sse_event
from headrace.api.openai.bodies import OpenAIBody
from headrace.core.errors import EngineError, RequestError
from headrace.core.fields import Json
from headrace.core.plan import TokenLogprobs
from headrace.core.sampling import SamplingParams
from headrace.service.input_processor import TokenizedPrompt
from headrace.service.service import GenerationJob, Service
from headrace.text.output import Output

MAX_PROMPT_ENTRIES = 4_000_000  # over all choices: token ids, and log-probabilities with their alternatives

Body = TypeVar("Body", bound=OpenAIBody)


class ChoicesHandler(GenerationHandler[Body]):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    has_single_prompt: ClassVar[bool]  # vLLM then puts its fields about the prompt on the response, not on each choice

    def __init__(self, service: Service, body: Body) -> None:
        super().__init__(service, body)
        self.tokenizer = service.tokenizer
        self._head = {
            "id": self.id_prefix + uuid.uuid4().hex,
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": service.name,
        }
        self._begun: set[int] = set()

    @abstractmethod
    def choice(self, index: int, piece: Output, is_first: bool) -> Json:
        """The dialect's own fields of a choice, for a whole reply or for its next piece."""

    def jobs_of(self, prompts: list[TokenizedPrompt], choices: list[SamplingParams]) -> list[GenerationJob]:
        jobs = [
            GenerationJob(prompt, params, not self.body.skip_special_tokens) for prompt in prompts for params in choices
        ]
        if (
            listed := sum(len(job.prompt.tokens) * self.entries_a_prompt_token(job) for job in jobs)
        ) > MAX_PROMPT_ENTRIES:
            raise RequestError(
                f"the response would list {listed:,} entries about prompts; the most is {MAX_PROMPT_ENTRIES:,}"
            )
        return jobs

    def entries_a_prompt_token(self, job: GenerationJob) -> int:
        alternatives = job.params.prompt_logprobs
        return int(self.body.return_token_ids) if alternatives is None else 1 + alternatives

    def is_hidden(self, token: int) -> bool:
        return self.body.skip_special_tokens and self.tokenizer.is_special(token)

    def token_text(self, token: int) -> str:
        """Half a character is written as escapes, so that different tokens never read the same."""
        return self.tokenizer.token_bytes(token).decode(errors="backslashreplace")

    def whole(self, outputs: OutputsByJob) -> Json:
        return self._message(outputs) | {"usage": self._usage()}

    def events(self, arrived: OutputsByJob) -> Iterator[bytes]:
        for index, piece in arrived.items():
            if self.is_large({index: piece}):
                yield from large_sse_event(self._message({index: piece}))
            else:
                yield sse_event(self._message({index: piece}))

    def is_large(self, arrived: OutputsByJob) -> bool:
        first_pieces = arrived.keys() - self._begun
        return super().is_large(arrived) or any(self.entries_a_prompt_token(self.jobs[index]) for index in first_pieces)

    def keep_alive(self) -> Iterator[bytes]:
        yield b": keep-alive\n\n"

    def closing(self, error: EngineError | None) -> Iterator[bytes]:
        if error:
            yield sse_event(openai_error(error))
        elif self.body.stream_options.include_usage:
            yield sse_event(self._head | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _message(self, pieces: OutputsByJob) -> Json:
        message: Json = self._head | {"choices": []}
        for index, piece in pieces.items():
            is_first = index not in self._begun
            self._begun.add(index)
            choice = {"index": index, **self.choice(index, piece, is_first), "finish_reason": piece.finish_reason}
            if is_first:
                (message if self.has_single_prompt else choice).update(self._about_prompt(index, piece))
            message["choices"].append(
                choice | ({"token_ids": iter(piece.token_ids)} if self.body.return_token_ids else {})
            )
        return message

    def _about_prompt(self, index: int, piece: Output) -> Json:
        fields: Json = {}
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = self.jobs[index].prompt.tokens
        if self.body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = chain([None], map(self._by_token_id, piece.prompt_logprobs))
        return fields

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.generated,
            "total_tokens": self.prompt_tokens + self.generated,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }

    def _by_token_id(self, entry: TokenLogprobs) -> Json:
        top = entry.top[: self.body.prompt_logprobs]
        ranks = {token: rank for rank, (token, _) in enumerate(top, 1)}
        return {
            str(token): {"logprob": logprob, "rank": ranks.get(token), "decoded_token": self.token_text(token)}
            for token, logprob in ((entry.token, entry.logprob), *top)
        }
