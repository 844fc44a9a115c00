"""Where packed weights go. A model is built the same way whether they are counted, made, written or mapped."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from headrace.weights.checkpoint import Checkpoint

Fill = Callable[[Tensor, Checkpoint], None]


class Store(Protocol):
    def blob(self, key: str, size: int, fill: Fill) -> Tensor | None:
        """The bytes that `fill` makes from zeros, or None if the model will not be run."""

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        """Whether BF16 holds these tensors without loss."""


class Tally:
    """Counts the bytes and reads nothing. Without a checkpoint, it takes every tensor for BF16."""

    def __init__(self, checkpoint: Checkpoint | None) -> None:
        self._checkpoint = checkpoint
        self.bytes = 0

    def blob(self, key: str, size: int, fill: Fill) -> None:
        self.bytes += size

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        return self._checkpoint is None or all(map(self._checkpoint.is_bfloat16, names))


class Packer:
    """Packs a checkpoint into memory."""

    def __init__(
        self, checkpoint: Checkpoint, allocate: Callable[[int], Tensor], advance: Callable[[int], None]
    ) -> None:
        self._checkpoint, self._allocate, self._advance = checkpoint, allocate, advance

    def blob(self, key: str, size: int, fill: Fill) -> Tensor:
        blob = self._allocate(size)
        fill(blob, self._checkpoint)
        self._advance(size)
        return blob

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        return all(map(self._checkpoint.is_bfloat16, names))
