"""The Python interface for offline inference: generate and stream without a server."""

import gc
import weakref
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

import torch
from pydantic import ValidationError

from headrace.core.errors import EngineError, LoadError, describe_validation_error
from headrace.core.sampling import SamplingParams
from headrace.service.chat_keywords import parse_chat_keywords
from headrace.service.engine_service import EngineService
from headrace.service.model_options import options_for
from headrace.service.pipeline_service import open_engine_service
from headrace.service.service import GenerationJob
from headrace.text.output import Output

PromptInput = str | Sequence[int]
MessageInput = Mapping[str, Any]


class LLM:
    """A model that runs in this process. Calls from several threads are batched together.

    `model` is a hub name, a folder or a GGUF file. The keywords are the flags of `headrace serve` that concern the
    model, with underscores; docs/usage.md lists them.
    """

    def __init__(self, model: str | Path, **options: Any) -> None:
        try:
            self._open_service: EngineService | None = open_engine_service(model, options_for(model, options))
        except ValidationError as error:
            raise LoadError(describe_validation_error(error)) from error
        self._close_service = weakref.finalize(self, self._service.close)
        self.max_model_len = self._service.max_model_len

    @property
    def _service(self) -> EngineService:
        if not self._open_service:
            raise EngineError("the model has been closed")
        return self._open_service

    def generate(self, prompt: PromptInput, params: SamplingParams | None = None) -> Output:
        """Continues a text or a list of token ids."""
        return self.generate_batch([prompt], params)[0]

    def generate_batch(
        self, prompts: Sequence[PromptInput], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Output]:
        """Continues several prompts at once, with one set of parameters or a set for each."""
        if isinstance(prompts, str):
            raise TypeError("generate_batch takes a list of prompts; use generate for one")
        params_list = params if isinstance(params, Sequence) else [params] * len(prompts)
        jobs = [self._completion_job(*pair) for pair in zip(prompts, params_list, strict=True)]
        return self._run_to_completion(jobs)

    def chat(self, messages: Sequence[MessageInput], params: SamplingParams | None = None, **fields: Any) -> Output:
        """Generates the assistant's next turn.

        The messages, `tools`, `tool_choice` and `response_format` are as in OpenAI's API. A keyword that the API does
        not have is passed to the chat template as a variable.
        """
        job = self._chat_job(messages, params, fields, is_streamed=False)
        return self._run_to_completion([job])[0]

    def stream(
        self, prompt: PromptInput, params: SamplingParams | None = None, *, return_progress: bool = False
    ) -> Generator[Output, None, None]:
        """Like `generate`, but yields the output as deltas. Closing or dropping the iterator aborts the request.

        With `return_progress`, the first deltas have only a `prompt_progress`, which says how far the prefill is.
        """
        job = replace(self._completion_job(prompt, params), return_progress=return_progress)
        return (delta for _, delta in self._iter_deltas([job]))

    def stream_chat(
        self,
        messages: Sequence[MessageInput],
        params: SamplingParams | None = None,
        *,
        return_progress: bool = False,
        **fields: Any,
    ) -> Generator[Output, None, None]:
        """Like `chat`, but yields the output as deltas, as `stream` does."""
        job = replace(self._chat_job(messages, params, fields, is_streamed=True), return_progress=return_progress)
        return (delta for _, delta in self._iter_deltas([job]))

    def close(self) -> None:
        """Stops the engine and frees its memory. Requests that are still running raise EngineError."""
        self._close_service()
        self._open_service = None
        gc.collect()  # The radix tree's nodes form reference cycles, which only the collector frees.
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _completion_job(self, prompt: PromptInput, params: SamplingParams | None) -> GenerationJob:
        return GenerationJob(self._service.input_processor.process_prompt(prompt), params or SamplingParams())

    def _chat_job(
        self,
        messages: Sequence[MessageInput],
        params: SamplingParams | None,
        fields: Mapping[str, Any],
        is_streamed: bool,
    ) -> GenerationJob:
        conversation, params = parse_chat_keywords(messages, params or SamplingParams(), fields, is_streamed)
        return GenerationJob(self._service.input_processor.process_chat(conversation), params)

    def _run_to_completion(self, jobs: list[GenerationJob]) -> list[Output]:
        outputs = [Output() for _ in jobs]
        for index, delta in self._iter_deltas(jobs, is_streamed=False):
            outputs[index].extend(delta)
        return outputs

    def _iter_deltas(
        self, jobs: list[GenerationJob], is_streamed: bool = True
    ) -> Generator[tuple[int, Output], None, None]:
        """Starts the jobs, and yields each delta with its job's index. Leaving early aborts the unfinished jobs."""
        queue: SimpleQueue[tuple[int, Output | EngineError]] = SimpleQueue()
        abort = self._service.start(jobs, lambda index, delta: queue.put((index, delta)), is_streamed)
        num_unfinished = len(jobs)
        started: set[int] = set()
        try:
            while num_unfinished:
                index, delta = queue.get()
                if isinstance(delta, EngineError):
                    raise delta
                if index not in started and not delta.prompt_progress:
                    started.add(index)
                    delta.prompt_token_ids = jobs[index].prompt.tokens.tolist()
                    delta.prompt_logprobs = list(delta.prompt_logprobs)
                if delta.finish_reason is not None:
                    num_unfinished -= 1
                yield index, delta
        finally:
            abort()
