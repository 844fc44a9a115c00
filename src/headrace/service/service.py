"""A running model. The HTTP server and `LLM` are both thin layers over this."""

import contextlib
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from llguidance import LLMatcher

from headrace.cache.disk import DiskTier
from headrace.cache.files import Files
from headrace.cache.state_cache import StateCache
from headrace.comm.numa import pinned
from headrace.core.errors import ContextError, EngineError, RequestError
from headrace.core.options import Options
from headrace.core.request import Request, Update
from headrace.core.sampling import SamplingParams
from headrace.core.state import PAGE_TOKENS
from headrace.core.structure import StructuredOutputs
from headrace.core.system import resident_memory
from headrace.engine.engine import Engine
from headrace.engine.metrics import Metrics
from headrace.engine.thread import EngineThread
from headrace.media.sources import Sources
from headrace.scheduler.scheduler import Limits, Scheduler
from headrace.service.defaults import GenerationDefaults
from headrace.service.loading import Loader
from headrace.service.prompts import Prompt, Prompts
from headrace.service.showing import Showing
from headrace.service.starting import Loaded, start
from headrace.speculation.mtp import Mtp
from headrace.speculation.speculator import Speculator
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


class Service:
    def __init__(
        self,
        model: str | Path,
        options: Options,
        name: str | None = None,
        owns_process: bool = False,
        media_hosts: Sequence[str] = (),
    ) -> None:
        """With `owns_process`, the memory that the process already holds counts against `options.memory`."""
        self.name = name or str(model)
        sources, loader = Sources(media_hosts), Loader(model, options)
        folder, config = loader.folder.path, loader.architecture.config
        self.prompts = Prompts(folder, config.vocab_size, config.max_position_embeddings)
        self.tokenizer, self._defaults = self.prompts.tokenizer, GenerationDefaults.read(folder)
        end_of_turn = self.tokenizer.token_id(self.prompts.template.special_tokens.get("eos_token", ""))
        endings = (config.eos_token_id, self._defaults.eos_token_id, end_of_turn)
        listed = [token for ids in endings if ids is not None for token in (ids if isinstance(ids, list) else [ids])]
        self._end_tokens = {token for token in listed if 0 <= token < config.vocab_size}
        self._guides = Guides(self.tokenizer, config.vocab_size, self._end_tokens)
        self._call_format = self.prompts.template.call_format or HERMES
        makers = options.tensor_parallel_size, options.context_parallel_size, options.layer_split
        files = Files(options.cache_dir.expanduser(), options.cache_dir_size, makers) if options.cache_dir else None

        with pinned(loader.cpus[0]), contextlib.ExitStack() as unless_started:
            loaded = start(loader, resident_memory() if owns_process else 0)
            self.options, self.runner, self.team = options, loaded.runner, loaded.team
            if self.team:
                unless_started.callback(self.team.close)
            disk = DiskTier(files, loader.identity(loaded.whole), loaded.whole, self.runner.blocks) if files else None
            self.engine = _assemble(self.name, loaded, options, disk)
            self.metrics, self.thread = self.engine.metrics, EngineThread(self.engine)
            unless_started.callback(self.thread.close)
            if self.team:
                self.team.on_failure = self.thread.fail
                self.team.check()
            unless_started.pop_all()
        self.max_model_len = self.prompts.max_model_len = loaded.max_model_len
        if loaded.sight:
            self.prompts.showing = Showing(loaded.sight, self.tokenizer, sources, loaded.picture_tokens)

    @property
    def alive(self) -> bool:
        return self.thread.alive

    @property
    def status(self) -> str:
        if not self.alive:
            return "stopped"
        return "stuck" if self.thread.is_stuck else "busy" if self.engine.busy else "ready"

    @property
    def running(self) -> int:
        """How many replies hold memory. The others wait for it."""
        return len(self.engine.scheduler.running)

    def start(self, jobs: Sequence[Job], deliver: Deliver) -> Callable[[], None]:
        """Starts all of the jobs, or none if one is at fault. Returns a function that cancels what is left of them.

        It may have a grammar to compile, so it can take a moment.
        """
        grammar = cache(self._grammar)
        requests = [
            self._request(job, grammar(job.prompt, job.params.structured_outputs), partial(deliver, index))
            for index, job in enumerate(jobs)
        ]
        self.thread.submit(requests)
        return lambda: self.thread.cancel(requests)

    def close(self) -> None:
        """Fails the requests that are still running, and writes what the disk tier lacks."""
        self.thread.close()
        if self.team:
            self.team.close()

    def _grammar(self, prompt: Prompt, structure: StructuredOutputs | None) -> LLMatcher | None:
        return self._guides.compile(answer_grammars(structure, prompt.conversation, self._call_format, self.tokenizer))

    def _request(self, job: Job, grammar: LLMatcher | None, deliver: Callable[[Output | EngineError], None]) -> Request:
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
            guide = ReplyGuide(self._guides, grammar, budget, bool(conversation), thinking)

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
        )


def _assemble(name: str, loaded: Loaded, options: Options, disk: DiskTier | None) -> Engine:
    runner = loaded.runner
    cache = StateCache(loaded.layouts[0], loaded.blocks, runner.blocks, options.prefix_cache, disk)
    metrics = Metrics(name, scheduler := Scheduler(cache, Limits()))
    for rank, (weight_bytes, layout) in enumerate(zip(loaded.weight_bytes, loaded.layouts, strict=True)):
        metrics.describe_rank(rank, weight_bytes, layout.page_bytes / PAGE_TOKENS)
    mtp, chosen = Mtp(runner) if runner.can_draft else None, options.speculate != "auto"
    speculator = Speculator(mtp, lookup=options.speculate != "mtp", least=int(chosen))
    return Engine(scheduler, runner, metrics, None if options.speculate == "off" else speculator, runner.encoder)
