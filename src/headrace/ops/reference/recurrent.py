"""Reference ops on a sequence's state slot: windows of recent rows, and linear attention."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.core.plan import Span
from headrace.core.state import PerWindow, ReplayBuffer
from headrace.ops.batch import MROPE_AXES, MROPE_COLUMNS, Batch, StatePool
from headrace.ops.reference.state_access import read_slot, read_window, update_window, write_slot
from headrace.ops.types import Decay


class RecurrentOps:
    device: torch.device

    def copy_blocks(self, pool: StatePool, source: Sequence[int], target: Sequence[int]) -> None:
        """Copies each `source` block of the block pool to the corresponding `target` block."""
        for old, new in zip(source, target, strict=True):
            pool.memory[new] = pool.memory[old]

    def remember(self, x: Tensor, window: PerWindow, batch: Batch) -> None:
        """Stores each span's last rows in its window. Each of its snapshots gets the rows before its own position."""
        for span, rows in batch:
            update_window(batch.pool, window, span, x[rows])

    def previous_rows(self, x: Tensor | None, window: PerWindow, batch: Batch) -> Tensor:
        """Returns the row that precedes each row in its sequence, in the window's precision. Position 0 gets zeros.

        `x` may be None if every span has one row, because the previous rows are then all in the window.
        """
        x = torch.zeros(batch.rows, window.parts * window.width, device=self.device) if x is None else x
        return torch.cat([read_window(batch.pool, window, span, x[rows], 1)[:-1] for span, rows in batch])

    def place_tokens(self, window: PerWindow, batch: Batch) -> Tensor:
        """Returns M-RoPE positions, [rows, 16]: each token's position on each axis, the counter after it, and zeros.

        A text token is at the position counter on every axis, and advances it by one. A row that was given an embedding
        brings its own offsets from the counter, and its own advance. `window` carries the counter between steps.
        """
        tables = batch.tables
        out = torch.zeros(batch.rows, window.width, device=self.device)
        text = torch.eye(MROPE_COLUMNS)[MROPE_AXES]
        offsets = torch.where(tables.tokens[: batch.rows, None] < 0, tables.places[: batch.rows], text).to(self.device)
        for span, rows in batch:
            advance = offsets[rows, MROPE_AXES:]
            counter = read_window(batch.pool, window, span, out[:0], 1)[0, MROPE_AXES] + advance.cumsum(0) - advance
            out[rows, :MROPE_COLUMNS] = counter + offsets[rows]
        self.remember(out, window, batch)
        return out

    def token_history(self, window: PerWindow, batch: Batch) -> Tensor:
        """Returns each row's token id and then the ids before it in its sequence, the nearest first: [rows, 16].

        It goes as far back as `window`, which is float32, keeps rows. The other columns, and those before the start of
        the sequence, are -1.
        """
        lookback = window.lookback
        out = torch.full((batch.rows, window.width), -1.0, device=self.device)
        for span, rows in batch:
            out[rows, 0] = torch.tensor(span.tokens, device=self.device)
            ids = read_window(batch.pool, window, span, out[rows], lookback)[:, 0]
            ids[: max(0, lookback - span.start)] = -1
            out[rows, : lookback + 1] = ids.unfold(0, lookback + 1, 1).flip(1)
        self.remember(out, window, batch)
        return out

    def short_conv(self, x: Tensor, taps: Tensor, window: PerWindow, batch: Batch) -> Tensor:
        """Returns SiLU of a causal depthwise convolution.

        `taps` is [taps, channels], with the current row's tap last.
        """
        out = torch.empty_like(x)
        for span, rows in batch:
            inputs = read_window(batch.pool, window, span, x[rows], len(taps) - 1)
            out[rows] = F.silu((inputs.unfold(0, len(taps), 1) * taps.T).sum(-1))
        self.remember(x, window, batch)
        return out

    def delta_rule(
        self, qkv: Tensor, forget: Tensor, beta: Tensor, decay: Decay, ring: ReplayBuffer, batch: Batch
    ) -> Tensor:
        """Computes linear attention by the gated delta rule, and returns [rows, heads * dim].

        `beta` is [rows, heads], and `Decay` gives the shape of `forget`. `qkv` is [rows, 2 + heads per key head, key
        heads, dim], flattened. Its section 0 holds the queries and section 1 the keys. Consecutive heads share a query
        and a key, and the n-th of them has its values in section 2 + n.

        `ring` is the replay buffer. Each of its parts holds one head's (k, decay, update) for the uncommitted tokens.
        Each part of `ring.state`, the recurrent state, is 16 value columns of one head: [dim, 16].
        """
        heads = ring.parts
        dim = ring.state.entries
        key_heads = (qkv.shape[1] // dim - heads) // 2
        sections = qkv.unflatten(1, (-1, key_heads, dim))
        q, k = sections[:, :2].repeat_interleave(heads // key_heads, 2).unbind(1)
        q = l2_normalize(q) / dim**0.5
        k = l2_normalize(k)
        v = sections[:, 2:].transpose(1, 2).flatten(1, 2)
        rate = decay.log_rate.exp()[:, None]
        gate = (forget + decay.bias).unflatten(1, (heads, -1))
        beta = beta.sigmoid()
        if decay.lower_bound is None:
            negative_log_decay = rate * F.softplus(gate)
        else:
            negative_log_decay = -decay.lower_bound * (rate * gate).sigmoid()
        decays = (-negative_log_decay).exp().expand_as(k)
        out = v.new_empty(v.shape)
        for span, rows in batch:
            s = replay_state(batch.pool, ring, span)
            buffered = read_slot(batch.pool, ring, span.slot)
            committed = span.end - span.unsettled
            # The state is written to the span's own slot after its committed tokens, and to each snapshot's blocks.
            writes = [(committed, span.slot), *((snapshot.position, snapshot.blocks) for snapshot in span.saves)]
            for position, t in enumerate(range(rows.start, rows.stop), span.start):
                update = beta[t, :, None] * (v[t] - ((decays[t] * k[t])[:, :, None] * s).sum(1))
                s = apply_update(s, k[t], decays[t], update)
                out[t] = (q[t, :, :, None] * s).sum(1)
                if position >= committed:
                    buffered[position % ring.entries] = torch.cat([k[t], decays[t], update], 1).flatten()
                for stop, slot in writes:
                    if stop == position + 1:
                        write_slot(batch.pool, ring.state, slot, s.transpose(0, 1).flatten(1))
            write_slot(batch.pool, ring, span.slot, buffered)
        return torch.flatten(out, 1)

    def settle(self, ring: ReplayBuffer, batch: Batch) -> None:
        """Commits each span's pending tokens from the replay buffer to its stored state.

        Its own tokens are not used.
        """
        for span in batch.spans:
            state = replay_state(batch.pool, ring, span)
            write_slot(batch.pool, ring.state, span.slot, state.transpose(0, 1).flatten(1))


def replay_state(pool: StatePool, replay_buffer: ReplayBuffer, span: Span) -> Tensor:
    """Returns the state at the span's start, [heads, key, value]: the stored one with its pending tokens replayed."""
    heads = replay_buffer.parts
    dim = replay_buffer.state.entries
    buffered = read_slot(pool, replay_buffer, span.slot)
    s = read_slot(pool, replay_buffer.state, span.slot).view(dim, heads, dim).transpose(0, 1)
    if span.start == 0:
        return torch.zeros_like(s)
    for position in range(span.start - span.pending, span.start):
        k, decays, update = buffered[position % replay_buffer.entries].view(heads, 3, dim).unbind(1)
        s = apply_update(s, k, decays, update)
    return s


def apply_update(s: Tensor, k: Tensor, decays: Tensor, update: Tensor) -> Tensor:
    return decays[:, :, None] * s + k[:, :, None] * update[:, None]


def l2_normalize(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
