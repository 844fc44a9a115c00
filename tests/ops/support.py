"""Helpers that run an op on a back end and on the reference in the same way."""

import random

import torch

from headrace.core.plan import Span
from headrace.core.state import StateLayout
from headrace.ops.batch import StatePool, StepTables
from headrace.ops.matrix import Matrix, MatrixShape
from headrace.ops.reference import Ops

CPU = torch.device("cpu")
REFERENCE = Ops(CPU)


def matches_reference(backend, run, tolerance=1e-5):
    """Asserts that `run(ops)` returns the same tensors on both.

    The tolerance is relative to each one's largest value.
    """
    results = _as_tuple(run(backend))
    expected = _as_tuple(run(REFERENCE))
    for got, wanted in zip(results, expected, strict=True):
        assert wanted.abs().max() > 0
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * float(wanted.abs().max()))


def _as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def pack(ops, weights, storage, precision, gated=False):
    """Packs [groups, rows, columns] weights. Returns the packed bytes, and the matrix as `ops` places it."""
    shape = MatrixShape(*weights.shape, storage, precision, gated)
    blob = ops.allocate(shape.bytes)
    matrix = Matrix.from_buffer(blob, shape)
    for group, rows in enumerate(weights):
        ops.pack_rows(matrix, group, shape.channel_indices(range(len(rows))), rows)
    return blob, ops.place(matrix)


def in_steps(specs, steps, op, *inputs):
    """Feeds sequences to `op(batch, *rows)` in steps. Each step is a tuple of how many tokens each sequence advances.

    The inputs and the result hold the sequences one after another. Their blocks are scattered over a block pool that is
    full of NaNs, so any read of memory that was not written shows in the result.
    """
    layout = StateLayout(specs)
    lengths = [sum(counts) for counts in zip(*steps, strict=True)]
    free_blocks = list(range(sum(map(layout.blocks_for, lengths))))
    random.Random(0).shuffle(free_blocks)
    pool = StatePool.zeros(layout, len(free_blocks), CPU)
    tables = StepTables(layout, max(lengths))
    pool.memory = torch.full_like(pool.memory, 0xFF)
    blocks = [tuple(free_blocks.pop() for _ in range(layout.blocks_for(length))) for length in lengths]
    num_computed = [0] * len(lengths)
    all_rows = []
    outputs = []
    for counts in steps:
        spans = []
        rows = []
        for index, count in enumerate(counts):
            if count:
                block_table = blocks[index]
                spans.append(
                    Span(
                        num_computed[index],
                        (0,) * count,
                        block_table[: layout.slot_blocks],
                        block_table[layout.slot_blocks :],
                    )
                )
                first = sum(lengths[:index]) + num_computed[index]
                rows += range(first, first + count)
                num_computed[index] += count
        outputs.append(op(tables.fill(spans, pool), *(x[rows] for x in inputs)))
        all_rows += rows
    return torch.cat(outputs)[torch.tensor(all_rows).argsort()]
