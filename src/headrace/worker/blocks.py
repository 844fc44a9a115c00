"""The contents of this process's pool, for the cache to copy, store and restore between steps."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from headrace.core.plan import Span
from headrace.core.state import BlockKind
from headrace.ops.batch import StatePool, StepTables
from headrace.ops.reference import Ops


class PoolBlockStorage:
    def __init__(self, ops: Ops, pool: StatePool, tables: StepTables) -> None:
        self._ops, self._pool, self._tables = ops, pool, tables

    def copy(self, source: Sequence[int], target: Sequence[int]) -> None:
        self._ops.copy_blocks(self._pool, source, target)

    def settle(self, slot: tuple[int, ...], position: int, pending: int) -> None:
        if pending:
            batch = self._tables.fill([Span(position, (0,), slot, (), pending=pending)], self._pool)
            for ring in self._pool.layout.rings:
                self._ops.settle(ring, batch)

    def read(self, kind: BlockKind, blocks: Sequence[int]) -> Iterator[memoryview]:
        return (run.numpy().data for run in self._runs(kind, self._on_host(blocks)))

    def write(self, kind: BlockKind, blocks: Sequence[int], data: memoryview) -> None:
        for run in self._runs(kind, hosted := self._on_host(blocks)):
            run.copy_(torch.frombuffer(data, dtype=torch.uint8, count=len(run)))
            data = data[len(run) :]
        for block, contents in zip(blocks, hosted, strict=True):
            self._pool.memory[block].copy_(contents)  # which on the host is itself, and costs nothing

    def _on_host(self, blocks: Sequence[int]) -> list[Tensor]:
        """A device's blocks move whole: a checkpoint has thousands of runs, and each copy waits."""
        return [self._pool.memory[block].cpu() for block in blocks]

    def _runs(self, kind: BlockKind, blocks: Sequence[Tensor]) -> Iterator[Tensor]:
        return (blocks[index][at : at + size] for index, at, size in self._pool.layout.runs[kind])
