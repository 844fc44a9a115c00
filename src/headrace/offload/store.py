"""Weight stores that leave the routed experts on disk, and give each MoE layer a stream of them."""

import itertools
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace.core.errors import LoadError
from headrace.offload.cache import ExpertCache
from headrace.offload.reader import READ_THREADS, Read, Record, RecordReader
from headrace.ops.expert_stream import ExpertStream
from headrace.ops.memory import HUGE_PAGE, reserve
from headrace.weights.extents import Extent
from headrace.weights.gguf.experts import GgufExperts
from headrace.weights.packed import PackedCopy
from headrace.weights.stores import ExpertShapes, Fill, ForwardingStore, MatrixFill, WeightStore

PROBE_SECONDS = 0.5
MAX_PROBE_RECORDS = 256


class LayerStream:
    """One MoE layer's `ExpertStream`. Routed experts go through the cache, and shared experts stay in memory."""

    def __init__(self, cache: ExpertCache, name: str, records: list[Record], shared: list[Tensor]) -> None:
        """`records` says where the routed experts lie, and `shared` has the bytes of the shared ones."""
        self._cache = cache
        self._records = records
        self._shared = shared
        self._shared_addresses = [expert.data_ptr() for expert in shared]
        self._num_routed = len(records)
        self.addresses = np.zeros(len(records) + len(shared), np.int64)
        self._layer = cache.add_layer(name, records, self.addresses[: self._num_routed])

    def begin(self, chosen: NDArray[np.int32], predicted: NDArray[np.int32] | None) -> None:
        self.addresses[self._num_routed :] = self._shared_addresses
        num_choices = chosen.shape[1]
        if chosen[0, -1] >= self._num_routed:  # Beside a GPU, which runs the shared experts, they are left out.
            num_choices -= len(self._shared)
        self._cache.begin(
            self._layer, chosen[:, :num_choices], None if predicted is None else predicted[:, :num_choices]
        )

    def wait(self, first_unfinished: int) -> None:
        self._cache.wait(first_unfinished)

    def record(self, expert: int) -> Tensor:
        if expert >= self._num_routed:
            return self._shared[expert - self._num_routed]
        return self._cache.slot_memory(self._layer, expert)

    def load(self, expert: int) -> Tensor:
        if expert >= self._num_routed:
            return self.record(expert).clone()
        return _load_record(self._cache.reader, self._records[expert], f"expert {expert} of {self._layer.name}")


class StreamingStore(ForwardingStore):
    """Takes all weights but the routed experts from `store`."""

    def __init__(self, store: WeightStore, cache: ExpertCache) -> None:
        super().__init__(store)
        self.cache = cache

    def blob(self, key: str, size: int, fill: Fill) -> Tensor | None:
        return self._store.blob(key, size, fill)

    def experts(self, key: str, gate_up: MatrixFill, down: MatrixFill) -> tuple[Tensor | None, Tensor | None]:
        return self._store.experts(key, gate_up, down)


class PartlyStreamingStore(StreamingStore):
    """Lets a streaming store stream only the layers that its cache is for. The others' experts are loaded."""

    def expert_stream(self, key: str, shapes: ExpertShapes) -> ExpertStream | None:
        return self._store.expert_stream(key, shapes) if key in self.cache.layer_names else None


class PackedStreamingStore(StreamingStore):
    def __init__(self, copy: PackedCopy, cache: ExpertCache) -> None:
        super().__init__(copy, cache)
        self._copy = copy

    def expert_stream(self, key: str, shapes: ExpertShapes) -> ExpertStream:
        table = self._copy.expert_table(key, shapes.gate_up, shapes.down)
        path = self._copy.blobs_path
        locations = zip(table.offsets, table.checksums, strict=True)
        records = [Record((Extent(path, offset, table.record_size),), checksum) for offset, checksum in locations]
        self.cache.reader.open_files(records)
        shared = [
            _load_record(self.cache.reader, records[expert], f"expert {expert} of {key}")
            for expert in range(shapes.num_routed, len(records))
        ]
        return LayerStream(self.cache, key, records[: shapes.num_routed], shared)


class GgufStreamingStore(StreamingStore):
    """Streams from the GGUF file that `store` reads. `allocate` provides the memory of the shared experts."""

    def __init__(self, store: WeightStore, cache: ExpertCache, allocate: Callable[[int], Tensor]) -> None:
        super().__init__(store, cache)
        self._allocate = allocate

    def expert_stream(self, key: str, shapes: ExpertShapes) -> ExpertStream:
        assert isinstance(shapes, GgufExperts), shapes.sizes.refusal
        records = [Record(extents) for extents in shapes.extents]
        return LayerStream(self.cache, key, records, shapes.read_shared(self._allocate))


def measure_disk(cache: ExpertCache) -> float:
    """Returns the bytes a second at which the cache's reader gets experts. Call it before the first step."""
    records = [record for layer in cache.layers for record in layer.records]
    spread = iter(records[:: max(1, len(records) // MAX_PROBE_RECORDS)])
    reader = cache.reader
    slot_bytes = max(record.padded_size for record in records)
    started_at = time.perf_counter()
    bytes_before = reader.bytes_read
    num_in_flight = 0
    for record in itertools.islice(spread, READ_THREADS):
        reader.submit(Read(0, record, reserve(slot_bytes).numpy().data))
        num_in_flight += 1
    while num_in_flight:
        buffer = reader.finished.get().buffer
        next_record = next(spread, None) if time.perf_counter() - started_at < PROBE_SECONDS else None
        if next_record:
            reader.submit(Read(0, next_record, buffer))
        else:
            num_in_flight -= 1
    num_bytes = reader.bytes_read - bytes_before
    reader.bytes_read = bytes_before  # The metrics count only what requests cost.
    return num_bytes / (time.perf_counter() - started_at)


def _load_record(reader: RecordReader, record: Record, name: str) -> Tensor:
    size = record.padded_size
    memory = reserve(size, huge=size >= 4 * HUGE_PAGE)  # The last huge page is partly wasted.
    read = Read(0, record, memory.numpy().data)
    reader.read_now(read)
    if read.error:
        raise LoadError(read.error.describe(name))
    return memory
