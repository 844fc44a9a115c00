"""Access to the bytes of this process's block pool, for the prefix cache, the disk cache and KV transfers."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from headrace.core.plan import Span
from headrace.core.state import BlockKind
from headrace.ops.batch import StatePool, StepTables
from headrace.ops.reference import Ops


class PoolBlockStorage:
    """Copies, reads and writes the blocks of one rank's pool. Use it only between steps."""

    def __init__(self, ops: Ops, pool: StatePool, tables: StepTables) -> None:
        self._ops = ops
        self._pool = pool
        self._tables = tables

    def copy(self, source: Sequence[int], target: Sequence[int]) -> None:
        self._ops.copy_blocks(self._pool, source, target)

    def settle(self, slot: tuple[int, ...], position: int, pending: int) -> None:
        """Applies the `pending` updates before `position` from a slot's replay buffers to its recurrent state."""
        if pending:
            batch = self._tables.fill([Span(position, (0,), slot, (), pending=pending)], self._pool)
            for replay_buffer in self._pool.layout.replay_buffers:
                self._ops.settle(replay_buffer, batch)

    def read(self, kind: BlockKind, blocks: Sequence[int]) -> Iterator[memoryview]:
        """Yields the bytes of a page or a state snapshot in pieces, in the order in which they are stored."""
        return self._pieces(kind, self._on_host(blocks))

    def write(self, kind: BlockKind, blocks: Sequence[int], data: memoryview) -> None:
        """Fills blocks with a page or a state snapshot whose bytes `read` gave."""
        data = data.cast("B")
        host_blocks = self._on_host(blocks)
        for piece in self._pieces(kind, host_blocks):
            piece[:] = data[: len(piece)]
            data = data[len(piece) :]
        # If the pool is in host memory, each block is copied onto itself here, which costs nothing.
        for block, contents in zip(blocks, host_blocks, strict=True):
            self._pool.memory[block].copy_(contents)

    def _on_host(self, blocks: Sequence[int]) -> list[Tensor]:
        """Returns the blocks in host memory: views on a CPU, and copies on a GPU.

        Blocks move whole, because a state snapshot has thousands of pieces and every copy from a GPU synchronises.
        """
        return [self._pool.memory[block].cpu() for block in blocks]

    def _pieces(self, kind: BlockKind, blocks: Sequence[Tensor]) -> Iterator[memoryview]:
        """Yields views of the byte ranges of these blocks that hold state, without the padding between them."""
        views = [block.numpy().data for block in blocks]  # Slicing a tensor thousands of times would take a whole step.
        for index, offset, size in self._pool.layout.byte_ranges[kind]:
            yield views[index][offset : offset + size]
