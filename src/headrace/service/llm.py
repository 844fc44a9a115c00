"""The Python interface for offline inference: generate and stream without a server."""

import gc
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import ValidationError

from headrace.core.errors import EngineError, LoadError, describe_validation_error
from headrace.core.sampling import SamplingParams
from headrace.service.batch_results import BatchResults
from headrace.service.chat_keywords import parse_chat_keywords, with_schema_of_class
from headrace.service.engine_service import EngineService
from headrace.service.job_runner import JobRunner, MakeJob
from headrace.service.model_options import options_for
from headrace.service.pipeline_service import open_engine_service
from headrace.service.service import GenerationJob
from headrace.text.output import Output

PromptInput = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
BatchParams = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model that runs in this process. Calls from several threads or asyncio tasks are batched together.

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
        return _join(self._deltas(partial(self._completion_job, prompt, params), is_streamed=False))

    def chat(self, messages: Messages, params: SamplingParams | None = None, **fields: Any) -> Output:
        """Generates the assistant's next turn.

        The messages, `tools`, `tool_choice` and `response_format` are as in OpenAI's API, and the last may also be a
        pydantic class. A keyword that the API does not have is passed to the chat template as a variable.
        """
        return _join(self._deltas(partial(self._chat_job, messages, params, fields), is_streamed=False))

    def generate_batch(
        self, prompts: Iterable[PromptInput], params: BatchParams = None, *, progress: bool = True
    ) -> list[Output]:
        """Continues any number of prompts, with one set of parameters or a set for each. The outputs are in order.

        If some prompts fail, the others still run, and it then raises a BatchError that holds their outputs. With
        `progress`, a terminal shows a progress bar.
        """
        return self._run_batch(self._completion_batch(prompts, params), progress)

    def chat_batch(
        self, conversations: Iterable[Messages], params: BatchParams = None, *, progress: bool = True, **fields: Any
    ) -> list[Output]:
        """Like `generate_batch`, for the next turn of each conversation. They all get the keywords of `chat`."""
        return self._run_batch(self._chat_batch(conversations, params, fields), progress)

    def stream(
        self, prompt: PromptInput, params: SamplingParams | None = None, *, return_progress: bool = False
    ) -> Generator[Output, None, None]:
        """Like `generate`, but yields the output as deltas. Closing or dropping the iterator aborts the request.

        With `return_progress`, the first deltas have only a `prompt_progress`, which says how far the prefill is.
        """
        job = self._completion_job(prompt, params, return_progress)  # A bad prompt raises now, not at the first delta.
        return self._deltas(lambda: job, is_streamed=True)

    def stream_chat(
        self, messages: Messages, params: SamplingParams | None = None, *, return_progress: bool = False, **fields: Any
    ) -> Generator[Output, None, None]:
        """Like `chat`, but yields the output as deltas, as `stream` does."""
        job = self._chat_job(messages, params, fields, is_streamed=True, return_progress=return_progress)
        return self._deltas(lambda: job, is_streamed=True)

    # The same for asyncio. Prompts are tokenised on a worker thread, and cancelling the task aborts its requests.

    async def agenerate(self, prompt: PromptInput, params: SamplingParams | None = None) -> Output:
        """The async form of `generate`."""
        return await _ajoin(self._async_deltas(partial(self._completion_job, prompt, params), is_streamed=False))

    async def achat(self, messages: Messages, params: SamplingParams | None = None, **fields: Any) -> Output:
        """The async form of `chat`."""
        return await _ajoin(self._async_deltas(partial(self._chat_job, messages, params, fields), is_streamed=False))

    async def agenerate_batch(
        self, prompts: Iterable[PromptInput], params: BatchParams = None, *, progress: bool = True
    ) -> list[Output]:
        """The async form of `generate_batch`."""
        return await self._arun_batch(self._completion_batch(prompts, params), progress)

    async def achat_batch(
        self, conversations: Iterable[Messages], params: BatchParams = None, *, progress: bool = True, **fields: Any
    ) -> list[Output]:
        """The async form of `chat_batch`."""
        return await self._arun_batch(self._chat_batch(conversations, params, fields), progress)

    def astream(
        self, prompt: PromptInput, params: SamplingParams | None = None, *, return_progress: bool = False
    ) -> AsyncGenerator[Output, None]:
        """The async form of `stream`."""
        return self._async_deltas(partial(self._completion_job, prompt, params, return_progress), is_streamed=True)

    def astream_chat(
        self, messages: Messages, params: SamplingParams | None = None, *, return_progress: bool = False, **fields: Any
    ) -> AsyncGenerator[Output, None]:
        """The async form of `stream_chat`."""
        make_job = partial(self._chat_job, messages, params, fields, is_streamed=True, return_progress=return_progress)
        return self._async_deltas(make_job, is_streamed=True)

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

    def _completion_job(
        self, prompt: PromptInput, params: SamplingParams | None, return_progress: bool = False
    ) -> GenerationJob:
        tokenized = self._service.input_processor.process_prompt(prompt)
        return GenerationJob(tokenized, params or SamplingParams(), return_progress=return_progress)

    def _chat_job(
        self,
        messages: Messages,
        params: SamplingParams | None,
        fields: Mapping[str, Any],
        is_streamed: bool = False,
        return_progress: bool = False,
    ) -> GenerationJob:
        conversation, params = parse_chat_keywords(messages, params or SamplingParams(), fields, is_streamed)
        tokenized = self._service.input_processor.process_chat(conversation)
        return GenerationJob(tokenized, params, return_progress=return_progress)

    def _completion_batch(self, prompts: Iterable[PromptInput], params: BatchParams) -> list[MakeJob]:
        if isinstance(prompts, str):
            raise TypeError("generate_batch takes a list of prompts; use generate for one")
        return [partial(self._completion_job, *pair) for pair in _with_params(list(prompts), params)]

    def _chat_batch(
        self, conversations: Iterable[Messages], params: BatchParams, fields: Mapping[str, Any]
    ) -> list[MakeJob]:
        conversations = list(conversations)
        if conversations and all(isinstance(each, Mapping | str) for each in conversations):
            raise TypeError("chat_batch takes a list of conversations, each a list of messages; use chat for one")
        fields = with_schema_of_class(fields)  # Once is enough for the whole batch.
        return [partial(self._chat_job, *pair, fields) for pair in _with_params(conversations, params)]

    def _deltas(self, make_job: MakeJob, is_streamed: bool) -> Generator[Output, None, None]:
        with closing(JobRunner(self._service, [make_job], is_streamed).events()) as events:
            for _, delta in events:
                if not isinstance(delta, Output):
                    raise delta
                yield delta

    async def _async_deltas(self, make_job: MakeJob, is_streamed: bool) -> AsyncGenerator[Output, None]:
        async with aclosing(JobRunner(self._service, [make_job], is_streamed).async_events()) as events:
            async for _, delta in events:
                if not isinstance(delta, Output):
                    raise delta
                yield delta

    def _run_batch(self, batch: list[MakeJob], progress: bool) -> list[Output]:
        runner = JobRunner(self._service, batch, is_streamed=False)
        with BatchResults(len(batch), progress) as results, closing(runner.events()) as events:
            for event in events:
                results.add(event)
        return results.outputs()

    async def _arun_batch(self, batch: list[MakeJob], progress: bool) -> list[Output]:
        runner = JobRunner(self._service, batch, is_streamed=False)
        with BatchResults(len(batch), progress) as results:
            async with aclosing(runner.async_events()) as events:
                async for event in events:
                    results.add(event)
        return results.outputs()


def _with_params(items: list[Any], params: BatchParams) -> Iterable[tuple[Any, SamplingParams | None]]:
    """Pairs each prompt or conversation with its parameters. A mistake here is refused before anything runs."""
    params_list = list(params) if isinstance(params, Sequence) else [params] * len(items)
    if len(params_list) != len(items):
        raise ValueError(f"there are {len(params_list):,} sets of sampling parameters for {len(items):,} prompts")
    if not all(isinstance(each, SamplingParams | None) for each in params_list):
        raise TypeError("params must be a SamplingParams, or a list with one for each prompt")
    return zip(items, params_list, strict=True)


def _join(deltas: Generator[Output, None, None]) -> Output:
    output = Output()
    with closing(deltas):
        for delta in deltas:
            output.extend(delta)
    return output


async def _ajoin(deltas: AsyncGenerator[Output, None]) -> Output:
    output = Output()
    async with aclosing(deltas):
        async for delta in deltas:
            output.extend(delta)
    return output
