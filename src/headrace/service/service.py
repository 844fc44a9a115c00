"""A model that takes requests, wherever it runs. The HTTP server and `LLM` are both thin layers over this."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from headrace.core.errors import ContextLengthError, EngineError, RequestError
from headrace.core.fields import Json
from headrace.core.request import EngineOutput, GrammarSpec, Request
from headrace.core.sampling import SamplingParams
from headrace.engine.metrics import Metrics
from headrace.media.connector import MediaConnector
from headrace.models.base import ModelConfig
from headrace.models.multimodal import MultimodalProcessor
from headrace.service.defaults import GenerationDefaults
from headrace.service.input_processor import InputProcessor, TokenizedPrompt
from headrace.service.multimodal_prompts import MultimodalPrompts
from headrace.text.grammar import candidate_grammars
from headrace.text.output import Output
from headrace.text.output_parser import OutputParser
from headrace.text.structured_output_manager import StructuredOutputManager, StructuredOutputMatcher
from headrace.text.tools.formats import HERMES, TOOL_CALL_START

# Receives a job's index and its next piece, on the engine's thread.
OutputCallback = Callable[[int, Output | EngineError], None]


@dataclass(frozen=True)
class GenerationJob:
    prompt: TokenizedPrompt
    params: SamplingParams
    keep_special_tokens: bool = False  # whether special tokens appear in the text


@dataclass
class _SharedJobState:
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

    def __init__(self, name: str, folder: Path, config: ModelConfig, media_hosts: Sequence[str]) -> None:
        self.name, self._sources = name, MediaConnector(media_hosts)
        self.input_processor = InputProcessor(folder, config.vocab_size, config.max_position_embeddings)
        self.tokenizer, self._defaults = self.input_processor.tokenizer, GenerationDefaults.read(folder)
        self._eos_token_ids = self._defaults.eos_token_ids(config, self.input_processor.template, self.tokenizer)
        self.structured_output_manager = StructuredOutputManager(self.tokenizer, config.vocab_size, self._eos_token_ids)
        self._tool_call_format = self.input_processor.template.tool_call_format or HERMES

    @property
    @abstractmethod
    def status(self) -> str:
        """One of those that /health gives."""

    @property
    def is_alive(self) -> bool:
        return self.status != "stopped"

    @property
    def failure(self) -> EngineError | None:
        """One that it cannot recover from."""
        return None

    @property
    def max_model_len(self) -> int:
        return self.input_processor.max_model_len

    @abstractmethod
    def num_waiting(self, unfinished: int) -> int:
        """How many replies wait for memory, when this process has so many unfinished at any stage."""

    @abstractmethod
    def workers(self) -> list[Json]: ...

    def start(self, jobs: Sequence[GenerationJob], deliver: OutputCallback) -> Callable[[], None]:
        """Starts all of the jobs, or none if one is at fault. Returns a function that cancels what is left of them.

        It may have a grammar to compile, so it can take a moment.
        """
        call = _SharedJobState(parent_id=secrets.randbits(63))
        requests = [self._build_request(job, call, partial(deliver, index)) for index, job in enumerate(jobs)]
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

    def _set_limits(self, max_model_len: int, sight: MultimodalProcessor | None, image_tokens: int) -> None:
        """Once it is known what there is memory for."""
        multimodal = MultimodalPrompts(sight, self.tokenizer, self._sources, image_tokens) if sight else None
        self.input_processor.set_limits(max_model_len, multimodal)

    def _grammar(self, job: GenerationJob, call: _SharedJobState) -> str | None:
        structure = job.params.structured_outputs
        conversation = job.prompt.conversation
        key = (id(structure), id(conversation))
        if key not in call.grammars:
            grammars = candidate_grammars(structure, conversation, self._tool_call_format, self.tokenizer)
            call.grammars[key] = self.structured_output_manager.first_valid_grammar(grammars)
        return call.grammars[key]

    def _stop_tokens(self, params: SamplingParams, call: _SharedJobState) -> frozenset[int]:
        key = (id(params.stop_token_ids), params.ignore_eos)
        if key not in call.stop_tokens:
            listed = frozenset(self.input_processor.token_ids(params.stop_token_ids, "stop_token_ids"))
            call.stop_tokens[key] = listed if params.ignore_eos else listed | self._eos_token_ids
        return call.stop_tokens[key]

    def _build_request(
        self, job: GenerationJob, call: _SharedJobState, deliver: Callable[[Output | EngineError], None]
    ) -> Request:
        prompt, params, conversation = job.prompt, self._defaults.fill(job.params), job.prompt.conversation
        room = self.max_model_len - len(prompt.tokens)
        if room == 0 and params.max_tokens != 0:
            raise ContextLengthError(len(prompt.tokens), self.max_model_len)
        if id(params.logit_bias) not in call.checked_biases:
            self.input_processor.token_ids(params.logit_bias, "logit_bias")
            call.checked_biases.add(id(params.logit_bias))
        stop_tokens = self._stop_tokens(params, call)
        grammar = self._grammar(job, call)
        opens_call = (
            self.tokenizer.token_id(TOOL_CALL_START) if conversation and conversation.tool_choice == "none" else None
        )
        banned = () if opens_call is None else (opens_call,)
        num_forbidden = len(stop_tokens) + len(set(banned) - stop_tokens)
        if params.min_tokens and num_forbidden == self.input_processor.vocab_size:
            raise RequestError("min_tokens cannot be met when every token is a stop token", "min_tokens")
        parser = OutputParser(
            self.tokenizer, prompt.tokens, params, conversation, self._tool_call_format, job.keep_special_tokens
        )
        grammar_matcher, budget = None, params.thinking_token_budget
        if grammar or (conversation and budget is not None):
            thinking = bool(conversation) and self.tokenizer.ends_in_reasoning(prompt.tokens)
            grammar_matcher = StructuredOutputMatcher(
                self.structured_output_manager,
                GrammarSpec(grammar, budget and min(budget, room), bool(conversation), thinking),
            )

        def listen(update: EngineOutput) -> bool:
            if update.error:
                deliver(EngineError(update.error))
                return True
            try:
                piece = parser.feed(update)
            except Exception:
                deliver(EngineError("the reply could not be read; see the server's log"))
                raise
            if grammar_matcher and piece.finish_reason:
                grammar_matcher.release()
            deliver(piece)
            return piece.finish_reason is not None

        return Request(
            prompt.tokens,
            params,
            max_tokens=room if params.max_tokens is None else min(room, params.max_tokens),
            seed=secrets.randbits(64) if params.seed is None else params.seed,
            stop_tokens=stop_tokens,
            on_output=listen,
            cache_salt=params.cache_salt.encode(errors="surrogatepass"),
            message_ends=prompt.message_ends,
            images=prompt.images,
            grammar_matcher=grammar_matcher,
            banned_tokens=banned,
            parent_id=call.parent_id,
        )
