"""Context parallelism: each rank of a context group computes one shard of a prompt's tokens.

After the pass, every rank has the KV cache and the recurrent state of the whole span.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.comm.mesh import RankGroup
from headrace.core.state import PerToken, PerWindow, ReplayBuffer
from headrace.ops.batch import Batch, StepTables
from headrace.ops.reference import Ops
from headrace.ops.reference.state_access import read_slot, write_slot
from headrace.ops.types import Decay, Norm


@dataclass(frozen=True)
class ContextShard(Batch):
    """A batch that holds only this rank's rows of a span.

    `full_batch` describes the whole span, which is its only one, has no uncommitted tokens and saves no snapshot.
    """

    full_batch: Batch
    scratch_tables: StepTables  # For the small batches with which another rank's rows are written into a window.


def merge_state(state: Tensor, kept: Tensor, added: Tensor) -> Tensor:
    """Applies one shard to the delta rule's state: S -> M S + H, with M in `kept` and H in `added`.

    All three are [heads, dim, dim]. This product needs full float32 precision. The state passes through it once for
    every shard of a prompt, and with TF32's ten bits of mantissa its slowly decaying channels drift.
    """
    return torch.baddbmm(added, kept, state)


class ContextParallelOps:
    """Wraps a back end's ops, and overrides those in which a token depends on earlier tokens.

    For any batch that is not a `ContextShard`, each override only calls the wrapped op.
    """

    def __init__(self, ops: Ops, group: RankGroup) -> None:
        self._ops = ops
        self._group = group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def store_entries(self, x: Tensor, cache: PerToken, batch: Batch) -> None:
        """Stores the whole span's KV cache entries on every rank."""
        x, batch = self._whole_span(x, batch)
        self._ops.store_entries(x, cache, batch)

    def pool_keys(
        self,
        x: Tensor,
        norm: Norm,
        norm_bias: Tensor,
        gate_bias: Tensor,
        window: PerWindow,
        pooled: PerToken,
        batch: Batch,
    ) -> None:
        """Pools the indexer keys of the whole span, because the tokens of one pooled key may lie in two shards."""
        x, batch = self._whole_span(x, batch)
        self._ops.pool_keys(x, norm, norm_bias, gate_bias, window, pooled, batch)

    def pool_mean_keys(
        self,
        keys: Tensor,
        angles: Tensor,
        norm: Norm,
        window: PerWindow,
        angle_window: PerWindow,
        pooled: PerToken,
        batch: Batch,
    ) -> None:
        keys, _ = self._whole_span(keys, batch)
        angles, batch = self._whole_span(angles, batch)
        self._ops.pool_mean_keys(keys, angles, norm, window, angle_window, pooled, batch)

    def short_conv(self, x: Tensor, taps: Tensor, window: PerWindow, batch: Batch) -> Tensor:
        """Starts the convolution from the previous shard's last rows, and leaves the last shard's in the window."""
        if not isinstance(batch, ContextShard):
            return self._ops.short_conv(x, taps, window, batch)
        tails = self._all_gather_tails(x, window)
        self._load_previous_tail(tails, window, batch)
        out = self._ops.short_conv(x, taps, window, batch)
        self._write_window(tails[-1], window, batch, end=batch.full_batch.spans[0].end)
        return out

    def previous_rows(self, x: Tensor | None, window: PerWindow, batch: Batch) -> Tensor:
        if isinstance(batch, ContextShard) and x is not None:
            tails = self._all_gather_tails(x, window)
            self._load_previous_tail(tails, window, batch)
        return self._ops.previous_rows(x, window, batch)

    def place_tokens(self, window: PerWindow, batch: Batch) -> Tensor:
        return self._own_rows(self._ops.place_tokens, window, batch)

    def token_history(self, window: PerWindow, batch: Batch) -> Tensor:
        return self._own_rows(self._ops.token_history, window, batch)

    def remember(self, x: Tensor, window: PerWindow, batch: Batch) -> None:
        if isinstance(batch, ContextShard):
            tails = self._all_gather_tails(x, window)
            self._write_window(tails[-1], window, batch, end=batch.full_batch.spans[0].end)
        else:
            self._ops.remember(x, window, batch)

    def delta_rule(
        self, qkv: Tensor, forget: Tensor, beta: Tensor, decay: Decay, ring: ReplayBuffer, batch: Batch
    ) -> Tensor:
        """Runs the delta rule on all shards at once, although only the first one knows the state that it starts from.

        The rule is linear in that state S: a shard ends in the state M S + H, and its outputs are Q S + O. A run from
        a zero state gives H and O. A run from the identity, with all values zero, gives M and Q. The ranks exchange
        their M and H and chain them, which tells each its own S and gives all of them the span's final state.
        """
        if not isinstance(batch, ContextShard):
            return self._ops.delta_rule(qkv, forget, beta, decay, ring, batch)
        slot = batch.spans[0].slot
        heads = ring.parts
        dim = ring.state.entries

        def run(qkv: Tensor, initial_state: Tensor | None) -> tuple[Tensor, Tensor]:
            """Returns the outputs, [rows, heads * dim], and the final state, [dim, heads * dim]."""
            if initial_state is not None:
                write_slot(batch.pool, ring.state, slot, initial_state)
            outputs = self._ops.delta_rule(qkv, forget, beta, decay, ring, batch)
            return outputs, read_slot(batch.pool, ring.state, slot)

        zeros = qkv.new_zeros(dim, heads * dim)
        if self._group.rank == 0:
            # The first shard starts from the real state, so its H is the state after it, and its M is never used.
            kept = zeros
            out, added = run(qkv, initial_state=None)
        else:
            identity = torch.eye(dim, device=qkv.device).repeat(1, heads)
            qkv_without_values = F.pad(qkv[:, : -heads * dim], (0, heads * dim))
            state_queries, kept = run(qkv_without_values, initial_state=identity)
            out, added = run(qkv, initial_state=zeros)

        gathered = self._all_gather(torch.cat([kept, added]))
        transitions = [pair.view(2, dim, heads, dim).transpose(1, 2) for pair in gathered]  # [2, heads, dim, dim]
        _, state = transitions[0]
        for rank, (kept, added) in enumerate(transitions[1:], 1):
            if rank == self._group.rank:
                queries = state_queries.unflatten(1, (heads, dim)).transpose(0, 1)  # [heads, rows, dim]
                out += (queries @ state).transpose(0, 1).flatten(1)
            state = merge_state(state, kept, added)
        write_slot(batch.pool, ring.state, slot, state.transpose(0, 1).flatten(1))
        return out

    def all_gather_rows(self, x: Tensor, shard: ContextShard) -> Tensor:
        """Turns this rank's [shard rows, width] into the whole span's [rows, width]."""
        row_counts = [len(rows) for rows in self._group.shard_ranges(shard.full_batch.rows)]
        padded = F.pad(x, (0, 0, 0, max(row_counts) - len(x)))  # all_gather needs the same shape from every rank.
        gathered = self._all_gather(padded)
        return torch.cat([rows[:count] for rows, count in zip(gathered, row_counts, strict=True)])

    def _own_rows(self, op: Callable[[PerWindow, Batch], Tensor], window: PerWindow, batch: Batch) -> Tensor:
        """Runs an op on the whole span's tokens, since each row depends on those before, and returns this rank's."""
        if not isinstance(batch, ContextShard):
            return op(window, batch)
        rows = self._group.shard_range(batch.full_batch.rows)
        return op(window, batch.full_batch)[rows.start : rows.stop]

    def _whole_span(self, x: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
        if isinstance(batch, ContextShard):
            return self.all_gather_rows(x, batch), batch.full_batch
        return x, batch

    def _all_gather(self, x: Tensor) -> tuple[Tensor, ...]:
        """Returns every rank's `x` in rank order. All of them must have the same shape."""
        width = x.shape[1]
        columns = [range(width)] * self._group.size
        return self._ops.collect(x, columns, width, self._group).chunk(self._group.size, 1)

    def _all_gather_tails(self, x: Tensor, window: PerWindow) -> tuple[Tensor, ...]:
        """Returns the last rows of every shard: as many as a later token looks back over in this window."""
        num_rows = window.lookback
        return self._all_gather(x[-num_rows:])

    def _load_previous_tail(self, tails: tuple[Tensor, ...], window: PerWindow, shard: ContextShard) -> None:
        """Fills the window as if this rank had computed the previous shard. The first rank's is right already."""
        if self._group.rank > 0:
            self._write_window(tails[self._group.rank - 1], window, shard, end=shard.spans[0].start)

    def _write_window(self, rows: Tensor, window: PerWindow, shard: ContextShard, end: int) -> None:
        """Stores `rows` in the window as those of the positions just before `end`."""
        span = replace(shard.spans[0], start=end - len(rows), tokens=(0,) * len(rows))
        self._ops.remember(rows, window, shard.scratch_tables.fill([span], shard.pool))
