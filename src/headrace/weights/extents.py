"""A run of a file's bytes, and the aligned read that covers it."""

from dataclasses import dataclass
from pathlib import Path

from headrace.core.sizes import round_up
from headrace.weights.manifest import RECORD_ALIGNMENT


@dataclass(frozen=True, slots=True)
class Extent:
    """O_DIRECT reads only whole disk blocks, so an extent comes with some bytes before and after it."""

    path: Path
    offset: int
    size: int

    @property
    def leading_bytes(self) -> int:
        """The number of bytes that are read before the extent's first."""
        return self.offset % RECORD_ALIGNMENT

    @property
    def padded_size(self) -> int:
        return round_up(self.leading_bytes + self.size, RECORD_ALIGNMENT)


def max_padded_size(size: int) -> int:
    """Returns the most that is read for an extent of this size, wherever it starts."""
    return round_up(RECORD_ALIGNMENT - 1 + size, RECORD_ALIGNMENT)
