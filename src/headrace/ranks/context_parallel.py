"""Context parallelism: each rank of a context group runs one piece of a span, and all end with the whole's state."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.comm.mesh import RankGroup
from headrace.core.state import MAX_UNCOMMITTED_TOKENS, PerToken, PerWindow, ReplayBuffer
from headrace.ops.batch import Batch, StepTables
from headrace.ops.reference import Ops
from headrace.ops.reference.state_access import read_slot, write_slot
from headrace.ops.types import Decay, Norm


@dataclass(frozen=True)
class ContextShard(Batch):
    """This rank's rows of the one span of `whole`, which has nothing pending and saves nothing."""

    full_batch: Batch
    scratch_tables: StepTables


def merge_state(state: Tensor, kept: Tensor, added: Tensor) -> Tensor:
    """A piece acts on a head's state as S -> M S + H. All are [heads, dim, dim].

    This needs all of float32. The state passes through here once for every piece of a prompt, and with TF32's ten
    bits its slow channels drift.
    """
    return torch.baddbmm(added, kept, state)


class ContextParallelOps:
    """Stands in for the ops, and changes those that carry something from one row to later ones."""

    def __init__(self, ops: Ops, group: RankGroup) -> None:
        self._ops, self._group = ops, group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def store_entries(self, x: Tensor, cache: PerToken, batch: Batch) -> None:
        x, batch = self._joined(x, batch)
        self._ops.store_entries(x, cache, batch)

    def pool_keys(
        self, x: Tensor, norm: Norm, norm_bias: Tensor, gate_bias: Tensor, window: PerWindow, pooled: PerToken,
        batch: Batch,
    ) -> None:  # fmt: skip
        """On the whole span, so a pool may lie across the edge of two pieces."""
        x, batch = self._joined(x, batch)
        self._ops.pool_keys(x, norm, norm_bias, gate_bias, window, pooled, batch)

    def short_conv(self, x: Tensor, taps: Tensor, window: PerWindow, batch: Batch) -> Tensor:
        if not isinstance(batch, ContextShard):
            return self._ops.short_conv(x, taps, window, batch)
        edges = self._open(x, window, batch)
        out = self._ops.short_conv(x, taps, window, batch)
        self._remember(edges[-1], window, batch, batch.full_batch.spans[0].end)
        return out

    def previous_rows(self, x: Tensor | None, window: PerWindow, batch: Batch) -> Tensor:
        if isinstance(batch, ContextShard) and x is not None:
            self._open(x, window, batch)
        return self._ops.previous_rows(x, window, batch)

    def place_tokens(self, window: PerWindow, batch: Batch) -> Tensor:
        if not isinstance(batch, ContextShard):
            return self._ops.place_tokens(window, batch)
        own = self._group.shard_range(batch.full_batch.rows)
        return self._ops.place_tokens(window, batch.full_batch)[own.start : own.stop]

    def remember(self, x: Tensor, window: PerWindow, batch: Batch) -> None:
        if isinstance(batch, ContextShard):
            self._remember(self._edges(x, window)[-1], window, batch, batch.full_batch.spans[0].end)
        else:
            self._ops.remember(x, window, batch)

    def delta_rule(
        self, qkv: Tensor, forget: Tensor, beta: Tensor, decay: Decay, ring: ReplayBuffer, batch: Batch
    ) -> Tensor:
        """The rule is linear in the state. From zero, a piece gives H, and its outputs less the state's part in them.
        From the identity and without values it gives M, and what the state must be multiplied by to give that part."""
        if not isinstance(batch, ContextShard):
            return self._ops.delta_rule(qkv, forget, beta, decay, ring, batch)
        slot, heads, dim = batch.spans[0].slot, ring.parts, ring.state.entries

        def run(qkv: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
            if state is not None:
                write_slot(batch.pool, ring.state, slot, state)
            return self._ops.delta_rule(qkv, forget, beta, decay, ring, batch), read_slot(batch.pool, ring.state, slot)

        kept = zero = qkv.new_zeros(dim, heads * dim)
        if is_later := self._group.rank > 0:  # the first piece knows its state
            identity = torch.eye(dim, device=qkv.device).repeat(1, heads)
            reach, kept = run(F.pad(qkv[:, : -heads * dim], (0, heads * dim)), identity)
        out, added = run(qkv, zero if is_later else None)
        maps = [each.view(2, dim, heads, dim).transpose(1, 2) for each in self._everyone(torch.cat([kept, added]))]
        state = maps[0][1]
        for rank, (kept, added) in enumerate(maps[1:], 1):
            if rank == self._group.rank:
                out += (reach.unflatten(1, (heads, dim)).transpose(0, 1) @ state).transpose(0, 1).flatten(1)
            state = merge_state(state, kept, added)
        write_slot(batch.pool, ring.state, slot, state.transpose(0, 1).flatten(1))
        return out

    def all_gather_rows(self, x: Tensor, piece: ContextShard) -> Tensor:
        """Every piece's rows, in order."""
        counts = [len(share) for share in self._group.shard_ranges(piece.full_batch.rows)]
        pieces = self._everyone(F.pad(x, (0, 0, 0, max(counts) - len(x))))
        return torch.cat([rows[:count] for rows, count in zip(pieces, counts, strict=True)])

    def _joined(self, x: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
        return (self.all_gather_rows(x, batch), batch.full_batch) if isinstance(batch, ContextShard) else (x, batch)

    def _everyone(self, x: Tensor) -> tuple[Tensor, ...]:
        width, group = x.shape[1], self._group
        return self._ops.collect(x, [range(width)] * group.size, width, group).chunk(group.size, 1)

    def _edges(self, x: Tensor, window: PerWindow) -> tuple[Tensor, ...]:
        """Each piece's last rows, as far as later ones look back."""
        return self._everyone(x[MAX_UNCOMMITTED_TOKENS - window.entries :])

    def _open(self, x: Tensor, window: PerWindow, piece: ContextShard) -> tuple[Tensor, ...]:
        """Leaves the window as the piece before would have."""
        edges = self._edges(x, window)
        if self._group.rank:
            self._remember(edges[self._group.rank - 1], window, piece, piece.spans[0].start)
        return edges

    def _remember(self, rows: Tensor, window: PerWindow, piece: ContextShard, end: int) -> None:
        span = replace(piece.spans[0], start=end - len(rows), tokens=(0,) * len(rows))
        self._ops.remember(rows, window, piece.scratch_tables.fill([span], piece.pool))
