"""Runs plans on a model in this process."""

from dataclasses import dataclass

from torch import Tensor

from headrace.core.plan import Draw, Span, SpanResult, StepPlan, StepResult, TokenLogprobs
from headrace.core.state import StateLayout
from headrace.models.base import Model
from headrace.ops.batch import Batch, StatePool, StepTables
from headrace.ops.reference import Ops
from headrace.worker.blocks import PoolBlocks
from headrace.worker.encoder import PictureEncoder

# The head runs on this many rows at a time, so that scoring a prompt never holds a whole chunk's logits.
HEAD_ROWS = 32


@dataclass(slots=True)
class _Reading:
    """A row whose logits are wanted: to draw a token, or to score a known one."""

    row: int
    result: SpanResult
    logprobs: int | None
    draw: Draw | None = None
    token: int = 0


class Runner:
    def __init__(
        self, model: Model, ops: Ops, layout: StateLayout, blocks: int, max_tokens: int, picture_room: int = 0
    ) -> None:
        """`picture_room` is how many tokens' embeddings are kept."""
        self.model, self.ops = model, ops
        self.encoder = PictureEncoder(model.tower, picture_room) if model.tower else None
        self.pool = StatePool.zeros(layout, blocks, ops.device)
        self._tables = StepTables(layout, max_tokens, model.head.shape.columns)
        self.blocks = PoolBlocks(ops, self.pool, self._tables)
        probe = self.probe()
        self._forward = ops.stage(model, probe)
        self._draft = ops.stage(model.draft, probe) if model.draft else None
        head = model.head.shape
        self.scratch_bytes = self._forward.scratch_bytes + 4 * HEAD_ROWS * (head.channels + 2 * head.columns)
        self.scratch_bytes += self._draft.scratch_bytes if self._draft else 0

    @property
    def can_draft(self) -> bool:
        return self._draft is not None

    def probe(self) -> Batch:
        """A batch of one row that may be recorded and not run. Only between steps."""
        return self._tables.fill([Span(0, (0,), (), ())], self.pool)

    def forward(self, batch: Batch, drafting: bool) -> Tensor:
        return (self._draft if drafting and self._draft else self._forward).run(batch)

    def run(self, plan: StepPlan) -> StepResult:
        batch = self._tables.fill(plan.spans, self.pool)
        if self.encoder:
            _show_pictures(batch, self.encoder.embeddings)
        hidden = self.forward(batch, plan.drafting)
        results = [SpanResult() for _ in plan.spans]
        readings = _readings(batch, results)
        for first in range(0, len(readings), HEAD_ROWS):
            self._read(hidden, readings[first : first + HEAD_ROWS])
        return results

    def _read(self, hidden: Tensor, readings: list[_Reading]) -> None:
        rows = [reading.row for reading in readings]
        if len(rows) < hidden.shape[0]:
            hidden = self.ops.take_rows(hidden, rows)
        logits = self.ops.linear(hidden, self.model.head)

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


def _show_pictures(batch: Batch, embeddings: dict[bytes, Tensor]) -> None:
    for span, rows in batch:
        for start, key in span.pictures:
            first = max(start, span.start)
            batch.tables.give(rows.start + first - span.start, embeddings[key][first - start : span.end - start])


def _readings(batch: Batch, results: StepResult) -> list[_Reading]:
    """In row order, and no row twice."""
    readings = []
    for (span, rows), result in zip(batch, results, strict=True):
        if scoring := span.scoring:
            known = enumerate(scoring.tokens, rows.start + scoring.first_row)
            readings += [_Reading(row, result, scoring.logprobs, token=token) for row, token in known]
        drawn = enumerate(span.draws, rows.stop - len(span.draws))
        readings += [_Reading(row, result, draw.logprobs, draw) for row, draw in drawn]
    return readings
