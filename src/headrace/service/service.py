"""A model that takes requests, wherever it runs. The HTTP server and `LLM` are both thin layers over this."""

import secrets
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from headrace.core.errors import ContextLengthError, EngineError, RequestError
from headrace.core.fields import Json
from headrace.core.hooks import Hooks
from headrace.core.load import MemoryUse
from headrace.core.options import Options
from headrace.core.request import EngineOutput, GrammarSpec, Request
from headrace.core.sampling import SamplingParams
from headrace.engine.metrics import Metrics
from headrace.media.connector import MediaConnector
from headrace.models.base import ModelConfig
from headrace.models.multimodal import MultimodalProcessor
from headrace.service.defaults import GenerationDefaults
from headrace.service.input_processor import InputProcessor, TokenizedPrompt
from headrace.service.multimodal_prompts import MultimodalPrompts
from headrace.service.output_processor import OutputProcessor, RequestParser
from headrace.text.grammar import candidate_grammars
from headrace.text.output import Output
from headrace.text.output_parser import OutputParser
from headrace.text.structured_output_manager import StructuredOutputManager, StructuredOutputMatcher
from headrace.text.tools.formats import GRANITE_CALLS_START, HERMES, TOOL_CALL_START

# Receives a job's index and the next piece of its output, on one of the output processor's threads. A piece that
# reports a prefill's progress comes on the engine's thread, which waits for the callback.
OutputCallback = Callable[[int, Output | EngineError], None]


@dataclass(frozen=True)
class GenerationJob:
    prompt: TokenizedPrompt
    params: SamplingParams
    keep_special_tokens: bool = False  # Whether special tokens appear in the output's text.
    return_progress: bool = False  # Whether pieces with only a `prompt_progress` are delivered during the prefill.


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
    """Turns jobs into engine requests, and the engine's outputs into text. A subclass runs the requests."""

    metrics: Metrics

    def __init__(
        self, name: str, folder: Path, config: ModelConfig, options: Options, media_hosts: Sequence[str]
    ) -> None:
        self.name = name  # The name in responses and metrics.
        self.aliases: Sequence[str] = ()  # Other names by which a request may ask for the model.
        self.hooks = Hooks()
        self.input_processor = InputProcessor(
            folder, config.vocab_size, config.max_position_embeddings, self.hooks, options
        )
        self.tokenizer = self.input_processor.tokenizer
        template = self.input_processor.template
        self._media_connector = MediaConnector(media_hosts)
        self.generation_defaults = GenerationDefaults.read(folder, options.override_generation_config)
        self._eos_token_ids = self.generation_defaults.eos_token_ids(config, template, self.tokenizer)
        self.structured_output_manager = StructuredOutputManager(self.tokenizer, config.vocab_size, self._eos_token_ids)
        self._tool_call_format = template.tool_call_format or HERMES
        self._output_processor = OutputProcessor()
        weakref.finalize(self, self._output_processor.close)

    @property
    @abstractmethod
    def status(self) -> str:
        """The status that /health reports, such as `ready` or `busy`."""

    @property
    def names(self) -> list[str]:
        return [self.name, *self.aliases]

    @property
    def is_alive(self) -> bool:
        return self.status != "stopped"

    @property
    def failure(self) -> EngineError | None:
        """The error that has stopped the service for good, if there is one."""
        return None

    @property
    def max_model_len(self) -> int:
        return self.input_processor.max_model_len

    @abstractmethod
    def num_waiting(self, unfinished: int) -> int:
        """How many requests are not running, given that this process has `unfinished` of them at any stage."""

    @abstractmethod
    def workers(self) -> list[Json]:
        """The processes that run the model, as /workers lists them."""

    @abstractmethod
    def memory_use(self) -> MemoryUse: ...

    def start(
        self,
        jobs: Sequence[GenerationJob],
        deliver: OutputCallback,
        is_streamed: bool = True,
        parent_id: int | None = None,
        on_invalid: Callable[[int, RequestError], None] | None = None,
    ) -> Callable[[], None]:
        """Starts all of the jobs, or none if one is invalid. Returns a function that aborts what is left of them.

        It may have to compile a grammar, so it can take a moment. Unless `is_streamed`, the caller wants only
        whole outputs, and the deltas before the last may come late. Starts with the same `parent_id` are scheduled as
        one call. With `on_invalid`, an invalid job's index and error go there, and the other jobs start.
        """
        with self.hooks.span("submit"):
            shared = _SharedJobState(parent_id=secrets.randbits(63) if parent_id is None else parent_id)
            call_outputs = self._output_processor.new_call()
            started: list[tuple[Request, RequestParser]] = []
            for index, job in enumerate(jobs):
                try:
                    outputs = RequestParser(call_outputs, self._build_parser(job), partial(deliver, index), is_streamed)
                    started.append((self._build_request(job, shared, outputs), outputs))
                except RequestError as error:
                    if on_invalid is None:
                        raise
                    on_invalid(index, error)
            self._submit([request for request, _ in started])
        # A request that its parser has finished ends by itself, and so counts as stopped and not as aborted.
        return lambda: self._cancel([request for request, outputs in started if not outputs.is_finished])

    @abstractmethod
    def close(self) -> None:
        """Fails the requests that are still running, and writes what the disk cache lacks."""

    @abstractmethod
    def _submit(self, requests: Sequence[Request]) -> None: ...

    @abstractmethod
    def _cancel(self, requests: Sequence[Request]) -> None:
        """Aborts these requests. It is no error if they, or the service, have ended already."""

    def _set_limits(self, max_model_len: int, processor: MultimodalProcessor | None, max_image_tokens: int) -> None:
        """A subclass calls this once the model has loaded, and it is known how much the memory holds."""
        multimodal = None
        if processor:
            multimodal = MultimodalPrompts(processor, self.tokenizer, self._media_connector, max_image_tokens)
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

    def _build_parser(self, job: GenerationJob) -> OutputParser:
        prompt = job.prompt
        return OutputParser(
            self.tokenizer,
            prompt.tokens,
            job.params,
            prompt.conversation,
            self._tool_call_format,
            job.keep_special_tokens,
        )

    def _build_matcher(self, job: GenerationJob, grammar: str | None, room: int) -> StructuredOutputMatcher | None:
        """A matcher enforces the grammar, and in a chat also the budget of reasoning tokens."""
        is_chat = job.prompt.conversation is not None
        budget = job.params.thinking_token_budget
        if not grammar and not (is_chat and budget is not None):
            return None
        spec = GrammarSpec(
            grammar,
            budget=None if budget is None else min(budget, room),
            is_chat=is_chat,
            thinking=is_chat and self.tokenizer.ends_in_reasoning(job.prompt.tokens),
        )
        return StructuredOutputMatcher(self.structured_output_manager, spec)

    def _banned_tokens(self, job: GenerationJob) -> tuple[int, ...]:
        """With `tool_choice: none`, the token that opens a tool call is never sampled."""
        conversation = job.prompt.conversation
        if conversation is None or conversation.tool_choice != "none":
            return ()
        tokens = map(self.tokenizer.token_id, (TOOL_CALL_START, GRANITE_CALLS_START))
        return tuple(token for token in tokens if token is not None)

    def _build_request(self, job: GenerationJob, call: _SharedJobState, outputs: RequestParser) -> Request:
        prompt = job.prompt
        params = self.generation_defaults.fill(job.params)
        room = self.max_model_len - len(prompt.tokens)
        if room == 0 and params.max_tokens != 0:
            raise ContextLengthError(len(prompt.tokens), self.max_model_len)
        room = min(room, self.generation_defaults.max_new_tokens or room)
        if id(params.logit_bias) not in call.checked_biases:
            self.input_processor.token_ids(params.logit_bias, "logit_bias")
            call.checked_biases.add(id(params.logit_bias))
        stop_tokens = self._stop_tokens(params, call)
        banned_tokens = self._banned_tokens(job)
        num_forbidden = len(stop_tokens) + len(set(banned_tokens) - stop_tokens)
        if params.min_tokens and num_forbidden == self.input_processor.vocab_size:
            raise RequestError("min_tokens cannot be met when every token is a stop token", "min_tokens")
        matcher = self._build_matcher(job, self._grammar(job, call), room)

        def on_output(output: EngineOutput) -> bool:
            should_stop = outputs.put(output)
            if matcher and (should_stop or output.finish_reason):
                matcher.release()
            return should_stop

        return Request(
            prompt.tokens,
            params,
            max_tokens=room if params.max_tokens is None else min(room, params.max_tokens),
            seed=secrets.randbits(64) if params.seed is None else params.seed,
            stop_tokens=stop_tokens,
            on_output=on_output,
            cache_salt=params.cache_salt.encode(errors="surrogatepass"),
            message_ends=prompt.message_ends,
            images=prompt.images,
            grammar_matcher=matcher,
            banned_tokens=banned_tokens,
            parent_id=call.parent_id,
            on_progress=outputs.put_progress if job.return_progress else None,
        )
