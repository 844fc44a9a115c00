"""Where packed weights go. A model is built the same way whether they are counted, made, written or mapped."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from headrace.weights.checkpoint import Checkpoint

Fill = Callable[[Tensor, Checkpoint], None]


class Store(Protocol):
    def blob(self, key: str, size: int, fill: Fill) -> Tensor | None:
        """The bytes that `fill` makes from zeros, or None if the model will not be run."""

    def holds(self, name: str) -> bool: ...

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        """Whether BF16 holds these tensors without loss."""


class Tally:
    """Counts the bytes and reads nothing. Without a store to ask, it supposes that every tensor is there, in BF16."""

    def __init__(self, store: Store | None) -> None:
        self._store = store
        self.bytes = 0

    def blob(self, key: str, size: int, fill: Fill) -> Tensor | None:
        self.bytes += size
        return None

    def holds(self, name: str) -> bool:
        return self._store is None or self._store.holds(name)

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        return self._store is None or self._store.fits_bfloat16(key, names)


class Watched(Tally):
    """Another store's blobs, with each one's size reported as it comes."""

    def __init__(self, store: Store, advance: Callable[[int], object]) -> None:
        super().__init__(store)
        self._blob, self._advance = store.blob, advance

    def blob(self, key: str, size: int, fill: Fill) -> Tensor | None:
        blob = self._blob(key, size, fill)
        self._advance(size)
        return blob


class Section:
    """One rank's part of a store that holds several ranks' blobs, by keys that begin with the rank."""

    def __init__(self, store: Store, rank: int) -> None:
        self._store, self._prefix = store, f"{rank}/" if rank else ""

    def blob(self, key: str, size: int, fill: Fill) -> Tensor | None:
        return self._store.blob(self._prefix + key, size, fill)

    def holds(self, name: str) -> bool:
        return self._store.holds(name)

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        return self._store.fits_bfloat16(self._prefix + key, names)


class Packer:
    """Packs a checkpoint into memory."""

    def __init__(self, checkpoint: Checkpoint, allocate: Callable[[int], Tensor]) -> None:
        self._checkpoint, self._allocate = checkpoint, allocate

    def blob(self, key: str, size: int, fill: Fill) -> Tensor:
        blob = self._allocate(size)
        fill(blob, self._checkpoint)
        return blob

    def holds(self, name: str) -> bool:
        return name in self._checkpoint

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        return all(map(self._checkpoint.is_bfloat16, names))
