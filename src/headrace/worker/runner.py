"""Runs plans on a model in this process."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from headrace.core.plan import BlockStorage, SamplingMetadata, Span, SpanResult, StepPlan, StepResult, TokenLogprobs
from headrace.core.state import StateLayout
from headrace.models.base import Model
from headrace.ops.batch import Batch, StatePool, StepTables
from headrace.ops.reference import Ops
from headrace.worker.blocks import PoolBlockStorage
from headrace.worker.encoder import VisionEncoder

# The head runs on this many rows at a time, so that scoring a prompt never holds a whole chunk's logits.
HEAD_ROWS = 32


@dataclass(slots=True)
class Reading:
    """A row whose logits are wanted: to draw a token, or to score a known one."""

    row: int
    result: SpanResult
    logprobs: int | None
    draw: SamplingMetadata | None = None
    token: int = 0


class ModelRunner:
    def __init__(
        self, model: Model, ops: Ops, layout: StateLayout, blocks: int, max_tokens: int, image_room: int = 0
    ) -> None:
        """`picture_room` is how many tokens' embeddings are kept."""
        self.model, self.ops = model, ops
        self.encoder = VisionEncoder(model.vision_tower, image_room) if model.vision_tower else None
        self.embeddings: dict[bytes, Tensor] = self.encoder.embeddings if self.encoder else {}
        self.pool = self._make_pool(layout, blocks)
        self._tables = StepTables(layout, max_tokens, model.lm_head.shape.columns)
        self.blocks: BlockStorage = PoolBlockStorage(ops, self.pool, self._tables)
        probe = self.dummy_batch()
        self._forward = ops.stage(model, probe)
        self._draft = ops.stage(model.draft, probe) if model.draft else None
        head = model.lm_head.shape
        self.scratch_bytes = self._forward.scratch_bytes + 4 * HEAD_ROWS * (head.channels + 2 * head.columns)
        self.scratch_bytes += self._draft.scratch_bytes if self._draft else 0

    @property
    def can_draft(self) -> bool:
        return self._draft is not None

    def dummy_batch(self) -> Batch:
        """A batch of one row that may be recorded and not run. Only between steps."""
        return self._tables.fill([Span(0, (0,), (), ())], self.pool)

    def forward(self, batch: Batch, drafting: bool) -> Tensor:
        return (self._draft if drafting and self._draft else self._forward).run(batch)

    def op_by_op(self, batch: Batch, drafting: bool) -> Tensor:
        """The same pass, for instruments that must see each call."""
        return self.model.draft(batch) if drafting and self.model.draft else self.model(batch)

    def run(self, plan: StepPlan) -> StepResult:
        hidden, results = self.advance(plan), [SpanResult() for _ in plan.spans]
        readings = _readings(plan.spans, results)
        for first in range(0, len(readings), HEAD_ROWS):
            self._read(hidden, readings[first : first + HEAD_ROWS])
        return results

    def advance(self, plan: StepPlan) -> Tensor:
        """Moves the spans' state on, and returns what the head reads."""
        return self.forward(self._fill(plan.spans), plan.drafting)

    def _make_pool(self, layout: StateLayout, blocks: int) -> StatePool:
        return StatePool.zeros(layout, blocks, self.ops.device)

    def _fill(self, spans: Sequence[Span], tables: StepTables | None = None) -> Batch:
        batch = (tables or self._tables).fill(spans, self.pool)
        for span, rows in batch if self.embeddings else ():
            for start, key in span.images:
                first = max(start, span.start)
                if first < span.end:
                    shown = self.embeddings[key][first - start : span.end - start]
                    batch.tables.set_input_embeddings(rows.start + first - span.start, shown)
        return batch

    def _read(self, hidden: Tensor, readings: list[Reading]) -> None:
        self._choose(self._logits(hidden, readings), readings)

    def _logits(self, hidden: Tensor, readings: list[Reading]) -> Tensor:
        rows = [reading.row for reading in readings]
        if len(rows) < hidden.shape[0]:
            hidden = self.ops.take_rows(hidden, rows)
        return self.ops.linear(hidden, self.model.lm_head)

    def _choose(self, logits: Tensor, readings: list[Reading]) -> None:
        if draws := [(index, reading.draw) for index, reading in enumerate(readings) if reading.draw]:
            for (index, _), token in zip(draws, self.ops.sample(logits, draws), strict=True):
                readings[index].result.tokens.append(token)
                readings[index].token = max(token, 0)

        if scored := {index: reading for index, reading in enumerate(readings) if reading.logprobs is not None}:
            top = min(max(reading.logprobs or 0 for reading in scored.values()), logits.shape[1])
            tables = self.ops.log_probabilities(logits, list(scored), [r.token for r in scored.values()], top)
            for reading, tokens, values in zip(scored.values(), *(table.tolist() for table in tables), strict=True):
                alternatives = tuple(zip(tokens[1:], values[1:], strict=True))[: reading.logprobs]
                entries = reading.result.logprobs if reading.draw else reading.result.scored
                entries.append(TokenLogprobs(reading.token, values[0], alternatives))


def _readings(spans: Sequence[Span], results: StepResult) -> list[Reading]:
    """In row order, and no row twice."""
    readings, end = [], 0
    for span, result in zip(spans, results, strict=True):
        first, end = end, end + len(span.tokens)
        if scoring := span.scoring:
            known = enumerate(scoring.tokens, first + scoring.first_row)
            readings += [Reading(row, result, scoring.logprobs, token=token) for row, token in known]
        readings += [
            Reading(row, result, draw.logprobs, draw) for row, draw in enumerate(span.draws, end - len(span.draws))
        ]
    return readings
