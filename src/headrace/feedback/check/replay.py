"""Replays known texts through the real scheduler, cache and engine (teacher forcing), so that any two runs compare."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from headrace.cache.disk import DiskCache
from headrace.cache.files import CacheFiles
from headrace.core.errors import EngineError
from headrace.core.plan import BlockStorage, Span, SpanResult, StepLimits, StepPlan, StepResult
from headrace.core.request import EngineOutput, Request
from headrace.core.sampling import SamplingParams
from headrace.core.state import PAGE_TOKENS
from headrace.engine.builder import build_engine
from headrace.engine.engine import Engine
from headrace.engine.executor import InlineExecutor
from headrace.feedback.check.checked_model import CheckedModel
from headrace.feedback.check.states import all_states_after
from headrace.ops.batch import Batch
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.sequence import Sequence as SchedulerSequence
from headrace.speculation.mtp_proposer import MtpProposer
from headrace.speculation.speculator import Speculator
from headrace.worker.hooks import RunnerListener
from headrace.worker.runner import ModelRunner

# The draft for every fifth position is wrong. Five is coprime to the number of tokens in a pooled indexer key, so
# rejections fall at every offset within such a key.
WRONG_DRAFT_EVERY = 5
UNLIMITED_DISK_BYTES = 1 << 50


class CheckRunner(ModelRunner):
    """A model runner whose block pool starts out full of NaNs, so that any read of unwritten state shows."""

    def __init__(self, checked: CheckedModel, num_sequences: int, max_model_len: int | None = None) -> None:
        """The pool has room for `num_sequences` sequences of `max_model_len` tokens, by default the checked text's."""
        max_model_len = max_model_len or len(checked.tokens)
        num_blocks = num_sequences * checked.layout.blocks_for(max_model_len)
        limits = StepLimits(checked.step_tokens)
        super().__init__(checked.model, checked.ops, checked.layout, num_blocks, max_model_len, limits=limits)
        self.poison_pool()

    def poison_pool(self) -> None:
        self.pool.memory.fill_(0xFF)  # These bytes are NaN in every floating-point format.


@dataclass(frozen=True)
class ReplayRequest:
    """A request whose prompt is the start of one of the texts, and whose output continues that text."""

    text_index: int
    prompt_length: int
    total_length: int  # Of the prompt and the output together.


class ReplayRunner(CheckRunner, RunnerListener):
    """A model runner that always "samples" a known text's next token, and keeps the hidden states at every position.

    Each request's seed is the index of its text, which is how the runner tells the texts apart.
    """

    def __init__(self, checked: CheckedModel, texts: Sequence[Sequence[int]]) -> None:
        super().__init__(checked, num_sequences=2 * len(texts) + 2, max_model_len=max(map(len, texts)))
        self.texts = texts
        self._running: Sequence[SchedulerSequence] = ()  # Those of the engine that `run_requests` drives.
        hidden_size = self.model.lm_head.shape.columns
        self.hidden_states = [torch.zeros(len(text) - 1, hidden_size) for text in texts]
        self.final_states: dict[str, Tensor] = {}  # Every KV cache and recurrent state at the end of the first text.
        self.num_cached_tokens = 0
        self.num_draft_tokens = 0
        self.num_rejections = 0
        self.hooks.listeners.append(self)

    def new_engine(
        self,
        config: SchedulerConfig,
        prefix_cache: bool = False,
        speculate: bool = False,
        cache_dir: Path | None = None,
    ) -> Engine:
        """Returns an engine that runs on this runner, with nothing cached in memory."""
        self.poison_pool()
        layout = self.pool.layout
        disk_cache = None
        if cache_dir:
            disk_cache = DiskCache(CacheFiles(cache_dir, UNLIMITED_DISK_BYTES), b"check", layout)
        speculator = None
        if speculate:
            proposer = MtpProposer(InlineExecutor(_ScriptedDraftRunner(self)))
            speculator = Speculator(proposer, use_ngram=False, min_draft_tokens=3)
        return build_engine(
            "check",
            InlineExecutor(self),
            layout,
            len(self.pool.memory),
            config,
            enable_prefix_caching=prefix_cache,
            disk_cache=disk_cache,
            speculator=speculator,
        )

    def run_requests(self, engine: Engine, *requests: ReplayRequest) -> None:
        """Runs these requests together until they have finished and the engine has written its disk cache."""
        self._running = engine.scheduler.running
        errors = []

        def listen(update: EngineOutput) -> None:
            self.num_cached_tokens += update.num_cached_tokens
            if update.error:
                errors.append(update.error)

        params = SamplingParams(temperature=0)
        for request in requests:
            prompt = array("i", self.texts[request.text_index][: request.prompt_length])
            max_tokens = request.total_length - request.prompt_length
            engine.add_request(Request(prompt, params, max_tokens, request.text_index, frozenset(), listen))
        while engine.has_requests or engine.tidy():
            if engine.has_requests:
                engine.step()
        if errors:
            raise EngineError(errors[0])

    def run(self, plan: StepPlan) -> StepResult:
        super().run(plan)
        return [
            SpanResult([self.texts[sampling.seed][sampling.position] for sampling in span.draws]) for span in plan.spans
        ]

    def forward_finished(self, batch: Batch, drafting: bool, hidden: Tensor) -> None:
        if drafting:
            return
        for span, rows in batch:
            text_index = self.text_index(span)
            self.hidden_states[text_index][span.start : span.end] = hidden[rows]
            self.num_draft_tokens += len(span.drafts)
            if span.tokens != tuple(self.texts[text_index][span.start : span.end]):
                self.num_rejections += 1
            if text_index == 0 and span.end == len(self.hidden_states[0]):
                self.final_states = self._committed_states(span)

    def text_index(self, span: Span) -> int:
        """A plan names no requests, but the page that a span writes to belongs to one sequence alone."""
        page = span.pages[span.start // PAGE_TOKENS]
        (owner,) = (each for each in self._running if each.block_table and page in each.block_table.pages)
        return owner.request.seed

    def _committed_states(self, span: Span) -> dict[str, Tensor]:
        """Reads a sequence's states as they would be with all of its tokens committed, and leaves them unchanged.

        The back end itself must commit the replay buffers, because the reference would give other bits.
        """
        slot_backup = self.pool.memory[list(span.slot)]
        self.blocks.settle(span.slot, span.end, span.unsettled)
        states = all_states_after(self.pool, replace(span, unsettled=0))
        self.pool.memory[list(span.slot)] = slot_backup
        return states


@dataclass(frozen=True)
class _ScriptedDraftRunner:
    """Stands in for the MTP layer's runner, and drafts the text's own next token, with a mistake now and then."""

    runner: ReplayRunner

    @property
    def blocks(self) -> BlockStorage:
        return self.runner.blocks

    def run(self, plan: StepPlan) -> StepResult:
        if self.runner.can_draft:
            self.runner.run(plan)  # The real MTP layer runs too, because the state that it writes must also be checked.
        results = []
        for span in plan.spans:
            sampling = span.draws[0]
            token = self.runner.texts[sampling.seed][sampling.position]
            if sampling.position % WRONG_DRAFT_EVERY == 0:
                token = 1 if token == 0 else 0
            results.append(SpanResult([token]))
        return results
