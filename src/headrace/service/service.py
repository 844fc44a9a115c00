"""A model that takes requests, wherever it runs. The HTTP server and `LLM` are both thin layers over this."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from headrace.core.errors import ContextError, EngineError, RequestError
from headrace.core.fields import Json
from headrace.core.request import Request, Rules, Update
from headrace.core.sampling import SamplingParams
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


@dataclass
class _Call:
    """What the jobs of one call have in common, so that it is checked and held once and not for each of 1,024 choices.

    The keys are the ids of objects that the jobs hold.
    """

    parent_id: int
    grammars: dict[tuple[int, int], str | None] = field(default_factory=dict)
    stop_tokens: dict[tuple[int, bool], frozenset[int]] = field(default_factory=dict)
    checked_biases: set[int] = field(default_factory=set)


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
        call = _Call(parent_id=secrets.randbits(63))
        requests = [self._request(job, call, partial(deliver, index)) for index, job in enumerate(jobs)]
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

    def _grammar(self, job: Job, call: _Call) -> str | None:
        structure = job.params.structured_outputs
        conversation = job.prompt.conversation
        key = (id(structure), id(conversation))
        if key not in call.grammars:
            grammars = answer_grammars(structure, conversation, self._call_format, self.tokenizer)
            call.grammars[key] = self.guides.choose(grammars)
        return call.grammars[key]

    def _stop_tokens(self, params: SamplingParams, call: _Call) -> frozenset[int]:
        key = (id(params.stop_token_ids), params.ignore_eos)
        if key not in call.stop_tokens:
            listed = frozenset(self.prompts.token_ids(params.stop_token_ids, "stop_token_ids"))
            call.stop_tokens[key] = listed if params.ignore_eos else listed | self._end_tokens
        return call.stop_tokens[key]

    def _request(self, job: Job, call: _Call, deliver: Callable[[Output | EngineError], None]) -> Request:
        prompt, params, conversation = job.prompt, self._defaults.fill(job.params), job.prompt.conversation
        room = self.max_model_len - len(prompt.tokens)
        if room == 0 and params.max_tokens != 0:
            raise ContextError(len(prompt.tokens), self.max_model_len)
        if id(params.logit_bias) not in call.checked_biases:
            self.prompts.token_ids(params.logit_bias, "logit_bias")
            call.checked_biases.add(id(params.logit_bias))
        stop_tokens = self._stop_tokens(params, call)
        grammar = self._grammar(job, call)
        opens_call = self.tokenizer.token_id(OPEN) if conversation and conversation.tool_choice == "none" else None
        banned = () if opens_call is None else (opens_call,)
        num_forbidden = len(stop_tokens) + len(set(banned) - stop_tokens)
        if params.min_tokens and num_forbidden == self.prompts.vocab_size:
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
            if guide and piece.finish_reason:
                guide.release()
            deliver(piece)
            return piece.finish_reason is not None

        return Request(
            prompt.tokens,
            params,
            max_tokens=room if params.max_tokens is None else min(room, params.max_tokens),
            seed=secrets.randbits(64) if params.seed is None else params.seed,
            stop_tokens=stop_tokens,
            listener=listen,
            salt=params.cache_salt.encode(errors="surrogatepass"),
            boundaries=prompt.boundaries,
            pictures=prompt.pictures,
            guide=guide,
            banned=banned,
            parent_id=call.parent_id,
        )
