"""Weight stores, which supply a model's weights as blobs: byte tensors that are packed in the kernels' layout.

A model is always built by the same code, which asks its store for each blob. The store decides whether that counts the
weights, packs them from a checkpoint, writes them to a packed copy, or reads them from one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headrace.core.sizes import round_up
from headrace.ops.expert_stream import ExpertStream
from headrace.ops.matrix import MatrixShape
from headrace.weights.checkpoint import Checkpoint, QuantizedCheckpoint
from headrace.weights.manifest import RECORD_ALIGNMENT
from headrace.weights.stored_rows import RowFormat, StoredRows


@dataclass(frozen=True)
class MatrixFill:
    """The shape of a matrix, and the function that packs it from a checkpoint into a zeroed blob."""

    shape: MatrixShape
    write: Callable[[Tensor, Checkpoint], None]


@dataclass(frozen=True)
class TensorFill:
    """The type of a plain tensor, such as a norm's weight, and the function that reads it a few rows at a time."""

    dtype: torch.dtype
    read: Callable[[Checkpoint], Iterator[Tensor]]

    def chunks(self, checkpoint: Checkpoint) -> Iterator[Tensor]:
        """Yields the blob's bytes in consecutive pieces."""
        for rows in self.read(checkpoint):
            yield rows.to(self.dtype).flatten().view(torch.uint8)

    def write(self, blob: Tensor, checkpoint: Checkpoint) -> None:
        offset = 0
        for chunk in self.chunks(checkpoint):
            blob[offset : offset + len(chunk)] = chunk
            offset += len(chunk)


Fill = MatrixFill | TensorFill


@dataclass(frozen=True)
class ExpertSizes:
    """The sizes of one MoE layer's routed experts. Layers differ if a GGUF file mixes types."""

    num_routed: int
    routed_bytes: int  # What all of them take when they are resident.
    record_bytes: int  # The most that one takes when it is streamed: the size of its reads, and of its slot.
    refusal: str | None = None  # Why they cannot be streamed.
    shared_bytes: int = 0  # What the layer's shared experts take.
    intermediate_size: int = 0  # An expert's channels on this rank.
    name: str = ""  # The layer's, such as `model.layers.3.mlp`.


@dataclass(frozen=True)
class ExpertShapes:
    """One MoE layer's two grouped matrices. Their last `num_shared` groups are shared experts, the rest routed."""

    gate_up: MatrixShape
    down: MatrixShape
    num_shared: int

    @property
    def num_routed(self) -> int:
        return self.gate_up.groups - self.num_shared

    @property
    def sizes(self) -> ExpertSizes:
        expert_bytes = (self.gate_up.bytes + self.down.bytes) // self.gate_up.groups
        return self._sizes(self.num_routed * expert_bytes, round_up(expert_bytes, RECORD_ALIGNMENT))

    @property
    def as_streamed(self) -> "ExpertShapes":
        """The shapes with which the kernels find an expert's matrices in its record."""
        return self

    def _sizes(self, routed_bytes: int, record_bytes: int, refusal: str | None = None) -> ExpertSizes:
        shared_bytes = self.gate_up.bytes + self.down.bytes - routed_bytes
        return ExpertSizes(self.num_routed, routed_bytes, record_bytes, refusal, shared_bytes, self.down.columns)


@dataclass(frozen=True)
class WeightSizes:
    """The sizes of one rank's weights."""

    total_bytes: int = 0
    moe_layers: tuple[ExpertSizes, ...] = ()  # In the order in which they run. The MTP layer's is the last.
    largest_blob_bytes: int = 0  # Experts are left out of this.
    ngram_table_bytes: int = 0  # These stay on disk, and are no part of `total_bytes`.

    @property
    def packed_copy_bytes(self) -> int:
        return self.total_bytes + self.ngram_table_bytes

    @property
    def num_routed_experts(self) -> int:
        return sum(layer.num_routed for layer in self.moe_layers)

    @property
    def routed_expert_bytes(self) -> int:
        return sum(layer.routed_bytes for layer in self.moe_layers)

    @property
    def record_bytes(self) -> int:
        """What it takes to read every routed expert once."""
        return sum(layer.num_routed * layer.record_bytes for layer in self.moe_layers)

    @property
    def streaming_refusal(self) -> str | None:
        return next((layer.refusal for layer in self.moe_layers if layer.refusal), None)

    @property
    def can_stream(self) -> bool:
        return bool(self.moe_layers) and not self.streaming_refusal

    def on_host(self, num_device_layers: int) -> "WeightSizes":
        """Returns the sizes of what the host holds, if only this many MoE layers have their experts on the device.

        A layer's shared experts are stored with its routed ones, so the host has a copy of them that it does not use.
        """
        layers = self.moe_layers[num_device_layers:]
        return WeightSizes(sum(layer.routed_bytes + layer.shared_bytes for layer in layers), layers)

    def device_bytes(self, num_device_layers: int) -> int:
        return self.total_bytes - self.on_host(num_device_layers).routed_expert_bytes


class WeightStore(ABC):
    @property
    def gguf(self) -> QuantizedCheckpoint | None:
        """The checkpoint, if it is a GGUF file. Its types decide the matrices' shapes."""
        return None

    @abstractmethod
    def blob(self, key: str, size: int, fill: Fill) -> Tensor | None:
        """Returns the `size` bytes that `fill` would write. A store whose model will never be run returns None."""

    def chunks(self, key: str, size: int, fill: TensorFill) -> Iterator[memoryview]:
        """Yields a blob's bytes in consecutive pieces, without holding all of them. Each is valid until the next."""
        raise NotImplementedError(f"{type(self).__name__} supplies no weights")

    def experts(self, key: str, gate_up: MatrixFill, down: MatrixFill) -> tuple[Tensor | None, Tensor | None]:
        """Returns the two blobs of a layer's experts. They come together, because a packed copy interleaves them."""
        gate_up_blob = self.blob(f"{key}.gate_up", gate_up.shape.bytes, gate_up)
        down_blob = self.blob(f"{key}.down", down.shape.bytes, down)
        return gate_up_blob, down_blob

    def expert_stream(self, key: str, shapes: ExpertShapes) -> ExpertStream | None:
        """Returns a stream if the layer's experts stay on disk. If it returns None, `experts` is called next."""
        return None

    def row_format(self, name: str, columns: int) -> RowFormat:
        """Returns how the rows of a tensor that stays on disk are stored."""
        raise NotImplementedError(f"{type(self).__name__} has no tensors that stay on disk")

    def stored_rows(self, name: str, count: int, columns: int) -> StoredRows | None:
        """Returns where a tensor that stays on disk lies. A store whose model will never be run returns None."""
        raise NotImplementedError(f"{type(self).__name__} has no tensors that stay on disk")

    @abstractmethod
    def has_tensor(self, name: str) -> bool:
        """Returns whether the checkpoint has this tensor, which must be one that is stored under its own name."""

    @abstractmethod
    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        """Returns whether the blob `key`, which is made from the tensors `names`, can be BF16 without loss."""


class CountingStore(WeightStore):
    """Adds up the blobs' sizes in `bytes`, and reads no weights.

    It asks `store` which tensors exist, and in which type. Without a store, it assumes that all exist, in BF16.
    The blob `uncounted_key` is left out, because it will stay on disk. A GGUF file that has yet to be downloaded is
    given as `gguf`, and not as a store.
    """

    def __init__(
        self, store: WeightStore | None, uncounted_key: str | None = None, gguf: QuantizedCheckpoint | None = None
    ) -> None:
        self._gguf = gguf
        self._store = store
        self._uncounted_key = uncounted_key
        self.bytes = 0
        self._moe_layers: list[ExpertSizes] = []
        self._largest_blob_bytes = 0
        self._ngram_table_bytes = 0

    @property
    def gguf(self) -> QuantizedCheckpoint | None:
        return self._store.gguf if self._store else self._gguf

    @property
    def sizes(self) -> WeightSizes:
        return WeightSizes(self.bytes, tuple(self._moe_layers), self._largest_blob_bytes, self._ngram_table_bytes)

    def expert_stream(self, key: str, shapes: ExpertShapes) -> None:
        self._moe_layers.append(replace(shapes.sizes, name=key))

    def blob(self, key: str, size: int, fill: Fill) -> Tensor | None:
        if key != self._uncounted_key:
            self.bytes += size
            self._largest_blob_bytes = max(self._largest_blob_bytes, size)
        return None

    def experts(self, key: str, gate_up: MatrixFill, down: MatrixFill) -> tuple[Tensor | None, Tensor | None]:
        largest_other_bytes = self._largest_blob_bytes
        blobs = super().experts(key, gate_up, down)
        self._largest_blob_bytes = largest_other_bytes
        return blobs

    def row_format(self, name: str, columns: int) -> RowFormat:
        if self._store:
            return self._store.row_format(name, columns)
        return self._gguf.row_format(name) if self._gguf else RowFormat("BF16", columns)

    def stored_rows(self, name: str, count: int, columns: int) -> None:
        self._ngram_table_bytes += count * self.row_format(name, columns).stride

    def has_tensor(self, name: str) -> bool:
        return self._store is None or self._store.has_tensor(name)

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        return self._store is None or self._store.fits_bfloat16(key, names)


class ForwardingStore(WeightStore):
    """The base class of stores that pass requests on to another store."""

    def __init__(self, store: WeightStore) -> None:
        self._store = store

    @property
    def gguf(self) -> QuantizedCheckpoint | None:
        return self._store.gguf

    def chunks(self, key: str, size: int, fill: TensorFill) -> Iterator[memoryview]:
        return self._store.chunks(key, size, fill)

    def expert_stream(self, key: str, shapes: ExpertShapes) -> ExpertStream | None:
        return self._store.expert_stream(key, shapes)

    def row_format(self, name: str, columns: int) -> RowFormat:
        return self._store.row_format(name, columns)

    def stored_rows(self, name: str, count: int, columns: int) -> StoredRows | None:
        return self._store.stored_rows(name, count, columns)

    def has_tensor(self, name: str) -> bool:
        return self._store.has_tensor(name)

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        return self._store.fits_bfloat16(key, names)


class ProgressStore(ForwardingStore):
    """Returns another store's blobs, and calls `advance` with the size of each."""

    def __init__(self, store: WeightStore, advance: Callable[[int], object]) -> None:
        super().__init__(store)
        self._advance = advance

    def blob(self, key: str, size: int, fill: Fill) -> Tensor | None:
        blob = self._store.blob(key, size, fill)
        self._advance(size)
        return blob

    def experts(self, key: str, gate_up: MatrixFill, down: MatrixFill) -> tuple[Tensor | None, Tensor | None]:
        blobs = self._store.experts(key, gate_up, down)
        self._advance(gate_up.shape.bytes + down.shape.bytes)
        return blobs


class RankStore(ForwardingStore):
    """One tensor-parallel rank's view of a store that has all ranks' blobs. The keys of rank r > 0 begin with `r/`.

    All ranks read the same `stored_rows`.
    """

    def __init__(self, store: WeightStore, rank: int) -> None:
        super().__init__(store)
        self._prefix = f"{rank}/" if rank else ""

    def blob(self, key: str, size: int, fill: Fill) -> Tensor | None:
        return self._store.blob(self._prefix + key, size, fill)

    def chunks(self, key: str, size: int, fill: TensorFill) -> Iterator[memoryview]:
        return self._store.chunks(self._prefix + key, size, fill)

    def experts(self, key: str, gate_up: MatrixFill, down: MatrixFill) -> tuple[Tensor | None, Tensor | None]:
        return self._store.experts(self._prefix + key, gate_up, down)

    def expert_stream(self, key: str, shapes: ExpertShapes) -> ExpertStream | None:
        return self._store.expert_stream(self._prefix + key, shapes)

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        return self._store.fits_bfloat16(self._prefix + key, names)


class PackingStore(WeightStore):
    """Quantises and packs a checkpoint's tensors into memory that `allocate` provides."""

    def __init__(self, checkpoint: Checkpoint, allocate: Callable[[int], Tensor]) -> None:
        self._checkpoint = checkpoint
        self._allocate = allocate

    @property
    def gguf(self) -> QuantizedCheckpoint | None:
        return self._checkpoint if isinstance(self._checkpoint, QuantizedCheckpoint) else None

    def blob(self, key: str, size: int, fill: Fill) -> Tensor:
        blob = self._allocate(size)
        fill.write(blob, self._checkpoint)
        return blob

    def chunks(self, key: str, size: int, fill: TensorFill) -> Iterator[memoryview]:
        return (chunk.numpy().data for chunk in fill.chunks(self._checkpoint))

    def row_format(self, name: str, columns: int) -> RowFormat:
        return self._checkpoint.row_format(name)

    def stored_rows(self, name: str, count: int, columns: int) -> StoredRows:
        return self._checkpoint.stored_rows(name)

    def has_tensor(self, name: str) -> bool:
        return name in self._checkpoint

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        return all(self._checkpoint.is_bfloat16(name) for name in names)
