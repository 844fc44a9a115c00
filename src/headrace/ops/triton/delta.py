"""The gated delta rule: in chunks for the tokens of a long span that settle, and token by token for all others.

    u = beta (v - (decay k)^T S);   S = diag(decay) S + k u^T;   o = q^T S

The second kernel is the ReplaySSM step. It replays the ring onto the state in registers, and writes the state back
only where a span settles.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.core.sizes import ceil_div
from headrace.core.state import Ring
from headrace.ops.batch import Batch
from headrace.ops.triton.arguments import (
    COUNT,
    FIRST_ROW,
    HEADER,
    PENDING,
    START,
    TABLE,
    UNSETTLED,
    Rows,
    Slotted,
    Step,
    save_of,
    slot_entry,
)
from headrace.ops.triton.formats import FLOAT32, dot, sigmoid
from headrace.ops.triton.launching import Launcher, kernel, longest_span, padded, tile
from headrace.ops.types import Decay

# A chunk divides by its channels' decay so far. GLM's bound of -5 a token keeps that above e^-80, within float32.
CHUNK, LEAST_CHUNK_DECAY = constexpr(16), -80
CENTRE = constexpr(2.0**56)  # about e^40


class Inputs(NamedTuple):
    qkv: Rows
    forget: Rows
    beta: Rows
    log_rate: Any
    bias: Any
    LOWER_BOUND: constexpr  # 0 for a decay of whole heads
    KEY_HEADS: constexpr
    SHARING: constexpr
    DIM: constexpr


class DeltaOps(Launcher):
    def delta_rule(self, qkv: Tensor, forget: Tensor, beta: Tensor, decay: Decay, ring: Ring, batch: Batch) -> Tensor:
        heads, dim, bound = ring.parts, ring.state.entries, float(decay.lower_bound or 0)
        key_heads, out = (qkv.shape[1] // dim - heads) // 2, self._new(len(qkv), heads * dim)
        fixed = map(constexpr, (bound, key_heads, heads // key_heads, dim))
        inputs = Inputs(Rows.of(qkv), Rows.of(forget), Rows.of(beta), decay.log_rate, decay.bias, *fixed)
        if chunked := longest_span(batch) >= CHUNK.value and bound * CHUNK.value >= LEAST_CHUNK_DECAY:
            columns = tile(32, 256, dim, 16)
            grid, arguments = (heads, len(batch.spans), ceil_div(dim, columns)), self._stored(ring, batch)
            self._launch(in_chunks, grid, inputs, *arguments, Rows.of(out), D=padded(dim), V=columns, num_warps=8)
        self._by_token(inputs, ring, batch, Rows.of(out), chunked)
        return out

    def settle(self, ring: Ring, batch: Batch) -> None:
        self._by_token(None, ring, batch, None, False)

    def _by_token(self, inputs: Inputs | None, ring: Ring, batch: Batch, out: Rows | None, chunked: bool) -> None:
        grid, sizes = (ring.parts, len(batch.spans)), dict(CHUNKED=chunked, D=padded(ring.state.entries), num_warps=8)
        self._launch(by_token, grid, inputs, *self._stored(ring, batch), out, **sizes)

    def _stored(self, ring: Ring, batch: Batch) -> tuple[Slotted, Slotted, Step]:
        return self._slotted(ring.state, batch), self._slotted(ring, batch), self._step(batch)


@triton.jit
def state_at(step: Step, state: Slotted, table: tensor, head: tensor, key: tensor, column: tensor) -> tensor:
    """Pointers, [key, column]."""
    part = head * (state.ENTRIES // state.WIDTH) + column // state.WIDTH
    strips = slot_entry(step, state, table, part, 0).to(tl.pointer_type(tl.float32)) + column % state.WIDTH
    return strips[None, :] + key[:, None] * state.WIDTH


@triton.jit
def replayed(
    step: Step, state: Slotted, ring: Slotted, span: tensor, head: tensor, key: tensor, column: tensor, done: tensor
) -> tensor:
    """The state once the span's first `done` rows are in it. If there are any, they have been settled."""
    DIM: constexpr = state.ENTRIES
    table, start = tl.load(span + TABLE), tl.load(span + START) + done
    present = (key < DIM)[:, None] & (column < DIM)[None, :] & (start > 0)
    s = tl.load(state_at(step, state, table, head, key, column), present, 0.0)
    pending = tl.where(done > 0, 0, tl.load(span + PENDING))
    for index in range(pending):
        entry = slot_entry(step, ring, table, head, (start - pending + index) % ring.ENTRIES).to(
            tl.pointer_type(tl.float32)
        )
        k, kept = tl.load(entry + key, key < DIM, 0.0), tl.load(entry + DIM + key, key < DIM, 0.0)
        s = kept[:, None] * s + k[:, None] * tl.load(entry + 2 * DIM + column, column < DIM, 0.0)[None, :]
    return s


@triton.jit
def kept_after(loss: tensor) -> tensor:
    """exp(-loss). A device's own is approximate, and for a slow decay its error would add up token after token."""
    return tl.where(loss < 0.03, 1 - loss * (1 - loss * (1 / 2 - loss * (1 / 6 - loss / 24))), tl.exp(-loss))


@triton.jit
def prepared(
    x: Inputs, row: tensor, live: tensor, head: tensor, key: tensor, column: tensor
) -> tuple[tensor, tensor, tensor, tensor, tensor]:
    """q, k, v, the decay and beta, of one row or of a column of rows. A row that is not live changes nothing."""
    own, has_key = x.qkv.data + row * x.qkv.stride + head // x.SHARING * x.DIM, live & (key < x.DIM)
    q, k = tl.load(own + key, has_key, 0.0), tl.load(own + x.KEY_HEADS * x.DIM + key, has_key, 0.0)
    v = tl.load(own + (2 + head % x.SHARING) * x.KEY_HEADS * x.DIM + column, live & (column < x.DIM), 0.0)
    q *= tl.rsqrt((tl.sum(q * q, -1, keep_dims=True) + 1e-6) * x.DIM)
    k *= tl.rsqrt(tl.sum(k * k, -1, keep_dims=True) + 1e-6)
    rate, forget = tl.exp(tl.load(x.log_rate + head)), x.forget.data + row * x.forget.stride
    if x.LOWER_BOUND == 0:
        gate = tl.load(forget + head, live, 0.0) + tl.load(x.bias + head)
        small = tl.exp(-tl.abs(gate))
        # log(1 + small), whose sum would lose the digits of a slow decay.
        tail = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        kept = tl.where(live, kept_after(rate * (tl.maximum(gate, 0.0) + tail)), 1.0)
    else:
        channel = head * x.DIM + key
        gate = tl.load(forget + channel, has_key, 0.0) + tl.load(x.bias + channel, key < x.DIM, 0.0)
        kept = tl.where(has_key, kept_after(-sigmoid(rate * gate) * x.LOWER_BOUND), 1.0)
    return q, k, v, kept, sigmoid(tl.load(x.beta.data + row * x.beta.stride + head, live, 0.0))


@kernel
def by_token(x: Inputs, state: Slotted, ring: Slotted, step: Step, out: Rows, CHUNKED: constexpr, D: constexpr) -> None:
    """A program has a whole head, since it overwrites ring entries that it has replayed. Without `x`, it settles."""
    DIM: constexpr = state.ENTRIES
    head, span, key = tl.program_id(0), step.spans + HEADER * tl.program_id(1), tl.arange(0, D)
    table, start, count = tl.load(span + TABLE), tl.load(span + START), tl.load(span + COUNT)
    settled, present = count - tl.load(span + UNSETTLED), (key < DIM)[:, None] & (key < DIM)[None, :]
    done = tl.where(settled >= CHUNK, settled, 0) if CHUNKED else count * 0
    if done == count:
        return
    s = replayed(step, state, ring, span, head, key, key, done)
    tl.debug_barrier()
    if x is None:
        tl.store(state_at(step, state, table, head, key, key), s, present)
    else:
        saved = count * 0
        for index in range(done, count):
            row = tl.load(span + FIRST_ROW) + index
            q, k, v, decay, beta = prepared(x, row, index < count, head, key, key)
            kept = tl.full([D], 0.0, tl.float32) + decay
            s *= kept[:, None]
            update = beta * (v - tl.sum(k[:, None] * s, 0))
            s += k[:, None] * update[None, :]
            tl.store(out.data + row * out.stride + head * DIM + key, tl.sum(q[:, None] * s, 0), key < DIM)
            if index >= settled:
                entry = slot_entry(step, ring, table, head, (start + index) % ring.ENTRIES)
                waiting = entry.to(tl.pointer_type(tl.float32)) + key
                tl.store(waiting, k, key < DIM)
                tl.store(waiting + DIM, kept, key < DIM)
                tl.store(waiting + 2 * DIM, update, key < DIM)
            if index + 1 == settled:
                tl.store(state_at(step, state, table, head, key, key), s, present)
            position, checkpoint = save_of(step, span, saved)
            if position == start + index + 1:
                tl.store(state_at(step, state, checkpoint, head, key, key), s, present)
                saved += 1


@triton.jit
def inverse(lower: tensor, i: tensor, j: tensor) -> tensor:
    """Of I + a strictly lower triangle, by joining blocks of doubling size. A power series would lose its digits."""
    t = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -lower, 0.0))
    for level in tl.static_range(1, 4):
        t -= dot(dot(t, tl.where((i >> level) == (j >> level) ^ 1, lower, 0.0), FLOAT32), t, FLOAT32)
    return t


@kernel
def in_chunks(x: Inputs, state: Slotted, ring: Slotted, step: Step, out: Rows, D: constexpr, V: constexpr) -> None:
    """With P the decay since a chunk's start, its updates solve (I + beta tril(K P (K / P)^T)) U = beta (V - K P S)."""
    head, span, key = tl.program_id(0), step.spans + HEADER * tl.program_id(1), tl.arange(0, D)
    start, settled = tl.load(span + START), tl.load(span + COUNT) - tl.load(span + UNSETTLED)
    if settled < CHUNK:
        return
    column, i, j = tl.program_id(2) * V + tl.arange(0, V), tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    present, done, saved = (key < x.DIM)[:, None] & (column < x.DIM)[None, :], settled * 0, settled * 0
    s = replayed(step, state, ring, span, head, key, column, done)
    while done < settled:
        position, checkpoint = save_of(step, span, saved)
        stop = tl.minimum(done + CHUNK, tl.where(position < 0, settled, position - start))
        row, live = tl.load(span + FIRST_ROW) + done + i, done + i < stop
        q, k, v, kept, beta = prepared(x, row, live, head, key[None, :], column[None, :])
        decay = tl.cumprod(kept, 0)
        whole = tl.sum(tl.where(i == CHUNK - 1, decay, 0.0), 0)
        if x.LOWER_BOUND == 0:  # a head's decay has no bound, so its ratios are multiplied up and not divided out
            ratios = tl.cumprod(tl.where(i > j, kept, 1.0), 0)
            keys, queries = dot(k, tl.trans(k), FLOAT32) * ratios, dot(q, tl.trans(k), FLOAT32) * ratios
            fading = k * tl.sum(tl.where(i == CHUNK - 1, ratios, 0.0), 0)[:, None]
        else:
            centred = decay * CENTRE
            grown = k / centred
            keys, queries = dot(k * centred, tl.trans(grown), FLOAT32), dot(q * centred, tl.trans(grown), FLOAT32)
            fading = grown * (whole * CENTRE)[None, :]
        solver = inverse(tl.where(i > j, beta * keys, 0.0), i, j)
        updates = dot(solver, beta * (v - dot(k * decay, s, FLOAT32)), FLOAT32)
        y = dot(q * decay, s, FLOAT32) + dot(tl.where(i >= j, queries, 0.0), updates, FLOAT32)
        tl.store(out.data + row * out.stride + head * x.DIM + column[None, :], y, live & (column < x.DIM)[None, :])
        s = whole[:, None] * s + dot(tl.trans(fading), updates, FLOAT32)
        done = stop
        if position == start + done:
            tl.store(state_at(step, state, checkpoint, head, key, column), s, present)
            saved += 1
    tl.store(state_at(step, state, tl.load(span + TABLE), head, key, column), s, present)
