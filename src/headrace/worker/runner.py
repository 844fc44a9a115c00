"""The model runner: runs one step's plan on a model in this process, and samples its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.core.load import ExpertCacheStats
from headrace.core.multimodal import EncoderCache
from headrace.core.plan import (
    DEFAULT_STEP_LIMITS,
    BlockStorage,
    SamplingMetadata,
    Span,
    SpanResult,
    StepLimits,
    StepPlan,
    StepResult,
    TokenLogprobs,
)
from headrace.core.state import StateLayout
from headrace.models.base import Model
from headrace.offload.cache import ExpertCache
from headrace.offload.embedding import DiskTable
from headrace.ops.batch import Batch, StatePool, StepTables
from headrace.ops.native.head import RecordedHead
from headrace.ops.native.ops import NativeOps
from headrace.ops.reference import Ops
from headrace.worker.blocks import PoolBlockStorage
from headrace.worker.dropped_spans import DroppedSpans
from headrace.worker.encoder import VisionEncoder
from headrace.worker.hooks import RunnerHooks
from headrace.worker.step_embeddings import StepEmbeddings

# The LM head runs on this many rows at a time, so that prompt log-probabilities never need a whole chunk's logits.
HEAD_ROWS = 32
FLOAT32_BYTES = 4


@dataclass(slots=True)
class LogitsRequest:
    """A row of the batch whose logits are needed, either to sample a token or to score a prompt token."""

    row: int
    result: SpanResult  # The token and its log-probabilities are appended to this.
    num_logprobs: int | None  # How many top alternatives to report. None asks for no log-probabilities at all.
    sampling: SamplingMetadata | None = None  # None for a prompt token that is only scored.
    token: int = 0  # The prompt token to score, or the sampled token once there is one.


class ModelRunner:
    """Owns the block pool's memory and the staged forward passes of one model on one device."""

    def __init__(
        self,
        model: Model,
        ops: Ops,
        layout: StateLayout,
        num_blocks: int,
        max_model_len: int,
        encoder_cache_tokens: int = 0,
        limits: StepLimits = DEFAULT_STEP_LIMITS,
    ) -> None:
        """The encoder cache keeps the embeddings of up to `encoder_cache_tokens` image tokens."""
        self.model = model
        self.ops = ops
        self.hooks = RunnerHooks()
        self.embeddings = EncoderCache[Tensor](encoder_cache_tokens)
        self.encoder = VisionEncoder(model.vision_tower, self.embeddings) if model.vision_tower else None
        self.pool = self._make_pool(layout, num_blocks)
        self._tables = StepTables(layout, max_model_len, model.lm_head.shape.columns, limits)
        self.blocks: BlockStorage = PoolBlockStorage(ops, self.pool, self._tables)
        self.expert_cache: ExpertCache | None = None
        self.disk_table: DiskTable | None = None  # Set if the model's embedding table is on disk.
        self.dropped_spans: DroppedSpans | None = None  # Spans drop out only where experts are streamed.
        self._max_num_seqs = limits.max_num_seqs
        self._hidden = torch.empty(0)  # The output of the last step's forward passes.
        if not model.stage.is_first:
            shape = (limits.max_num_batched_tokens, model.residual_width)
            self._tables.stage_input = torch.empty(shape, device=ops.device)

        # A draft pass has one row for each sequence, so it gets smaller tables, and with them less scratch memory.
        draft_limits = StepLimits(min(limits.max_num_batched_tokens, limits.max_num_seqs), limits.max_num_seqs)
        self._draft_tables = StepTables(layout, max_model_len, model.lm_head.shape.columns, draft_limits)

        self._forward = ops.stage(model, self.dummy_batch())
        self._draft_forward = ops.stage(model.draft, self.dummy_batch(drafting=True)) if model.draft else None
        self._recorded_head = RecordedHead(ops, model.lm_head, HEAD_ROWS) if type(ops) is NativeOps else None

        head = model.lm_head.shape
        head_bytes = FLOAT32_BYTES * HEAD_ROWS * (head.channels + 2 * head.columns)
        self.scratch_bytes = self._forward.scratch_bytes + head_bytes
        if self._draft_forward:
            self.scratch_bytes += self._draft_forward.scratch_bytes
        if model.stage.num_stages > 1:
            self.scratch_bytes += stage_buffer_bytes(model.residual_width, limits, model.stage.num_stages)

    @property
    def can_draft(self) -> bool:
        """Whether the model has an MTP layer for speculative decoding."""
        return self._draft_forward is not None

    @property
    def _head(self) -> RecordedHead | None:
        """None if the head and the sampler must be called as ops, as they must for an instrument to see them."""
        if self.hooks.enforce_eager or self.ops.is_intercepted:
            return None
        return self._recorded_head

    def attach_expert_cache(self, cache: ExpertCache) -> None:
        """Takes the cache through which the model's experts go. Steps can then be cancelled, or fail span by span."""
        self.expert_cache = cache
        self.dropped_spans = DroppedSpans(self._make_cancel_flags())
        cache.step = self.dropped_spans
        self.ops.set_interrupt_flag(self.dropped_spans.cancel_flags)

    def expert_stats(self) -> ExpertCacheStats:
        return self.expert_cache.stats if self.expert_cache else ExpertCacheStats()

    def dummy_batch(self, drafting: bool = False) -> Batch:
        """Returns a batch of one row, with which a forward pass may be recorded but not run.

        It overwrites the step's input tables, so call it only between steps.
        """
        tables = self._draft_tables if drafting else self._tables
        return tables.fill([Span(0, (0,), (), ())], self.pool)

    def run(self, plan: StepPlan) -> StepResult:
        """Runs the forward pass and then samples. Returns one result for each span of the plan, in order."""
        try:
            return self.run_shard(plan)
        finally:
            if self.dropped_spans:
                self.dropped_spans.clear_flags()

    def write_stage_input(self, residual: NDArray[np.float32]) -> None:
        """Gives a pipeline stage what the previous one has returned for the plan that this one runs next."""
        self._tables.stage_input[: len(residual)] = torch.from_numpy(residual)

    def read_stage_output(self) -> NDArray[np.float32]:
        """Returns a copy of the residual stream after the plan that has just run: [tokens, residual width]."""
        return self._hidden.cpu().numpy().copy()

    def set_embeddings(self, embeddings: StepEmbeddings) -> None:
        """For a runner whose images are encoded in another process: it keeps only these from now on."""
        held = self.embeddings
        current = {key: held[key] if rows is None else torch.from_numpy(rows) for key, rows in embeddings.items()}
        held.clear()
        held.update(current)

    def run_shard(self, plan: StepPlan) -> StepResult:
        """Runs this rank's part of a step."""
        if self.dropped_spans:
            self.dropped_spans.start_step(plan)
        for listener in self.hooks.listeners:
            listener.step_started(plan)
        try:
            hidden = self.compute_hidden_states(plan)
            if not self.model.stage.is_last:
                self._hidden = hidden
            for listener in self.hooks.listeners:
                listener.hidden_states_ready(hidden)
            results = [SpanResult() for _ in plan.spans]
            requests = _logits_requests(plan.spans, results)
            num_rows = sum([len(span.tokens) for span in plan.spans])  # This is quicker than asking torch.
            for first in range(0, len(requests), HEAD_ROWS):
                self._run_head(hidden, num_rows, requests[first : first + HEAD_ROWS])
            if self.dropped_spans:
                self.dropped_spans.finish_step(results)
            return results
        finally:
            for listener in self.hooks.listeners:
                listener.step_finished(plan)

    def compute_hidden_states(self, plan: StepPlan) -> Tensor:
        """Advances the spans' KV cache and recurrent state, and returns the LM head's input: [tokens, hidden]."""
        tables = self._draft_tables if plan.drafting else self._tables
        return self._run_forward(self._prepare_batch(plan.spans, tables), plan.drafting)

    def _run_forward(self, batch: Batch, drafting: bool) -> Tensor:
        """Runs the model, or with `drafting` its MTP layer. The result is valid until the next forward pass."""
        for listener in self.hooks.listeners:
            listener.forward_started(drafting)
        if self.dropped_spans:
            self.dropped_spans.start_forward(batch)
        if self.hooks.enforce_eager:
            hidden = self.model.draft(batch) if drafting and self.model.draft else self.model(batch)
        elif drafting and self._draft_forward:
            hidden = self._draft_forward.run(batch)
        else:
            hidden = self._forward.run(batch)
        for listener in self.hooks.listeners:
            listener.forward_finished(batch, drafting, hidden)
        return hidden

    def _make_cancel_flags(self) -> NDArray[np.uint8]:
        return np.zeros(1 + self._max_num_seqs, np.uint8)

    def _make_pool(self, layout: StateLayout, num_blocks: int) -> StatePool:
        return StatePool.zeros(layout, num_blocks, self.ops.device)

    def _prepare_batch(self, spans: Sequence[Span], tables: StepTables | None = None) -> Batch:
        """Writes the spans into the input tables, with image embeddings in place of their placeholder tokens."""
        if self.disk_table:
            self.disk_table.fetch({token for span in spans for token in span.tokens}, self._tables.max_rows)
        batch = (tables or self._tables).fill(spans, self.pool)
        if not self.embeddings:
            return batch
        for span, rows in batch:
            for image_start, key in span.images:
                first = max(image_start, span.start)
                if first < span.end:
                    embeddings = self.embeddings[key][first - image_start : span.end - image_start]
                    batch.tables.set_input_embeddings(rows.start + first - span.start, embeddings)
        return batch

    def _run_head(self, hidden: Tensor, num_rows: int, requests: list[LogitsRequest]) -> None:
        """Adds the tokens and log-probabilities that these requests ask for to their results."""
        logits = self._compute_logits(hidden, num_rows, requests)
        self._sample(logits, requests)
        self._gather_logprobs(logits, requests)

    def _compute_logits(self, hidden: Tensor, num_rows: int, requests: list[LogitsRequest]) -> Tensor:
        """Returns [requests, vocabulary]. With tensor parallelism, that is this rank's shard of the vocabulary."""
        if len(requests) < num_rows:
            hidden = self.ops.take_rows(hidden, [request.row for request in requests])
        head = self._head
        return head.logits(hidden) if head else self.ops.linear(hidden, self.model.lm_head)

    def _sample(self, logits: Tensor, requests: list[LogitsRequest]) -> None:
        """Runs the sampler, which is the back end's `sample` op, on the rows that want a token."""
        to_sample = [(index, request.sampling) for index, request in enumerate(requests) if request.sampling]
        if not to_sample:
            return
        tokens = (self._head or self.ops).sample(logits, to_sample)
        for (index, _), token in zip(to_sample, tokens, strict=True):
            requests[index].result.tokens.append(token)
            # The sampler returns NOT_FINITE, which is negative, for broken logits. That must not be used as an index.
            requests[index].token = max(token, 0)

    def _gather_logprobs(self, logits: Tensor, requests: list[LogitsRequest]) -> None:
        rows = [index for index, request in enumerate(requests) if request.num_logprobs is not None]
        if not rows:
            return
        scored = [requests[row] for row in rows]
        num_top = min(max(request.num_logprobs or 0 for request in scored), logits.shape[1])
        # Both tables are [rows, 1 + num_top]. Column 0 is the request's own token, and the likeliest tokens follow.
        token_table, logprob_table = self.ops.log_probabilities(logits, rows, [each.token for each in scored], num_top)
        for request, tokens, logprobs in zip(scored, token_table.tolist(), logprob_table.tolist(), strict=True):
            top = tuple(zip(tokens[1:], logprobs[1:], strict=True))[: request.num_logprobs]
            entries = request.result.logprobs if request.sampling else request.result.scored
            entries.append(TokenLogprobs(request.token, logprobs[0], top))


def stage_buffer_bytes(residual_width: int, limits: StepLimits, num_stages: int) -> int:
    """The activations of every batch in flight may be at one pipeline stage, beside its input table."""
    return (num_stages + 1) * FLOAT32_BYTES * limits.max_num_batched_tokens * residual_width


def _logits_requests(spans: Sequence[Span], results: StepResult) -> list[LogitsRequest]:
    """Lists the rows of a batch whose logits are needed. They are in row order, and no row appears twice."""
    requests = []
    end_row = 0
    for span, result in zip(spans, results, strict=True):
        first_row = end_row
        end_row += len(span.tokens)
        if span.scoring:
            for row, token in enumerate(span.scoring.tokens, first_row + span.scoring.first_row):
                requests.append(LogitsRequest(row, result, span.scoring.logprobs, token=token))
        # Tokens are sampled from a span's last rows.
        for row, sampling in enumerate(span.draws, end_row - len(span.draws)):
            requests.append(LogitsRequest(row, result, sampling.logprobs, sampling))
    return requests
