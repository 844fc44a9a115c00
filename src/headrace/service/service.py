"""A model that takes requests, wherever it runs. The HTTP server and `LLM` are both thin layers over this."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from headrace.core.errors import ContextError, EngineError, RequestError
from headrace.core.fields import Json
from headrace.core.request import Request, Rules, Update
from headrace.core.sampling import SamplingParams
from headrace.core.structure import StructuredOutputs
from headrace.engine.metrics import Metrics
from headrace.media.sources import Sources
from headrace.models.base import TextConfig
from headrace.models.sight import Sight
from headrace.service.defaults import GenerationDefaults
from headrace.service.prompts import Prompt, Prompts
from headrace.service.showing import Showing
from headrace.text.grammar import answer_grammars
from headrace.text.guide import Guides, ReplyGuide
from headrace.text.output import Output
from headrace.text.reply import ReplyParser
from headrace.text.tools.formats import HERMES, OPEN

# Receives a job's index and its next piece, on the engine's thread.
Deliver = Callable[[int, Output | EngineError], None]


@dataclass(frozen=True)
class Job:
    prompt: Prompt
    params: SamplingParams
    keep_special: bool = False  # whether special tokens appear in the text


class Service(ABC):
    """Turns jobs into requests, and their updates into text. A subclass runs the requests."""

    metrics: Metrics

    def __init__(self, name: str, folder: Path, config: TextConfig, media_hosts: Sequence[str]) -> None:
        self.name, self._sources = name, Sources(media_hosts)
        self.prompts = Prompts(folder, config.vocab_size, config.max_position_embeddings)
        self.tokenizer, self._defaults = self.prompts.tokenizer, GenerationDefaults.read(folder)
        self._end_tokens = self._defaults.end_tokens(config, self.prompts.template, self.tokenizer)
        self.guides = Guides(self.tokenizer, config.vocab_size, self._end_tokens)
        self._call_format = self.prompts.template.call_format or HERMES

    @property
    @abstractmethod
    def status(self) -> str:
        """One of those that /health gives."""

    @property
    def alive(self) -> bool:
        return self.status != "stopped"

    @property
    def failure(self) -> EngineError | None:
        """One that it cannot recover from."""
        return None

    @property
    def max_model_len(self) -> int:
        return self.prompts.max_model_len

    @abstractmethod
    def waiting(self, unfinished: int) -> int:
        """How many replies wait for memory, when this process has so many unfinished at any stage."""

    @abstractmethod
    def workers(self) -> list[Json]: ...

    def start(self, jobs: Sequence[Job], deliver: Deliver) -> Callable[[], None]:
        """Starts all of the jobs, or none if one is at fault. Returns a function that cancels what is left of them.

        It may have a grammar to compile, so it can take a moment.
        """
        grammar = cache(self._grammar)
        parent_id = secrets.randbits(63)
        requests = [
            self._request(job, grammar(job.prompt, job.params.structured_outputs), partial(deliver, index), parent_id)
            for index, job in enumerate(jobs)
        ]
        self._submit(requests)
        return lambda: self._cancel(requests)

    @abstractmethod
    def close(self) -> None:
        """Fails the requests that are still running, and writes what the disk tier lacks."""

    @abstractmethod
    def _submit(self, requests: Sequence[Request]) -> None: ...

    @abstractmethod
    def _cancel(self, requests: Sequence[Request]) -> None:
        """They may have ended, and so may the service."""

    def _set_limits(self, max_model_len: int, sight: Sight | None, picture_tokens: int) -> None:
        """Once it is known what there is memory for."""
        self.prompts.max_model_len = max_model_len
        if sight:
            self.prompts.showing = Showing(sight, self.tokenizer, self._sources, picture_tokens)

    def _grammar(self, prompt: Prompt, structure: StructuredOutputs | None) -> str | None:
        return self.guides.choose(answer_grammars(structure, prompt.conversation, self._call_format, self.tokenizer))

    def _request(
        self, job: Job, grammar: str | None, deliver: Callable[[Output | EngineError], None], parent_id: int
    ) -> Request:
        prompt, params, conversation = job.prompt, self._defaults.fill(job.params), job.prompt.conversation
        room = self.max_model_len - len(prompt.tokens)
        if room == 0 and params.max_tokens != 0:
            raise ContextError(len(prompt.tokens), self.max_model_len)
        self.prompts.token_ids(params.logit_bias, "logit_bias")
        stop_tokens = {*self.prompts.token_ids(params.stop_token_ids, "stop_token_ids")}
        stop_tokens |= set() if params.ignore_eos else self._end_tokens
        opens_call = self.tokenizer.token_id(OPEN) if conversation and conversation.tool_choice == "none" else None
        banned = () if opens_call is None else (opens_call,)
        if params.min_tokens and len(stop_tokens.union(banned)) == self.prompts.vocab_size:
            raise RequestError("min_tokens cannot be met when every token is a stop token", "min_tokens")
        parser = ReplyParser(self.tokenizer, prompt.tokens, params, conversation, self._call_format, job.keep_special)
        guide, budget = None, params.thinking_token_budget
        if grammar or (conversation and budget is not None):
            thinking = bool(conversation) and self.tokenizer.ends_in_thought(prompt.tokens)
            guide = ReplyGuide(self.guides, Rules(grammar, budget and min(budget, room), bool(conversation), thinking))

        def listen(update: Update) -> bool:
            if update.error:
                deliver(EngineError(update.error))
                return True
            try:
                piece = parser.feed(update)
            except Exception:
                deliver(EngineError("the reply could not be read; see the server's log"))
                raise
            deliver(piece)
            return piece.finish_reason is not None

        return Request(
            prompt.tokens,
            params,
            max_tokens=room if params.max_tokens is None else min(room, params.max_tokens),
            seed=secrets.randbits(64) if params.seed is None else params.seed,
            stop_tokens=frozenset(stop_tokens),
            listener=listen,
            salt=params.cache_salt.encode(errors="surrogatepass"),
            boundaries=prompt.boundaries,
            pictures=prompt.pictures,
            guide=guide,
            banned=banned,
            parent_id=parent_id,
        )
