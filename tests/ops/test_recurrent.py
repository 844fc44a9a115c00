import pytest
import torch

from headrace.core.plan import SnapshotSave, Span
from headrace.core.state import Format, PerToken, PerWindow, StateLayout
from headrace.layers.build_context import delta_rule_buffer
from headrace.ops.batch import StatePool, StepTables
from headrace.ops.native.ops import NativeOps
from headrace.ops.types import Decay
from tests.ops.support import CPU, in_steps, matches_reference

# Each schedule lists, step by step, how many tokens two sequences advance.
WHOLE = [(45, 5)]
CHUNKED = [(1, 0), (2, 1), (37, 1), (1, 1), (4, 2)]


def convolution(format):
    x = torch.randn(50, 96)
    taps = torch.randn(4, 96)
    window = PerWindow("window", 3, 3, 32, format)
    return lambda ops, steps: in_steps([window], steps, lambda batch, x: ops.short_conv(x, taps, window, batch), x)


def delta_rule(heads, dim, key_heads=0):
    """With `key_heads` it is Gated DeltaNet, with decays from almost none to ones that underflow within a chunk."""
    replay_buffer = delta_rule_buffer("state", heads, dim)
    decay = Decay(0.2 * torch.randn(heads), torch.empty(heads * dim).uniform_(-11, 2), -5.0)
    inputs = torch.randn(50, 3 * heads * dim), torch.randn(50, heads * dim), torch.randn(50, heads)
    if key_heads:
        decay = Decay(torch.linspace(-1, 3, heads), torch.linspace(-9, 2, heads), None)
        # The offset of 3 makes the keys similar to each other, which is the hard case for the chunked form.
        inputs = 3 + torch.randn(50, (2 * key_heads + heads) * dim), torch.randn(50, heads), 2 + inputs[2]
    return lambda ops, steps: in_steps(
        [replay_buffer.state, replay_buffer],
        steps,
        lambda batch, *x: ops.delta_rule(*x, decay, replay_buffer, batch),
        *inputs,
    )


def mrope_positions():
    """Tokens 3 to 42 belong to an image, so their embeddings and M-RoPE offsets are given to the batch."""
    window = PerWindow("places", 1, 6, 16, Format.FLOAT32)
    given = torch.randint(9, (50, 5)).float()
    given[:, 0] = (torch.arange(50) >= 3) & (torch.arange(50) < 43)
    frequencies = torch.rand(8) * (torch.arange(8) % 3 == torch.arange(3)[:, None])

    def step(ops, batch, given):
        for row in given[:, 0].nonzero()[:, 0].tolist():
            batch.tables.set_input_embeddings(row, given[row : row + 1])
        positions = ops.place_tokens(window, batch)
        return torch.cat([positions, 100 * ops.axial_angles(positions, frequencies)], 1)

    return lambda ops, steps: in_steps([window], steps, lambda batch, x: step(ops, batch, x), given)


def shifted_rows():
    x = torch.randn(50, 64)
    window = PerWindow("window", 2, 6, 32, Format.BFLOAT16)

    def step(ops, batch, x):
        previous = ops.previous_rows(None if batch.rows == len(batch.spans) else x, window, batch)
        ops.remember(x, window, batch)
        return previous

    return lambda ops, steps: in_steps([window], steps, lambda batch, x: step(ops, batch, x), x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: convolution(Format.FLOAT32),
        lambda: convolution(Format.BFLOAT16),
        shifted_rows,
        mrope_positions,
        lambda: delta_rule(heads=6, dim=32, key_heads=2),
        lambda: delta_rule(heads=3, dim=32),
        lambda: delta_rule(heads=2, dim=80),
        lambda: delta_rule(heads=1, dim=128),
    ],
    ids=[
        "conv-float32",
        "conv-bf16",
        "previous-rows",
        "mrope-positions",
        "delta-shared-keys",
        "delta-32",
        "delta-80",
        "delta-128",
    ],
)
def test_matches_the_reference_and_has_the_same_bits_in_any_chunks(backend, make):
    run = make()
    matches_reference(backend, lambda ops: run(ops, CHUNKED))
    assert not backend.same_tokens or torch.equal(run(backend, CHUNKED), run(backend, WHOLE))


def test_splitting_heads_over_many_threads_changes_no_bit():
    run = delta_rule(heads=2, dim=128)
    assert torch.equal(run(NativeOps(64), CHUNKED), run(NativeOps(1), CHUNKED))


class RecurrentSequence:
    """Runs a convolution and a delta rule over 60 tokens, in any steps. Input rows from 60 on are rejected drafts."""

    def __init__(self):
        self.replay_buffer = delta_rule_buffer("state", 2, 128)
        self.window = PerWindow("window", 6, 8, 128, Format.BFLOAT16)
        self.layout = StateLayout(
            [PerToken("page", 1, 256, Format.FLOAT32), self.window, self.replay_buffer.state, self.replay_buffer]
        )
        self.inputs = (torch.randn(70, 768), torch.randn(70, 256), torch.randn(70, 2))
        self.taps = torch.randn(4, 768)
        self.decay = Decay(torch.zeros(2), torch.empty(256).uniform_(-11, 2), -5.0)

    def start(self, ops):
        self.ops = ops
        self.out = torch.zeros(60, 256)
        size = self.layout.slot_blocks
        self.pool = StatePool.zeros(self.layout, 3 * size, CPU)
        self.tables = StepTables(self.layout, 1)
        self.pool.memory = torch.full_like(self.pool.memory, 0xFF)
        self.slots = [tuple(range(n * size, (n + 1) * size)) for n in range(3)]

    def step(self, start, accepted, rejected=0, slot=0, **fields):
        rows = [*range(start, start + accepted), *range(60, 60 + rejected)]
        batch = self.tables.fill([Span(start, (0,) * len(rows), self.slots[slot], (), **fields)], self.pool)
        x, forget, beta = (values[rows] for values in self.inputs)
        qkv = self.ops.short_conv(x, self.taps, self.window, batch)
        self.out[start : start + accepted] = self.ops.delta_rule(
            qkv, forget, beta, self.decay, self.replay_buffer, batch
        )[:accepted]

    def in_one_step(self, ops):
        self.start(ops)
        self.step(0, 60)
        return self.out

    def with_snapshots_and_drafts(self, ops):
        self.start(ops)
        snapshot_blocks = [slot[: self.layout.snapshot_blocks] for slot in self.slots]
        self.step(0, 20)
        self.step(20, 20, saves=(SnapshotSave(21, snapshot_blocks[1]), SnapshotSave(37, snapshot_blocks[2])))
        self.step(21, 16, slot=1)  # This resumes from a snapshot whose window was mostly filled by an earlier step.
        ops.copy_blocks(self.pool, snapshot_blocks[2], snapshot_blocks[0])
        self.step(37, 1, unsettled=1)
        # All of these tokens stay in the replay buffer, and the last two are rejected.
        self.step(38, 2, rejected=2, pending=1, unsettled=5)
        # This step commits, and wraps around the replay buffer.
        self.step(40, 1, rejected=5, pending=3, unsettled=5)
        self.step(41, 6, unsettled=6)
        self.step(47, 1, pending=6)
        self.step(48, 3, rejected=1, unsettled=4)
        ops.settle(self.replay_buffer, self.tables.fill([Span(51, (0,), self.slots[0], (), pending=3)], self.pool))
        self.step(51, 9)
        return self.out


def test_snapshots_replays_and_rejected_drafts_leave_no_trace(backend):
    sequence = RecurrentSequence()
    matches_reference(backend, sequence.with_snapshots_and_drafts)
    assert not backend.same_tokens or torch.equal(
        sequence.with_snapshots_and_drafts(backend), sequence.in_one_step(backend)
    )
    assert torch.equal(sequence.with_snapshots_and_drafts(NativeOps(64)), sequence.in_one_step(NativeOps(1)))
