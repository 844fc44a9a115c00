"""The base class of the Chat Completions and Completions handlers, whose responses are both a list of `choices`."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain
from typing import ClassVar, TypeVar

from headrace.api.errors import openai_error
from headrace.api.handler import GenerationHandler, OutputsByJob
from headrace.api.http import large_sse_event, sse_event
from headrace.api.openai.bodies import OpenAIBody
from headrace.core.errors import EngineError, RequestError
from headrace.core.fields import Json
from headrace.core.plan import TokenLogprobs
from headrace.core.request import PromptProgress
from headrace.core.sampling import SamplingParams
from headrace.service.input_processor import TokenizedPrompt
from headrace.service.service import GenerationJob, Service
from headrace.text.output import Output

# The limit on what a response lists about its prompts, over all choices. A token id is one entry, and so is each
# log-probability.
MAX_PROMPT_ENTRIES = 4_000_000

Body = TypeVar("Body", bound=OpenAIBody)


class ChoicesHandler(GenerationHandler[Body]):
    id_prefix: ClassVar[str]
    response_object: ClassVar[str]  # The `object` field of a response that is not streamed.
    chunk_object: ClassVar[str]  # The `object` field of a streamed chunk.
    # As in vLLM, the fields about a single prompt go on the response. Otherwise they go on each choice.
    has_single_prompt: ClassVar[bool]
    empty_choice_fields: ClassVar[Json]  # What `choice_fields` would be for a chunk that adds nothing.

    def __init__(self, service: Service, body: Body) -> None:
        super().__init__(service, body)
        self.tokenizer = service.tokenizer
        self._head = {  # Every chunk, and the full response, starts with these fields.
            "id": self.id_prefix + uuid.uuid4().hex,
            "object": self.chunk_object if body.stream else self.response_object,
            "created": int(time.time()),
            "model": service.name,
        }
        self._started_choices: set[int] = set()

    @abstractmethod
    def choice_fields(self, index: int, delta: Output, is_first: bool) -> Json:
        """Returns the fields of a choice that are particular to this API, for a whole output or its next delta."""

    def jobs_for(self, prompts: list[TokenizedPrompt], choices: list[SamplingParams]) -> list[GenerationJob]:
        """Returns a job for each pair of a prompt and a choice, unless the response would be too large."""
        jobs = [
            GenerationJob(prompt, params, keep_special_tokens=not self.body.skip_special_tokens)
            for prompt in prompts
            for params in choices
        ]
        num_entries = sum(len(job.prompt.tokens) * self.entries_per_prompt_token(job) for job in jobs)
        if num_entries > MAX_PROMPT_ENTRIES:
            raise RequestError(
                f"the response would list {num_entries:,} entries about prompts; the most is {MAX_PROMPT_ENTRIES:,}"
            )
        return jobs

    def entries_per_prompt_token(self, job: GenerationJob) -> int:
        """Returns how much each token of the job's prompt counts towards MAX_PROMPT_ENTRIES."""
        if job.params.prompt_logprobs is not None:
            return 1 + job.params.prompt_logprobs
        return 1 if self.body.return_token_ids else 0

    def is_skipped(self, token: int) -> bool:
        """Returns whether this token is left out of the text, by `skip_special_tokens`."""
        return self.body.skip_special_tokens and self.tokenizer.is_special(token)

    def token_text(self, token: int) -> str:
        """Returns a token's text. Part of a character is written as escapes, so different tokens never look alike."""
        return self.tokenizer.token_bytes(token).decode(errors="backslashreplace")

    def full_response(self, outputs: OutputsByJob) -> Json:
        return self._response_body(outputs) | {"usage": self._usage()}

    @property
    def streams_progress(self) -> bool:
        return self.body.return_progress

    def progress_events(self, progress: PromptProgress) -> Iterator[bytes]:
        # As in llama.cpp, the chunk has a choice, so a client that always reads the first one goes on working.
        choice = {"index": 0, **self.empty_choice_fields, "logprobs": None, "finish_reason": None}
        yield sse_event(self._head | {"choices": [choice], "prompt_progress": asdict(progress)})

    def delta_events(self, deltas: OutputsByJob) -> Iterator[bytes]:
        for index, delta in deltas.items():
            if self.is_large({index: delta}):
                yield from large_sse_event(self._response_body({index: delta}))
            else:
                yield sse_event(self._response_body({index: delta}))

    def is_large(self, deltas: OutputsByJob) -> bool:
        # A choice's first chunk may list its whole prompt.
        new_choices = deltas.keys() - self._started_choices
        lists_prompt = any(self.entries_per_prompt_token(self.jobs[index]) > 0 for index in new_choices)
        return lists_prompt or super().is_large(deltas)

    def keep_alive(self) -> Iterator[bytes]:
        yield b": keep-alive\n\n"

    def closing(self, error: EngineError | None) -> Iterator[bytes]:
        if error:
            yield sse_event(openai_error(error))
        elif self.body.stream_options.include_usage:
            yield sse_event(self._head | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _response_body(self, deltas: OutputsByJob) -> Json:
        """Returns a chunk or a full response, without its usage."""
        body: Json = self._head | {"choices": []}
        for index, delta in deltas.items():
            is_first = index not in self._started_choices
            self._started_choices.add(index)
            fields = self.choice_fields(index, delta, is_first)
            choice = {"index": index, **fields, "finish_reason": delta.finish_reason}
            if is_first and self.has_single_prompt:
                body |= self._prompt_fields(index, delta)
            elif is_first:
                choice |= self._prompt_fields(index, delta)
            if self.body.return_token_ids:
                choice["token_ids"] = iter(delta.token_ids)
            body["choices"].append(choice)
        if self.body.timings_per_token:
            body["timings"] = self._timings()
        return body

    def _timings(self) -> Json:
        """Returns the counts and speeds so far, under llama.cpp's names."""
        stats = self.stats
        progress = stats.progress or PromptProgress(stats.num_prompt_tokens, 0, 0, 0)
        return {
            "cache_n": progress.cache,
            "prompt_n": progress.processed - progress.cache,
            "prompt_ms": progress.time_ms,
            "prompt_per_second": progress.tokens_per_second,
            "predicted_n": self.num_output_tokens,
            "predicted_ms": 1000 * stats.decode_seconds,
            "predicted_per_second": stats.decode_tokens_per_second,
        }

    def _prompt_fields(self, index: int, delta: Output) -> Json:
        fields: Json = {}
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = self.jobs[index].prompt.tokens
        if self.body.prompt_logprobs is not None:
            # The first token of a prompt has no log-probability.
            fields["prompt_logprobs"] = chain([None], map(self._prompt_logprobs_entry, delta.prompt_logprobs))
        return fields

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.num_prompt_tokens,
            "completion_tokens": self.num_output_tokens,
            "total_tokens": self.num_prompt_tokens + self.num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.num_cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.num_reasoning_tokens},
        }

    def _prompt_logprobs_entry(self, entry: TokenLogprobs) -> Json:
        """Returns one position of `prompt_logprobs` in vLLM's form, which is an object keyed by token id."""
        top = entry.top[: self.body.prompt_logprobs]
        ranks = {token: rank for rank, (token, _) in enumerate(top, 1)}
        return {
            str(token): {"logprob": logprob, "rank": ranks.get(token), "decoded_token": self.token_text(token)}
            for token, logprob in ((entry.token, entry.logprob), *top)
        }
