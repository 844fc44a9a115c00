"""A running model. The HTTP server and `LLM` are both thin layers over this."""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.cache.state_cache import StateCache
from headrace.core.errors import EngineError, RequestError
from headrace.core.options import Options
from headrace.core.request import Request, Update
from headrace.core.sampling import SamplingParams
from headrace.core.state import PAGE_TOKENS
from headrace.core.system import resident_memory
from headrace.engine.engine import Engine
from headrace.engine.metrics import Metrics
from headrace.engine.thread import EngineThread
from headrace.scheduler.scheduler import Limits, Scheduler
from headrace.service.defaults import GenerationDefaults
from headrace.service.loading import Loader
from headrace.text.chat import ChatTemplate, Message
from headrace.text.reply import Output, ReplyParser
from headrace.text.tokenizer import Tokenizer

# Receives a job's index and its next piece, on the engine's thread.
Deliver = Callable[[int, Output | EngineError], None]


@dataclass(frozen=True)
class Job:
    prompt: Sequence[int]
    params: SamplingParams
    chat: bool = False
    keep_special: bool = False  # whether special tokens appear in the text


class Service:
    def __init__(
        self, model: str | Path, options: Options, name: str | None = None, owns_process: bool = False
    ) -> None:
        """With `owns_process`, the memory that the process already holds counts against `options.memory`."""
        self.name = name or str(model)
        loader = Loader(model, options)
        folder, config = loader.folder.path, loader.architecture.config
        self.tokenizer = Tokenizer(folder)
        self.template = ChatTemplate(folder, self.tokenizer)
        self._defaults = GenerationDefaults.read(folder)
        self._vocabulary = range(config.vocab_size)
        end_of_turn = self.tokenizer.token_id(self.template.special_tokens.get("eos_token", ""))
        endings = (
            ids if isinstance(ids, list) else [ids] for ids in (config.eos_token_id, self._defaults.eos_token_id)
        )
        self._end_tokens = {
            t for ids in (*endings, [end_of_turn]) for t in ids if t is not None and t in self._vocabulary
        }

        loaded = loader.load(resident_memory() if owns_process else 0)
        self.max_model_len = loaded.max_model_len
        scheduler = Scheduler(StateCache(loaded.layout, loaded.blocks), Limits())
        self.metrics = Metrics(self.name, scheduler)
        self.metrics.describe_rank(0, loaded.weight_bytes, loaded.layout.page_bytes / PAGE_TOKENS)
        self.engine = Engine(scheduler, loaded.runner, self.metrics)
        self._thread = EngineThread(self.engine)

    @property
    def alive(self) -> bool:
        return self._thread.alive

    def encode(self, prompt: str | Sequence[int], framed: bool = True) -> Sequence[int]:
        """A raw prompt is tokenised as written, markers included."""
        if not isinstance(prompt, str):
            return prompt
        return self.tokenizer.encode(self._not_hopeless(prompt), framed=framed)

    def encode_chat(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> Sequence[int]:
        return self.tokenizer.encode(self._not_hopeless(self.template.render(messages, variables)))

    def start(self, jobs: Sequence[Job], deliver: Deliver) -> Callable[[], None]:
        """Starts all of the jobs, or none if one is at fault. Returns a function that cancels what is left of them."""
        requests = [self._request(job, index, deliver) for index, job in enumerate(jobs)]
        self._thread.submit(requests)
        return lambda: self._thread.cancel(requests)

    def close(self) -> None:
        self._thread.close()

    def _request(self, job: Job, index: int, deliver: Deliver) -> Request:
        prompt, params = tuple(job.prompt), self._defaults.fill(job.params)
        if not prompt:
            raise RequestError("the prompt must not be empty", "prompt")
        room = self.max_model_len - len(prompt)
        if room < (params.max_tokens != 0):
            raise self._too_long(f"{len(prompt)} tokens and leaves no room for a reply")
        for field, tokens in (
            ("prompt", prompt),
            ("logit_bias", params.logit_bias),
            ("stop_token_ids", params.stop_token_ids),
        ):
            self._check_tokens(field, tokens)
        parser = ReplyParser(self.tokenizer, prompt, params.stop_strings, chat=job.chat, keep_special=job.keep_special)

        def listen(update: Update) -> bool:
            if update.error:
                deliver(index, EngineError(update.error))
                return True
            deliver(index, piece := parser.feed(update))
            return piece.finish_reason is not None

        return Request(
            prompt,
            params,
            max_tokens=room if params.max_tokens is None else min(room, params.max_tokens),
            seed=secrets.randbits(64) if params.seed is None else params.seed,
            stop_tokens=frozenset((*params.stop_token_ids, *(() if params.ignore_eos else self._end_tokens))),
            listener=listen,
        )

    def _check_tokens(self, field: str, tokens: Iterable[int]) -> None:
        for token in set(tokens):
            if not isinstance(token, int) or token not in self._vocabulary:
                raise RequestError(f"{field} holds {token!r}; token ids run from 0 to {self._vocabulary[-1]}", field)

    def _not_hopeless(self, text: str) -> str:
        """Refuses, without the seconds that tokenising it would take, a text that cannot possibly fit."""
        if len(text) > self.max_model_len * self.tokenizer.longest_token:
            raise self._too_long(f"{len(text)} characters")
        return text

    def _too_long(self, size: str) -> RequestError:
        message = f"This model's maximum context length is {self.max_model_len} tokens, but the prompt has {size}"
        return RequestError(message, "prompt", "context_length_exceeded")
