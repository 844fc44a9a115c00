"""Which of the pool's blocks are free."""

from collections.abc import Sequence


class BlockAllocator:
    """Freed blocks are used again first, so memory that was never needed is never touched."""

    def __init__(self, blocks: int) -> None:
        self._blocks = blocks
        self._untouched = 0  # this block and all above it have never been handed out
        self._freed: list[int] = []

    @property
    def num_free(self) -> int:
        return self._blocks - self._untouched + len(self._freed)

    @property
    def touched(self) -> int:
        return self._untouched

    def allocate(self, count: int) -> tuple[int, ...]:
        assert count <= self.num_free
        reused = [self._freed.pop() for _ in range(min(count, len(self._freed)))]
        first, self._untouched = self._untouched, self._untouched + count - len(reused)
        return (*reused, *range(first, self._untouched))

    def free(self, blocks: Sequence[int]) -> None:
        self._freed += reversed(blocks)

    def reclaim(self, blocks: set[int]) -> None:
        """These very blocks, which were given and have not been taken since, so they still hold what they held."""
        if blocks:
            self._freed = [block for block in self._freed if block not in blocks]
