"""The Python interface: generate and stream without a server."""

import gc
import weakref
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

import torch
from pydantic import ValidationError

from headrace.core.errors import EngineError, LoadError, describe_validation_error
from headrace.core.options import Options
from headrace.core.sampling import SamplingParams
from headrace.service.chat_keywords import parse_chat_keywords
from headrace.service.local import LocalService
from headrace.service.service import GenerationJob
from headrace.text.output import Output

Prompt = str | Sequence[int]
Message = Mapping[str, Any]


class LLM:
    """A model in this process. Calls from several threads are batched together.

    `model` is a hub name or a folder. The keywords are the flags of `headrace serve` that concern the model,
    with underscores; docs/usage.md lists them.
    """

    def __init__(self, model: str | Path, **options: Any) -> None:
        try:
            self._running: LocalService | None = LocalService(model, Options(**options))
        except ValidationError as error:
            raise LoadError(describe_validation_error(error)) from error
        self._close = weakref.finalize(self, self._service.close)
        self.max_model_len = self._service.max_model_len

    @property
    def _service(self) -> LocalService:
        if not self._running:
            raise EngineError("the model has been closed")
        return self._running

    def generate(self, prompt: Prompt, params: SamplingParams | None = None) -> Output:
        """Continues a text or a list of token ids."""
        return self.generate_batch([prompt], params)[0]

    def generate_batch(
        self, prompts: Sequence[Prompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Output]:
        """Continues several prompts at once, with one set of parameters or a set for each."""
        if isinstance(prompts, str):
            raise TypeError("generate_batch takes a list of prompts; use generate for one")
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        return self._gather([self._completion(prompt, own) for prompt, own in zip(prompts, each, strict=True)])

    def chat(self, messages: Sequence[Message], params: SamplingParams | None = None, **fields: Any) -> Output:
        """The assistant's next turn. Messages, `tools`, `tool_choice` and `response_format` are as in OpenAI's API.

        A keyword that the API does not have is a variable for the template.
        """
        return self._gather([self._turn(messages, params, fields, is_streamed=False)])[0]

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Generator[Output, None, None]:
        """As `generate`, in pieces. Closing the iterator, or dropping it, cancels the request."""
        return (piece for _, piece in self._pieces([self._completion(prompt, params)]))

    def stream_chat(
        self, messages: Sequence[Message], params: SamplingParams | None = None, **fields: Any
    ) -> Generator[Output, None, None]:
        """As `chat`, in pieces."""
        return (piece for _, piece in self._pieces([self._turn(messages, params, fields, is_streamed=True)]))

    def close(self) -> None:
        """Stops the engine and frees its memory. Requests that are still running raise EngineError."""
        self._close()
        self._running = None
        gc.collect()  # the prefix tree's nodes point both ways
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _completion(self, prompt: Prompt, params: SamplingParams | None) -> GenerationJob:
        return GenerationJob(self._service.input_processor.raw(prompt), params or SamplingParams())

    def _turn(
        self, messages: Sequence[Message], params: SamplingParams | None, fields: Mapping[str, Any], is_streamed: bool
    ) -> GenerationJob:
        conversation, params = parse_chat_keywords(messages, params or SamplingParams(), fields, is_streamed)
        return GenerationJob(self._service.input_processor.chat(conversation), params)

    def _gather(self, jobs: list[GenerationJob]) -> list[Output]:
        outputs = [Output() for _ in jobs]
        for index, piece in self._pieces(jobs):
            outputs[index].extend(piece)
        return outputs

    def _pieces(self, jobs: list[GenerationJob]) -> Generator[tuple[int, Output], None, None]:
        arrived: SimpleQueue[tuple[int, Output | EngineError]] = SimpleQueue()
        cancel, unfinished = self._service.start(jobs, lambda index, piece: arrived.put((index, piece))), len(jobs)
        begun: set[int] = set()
        try:
            while unfinished:
                index, piece = arrived.get()
                if isinstance(piece, EngineError):
                    raise piece
                if index not in begun:
                    begun.add(index)
                    piece.prompt_token_ids = jobs[index].prompt.tokens.tolist()
                    piece.prompt_logprobs = list(piece.prompt_logprobs)
                unfinished -= piece.finish_reason is not None
                yield index, piece
        finally:
            cancel()
