"""From a model's name to its weights, as the kernels read them."""

import copy
import hashlib
import json
import math
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from headrace.comm.mesh import Mesh
from headrace.comm.numa import cpus_for_rank, pinned
from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.core.sizes import format_size
from headrace.core.state import Format, StateLayout
from headrace.core.system import usable_threads
from headrace.layers.build_context import BuildContext, CacheFormats
from headrace.models.base import Model
from headrace.models.multimodal import VisionTower
from headrace.models.registry import Architecture
from headrace.ops.backends import open_backend
from headrace.ops.reference import Ops
from headrace.ranks.context_parallel import ContextParallelOps
from headrace.ranks.kv_owners import KVOwnerOps
from headrace.service import kv_calibration
from headrace.service.packed_copies import PACKING_FLAGS, PackedCopies, verify_small_files
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.folder import ModelFolder
from headrace.weights.manifest import Header, is_packed
from headrace.weights.packed import PackedCopy
from headrace.weights.packed_v1 import was_damaged
from headrace.weights.schema import Schema
from headrace.weights.shards import file_versions, fingerprint, list_tensors
from headrace.weights.stores import CountingStore, PackingStore, RankStore, WeightStore
from headrace.weights.weights import Weights

# Of the meaning and the bits of cached state. State of another version would break the promise of the same tokens.
STATE_VERSION = 1

Reader = Callable[[Schema, WeightStore, Ops, Format, Format], Weights]


class Loader:
    def __init__(
        self,
        model: str | Path | ModelFolder,
        options: Options,
        rank: int = 0,
        *,
        load_vision_tower: bool = True,
        cache_formats: CacheFormats | None = None,
    ) -> None:
        self.folder = model if isinstance(model, ModelFolder) else ModelFolder.find(model)
        verify_small_files(self.folder.path)
        self.architecture = Architecture.read(self.folder.path)
        # Both are settled before any rank is pinned, since that hides the other CPUs from it.
        self.cpus = [None if rank else cpus_for_rank(each, options.ranks) for each in range(options.ranks)]
        sizes = [len(cpus) if cpus else 1 for cpus in self.cpus]
        threads = options.threads or max(1, usable_threads() * min(sizes) // sum(sizes))
        self.options = options.model_copy(update={"threads": threads})
        with pinned(self.cpus[0]):
            self.ops: Ops = open_backend(self.options, rank)
        # Under `mixed`, a state that calibration never reads is a draft layer's, whose error cannot change a token.
        pages = {"auto": options.dtype, "mixed": "int8"}.get(options.kv_cache_dtype, options.kv_cache_dtype)
        self.cache_formats = cache_formats or CacheFormats(Format[pages.upper()])
        self._drafts = options.speculate in ("auto", "mtp")
        self.load_vision_tower = load_vision_tower
        self._shard_versions: list[tuple[int, int, int]] | None = None  # From when the checkpoint was opened.

    def build(
        self, store: WeightStore | None = None, mesh: Mesh | None = None, reader: Reader = Weights
    ) -> tuple[Model, StateLayout]:
        """One rank's share, or without a mesh the whole model."""
        store = store or self.weight_store(mesh)
        return self._build(store, self.ops, self.cache_formats, self._drafts, self.load_vision_tower, mesh, reader)

    def build_vision_tower(self, store: WeightStore) -> VisionTower | None:
        return self.architecture.tower(self._kit(store, self.ops, self.cache_formats, drafts=False))

    def build_without_weights(self) -> tuple[Model, StateLayout]:
        """The whole model, without its weights."""
        return self._build(
            CountingStore(self.weight_store(Mesh(self.options))), self.ops, self.cache_formats, self._drafts
        )

    def rank_sizes(self, lean: bool = False) -> tuple[list[int], list[StateLayout]]:
        """Each rank's bytes of weights, and its layout. A `lean` count reads no shard, and is the least possible."""
        meshes = [Mesh(self.options, rank) for rank in range(self.options.ranks)]
        tallies = [CountingStore(None if lean else self.weight_store(mesh)) for mesh in meshes]
        parts = self.ops, self.cache_formats, self._drafts and not lean, self.load_vision_tower and not lean
        layouts = [self._build(tally, *parts, mesh)[1] for tally, mesh in zip(tallies, meshes, strict=True)]
        return [tally.bytes for tally in tallies], StateLayout.in_step(layouts)

    def calibrate_cache_formats(self, most_bytes: float = math.inf) -> None:
        """If they have yet to be measured, that loads the whole model here."""

        def build(ops: Ops) -> tuple[Model, StateLayout]:
            lean = partial(self._build, formats=CacheFormats(Format.BFLOAT16), drafts=False, images=False)
            lean(tally := CountingStore(self.weight_store()), self.ops)
            if tally.bytes > most_bytes:
                raise LoadError(
                    f"measuring for --kv-cache-dtype mixed needs {format_size(tally.bytes)} on one device; start once "
                    "with --device cpu, and the choice is kept"
                )
            return lean(self.weight_store(), ops)

        place = self.folder.asset("formats", f"{self.options.quantization} {self.options.dtype}")
        chosen = kv_calibration.mixed_formats(
            place.with_name(f"{place.name}.json"), lambda: kv_calibration.measure(build, self.ops, self.folder.path)
        )
        self.cache_formats = CacheFormats(Format.INT8, chosen)

    def store_packed(self, out: Path | None) -> Path:
        """Writes a packed copy: at `out`, or else where `source` will find it."""
        return self._copies.store(out)

    def _build_shares(self, header: Header, store: WeightStore) -> None:
        """Asks the store for all that a packed copy with this header holds."""
        options = self.options.on_one_rank.model_copy(update=header.model_dump(include=set(PACKING_FLAGS)))
        loader = copy.copy(self)
        loader.options = options
        for rank in range(options.tensor_parallel_size):
            loader._build(RankStore(store, rank), self.ops, self.cache_formats, drafts=True, mesh=Mesh(options, rank))

    def _build(self, *parts: Any, **named: Any) -> tuple[Model, StateLayout]:
        kit = self._kit(*parts, **named)
        return self.architecture.build(kit), StateLayout(kit.states)

    def _kit(
        self, store: WeightStore, ops: Ops, formats: CacheFormats, drafts: bool, images: bool = True,
        mesh: Mesh | None = None, reader: Reader = Weights,
    ) -> BuildContext:  # fmt: skip
        mesh, dtype = mesh or Mesh(), Format[self.options.dtype.upper()]
        precision = {"w8a8": Format.INT8, "w4a8": Format.INT4, "none": dtype}[self.options.quantization]
        ops = cast(Ops, KVOwnerOps(ops, mesh)) if mesh.size > 1 else ops
        ops = cast(Ops, ContextParallelOps(ops, mesh.context)) if mesh.context.size > 1 else ops
        weights = reader(self.architecture.schema, store, ops, precision, dtype)
        return BuildContext(weights, mesh, formats, drafts, images and mesh.rank == 0)

    def weight_store(self, mesh: Mesh | None = None) -> WeightStore:
        """Of one rank's share, or without a mesh of the whole model."""
        tensor = (mesh or Mesh()).tensor
        packed = self._packed_copy
        if packed and (made := packed.manifest.tensor_parallel_size) == tensor.size:
            return RankStore(packed, tensor.rank)
        if packed and is_packed(self.folder.path):
            raise LoadError(
                f"{self.folder.path} was packed with --tensor-parallel-size {made}; another size, `check` and "
                "measuring for `mixed` need its source"
            )
        return PackingStore(self.checkpoint, self.ops.allocate)

    def identity(self, whole: StateLayout) -> bytes:
        """Of all that decides the bits of cached state, but for the ranks. Disk caches are filed under this, so a
        change to how it is made orphans those that users have."""
        options, weights = self.options, self._fingerprint
        states = [(spec.name, spec.parts, spec.entries, spec.width, spec.format.name) for spec in whole.specs]
        fields = self.architecture.fields
        return _digest(
            [STATE_VERSION, weights, fields, options.quantization, options.dtype, self.ops.arithmetic, states]
        )

    def disk_identities(self, whole: StateLayout) -> tuple[bytes, bytes | None]:
        """The identity that the disk tier files state under, and the one that the first release used, if the files
        under that one can be trusted.

        The first release's does not tell layouts of ranks apart, nor damaged weights from sound ones.
        """
        options = self.options
        manifest = self._packed_copy.manifest if self._packed_copy else None
        legacy = self.identity(whole)
        ranks = [options.tensor_parallel_size, options.context_parallel_size, options.layer_split]
        current = _digest([legacy.hex(), ranks, manifest.unverified if manifest else None])
        recipe = self._fingerprint, options.quantization, options.dtype, options.tensor_parallel_size
        if was_damaged(recipe) or (manifest and manifest.replaces_damaged):
            return current, None
        return current, legacy

    @cached_property
    def _fingerprint(self) -> str:
        if self._packed_copy:
            return self._packed_copy.manifest.source
        shards = self.folder.shards()
        result = fingerprint(shards)
        # Otherwise, state from the weights that were loaded would be filed under those that replaced them.
        if self._shard_versions not in (None, file_versions(shards)):
            raise LoadError(f"the weights in {self.folder.path} changed while they were being loaded; start again")
        return result

    @cached_property
    def checkpoint(self) -> Checkpoint:
        shards = self.folder.shards()
        tensors = list_tensors(shards)
        self._shard_versions = file_versions(shards)
        return Checkpoint(tensors, self.architecture.schema, self.architecture.fp8_block)

    @property
    def _copies(self) -> PackedCopies:
        return PackedCopies(self.folder, self.options, lambda: self.checkpoint, self._build_shares)

    @cached_property
    def _packed_copy(self) -> PackedCopy | None:
        return self._copies.find(self.ops.allocate)


def _digest(facts: list[Any]) -> bytes:
    return hashlib.blake2b(json.dumps(facts, sort_keys=True).encode(), digest_size=32).digest()
