"""Reference ops on a slot: windows, and linear attention."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.core.plan import Span
from headrace.core.state import PerWindow, Ring
from headrace.ops.batch import AXES, PLACE_COLUMNS, Batch, StatePool
from headrace.ops.reference.stores import read_slot, recent_rows, remember_rows, write_slot
from headrace.ops.types import Decay


class RecurrentOps:
    device: torch.device

    def copy_blocks(self, pool: StatePool, source: Sequence[int], target: Sequence[int]) -> None:
        for old, new in zip(source, target, strict=True):
            pool.memory[new] = pool.memory[old]

    def remember(self, x: Tensor, window: PerWindow, batch: Batch) -> None:
        """Moves each span's last rows into its window, and into its checkpoints the rows before each of them."""
        for span, rows in batch:
            remember_rows(batch.pool, window, span, x[rows])

    def previous_rows(self, x: Tensor | None, window: PerWindow, batch: Batch) -> Tensor:
        """The row before each, as the window stores it, and zero before the first. Spans of one row need no `x`."""
        x = torch.zeros(batch.rows, window.parts * window.width, device=self.device) if x is None else x
        return torch.cat([recent_rows(batch.pool, window, span, x[rows], 1)[:-1] for span, rows in batch])

    def place_tokens(self, window: PerWindow, batch: Batch) -> Tensor:
        """[rows, 16]: each token's place in each axis, the count of places after it, and zeros.

        Text stands at the count, and moves it on by one. The rows that were given an embedding bring their own terms.
        """
        tables, out = batch.tables, torch.zeros(batch.rows, window.width, device=self.device)
        text = torch.eye(PLACE_COLUMNS)[AXES]
        terms = torch.where(tables.tokens[: batch.rows, None] < 0, tables.places[: batch.rows], text).to(self.device)
        for span, rows in batch:
            advance = terms[rows, AXES:]
            count = recent_rows(batch.pool, window, span, out[:0], 1)[0, AXES] + advance.cumsum(0) - advance
            out[rows, :PLACE_COLUMNS] = count + terms[rows]
        self.remember(out, window, batch)
        return out

    def short_conv(self, x: Tensor, taps: Tensor, window: PerWindow, batch: Batch) -> Tensor:
        """SiLU of a causal depthwise convolution. `taps` is [taps, channels], the current row's last."""
        out = torch.empty_like(x)
        for span, rows in batch:
            inputs = recent_rows(batch.pool, window, span, x[rows], len(taps) - 1)
            out[rows] = F.silu((inputs.unfold(0, len(taps), 1) * taps.T).sum(-1))
        self.remember(x, window, batch)
        return out

    def delta_rule(self, qkv: Tensor, forget: Tensor, beta: Tensor, decay: Decay, ring: Ring, batch: Batch) -> Tensor:
        """The gated delta rule. `beta` is [rows, heads], and `Decay` gives the shape of `forget`.

        `qkv` is [rows, 2 + sharing, key heads, dim]. Consecutive heads share a query and a key, and the n-th of those
        that do has its values in section 2 + n.

        Each part of the state is 16 value columns of one head: [dim, 16]. Each part of its ring is a head's
        (k, decay, update) for the tokens that are not settled.
        """
        heads, dim = ring.parts, ring.state.entries
        key_heads = (qkv.shape[1] // dim - heads) // 2
        sections = qkv.unflatten(1, (-1, key_heads, dim))
        q, k = sections[:, :2].repeat_interleave(heads // key_heads, 2).unbind(1)
        q, k, v = unit_length(q) / dim**0.5, unit_length(k), sections[:, 2:].transpose(1, 2).flatten(1, 2)
        rate, gate, beta = (
            decay.log_rate.exp()[:, None],
            (forget + decay.bias).unflatten(1, (heads, -1)),
            beta.sigmoid(),
        )
        lost = rate * F.softplus(gate) if decay.lower_bound is None else -decay.lower_bound * (rate * gate).sigmoid()
        kept = (-lost).exp().expand_as(k)
        out = v.new_empty(v.shape)
        for span, rows in batch:
            s, waiting = replayed(batch.pool, ring, span), read_slot(batch.pool, ring, span.slot)
            settled = span.end - span.unsettled
            stops = [(settled, span.slot), *((save.position, save.blocks) for save in span.saves)]
            for position, t in enumerate(range(rows.start, rows.stop), span.start):
                update = beta[t, :, None] * (v[t] - ((kept[t] * k[t])[:, :, None] * s).sum(1))
                s = apply(s, k[t], kept[t], update)
                out[t] = (q[t, :, :, None] * s).sum(1)
                if position >= settled:
                    waiting[position % ring.entries] = torch.cat([k[t], kept[t], update], 1).flatten()
                for slot in (slot for stop, slot in stops if stop == position + 1):
                    write_slot(batch.pool, ring.state, slot, s.transpose(0, 1).flatten(1))
            write_slot(batch.pool, ring, span.slot, waiting)
        return torch.flatten(out, 1)

    def settle(self, ring: Ring, batch: Batch) -> None:
        """Writes each span's pending tokens into its stored state. The spans' own rows play no part."""
        for span in batch.spans:
            write_slot(batch.pool, ring.state, span.slot, replayed(batch.pool, ring, span).transpose(0, 1).flatten(1))


def replayed(pool: StatePool, ring: Ring, span: Span) -> Tensor:
    """The state at the span's start: [heads, key, value]."""
    dim, waiting = ring.state.entries, read_slot(pool, ring, span.slot)
    s = read_slot(pool, ring.state, span.slot).view(dim, ring.parts, dim).transpose(0, 1)
    if span.start == 0:
        return torch.zeros_like(s)
    for position in range(span.start - span.pending, span.start):
        s = apply(s, *waiting[position % ring.entries].view(ring.parts, 3, dim).unbind(1))
    return s


def apply(s: Tensor, k: Tensor, kept: Tensor, update: Tensor) -> Tensor:
    return kept[:, :, None] * s + k[:, :, None] * update[:, None]


def unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
