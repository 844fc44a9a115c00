"""The contents of this process's pool, for the cache to copy, store and restore between steps."""

from collections.abc import Sequence

import torch

from headrace.core.plan import Span
from headrace.ops.batch import StatePool, StepTables
from headrace.ops.reference import Ops


class PoolBlocks:
    def __init__(self, ops: Ops, pool: StatePool, tables: StepTables) -> None:
        self._ops, self._pool, self._tables = ops, pool, tables

    def copy(self, source: Sequence[int], target: Sequence[int]) -> None:
        self._ops.copy_blocks(self._pool, source, target)

    def settle(self, slot: tuple[int, ...], position: int, pending: int) -> None:
        if pending:
            batch = self._tables.fill([Span(position, (0,), slot, (), pending=pending)], self._pool)
            for ring in self._pool.layout.rings:
                self._ops.settle(ring, batch)

    def read(self, block: int, offset: int, size: int) -> memoryview:
        return self._pool.memory[block, offset : offset + size].cpu().numpy().data

    def write(self, block: int, offset: int, data: memoryview) -> None:
        self._pool.memory[block, offset : offset + len(data)] = torch.frombuffer(data, dtype=torch.uint8)
