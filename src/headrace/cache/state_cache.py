"""Hands out the pool's blocks, as pages and as slots."""

from dataclasses import dataclass, field

from headrace.core.state import StateLayout


@dataclass
class Holding:
    """One sequence's blocks."""

    slot: tuple[int, ...] = ()
    pages: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.slot) + len(self.pages)


@dataclass
class StateCache:
    """Freed blocks are used again first, so memory that was never needed is never touched."""

    layout: StateLayout
    blocks: int
    _untouched: int = 0  # this block and all above it have never been handed out
    _freed: list[int] = field(default_factory=list)

    @property
    def used(self) -> int:
        return self._untouched - len(self._freed)

    def grow(self, holding: Holding, tokens: int, spare: int = 0) -> bool:
        """Makes room for this many tokens and leaves `spare` blocks free, or changes nothing and returns False."""
        lacking = self.layout.blocks_for(tokens) - len(holding)
        if lacking <= 0:
            return True
        if lacking + spare > self.blocks - self.used:
            return False
        taken = tuple(self._take() for _ in range(lacking))
        for_slot = self.layout.slot_blocks - len(holding.slot)
        holding.slot += taken[:for_slot]
        holding.pages += taken[for_slot:]
        return True

    def release(self, holding: Holding) -> None:
        self._freed += reversed(holding.slot + holding.pages)
        holding.slot = holding.pages = ()

    def _take(self) -> int:
        if self._freed:
            return self._freed.pop()
        self._untouched += 1
        return self._untouched - 1
