"""Builds each rank's shard of the model, with its experts on its device, the host or disk, or with no weights."""

import contextlib
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from headrace.comm.mesh import Mesh
from headrace.comm.multiproc_executor import MultiprocExecutor
from headrace.comm.worker_main import WorkerContext
from headrace.core.options import Options
from headrace.core.plan import StepLimits
from headrace.core.stage import PipelineStage
from headrace.core.state import StateLayout
from headrace.layers.build_context import CacheFormats
from headrace.models.base import Model
from headrace.offload.cache import ExpertCache
from headrace.offload.embedding import DiskTable, DiskTableConfig, DiskTableStore
from headrace.offload.store import PartlyStreamingStore
from headrace.ops.backends import open_host_ops
from headrace.ops.host_experts import ExpertHost
from headrace.service.loading import Loader
from headrace.service.placement import HostPlacement
from headrace.service.progress import progress
from headrace.weights.folder import ModelFolder
from headrace.weights.stores import CountingStore, ProgressStore, WeightSizes, WeightStore
from headrace.worker.rank import ParallelModelRunner
from headrace.worker.runner import ModelRunner


@dataclass(frozen=True)
class ShardRecipe:
    """What one rank needs to know to build its shard."""

    sizes: WeightSizes
    layout: StateLayout
    disk_table: DiskTableConfig | None  # The driver decides this for all ranks, because `sizes` depends on it.
    with_weights: bool = True  # A shard without weights can be staged but not run.
    num_expert_slots: int | None = None  # If set, the routed experts stay on disk.
    host: HostPlacement | None = None  # If set, that applies only to the host's experts.

    @property
    def streamable_sizes(self) -> WeightSizes:
        return self.sizes.on_host(self.host.num_device_layers) if self.host else self.sizes


@dataclass(frozen=True)
class ModelShard:
    """One rank's part of the model."""

    loader: Loader
    mesh: Mesh
    model: Model
    layout: StateLayout
    expert_cache: ExpertCache | None
    disk_table_config: DiskTableConfig | None
    disk_table: DiskTable | None = None  # A shard without weights has only the configuration.

    def make_runner(
        self, num_blocks: int, max_model_len: int, limits: StepLimits, image_tokens: int = 0
    ) -> ModelRunner:
        arguments = (self.model, self.loader.ops, self.layout, num_blocks, max_model_len, image_tokens, limits)
        if self.mesh.size == 1:
            return ModelRunner(*arguments)
        return ParallelModelRunner(*arguments, self.mesh, self.loader.architecture.config.vocab_size)

    def scratch_bytes(self, candidates: list[StepLimits]) -> list[int]:
        """Only staging the forward pass reveals its scratch size, and a pool of one block is enough for that."""
        sizes = []
        for limits in candidates:
            size = self.make_runner(num_blocks=1, max_model_len=1, limits=limits).scratch_bytes
            if self.disk_table_config:
                size += self.disk_table_config.cache_bytes(limits.max_num_batched_tokens)
            sizes.append(size)
        return sizes

    def attach_offloaded_weights(self, runner: ModelRunner) -> None:
        """Gives the runner that will serve the means to read the weights that are on disk."""
        runner.disk_table = self.disk_table
        if self.expert_cache:
            runner.attach_expert_cache(self.expert_cache)


def open_store(
    loader: Loader, mesh: Mesh, sizes: WeightSizes, num_expert_slots: int | None
) -> tuple[WeightStore, ExpertCache | None]:
    """Returns the store of a rank's weights. With slots, the experts in `sizes` stay on disk, behind the cache."""
    if num_expert_slots is None:
        return loader.weight_store(mesh), None
    cache = ExpertCache(num_expert_slots, sizes.moe_layers, loader.ops.numa_nodes)
    return PartlyStreamingStore(loader.streaming_store(mesh, cache), cache), cache


def open_expert_host(loader: Loader, placement: HostPlacement) -> ExpertHost:
    layer_names = frozenset(layer.name for layer in placement.weights.moe_layers)
    return ExpertHost(open_host_ops(loader.ops, loader.options.threads or 1), layer_names, placement.min_upload_tokens)


def build_shards(loader: Loader, rank_executor: MultiprocExecutor | None, recipes: Sequence[ShardRecipe]) -> ModelShard:
    """Builds all ranks' shards at once, and returns the driver's. Each follower keeps its own."""
    own = recipes[0]
    with contextlib.ExitStack() as stack:
        if rank_executor:
            stack.enter_context(
                rank_executor.collective_rpc(
                    _build_on_follower, loader.folder, loader.cache_formats, loader.stage, each=recipes
                )
            )
        num_bytes = own.sizes.total_bytes
        if own.num_expert_slots is not None:
            num_bytes -= own.streamable_sizes.routed_expert_bytes
        advance = stack.enter_context(progress("Loading", num_bytes)) if own.with_weights else None

        def on_progress(num_bytes: int) -> None:
            if advance:
                advance(num_bytes)
            if rank_executor:
                rank_executor.check()

        return _build(loader, rank_executor.mesh if rank_executor else Mesh(), own, on_progress)


def measure_scratch(
    shard: ModelShard, rank_executor: MultiprocExecutor | None, candidates: list[StepLimits]
) -> dict[StepLimits, int]:
    """Returns the most scratch memory that any rank needs for each step size."""
    if rank_executor is None:
        return dict(zip(candidates, shard.scratch_bytes(candidates), strict=True))
    with rank_executor.collective_rpc(_scratch_on_follower, candidates) as followers_bytes:
        own_bytes = shard.scratch_bytes(candidates)
    return {limits: max(by_rank) for limits, *by_rank in zip(candidates, own_bytes, *followers_bytes, strict=True)}


def make_follower_runner(worker: WorkerContext, num_blocks: int, max_model_len: int, limits: StepLimits) -> None:
    shard = worker.get(ModelShard)
    runner = shard.make_runner(num_blocks, max_model_len, limits)
    shard.attach_offloaded_weights(runner)
    worker.store(runner)
    gc.freeze()  # Each full collection would otherwise stall all ranks while it walks torch's objects.


def _build(loader: Loader, mesh: Mesh, recipe: ShardRecipe, on_progress: Callable[[int], object]) -> ModelShard:
    expert_host = open_expert_host(loader, recipe.host) if recipe.host else None
    store, expert_cache = open_store(loader, mesh, recipe.streamable_sizes, recipe.num_expert_slots)
    if not recipe.with_weights:
        model, _ = loader.build(CountingStore(store), mesh)
        return ModelShard(loader, mesh, model, recipe.layout, expert_cache, recipe.disk_table)
    table_store = DiskTableStore(ProgressStore(store, on_progress), recipe.disk_table)
    model, _ = loader.build(table_store, mesh, expert_host=expert_host)
    return ModelShard(loader, mesh, model, recipe.layout, expert_cache, recipe.disk_table, table_store.table)


def _build_on_follower(
    worker: WorkerContext, folder: ModelFolder, formats: CacheFormats, stage: PipelineStage, recipe: ShardRecipe
) -> None:
    mesh = worker.get(Mesh)
    loader = Loader(folder, worker.get(Options), mesh.rank, cache_formats=formats, stage=stage)
    worker.store(_build(loader, mesh, recipe, lambda num_bytes: None))


def _scratch_on_follower(worker: WorkerContext, candidates: list[StepLimits]) -> list[int]:
    return worker.get(ModelShard).scratch_bytes(candidates)
