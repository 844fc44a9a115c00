"""The gated delta rule, as a chunked kernel for a long span's committed tokens and a recurrent one for all others.

    u = beta (v - (decay k)^T S);   S = diag(decay) S + k u^T;   o = q^T S

The recurrent kernel is the ReplaySSM step. It replays the replay buffer onto the state in registers, and writes the
state back only if the span commits tokens.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.core.sizes import ceil_div
from headrace.core.state import ReplayBuffer
from headrace.ops.batch import Batch
from headrace.ops.triton.arguments import (
    BLOCK_TABLE,
    FIRST_ROW,
    HEADER_WORDS,
    NUM_ROWS,
    PENDING,
    START,
    UNCOMMITTED,
    Rows,
    SlotState,
    StepArguments,
    slot_entry,
    snapshot_of,
)
from headrace.ops.triton.formats import FLOAT32, dot, sigmoid
from headrace.ops.triton.launching import KernelLauncher, kernel, longest_span, next_power_of_two, tile_size
from headrace.ops.types import Decay

# The chunked kernel divides by each channel's decay since the start of the chunk. GLM's log decay is at least -5 for
# each token, so over 16 tokens the divisor stays above e^-80, which float32 can hold.
CHUNK = constexpr(16)
MIN_CHUNK_LOG_DECAY = -80
DECAY_SCALE = constexpr(2.0**56)  # This is about e^40, so it moves such decays to the middle of float32's range.


class DeltaRuleInputs(NamedTuple):
    """The inputs of `Ops.delta_rule`, as one kernel argument."""

    qkv: Rows
    forget: Rows
    beta: Rows
    log_rate: Any
    bias: Any
    LOWER_BOUND: constexpr  # This is 0 if there is no bound, in which case each head has a single decay.
    KEY_HEADS: constexpr
    HEADS_PER_KEY_HEAD: constexpr
    DIM: constexpr


class TritonDeltaOps(KernelLauncher):
    def delta_rule(
        self, qkv: Tensor, forget: Tensor, beta: Tensor, decay: Decay, ring: ReplayBuffer, batch: Batch
    ) -> Tensor:
        heads = ring.parts
        dim = ring.state.entries
        lower_bound = float(decay.lower_bound or 0)
        key_heads = (qkv.shape[1] // dim - heads) // 2
        out = self._new(len(qkv), heads * dim)
        inputs = DeltaRuleInputs(
            qkv=Rows.of(qkv),
            forget=Rows.of(forget),
            beta=Rows.of(beta),
            log_rate=decay.log_rate,
            bias=decay.bias,
            LOWER_BOUND=constexpr(lower_bound),
            KEY_HEADS=constexpr(key_heads),
            HEADS_PER_KEY_HEAD=constexpr(heads // key_heads),
            DIM=constexpr(dim),
        )
        chunked = longest_span(batch) >= CHUNK.value and lower_bound * CHUNK.value >= MIN_CHUNK_LOG_DECAY
        if chunked:
            columns = tile_size(32, 256, dim, minimum=16)
            grid = heads, len(batch.spans), ceil_div(dim, columns)
            arguments = inputs, *self._state_arguments(ring, batch), Rows.of(out)
            self._launch(
                chunked_kernel, grid, *arguments, BLOCK_KEYS=next_power_of_two(dim), BLOCK_VALUES=columns, num_warps=8
            )
        self._launch_recurrent(inputs, ring, batch, Rows.of(out), chunked)
        return out

    def settle(self, ring: ReplayBuffer, batch: Batch) -> None:
        self._launch_recurrent(inputs=None, replay_buffer=ring, batch=batch, out=None, chunked=False)

    def _launch_recurrent(
        self, inputs: DeltaRuleInputs | None, replay_buffer: ReplayBuffer, batch: Batch, out: Rows | None, chunked: bool
    ) -> None:
        grid = replay_buffer.parts, len(batch.spans)
        arguments = inputs, *self._state_arguments(replay_buffer, batch), out
        self._launch(
            recurrent_kernel,
            grid,
            *arguments,
            CHUNKED=chunked,
            BLOCK_KEYS=next_power_of_two(replay_buffer.state.entries),
            num_warps=8,
        )

    def _state_arguments(self, replay_buffer: ReplayBuffer, batch: Batch) -> tuple[SlotState, SlotState, StepArguments]:
        return self._slot_state(replay_buffer.state, batch), self._slot_state(replay_buffer, batch), self._step(batch)


@triton.jit
def state_pointers(
    step: StepArguments, state: SlotState, block_table: tensor, head: tensor, key: tensor, column: tensor
) -> tensor:
    """Returns pointers to one head's recurrent state, as [keys, value columns]."""
    part = head * (state.ENTRIES // state.WIDTH) + column // state.WIDTH
    strips = slot_entry(step, state, block_table, part, 0).to(tl.pointer_type(tl.float32)) + column % state.WIDTH
    return strips[None, :] + key[:, None] * state.WIDTH


@triton.jit
def load_and_replay(
    step: StepArguments,
    state: SlotState,
    replay_buffer: SlotState,
    span: tensor,
    head: tensor,
    key: tensor,
    column: tensor,
    done: tensor,
) -> tensor:
    """Returns a head's state after the span's first `done` rows.

    If `done` is 0, the pending tokens are replayed onto the stored state. Otherwise the chunked kernel has already
    committed them and those rows.
    """
    DIM: constexpr = state.ENTRIES
    block_table = tl.load(span + BLOCK_TABLE)
    start = tl.load(span + START) + done
    state_mask = (key < DIM)[:, None] & (column < DIM)[None, :] & (start > 0)
    s = tl.load(state_pointers(step, state, block_table, head, key, column), state_mask, 0.0)
    pending = tl.where(done > 0, 0, tl.load(span + PENDING))
    for index in range(pending):
        entry = slot_entry(step, replay_buffer, block_table, head, (start - pending + index) % replay_buffer.ENTRIES)
        entry = entry.to(tl.pointer_type(tl.float32))
        k = tl.load(entry + key, key < DIM, 0.0)
        token_decay = tl.load(entry + DIM + key, key < DIM, 0.0)
        s = token_decay[:, None] * s + k[:, None] * tl.load(entry + 2 * DIM + column, column < DIM, 0.0)[None, :]
    return s


@triton.jit
def exp_of_negative(x: tensor) -> tensor:
    """Returns exp(-x), by its series for a small x.

    A GPU's own exp is approximate, and in a slow decay its error would add up token after token.
    """
    return tl.where(x < 0.03, 1 - x * (1 - x * (1 / 2 - x * (1 / 6 - x / 24))), tl.exp(-x))


@triton.jit
def load_inputs(
    x: DeltaRuleInputs, row: tensor, mask: tensor, head: tensor, key: tensor, column: tensor
) -> tuple[tensor, tensor, tensor, tensor, tensor]:
    """Returns q, k, v, the decay and beta, for one row or a column of rows. A masked row leaves the state as it is."""
    q_start = x.qkv.data + row * x.qkv.stride + head // x.HEADS_PER_KEY_HEAD * x.DIM
    has_key = mask & (key < x.DIM)
    q = tl.load(q_start + key, has_key, 0.0)
    k = tl.load(q_start + x.KEY_HEADS * x.DIM + key, has_key, 0.0)
    v = tl.load(
        q_start + (2 + head % x.HEADS_PER_KEY_HEAD) * x.KEY_HEADS * x.DIM + column, mask & (column < x.DIM), 0.0
    )
    q *= tl.rsqrt((tl.sum(q * q, -1, keep_dims=True) + 1e-6) * x.DIM)
    k *= tl.rsqrt(tl.sum(k * k, -1, keep_dims=True) + 1e-6)
    rate = tl.exp(tl.load(x.log_rate + head))
    forget = x.forget.data + row * x.forget.stride
    if x.LOWER_BOUND == 0:
        gate = tl.load(forget + head, mask, 0.0) + tl.load(x.bias + head)
        small = tl.exp(-tl.abs(gate))
        # This is log(1 + small). The series avoids the addition, which would lose the digits of a slow decay.
        tail = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        token_decay = tl.where(mask, exp_of_negative(rate * (tl.maximum(gate, 0.0) + tail)), 1.0)
    else:
        channel = head * x.DIM + key
        gate = tl.load(forget + channel, has_key, 0.0) + tl.load(x.bias + channel, key < x.DIM, 0.0)
        token_decay = tl.where(has_key, exp_of_negative(-sigmoid(rate * gate) * x.LOWER_BOUND), 1.0)
    return q, k, v, token_decay, sigmoid(tl.load(x.beta.data + row * x.beta.stride + head, mask, 0.0))


@kernel
def recurrent_kernel(
    x: DeltaRuleInputs,
    state: SlotState,
    replay_buffer: SlotState,
    step: StepArguments,
    out: Rows,
    CHUNKED: constexpr,
    BLOCK_KEYS: constexpr,
) -> None:
    """Applies tokens one at a time. If `x` is None, it only commits the pending tokens.

    A program handles a whole head, because it overwrites entries of the replay buffer after it has replayed them.
    """
    DIM: constexpr = state.ENTRIES
    head = tl.program_id(0)
    span = step.spans + HEADER_WORDS * tl.program_id(1)
    key = tl.arange(0, BLOCK_KEYS)
    block_table = tl.load(span + BLOCK_TABLE)
    start = tl.load(span + START)
    count = tl.load(span + NUM_ROWS)
    committed = count - tl.load(span + UNCOMMITTED)
    state_mask = (key < DIM)[:, None] & (key < DIM)[None, :]
    done = tl.where(committed >= CHUNK, committed, 0) if CHUNKED else count * 0
    if done == count:
        return
    s = load_and_replay(step, state, replay_buffer, span, head, key, key, done)
    tl.debug_barrier()
    if x is None:
        tl.store(state_pointers(step, state, block_table, head, key, key), s, state_mask)
    else:
        snapshots_written = count * 0
        for index in range(done, count):
            row = tl.load(span + FIRST_ROW) + index
            q, k, v, decay, beta = load_inputs(x, row, index < count, head, key, key)
            token_decay = tl.full([BLOCK_KEYS], 0.0, tl.float32) + decay
            s *= token_decay[:, None]
            update = beta * (v - tl.sum(k[:, None] * s, 0))
            s += k[:, None] * update[None, :]
            tl.store(out.data + row * out.stride + head * DIM + key, tl.sum(q[:, None] * s, 0), key < DIM)
            if index >= committed:
                entry = slot_entry(step, replay_buffer, block_table, head, (start + index) % replay_buffer.ENTRIES)
                replay_entry = entry.to(tl.pointer_type(tl.float32)) + key
                tl.store(replay_entry, k, key < DIM)
                tl.store(replay_entry + DIM, token_decay, key < DIM)
                tl.store(replay_entry + 2 * DIM, update, key < DIM)
            if index + 1 == committed:
                tl.store(state_pointers(step, state, block_table, head, key, key), s, state_mask)
            position, snapshot_table = snapshot_of(step, span, snapshots_written)
            if position == start + index + 1:
                tl.store(state_pointers(step, state, snapshot_table, head, key, key), s, state_mask)
                snapshots_written += 1


@triton.jit
def invert_unit_lower(lower: tensor, i: tensor, j: tensor) -> tensor:
    """Returns the inverse of I + `lower`, a strictly lower triangular 16 by 16 matrix.

    It joins the inverses of diagonal submatrices of doubling size. A power series would lose too many digits.
    """
    t = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -lower, 0.0))
    for level in tl.static_range(1, 4):
        t -= dot(dot(t, tl.where((i >> level) == (j >> level) ^ 1, lower, 0.0), FLOAT32), t, FLOAT32)
    return t


@kernel
def chunked_kernel(
    x: DeltaRuleInputs,
    state: SlotState,
    replay_buffer: SlotState,
    step: StepArguments,
    out: Rows,
    BLOCK_KEYS: constexpr,
    BLOCK_VALUES: constexpr,
) -> None:
    """Applies a span's committed tokens CHUNK at a time, and ends a chunk early at each snapshot.

    With P the decay since the chunk's start, its updates U solve (I + beta tril(K P (K / P)^T)) U = beta (V - K P S).
    """
    head = tl.program_id(0)
    span = step.spans + HEADER_WORDS * tl.program_id(1)
    key = tl.arange(0, BLOCK_KEYS)
    start = tl.load(span + START)
    committed = tl.load(span + NUM_ROWS) - tl.load(span + UNCOMMITTED)
    if committed < CHUNK:
        return
    column = tl.program_id(2) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    state_mask = (key < x.DIM)[:, None] & (column < x.DIM)[None, :]
    done = committed * 0
    snapshots_written = committed * 0
    s = load_and_replay(step, state, replay_buffer, span, head, key, column, done)
    while done < committed:
        position, snapshot_table = snapshot_of(step, span, snapshots_written)
        stop = tl.minimum(done + CHUNK, tl.where(position < 0, committed, position - start))
        row = tl.load(span + FIRST_ROW) + done + i
        mask = done + i < stop
        q, k, v, token_decay, beta = load_inputs(x, row, mask, head, key[None, :], column[None, :])
        decay = tl.cumprod(token_decay, 0)
        chunk_decay = tl.sum(tl.where(i == CHUNK - 1, decay, 0.0), 0)
        if x.LOWER_BOUND == 0:
            # An unbounded decay may underflow, so its ratios are built up as products, and nothing is divided by it.
            ratios = tl.cumprod(tl.where(i > j, token_decay, 1.0), 0)
            keys = dot(k, tl.trans(k), FLOAT32) * ratios
            queries = dot(q, tl.trans(k), FLOAT32) * ratios
            decayed_keys = k * tl.sum(tl.where(i == CHUNK - 1, ratios, 0.0), 0)[:, None]
        else:
            scaled_decay = decay * DECAY_SCALE
            undecayed_keys = k / scaled_decay
            keys = dot(k * scaled_decay, tl.trans(undecayed_keys), FLOAT32)
            queries = dot(q * scaled_decay, tl.trans(undecayed_keys), FLOAT32)
            decayed_keys = undecayed_keys * (chunk_decay * DECAY_SCALE)[None, :]
        solver = invert_unit_lower(tl.where(i > j, beta * keys, 0.0), i, j)
        updates = dot(solver, beta * (v - dot(k * decay, s, FLOAT32)), FLOAT32)
        y = dot(q * decay, s, FLOAT32) + dot(tl.where(i >= j, queries, 0.0), updates, FLOAT32)
        tl.store(out.data + row * out.stride + head * x.DIM + column[None, :], y, mask & (column < x.DIM)[None, :])
        s = chunk_decay[:, None] * s + dot(tl.trans(decayed_keys), updates, FLOAT32)
        done = stop
        if position == start + done:
            tl.store(state_pointers(step, state, snapshot_table, head, key, column), s, state_mask)
            snapshots_written += 1
    tl.store(state_pointers(step, state, tl.load(span + BLOCK_TABLE), head, key, column), s, state_mask)
