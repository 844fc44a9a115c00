"""Where packed weights go. A model is built the same way whether they are counted, made, written or read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.ops.matrix import MatrixShape
from headrace.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class MatrixFill:
    """What a matrix's blob holds, and how to make it from a checkpoint."""

    shape: MatrixShape
    write: Callable[[Tensor, Checkpoint], None]


@dataclass(frozen=True)
class TensorFill:
    """The same for a plain tensor, such as a norm's weights or an embedding table."""

    dtype: torch.dtype
    write: Callable[[Tensor, Checkpoint], None]


Fill = MatrixFill | TensorFill


class WeightStore(ABC):
    @abstractmethod
    def blob(self, key: str, size: int, fill: Fill) -> Tensor | None:
        """The bytes that `fill` makes from zeros, or None if the model will not be run."""

    def experts(self, key: str, gate_up: MatrixFill, down: MatrixFill) -> tuple[Tensor | None, Tensor | None]:
        """The two blobs of a layer's experts. They are asked for together, since a packed copy interleaves them."""
        gate_up_blob = self.blob(f"{key}.gate_up", gate_up.shape.bytes, gate_up)
        down_blob = self.blob(f"{key}.down", down.shape.bytes, down)
        return gate_up_blob, down_blob

    @abstractmethod
    def holds(self, name: str) -> bool: ...

    @abstractmethod
    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        """Whether BF16 holds these tensors without loss."""


class CountingStore(WeightStore):
    """Counts the bytes and reads nothing. Without a store to ask, it supposes that every tensor is there, in BF16."""

    def __init__(self, store: WeightStore | None) -> None:
        self._store = store
        self.bytes = 0

    def blob(self, key: str, size: int, fill: Fill) -> Tensor | None:
        self.bytes += size
        return None

    def holds(self, name: str) -> bool:
        return self._store is None or self._store.holds(name)

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        return self._store is None or self._store.fits_bfloat16(key, names)


class ProgressStore(CountingStore):
    """Another store's blobs, with each one's size reported as it comes."""

    def __init__(self, store: WeightStore, advance: Callable[[int], object]) -> None:
        super().__init__(store)
        self._watched = store
        self._advance = advance

    def blob(self, key: str, size: int, fill: Fill) -> Tensor | None:
        blob = self._watched.blob(key, size, fill)
        self._advance(size)
        return blob

    def experts(self, key: str, gate_up: MatrixFill, down: MatrixFill) -> tuple[Tensor | None, Tensor | None]:
        blobs = self._watched.experts(key, gate_up, down)
        self._advance(gate_up.shape.bytes + down.shape.bytes)
        return blobs


class DiscardingStore(CountingStore):
    """Asks another store for each blob and drops it, so that a model larger than memory can be gone through."""

    def __init__(self, store: WeightStore) -> None:
        super().__init__(store)
        self._origin = store

    def blob(self, key: str, size: int, fill: Fill) -> None:
        self._origin.blob(key, size, fill)


class RankStore(WeightStore):
    """One rank's part of a store that holds several ranks' blobs, by keys that begin with the rank."""

    def __init__(self, store: WeightStore, rank: int) -> None:
        self._store, self._prefix = store, f"{rank}/" if rank else ""

    def blob(self, key: str, size: int, fill: Fill) -> Tensor | None:
        return self._store.blob(self._prefix + key, size, fill)

    def experts(self, key: str, gate_up: MatrixFill, down: MatrixFill) -> tuple[Tensor | None, Tensor | None]:
        return self._store.experts(self._prefix + key, gate_up, down)

    def holds(self, name: str) -> bool:
        return self._store.holds(name)

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        return self._store.fits_bfloat16(self._prefix + key, names)


class PackingStore(WeightStore):
    """Packs a checkpoint into memory."""

    def __init__(self, checkpoint: Checkpoint, allocate: Callable[[int], Tensor]) -> None:
        self._checkpoint, self._allocate = checkpoint, allocate

    def blob(self, key: str, size: int, fill: Fill) -> Tensor:
        blob = self._allocate(size)
        fill.write(blob, self._checkpoint)
        return blob

    def holds(self, name: str) -> bool:
        return name in self._checkpoint

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        return all(map(self._checkpoint.is_bfloat16, names))
