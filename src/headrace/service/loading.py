"""The model loader, which builds a model from a folder, a GGUF file or a hub name, in the kernels' layout."""

import copy
import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from headrace.comm.mesh import Mesh
from headrace.comm.numa import cpus_for_rank, pinned
from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.core.sizes import format_size
from headrace.core.stage import WHOLE_MODEL, PipelineStage
from headrace.core.state import Format, StateLayout
from headrace.core.system import usable_threads
from headrace.layers.build_context import BuildContext, CacheFormats
from headrace.models.base import Model
from headrace.models.gguf import open_checkpoint
from headrace.models.multimodal import VisionTower
from headrace.models.registry import Architecture
from headrace.offload.cache import ExpertCache
from headrace.offload.embedding import DiskTableConfig
from headrace.offload.slot_sizes import MIN_SLOTS
from headrace.offload.store import GgufStreamingStore, PackedStreamingStore
from headrace.ops.backends import can_keep_table_on_disk, can_stream_experts, open_backend
from headrace.ops.host_experts import ExpertHost
from headrace.ops.reference import Ops
from headrace.ranks.context_parallel import ContextParallelOps
from headrace.ranks.kv_owners import KVOwnerOps
from headrace.service import kv_calibration
from headrace.service.model_files import find_model
from headrace.service.model_options import options_for
from headrace.service.packed_copies import PackedCopies, verify_small_files
from headrace.weights.checkpoint import Checkpoint, QuantizedCheckpoint
from headrace.weights.folder import ModelFolder
from headrace.weights.hub import DownloadingStore
from headrace.weights.manifest import PackingFlags, is_packed
from headrace.weights.packed import PackedCopy
from headrace.weights.packed_v1 import was_damaged
from headrace.weights.safetensors_checkpoint import SafetensorsCheckpoint
from headrace.weights.schema import Schema
from headrace.weights.shards import file_versions, fingerprint, list_tensors
from headrace.weights.stores import CountingStore, PackingStore, RankStore, WeightSizes, WeightStore
from headrace.weights.weights import Weights

# Raise this whenever the meaning or the bits of cached state change. Disk caches of another version then miss, where
# they would otherwise give different tokens.
STATE_VERSION = 1

# The constructor of `Weights` or of a subclass. It takes the schema, the store, the ops, the precision and the dtype.
WeightsFactory = Callable[[Schema, WeightStore, Ops, Format, Format], Weights]


class Loader:
    """Opens a model and its back end for one rank, and builds the model, with or without its weights.

    `load_vision_tower` is false for a worker that leaves images to encode workers. `cache_formats` lets a follower rank
    or a pipeline stage use the formats that the driver calibrated. It builds only the layers of `stage`.
    """

    def __init__(
        self,
        model: str | Path | ModelFolder,
        options: Options,
        rank: int = 0,
        *,
        load_vision_tower: bool = True,
        cache_formats: CacheFormats | None = None,
        stage: PipelineStage = WHOLE_MODEL,
    ) -> None:
        self.stage = stage
        self.folder = model if isinstance(model, ModelFolder) else find_model(model, options.revision)
        if self.folder.gguf and options.quantization == "w4a8":
            raise LoadError(
                "--quantization w4a8 would round a GGUF file's weights a second time; leave it out, and they keep "
                "their stored types"
            )
        verify_small_files(self.folder.path)
        self.architecture = Architecture.read(self.folder.path)
        if is_packed(self.folder.path):
            options = options_for(self.folder.path, options.model_dump(exclude_unset=True))

        # The driver rank chooses every rank's CPUs and the number of threads before it pins itself, since pinning hides
        # the other CPUs from it. Follower ranks are already pinned.
        self.cpus = [cpus_for_rank(each, options.ranks) if rank == 0 else None for each in range(options.ranks)]
        cpu_counts = [len(cpus) if cpus else 1 for cpus in self.cpus]
        threads = options.threads or max(1, usable_threads() * min(cpu_counts) // sum(cpu_counts))
        self.options = options.model_copy(update={"threads": threads})
        with pinned(self.cpus[0]):
            self.ops: Ops = open_backend(self.options, rank)
        self.arithmetic = self.ops.arithmetic  # A pipeline's driver replaces this with that of its stages.
        # Which experts run on the CPU beside a GPU, and with which kernels. It is set once the model has been placed.
        self.host_arithmetic = ""

        self.cache_formats = cache_formats or CacheFormats(_default_cache_format(options))
        self._load_mtp = options.speculate in ("auto", "mtp")
        self.load_vision_tower = load_vision_tower
        self._shard_versions: list[tuple[int, int, int]] | None = None  # Recorded when the checkpoint is opened.

    def for_stage(self, stage: PipelineStage) -> "Loader":
        """Returns a loader of other layers, which shares this one's back end and the files that it has opened."""
        loader = copy.copy(self)
        loader.stage = stage
        return loader

    def build(
        self,
        store: WeightStore | None = None,
        mesh: Mesh | None = None,
        reader: WeightsFactory = Weights,
        expert_host: ExpertHost | None = None,
    ) -> tuple[Model, StateLayout]:
        """Builds one rank's shard of the model, or the whole model if there is no `mesh`."""
        ctx = self._build_context(
            store or self.weight_store(mesh),
            mesh=mesh,
            load_mtp=self._load_mtp,
            load_vision_tower=self.load_vision_tower,
            reader=reader,
        )
        return self._build(replace(ctx, expert_host=expert_host))

    def build_vision_tower(self, store: WeightStore) -> VisionTower | None:
        """Builds the vision tower alone, as an encode worker needs."""
        return self.architecture.build_vision_tower(self._build_context(store, load_vision_tower=True))

    def build_without_weights(self) -> tuple[Model, StateLayout]:
        """Builds the stage as one rank would, with the vision tower, to learn its modules and state. It cannot run."""
        store = CountingStore(self.weight_store(Mesh(self.options)))
        return self._build(self._build_context(store, load_mtp=self._load_mtp, load_vision_tower=True))

    def rank_sizes(self, lean: bool = False) -> tuple[list[WeightSizes], list[StateLayout]]:
        """Returns the sizes of each rank's weights, without the `disk_table`, and each rank's state layout.

        With `lean`, it needs only config.json, and not even the shards' headers. It then gives a lower bound, which
        leaves out the MTP layer and the vision tower. For a GGUF file, it takes the types from the header.
        """
        weight_sizes = []
        layouts = []
        uncounted_key = self.disk_table.key if self.disk_table else None
        for rank in range(self.options.ranks):
            mesh = Mesh(self.options, rank)
            if lean:
                counter = CountingStore(None, uncounted_key, self.gguf_checkpoint)
            else:
                counter = CountingStore(self.weight_store(mesh), uncounted_key)
            ctx = self._build_context(
                counter,
                mesh=mesh,
                load_mtp=self._load_mtp and not lean,
                load_vision_tower=self.load_vision_tower and not lean,
            )
            _, layout = self._build(ctx)
            weight_sizes.append(counter.sizes)
            layouts.append(layout)
        if self.stage.block_counts:
            return weight_sizes, StateLayout.fit(layouts, *self.stage.block_counts)
        return weight_sizes, StateLayout.unify(layouts)

    def calibrate_cache_formats(self, max_weight_bytes: float = math.inf) -> None:
        """Sets `cache_formats` for --kv-cache-dtype mixed.

        Unless an earlier start saved its choice, this loads the whole model on one device, in `max_weight_bytes`. If
        it is larger, its experts are read from disk.
        """

        def build_with_bf16_caches(store: WeightStore, ops: Ops) -> tuple[Model, StateLayout]:
            return self._build(self._build_context(store, ops=ops, cache_formats=CacheFormats(Format.BFLOAT16)))

        def build_for_calibration(ops: Ops) -> tuple[Model, StateLayout]:
            counter = CountingStore(self.weight_store())
            build_with_bf16_caches(counter, self.ops)
            if counter.bytes <= max_weight_bytes:
                return build_with_bf16_caches(self.weight_store(), ops)
            # The packed copy of several tensor-parallel ranks has no whole experts.
            has_whole_experts = counter.gguf is not None or self.options.tensor_parallel_size == 1
            if counter.sizes.can_stream and can_stream_experts(self.ops) and has_whole_experts:
                cache = ExpertCache(MIN_SLOTS, counter.sizes.moe_layers)
                return build_with_bf16_caches(self.streaming_store(Mesh(), cache), ops)
            raise LoadError(
                f"measuring for --kv-cache-dtype mixed needs {format_size(counter.bytes)} on one device; start once "
                "with --device cpu and one rank, and the choice is kept"
            )

        asset = self.folder.asset("formats", f"{self.options.quantization} {self.options.dtype}")
        formats = kv_calibration.load_or_calibrate(
            asset.with_name(f"{asset.name}.json"),
            lambda: kv_calibration.measure_errors(build_for_calibration, self.ops, self.folder.path),
        )
        self.cache_formats = CacheFormats(Format.INT8, formats)

    def store_packed(self, out: Path | None) -> Path:
        """Writes a packed copy to `out`, or else to the default place, where `weight_store` will find it."""
        if self.folder.gguf:
            raise LoadError(
                f"{self.folder.location} is a GGUF file, whose weights are used as they are stored, so there is "
                "nothing to pack: give it to `headrace serve` as it is"
            )
        return self._packed_copies.store(out)

    def require_packed_copy(self) -> PackedCopy:
        """Returns a packed copy that experts can be streamed from, and makes one in the default place if there is none.

        From then on, the loader takes all its weights from that copy.
        """
        packed_copy = self._packed_copies.require(self.ops.allocate)
        self._packed_copy = packed_copy
        self.__dict__.pop("_weights_fingerprint", None)
        return packed_copy

    def require_unchanged_files(self) -> None:
        """Raises an error if one of the checkpoint's files has been written to or replaced since it was opened."""
        if self._shard_versions and self._shard_versions != file_versions(self.folder.shards()):
            raise LoadError(f"the weights in {self.folder.location} changed while they were being loaded; start again")

    def prepare_streaming(self) -> None:
        """Makes the packed copy that experts will be streamed from, if one is needed. A GGUF file needs none."""
        if not self.weight_store(Mesh(self.options)).gguf:
            self.require_packed_copy()

    def streaming_store(self, mesh: Mesh, cache: ExpertCache) -> WeightStore:
        """Returns a store like `weight_store`'s, but whose routed experts stay on disk and go through `cache`."""
        store = self.weight_store(mesh)
        if store.gguf:
            return GgufStreamingStore(store, cache, self.ops.allocate)
        return RankStore(PackedStreamingStore(self.require_packed_copy(), cache), mesh.tensor.rank)

    def weight_store(self, mesh: Mesh | None = None) -> WeightStore:
        """Returns the store for one rank's shard, or for the whole model if there is no `mesh`.

        That is a packed copy if there is one for this tensor-parallel size, and otherwise the checkpoint. A hub
        model's is downloaded only when its first blob is asked for, but a GGUF file is downloaded now, because some
        blobs' sizes depend on its values.
        """
        tensor_group = (mesh or Mesh()).tensor
        if self._packed_copy:
            packed_size = self._packed_copy.manifest.tensor_parallel_size
            if packed_size == tensor_group.size:
                return RankStore(self._packed_copy, tensor_group.rank)
            if is_packed(self.folder.path):
                raise LoadError(
                    f"{self.folder.path} was packed with --tensor-parallel-size {packed_size}; another size, `check` "
                    "and measuring for `mixed` need its source"
                )
        if self.folder.needs_download() and not self.folder.gguf:
            headers = PackingStore(self._packed_copies.checkpoint_headers(), self.ops.allocate)
            return DownloadingStore(headers, lambda: PackingStore(self.checkpoint, self.ops.allocate))
        return PackingStore(self.checkpoint, self.ops.allocate)

    def identity(self, full_layout: StateLayout) -> bytes:
        """Hashes everything that decides the bits of cached state, except how the model is divided among ranks.

        `full_layout` is the whole model's. Disk caches are filed under this hash, so any change to how it is computed
        makes users' caches miss.
        """
        states = [(spec.name, spec.parts, spec.entries, spec.width, spec.format.name) for spec in full_layout.specs]
        return _digest(
            [
                STATE_VERSION,
                self._weights_fingerprint,
                self.architecture.fields,
                self.options.quantization,
                self.options.dtype,
                self.arithmetic,
                states,
                *self.architecture.config.cache_identity(),
            ]
        )

    def weights_identity(self, across_machines: bool) -> str:
        """Returns a value that is equal in two processes only if their configurations and weights are.

        It reads no weights, except once on each machine to compare local files `across_machines`.
        """
        if self.folder.commit:
            weights = self.folder.commit
        elif not across_machines:
            weights = self.folder.weights_version()
        elif self._packed_copy:
            weights = self._packed_copy.manifest.source
        else:
            weights = self.folder.saved_fingerprint("to compare it with the other machines' copies")
        return _digest([weights, self.architecture.fields]).hex()

    def disk_identities(self, full_layout: StateLayout) -> tuple[bytes, bytes | None]:
        """Returns the identity under which the disk cache files state, and the one that the first release used.

        The first release's identity does not tell layouts of ranks apart, nor damaged weights from sound ones. It is
        None if the files under it cannot be trusted.
        """
        options = self.options
        manifest = self._packed_copy.manifest if self._packed_copy else None
        legacy = self.identity(full_layout)
        ranks = [options.tensor_parallel_size, options.context_parallel_size, options.layer_split]
        current = _digest([legacy.hex(), ranks, manifest.unverified if manifest else None])
        if self.host_arithmetic:
            return _digest([current.hex(), self.host_arithmetic]), None
        recipe = self._weights_fingerprint, options.quantization, options.dtype, options.tensor_parallel_size
        if was_damaged(recipe) or (manifest and manifest.replaces_damaged):
            return current, None
        return current, legacy

    @property
    def disk_table(self) -> DiskTableConfig | None:
        """Says where serving keeps the embedding table, if not in memory. `build` alone does not act on it."""
        return self._disk_table if self.stage.is_first else None

    @cached_property
    def _disk_table(self) -> DiskTableConfig | None:
        keeps_stored_table = self.folder.gguf is not None and self.options.quantization != "none"
        if keeps_stored_table or not can_keep_table_on_disk(self.ops):
            return None
        value_bytes = Format[self.options.dtype.upper()].bytes
        return DiskTableConfig.choose(self.architecture.schema, value_bytes, self.options.ranks)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        shards = self.folder.shards()
        if self.gguf_checkpoint:
            self._shard_versions = file_versions(shards)
            return self.gguf_checkpoint
        tensors = list_tensors(shards)
        self._shard_versions = file_versions(shards)
        return SafetensorsCheckpoint(tensors, self.architecture.schema, self.architecture.fp8_block)

    def _build(self, ctx: BuildContext) -> tuple[Model, StateLayout]:
        model = self.architecture.build(ctx)
        return model, StateLayout(ctx.states)

    def _build_context(
        self,
        store: WeightStore,
        *,
        mesh: Mesh | None = None,
        load_mtp: bool = False,
        load_vision_tower: bool = False,
        reader: WeightsFactory = Weights,
        options: Options | None = None,
        ops: Ops | None = None,
        cache_formats: CacheFormats | None = None,
        stage: PipelineStage | None = None,
    ) -> BuildContext:
        """`options`, `ops`, `cache_formats` and `stage` default to the loader's own."""
        stage = stage or self.stage
        mesh = mesh or Mesh()
        options = options or self.options
        ops = ops or self.ops
        if mesh.size > 1:
            ops = cast(Ops, KVOwnerOps(ops, mesh))
        if mesh.context.size > 1:
            ops = cast(Ops, ContextParallelOps(ops, mesh.context))
        dtype = Format[options.dtype.upper()]
        precision = {"w8a8": Format.INT8, "w4a8": Format.INT4, "none": dtype}[options.quantization]
        return BuildContext(
            weights=reader(self.architecture.schema, store, ops, precision, dtype),
            mesh=mesh,
            cache_formats=cache_formats or self.cache_formats,
            load_mtp=load_mtp and stage.is_last,
            load_vision_tower=load_vision_tower and mesh.rank == 0,
            stage=stage,
        )

    def _request_all_weights(self, flags: PackingFlags, store: WeightStore, reader: WeightsFactory) -> None:
        """Asks the store for every blob that a packed copy with these flags holds, by building each rank's shard."""
        options = self.options.on_one_rank.model_copy(update=flags.model_dump())
        for rank in range(options.tensor_parallel_size):
            ctx = self._build_context(
                RankStore(store, rank),
                mesh=Mesh(options, rank),
                load_mtp=True,
                load_vision_tower=True,
                reader=reader,
                options=options,
                ops=self.ops.host_ops,  # The native kernels pack the same bytes, and faster.
                stage=WHOLE_MODEL,
            )
            self._build(ctx)

    @cached_property
    def _weights_fingerprint(self) -> str:
        if self._packed_copy:
            return self._packed_copy.manifest.source
        shards = self.folder.shards()
        if self.folder.gguf:
            result = self.folder.saved_fingerprint("to tell its cached state from that of other weights")
        else:
            result = fingerprint(shards)
        # Without this check, state from the weights that were loaded would be filed under those that replaced them.
        self.require_unchanged_files()
        return result

    @cached_property
    def gguf_checkpoint(self) -> QuantizedCheckpoint | None:
        """It knows its tensors without a download, but only `checkpoint` makes sure that they can be read."""
        source = self.folder.gguf
        return open_checkpoint(self.architecture, source.model, source.mmproj) if source else None

    @cached_property
    def _packed_copies(self) -> PackedCopies:
        return PackedCopies(self.folder, self.architecture, self.options, self._request_all_weights)

    @cached_property
    def _packed_copy(self) -> PackedCopy | None:
        return None if self.folder.gguf else self._packed_copies.find(self.ops.allocate)


def _default_cache_format(options: Options) -> Format:
    if options.kv_cache_dtype == "auto":
        return Format[options.dtype.upper()]
    if options.kv_cache_dtype == "mixed":
        # Calibration overrides this for all caches but the MTP layer's, whose errors cannot change a token.
        return Format.INT8
    return Format[options.kv_cache_dtype.upper()]


def _digest(values: list[Any]) -> bytes:
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=32).digest()
