"""Runs an op on a back end and on the reference alike."""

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
    """`run(ops)` returns tensors. The tolerance is relative to the largest value of each."""
    for got, wanted in zip(*(_as_tuple(run(ops)) for ops in (backend, REFERENCE)), strict=True):
        assert wanted.abs().max() > 0
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * float(wanted.abs().max()))


def _as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def pack(ops, weights, storage, precision, gated=False):
    """The bytes and the placed matrix for [groups, rows, columns] weights."""
    shape = MatrixShape(*weights.shape, storage, precision, gated)
    blob = ops.allocate(shape.bytes)
    matrix = Matrix.over(blob, shape)
    for group, rows in enumerate(weights):
        ops.pack_rows(matrix, group, shape.channels_of(range(len(rows))), rows)
    return blob, ops.place(matrix)


def in_steps(specs, steps, op, *inputs):
    """Feeds sequences to `op(batch, *rows)` in steps, each a tuple of how many tokens every sequence advances.

    The inputs and the result hold the sequences one after another. Their blocks are scattered over a pool of NaNs,
    so reading anything that was not written shows.
    """
    layout, lengths = StateLayout(specs), [sum(counts) for counts in zip(*steps, strict=True)]
    order = list(range(sum(map(layout.blocks_for, lengths))))
    random.Random(0).shuffle(order)
    pool, tables = StatePool.zeros(layout, len(order), CPU), StepTables(layout, max(lengths))
    pool.memory = torch.full_like(pool.memory, 0xFF)
    blocks = [tuple(order.pop() for _ in range(layout.blocks_for(length))) for length in lengths]
    done, all_rows, outputs = [0] * len(lengths), [], []
    for counts in steps:
        spans, rows = [], []
        for index, count in enumerate(counts):
            if count:
                own = blocks[index]
                spans.append(Span(done[index], (0,) * count, own[: layout.slot_blocks], own[layout.slot_blocks :]))
                first = sum(lengths[:index]) + done[index]
                rows += range(first, first + count)
                done[index] += count
        outputs.append(op(tables.fill(spans, pool), *(x[rows] for x in inputs)))
        all_rows += rows
    return torch.cat(outputs)[torch.tensor(all_rows).argsort()]
