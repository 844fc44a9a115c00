"""Tracks which blocks of the block pool are free."""

from collections.abc import Sequence


class BlockAllocator:
    """Hands out freed blocks before fresh ones, so that memory which was never needed is never touched."""

    def __init__(self, blocks: int) -> None:
        self._num_blocks = blocks
        self._untouched = 0  # This block and all above it have never been allocated.
        self._freed: list[int] = []  # A stack, whose last block is the next to be allocated.

    @property
    def num_free(self) -> int:
        return self._num_blocks - self._untouched + len(self._freed)

    @property
    def touched(self) -> int:
        """The number of blocks that have ever been allocated, and so take memory."""
        return self._untouched

    def allocate(self, count: int) -> tuple[int, ...]:
        assert count <= self.num_free
        num_reused = min(count, len(self._freed))
        reused = [self._freed.pop() for _ in range(num_reused)]
        first_fresh = self._untouched
        self._untouched += count - num_reused
        return (*reused, *range(first_fresh, self._untouched))

    def free(self, blocks: Sequence[int]) -> None:
        self._freed += reversed(blocks)

    def reclaim(self, blocks: set[int]) -> None:
        """Allocates these very blocks. They were freed and not allocated since, so their contents are intact."""
        if blocks:
            self._freed = [block for block in self._freed if block not in blocks]
