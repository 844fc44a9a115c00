"""Runs plans as one of several ranks, which all get the same plans and list the same blocks."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor

from headrace.comm.communicator import MAILBOX_BYTES
from headrace.comm.mesh import CHANNELS, Mesh
from headrace.core.plan import MAX_NUM_BATCHED_TOKENS, Span, StepPlan
from headrace.core.state import StateLayout
from headrace.models.base import Model
from headrace.ops.batch import StatePool, StepTables
from headrace.ops.matrix import STRIP
from headrace.ops.reference import Ops
from headrace.ranks.context_parallel import ContextParallelOps, ContextShard
from headrace.ranks.layer_split import LayerSplitPool
from headrace.worker.runner import HEAD_ROWS, ModelRunner, Reading


def least_rows(context_ranks: int) -> int:
    """Fewer are not worth a pass of their own. A piece is also longer than any window looks back."""
    return max(32, 16 * context_ranks)


class ParallelModelRunner(ModelRunner):
    """With context parallelism or Layer Split, each long stretch of a prompt gets a pass of its own, op by op. All else
    runs in the recorded pass, on every context rank alike."""

    def __init__(
        self, model: Model, ops: Ops, layout: StateLayout, blocks: int, max_tokens: int, image_room: int,
        mesh: Mesh, vocabulary: int,
    ) -> None:  # fmt: skip
        self.mesh, self._vocabulary = mesh, [range(len(own)) for own in mesh.tensor.shard_ranges(vocabulary, STRIP)]
        super().__init__(model, ops, layout, blocks, max_tokens, image_room)
        self._has_own_passes = mesh.context.size > 1 or mesh.layer_split
        self._whole, self._spare = (StepTables(layout, max_tokens, model.lm_head.shape.columns) for _ in range(2))
        self.scratch_bytes += len(CHANNELS) * MAILBOX_BYTES + 4 * HEAD_ROWS * vocabulary
        if self._has_own_passes:
            state = max((ring.state.parts * ring.state.part_bytes for ring in layout.rings), default=0)
            outputs = 3 * 4 * MAX_NUM_BATCHED_TOKENS * model.lm_head.shape.columns
            self.scratch_bytes += self._forward.scratch_bytes + (8 + 2 * mesh.context.size) * state + outputs

    def _make_pool(self, layout: StateLayout, blocks: int) -> StatePool:
        pool = super()._make_pool(layout, blocks)
        return LayerSplitPool(pool, self.ops, self.mesh) if self.mesh.layer_split else pool

    def advance(self, plan: StepPlan) -> Tensor:
        least = least_rows(self.mesh.context.size)
        if not self._has_own_passes or all(len(span.tokens) < least for span in plan.spans):
            return super().advance(plan)
        outputs: list[list[Tensor]] = [[] for _ in plan.spans]
        last: list[tuple[Span, list[Tensor]]] = []  # stretches that nothing waits for share one pass
        for span, own in zip(plan.spans, outputs, strict=True):
            for stretch, is_long in split_into_segments(span, least):
                if is_long:
                    own.append(self.advance_alone(stretch))
                elif stretch.end < span.end:
                    own.append(super().advance(StepPlan((stretch,))).clone())
                else:
                    last.append((stretch, own))
        if last:
            hidden = super().advance(StepPlan(tuple(span for span, _ in last)))
            for (_, own), rows in zip(last, hidden.split([len(span.tokens) for span, _ in last]), strict=True):
                own.append(rows)
        return torch.cat([rows for own in outputs for rows in own])

    def advance_alone(self, stretch: Span) -> Tensor:
        """A checkpoint can only be at its end, and is then a copy of the slot."""
        span, context = replace(stretch, saves=()), self.mesh.context
        own = context.shard_range(len(span.tokens))
        batch = self._fill([replace(span, start=span.start + own.start, tokens=span.tokens[own.start : own.stop])])
        with self.pool.broadcasting(span) if isinstance(self.pool, LayerSplitPool) else contextlib.nullcontext():
            if context.size == 1:
                hidden = self.model(batch)
            else:
                piece = ContextShard(
                    **vars(batch), full_batch=self._fill([span], self._whole), scratch_tables=self._spare
                )
                hidden = cast(ContextParallelOps, self.model.ops).all_gather_rows(self.model(piece), piece)
        for save in stretch.saves if self.pool.layout.snapshot_blocks else ():
            self.ops.copy_blocks(self.pool, span.slot[: len(save.blocks)], save.blocks)
        return hidden

    def _read(self, hidden: Tensor, readings: list[Reading]) -> None:
        """The first tensor group computes the logits, and its first rank chooses among them."""
        if self.mesh.context.rank:
            return
        logits, tensor = self._logits(hidden, readings), self.mesh.tensor
        if tensor.size > 1:
            takes = [range(0)] * tensor.size if tensor.rank else self._vocabulary
            logits = self.ops.collect(logits, takes, max(map(len, self._vocabulary)), tensor)
        if self.mesh.rank == 0:
            self._choose(logits, readings)


def split_into_segments(span: Span, least: int) -> Iterator[tuple[Span, bool]]:
    """A span in order, as long stretches with no checkpoint inside, and all that lies between them."""
    if span.pending or span.unsettled:
        yield span, False
        return

    def between(start: int, end: int) -> Span:
        saves = tuple(save for save in span.saves if start < save.position <= end)
        return replace(span, start=start, tokens=span.tokens[start - span.start : end - span.start], saves=saves)

    done, edges = span.start, [span.start, *(save.position for save in span.saves), span.end]
    for start, end in pairwise(edges):
        if end - start >= least:
            if done < start:
                yield between(done, start), False
            yield between(start, done := end), True
    if done < span.end:
        yield between(done, span.end), False
