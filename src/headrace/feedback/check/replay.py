"""The real scheduler, cache and engine, decoding texts that are known beforehand, so that any two runs compare."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from headrace.cache.disk import DiskCache
from headrace.cache.files import CacheFiles
from headrace.cache.kv_cache_manager import KVCacheManager
from headrace.core.errors import EngineError
from headrace.core.plan import BlockStorage, Span, SpanResult, StepPlan, StepResult
from headrace.core.request import EngineOutput, Request
from headrace.core.sampling import SamplingParams
from headrace.engine.engine import Engine
from headrace.engine.metrics import Metrics
from headrace.feedback.check.checked_model import CheckedModel
from headrace.feedback.check.states import all_states_after
from headrace.ops.batch import Batch
from headrace.scheduler import sequence
from headrace.scheduler.scheduler import Propose, Scheduler, SchedulerConfig
from headrace.speculation.mtp_proposer import MtpProposer
from headrace.speculation.speculator import Speculator
from headrace.worker.runner import ModelRunner

WRONG_DRAFT_EVERY = 5  # tokens: prime to the pool's size, so that rejections fall in every place of a pool


class Stepwise(ModelRunner):
    """Can run a pass op by op, as instruments need. Its pool starts as NaNs, so a read of unwritten state shows."""

    def __init__(self, subject: CheckedModel, sequences: int, longest: int = 0) -> None:
        longest = longest or len(subject.tokens)
        super().__init__(
            subject.model, subject.ops, subject.layout, sequences * subject.layout.blocks_for(longest), longest
        )
        self.recorded = False
        self.spoil()

    def spoil(self) -> None:
        self.pool.memory.fill_(0xFF)

    def forward(self, batch: Batch, drafting: bool) -> Tensor:
        return super().forward(batch, drafting) if self.recorded else self.op_by_op(batch, drafting)


@dataclass(frozen=True)
class Part:
    """A request: the first `prompt` tokens of a text, and a reply that goes on with it up to `end`."""

    text: int
    prompt: int
    end: int


class Rehearsal(Stepwise):
    """Every draw gives the text's next token. It keeps what the model put out at each position of each text."""

    def __init__(self, subject: CheckedModel, texts: Sequence[Sequence[int]]) -> None:
        super().__init__(subject, 2 * len(texts) + 2, max(map(len, texts)))
        self.recorded, self._texts = True, texts
        self.work: list[tuple[sequence.Sequence, Span]] = []  # of the step that is running
        self.outputs = [torch.zeros(len(text) - 1, self.model.lm_head.shape.columns) for text in texts]
        self.state: dict[str, Tensor] = {}  # of the first text, at its end
        self.cached = self.drafts = self.rejected = 0

    def start(
        self, limits: SchedulerConfig, reuse: bool = False, drafts: bool = False, disk: Path | None = None
    ) -> Engine:
        """An engine with an empty cache."""
        self.spoil()
        layout, blocks = self.pool.layout, len(self.pool.memory)
        tier = DiskCache(CacheFiles(disk, 1 << 50), b"check", layout, self.blocks) if disk else None
        scheduler = _Noting(KVCacheManager(layout, blocks, self.blocks, reuse, tier), limits, self)
        speculator = Speculator(MtpProposer(_Prompter(self, self._texts)), lookup=False, least=3) if drafts else None
        return Engine(scheduler, self, Metrics("check", scheduler), speculator)

    def perform(self, engine: Engine, *parts: Part) -> None:
        errors = []

        def listen(update: EngineOutput) -> None:
            self.cached += update.num_cached_tokens
            errors.extend([update.error] if update.error else [])

        for text, prompt, end in ((part.text, part.prompt, part.end) for part in parts):
            tokens, params = array("i", self._texts[text][:prompt]), SamplingParams(temperature=0)
            engine.add_request(Request(tokens, params, end - prompt, text, frozenset(), listen))
        while engine.has_requests or engine.tidy():
            if engine.has_requests:
                engine.step()
        if errors:
            raise EngineError(errors[0])

    def forward(self, batch: Batch, drafting: bool) -> Tensor:
        hidden = super().forward(batch, drafting)
        for (owner, _), (span, rows) in zip(self.work, batch, strict=True) if not drafting else ():
            text = owner.request.seed
            self.outputs[text][span.start : span.end] = hidden[rows]
            self.drafts += len(span.drafts)
            self.rejected += span.tokens != tuple(self._texts[text][span.start : span.end])
            if text == 0 and span.end == len(self.outputs[0]):
                self.state = self._settled_state(span)
        return hidden

    def _settled_state(self, span: Span) -> dict[str, Tensor]:
        """The back end settles the rings itself, since the reference's replay has other bits. That is then undone."""
        slot = self.pool.memory[list(span.slot)]
        self.blocks.settle(span.slot, span.end, span.unsettled)
        states = all_states_after(self.pool, replace(span, unsettled=0))
        self.pool.memory[list(span.slot)] = slot
        return states

    def run(self, plan: StepPlan) -> StepResult:
        super().run(plan)
        return [SpanResult([self._texts[draw.seed][draw.position] for draw in span.draws]) for span in plan.spans]


class _Noting(Scheduler):
    def __init__(self, cache: KVCacheManager, limits: SchedulerConfig, rehearsal: Rehearsal) -> None:
        super().__init__(cache, limits)
        self._rehearsal = rehearsal

    def schedule(self, propose: Propose | None = None) -> list[tuple[sequence.Sequence, Span]]:
        self._rehearsal.work = super().schedule(propose)
        return self._rehearsal.work


@dataclass(frozen=True)
class _Prompter:
    """Drafts the text itself, with a mistake now and then. A real draft layer runs too, for what it leaves behind."""

    runner: Rehearsal
    texts: Sequence[Sequence[int]]

    @property
    def blocks(self) -> BlockStorage:
        return self.runner.blocks

    def run(self, plan: StepPlan) -> StepResult:
        if self.runner.can_draft:
            self.runner.run(plan)
        draws = [span.draws[0] for span in plan.spans]
        right = [self.texts[draw.seed][draw.position] for draw in draws]
        return [
            SpanResult([token if draw.position % WRONG_DRAFT_EVERY else int(token == 0)])
            for draw, token in zip(draws, right, strict=True)
        ]
