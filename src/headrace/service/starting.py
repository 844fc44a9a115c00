"""Loads a model onto one rank or several, and sizes its block pool to fit the memory budget."""

import contextlib
import gc
import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from headrace.comm.follower import RankWorker
from headrace.comm.mesh import Mesh
from headrace.comm.multiproc_executor import MultiprocExecutor
from headrace.core.errors import LoadError, RankError
from headrace.core.hooks import Hooks
from headrace.core.options import Options
from headrace.core.plan import StepLimits
from headrace.core.state import StateLayout
from headrace.kv_connector.disk import STAGING_BYTES
from headrace.layers.build_context import CacheFormats
from headrace.models.base import Model
from headrace.models.multimodal import MultimodalProcessor, VisionTower
from headrace.service.loading import Loader
from headrace.service.memory_budget import MemoryBudget, MemoryContext
from headrace.service.progress import progress
from headrace.service.token_budget import candidate_limits, choose_limits, ridge_point
from headrace.weights.folder import ModelFolder
from headrace.weights.stores import ProgressStore
from headrace.worker.driver import DriverModelRunner
from headrace.worker.rank import ParallelModelRunner
from headrace.worker.runner import ModelRunner

log = logging.getLogger(__name__)

ENCODER_CACHE_TOKENS = 16_384  # The embeddings of this many image tokens are kept, where memory allows.


@dataclass(frozen=True)
class LoadedModel:
    runner: ModelRunner
    rank_executor: MultiprocExecutor | None
    whole_layout: StateLayout  # The state as a single rank would hold it, and as it is stored and sent.
    rank_layouts: list[StateLayout]
    weight_bytes: list[int]  # For each rank.
    num_blocks: int
    max_model_len: int
    step_limits: StepLimits
    multimodal_processor: MultimodalProcessor | None
    max_image_tokens: int  # The tokens of the largest image that there is memory for.
    max_staged_bytes: int  # This much KV state may wait to be sent to other workers, and as much to be taken in.


@dataclass(frozen=True)
class _ModelSizes:
    """What is known of a model before its weights are loaded."""

    weight_bytes: list[int]
    rank_layouts: list[StateLayout]
    whole_layout: StateLayout
    multimodal_processor: MultimodalProcessor | None


@dataclass(frozen=True)
class _ModelShard:
    """One rank's part of the model, with its weights loaded."""

    loader: Loader
    mesh: Mesh
    model: Model

    def make_runner(
        self, layout: StateLayout, num_blocks: int, max_model_len: int, limits: StepLimits, image_tokens: int = 0
    ) -> ModelRunner:
        arguments = (self.model, self.loader.ops, layout, num_blocks, max_model_len, image_tokens, limits)
        if self.mesh.size == 1:
            return ModelRunner(*arguments)
        return ParallelModelRunner(*arguments, self.mesh, self.loader.architecture.config.vocab_size)

    def scratch_bytes(self, layout: StateLayout, candidates: list[StepLimits]) -> list[int]:
        """Only staging the forward pass reveals its scratch size, and a pool of one block is enough for that."""
        return [
            self.make_runner(layout, num_blocks=1, max_model_len=1, limits=each).scratch_bytes for each in candidates
        ]


def load_model(loader: Loader, memory: MemoryContext, hooks: Hooks) -> LoadedModel:
    """Everything that can be checked is checked before the slow step that it would waste."""
    options = loader.options
    context_length = loader.architecture.config.max_position_embeddings
    budget = MemoryBudget.for_device(loader.ops.device, options, context_length, memory)
    sizes = _check_sizes(loader, budget)
    rank_executor = MultiprocExecutor(options, loader.cpus, hooks) if options.ranks > 1 else None
    try:
        return _load(loader, rank_executor, budget, sizes)
    except BaseException as error:
        if rank_executor:
            rank_executor.close()
        if isinstance(error, RankError):
            raise LoadError(str(error)) from error
        raise


def _check_sizes(loader: Loader, budget: MemoryBudget) -> _ModelSizes:
    """Raises an error if the model cannot fit, or cannot run as the options ask."""
    options = loader.options
    # This first check needs no download. It leaves out the MTP layer and the vision tower, which may be absent.
    lean_sizes, layouts = loader.rank_sizes(lean=True)
    budget.size_block_pool(max(sizes.total_bytes for sizes in lean_sizes), 0, layouts[0])
    weight_sizes, layouts = loader.rank_sizes()
    weight_bytes = [sizes.total_bytes for sizes in weight_sizes]
    budget.size_block_pool(max(weight_bytes), 0, layouts[0])

    outline, whole_layout = loader.build_without_weights()
    if options.speculate == "mtp" and not outline.draft:
        raise LoadError("--speculate mtp needs a draft layer, and this checkpoint has none")
    processor = loader.architecture.multimodal_processor(loader.folder.path) if outline.vision_tower else None
    if options.kv_cache_dtype == "mixed":
        # On a CPU, the memory of the ranks that have yet to start is free for the calibration too.
        num_budgets = options.ranks if loader.ops.device.type == "cpu" else 1
        loader.calibrate_cache_formats(num_budgets * budget.total)
        _, layouts = loader.rank_sizes()
        _, whole_layout = loader.build_without_weights()
    return _ModelSizes(weight_bytes, layouts, whole_layout, processor)


def _load(
    loader: Loader, rank_executor: MultiprocExecutor | None, budget: MemoryBudget, sizes: _ModelSizes
) -> LoadedModel:
    layout = sizes.rank_layouts[0]
    weight_bytes = max(sizes.weight_bytes)
    processor = sizes.multimodal_processor
    shard, scratch_by_limits = _load_shards(loader, rank_executor, sizes)
    limits = choose_limits(scratch_by_limits, budget.spare_beside_full_context(weight_bytes, layout))
    scratch_bytes = scratch_by_limits[limits] + staging_bytes(loader.options, budget, sizes.whole_layout)
    image_tokens, image_bytes = size_encoder_cache(
        shard.model.vision_tower,
        processor,
        loader.architecture.config.image_embedding_size,
        allowance=budget.encoder_allowance(weight_bytes, scratch_bytes, layout),
    )
    scratch_bytes += image_bytes
    num_blocks, max_model_len = budget.size_block_pool(weight_bytes, scratch_bytes, layout)

    opening = f"{shard.mesh.size} ranks, and on each: " if rank_executor else ""
    memory = budget.describe(weight_bytes, scratch_bytes, layout)
    log.info(
        "%s%s; %s; steps of up to %d tokens", opening, loader.ops.describe(), memory, limits.max_num_batched_tokens
    )
    if processor and image_tokens < processor.max_image_tokens:
        message = "There is memory for images of %d tokens, and the model takes %d"
        log.warning(message, image_tokens, processor.max_image_tokens)

    runner: ModelRunner
    if rank_executor is None:
        runner = shard.make_runner(layout, num_blocks, max_model_len, limits, image_tokens)
    else:
        if not loader.ops.has_collectives:
            rank_executor.connect_gloo()
        with rank_executor.collective_rpc(
            _make_follower_runner, num_blocks, max_model_len, limits, each=sizes.rank_layouts
        ):
            runner = DriverModelRunner(
                rank_executor,
                sizes.whole_layout,
                sizes.rank_layouts,
                shard.model,
                loader.ops,
                layout,
                num_blocks,
                max_model_len,
                image_tokens,
                limits,
                shard.mesh,
                loader.architecture.config.vocab_size,
            )
        rank_executor.enable_hang_detection()
    return LoadedModel(
        runner=runner,
        rank_executor=rank_executor,
        whole_layout=sizes.whole_layout,
        rank_layouts=sizes.rank_layouts,
        weight_bytes=sizes.weight_bytes,
        num_blocks=num_blocks,
        max_model_len=max_model_len,
        step_limits=limits,
        multimodal_processor=processor,
        max_image_tokens=image_tokens,
        max_staged_bytes=budget.staged_bytes,
    )


def _load_shards(
    loader: Loader, rank_executor: MultiprocExecutor | None, sizes: _ModelSizes
) -> tuple[_ModelShard, dict[StepLimits, int]]:
    """Loads all ranks' weights at once. Returns this rank's shard, and the most scratch that each step size needs."""
    options = loader.options
    ridge = ridge_point(loader.ops.device.type, options.ranks * (options.threads or 1))
    candidates = candidate_limits(options, loader.architecture.config, ridge)
    with contextlib.ExitStack() as stack:
        follower_scratch_bytes: list[list[int]] = []  # The ranks' answers are here once the stack has closed.
        if rank_executor:
            follower_scratch_bytes = stack.enter_context(
                rank_executor.collective_rpc(
                    _load_follower_shard, loader.folder, loader.cache_formats, candidates, each=sizes.rank_layouts
                )
            )
        advance = stack.enter_context(progress("Loading", sizes.weight_bytes[0]))

        def on_progress(num_bytes: int) -> None:
            advance(num_bytes)
            if rank_executor:
                rank_executor.check()

        shard = _load_shard(loader, rank_executor.mesh if rank_executor else Mesh(), on_progress)
        scratch_bytes = shard.scratch_bytes(sizes.rank_layouts[0], candidates)
    by_candidate = zip(candidates, scratch_bytes, *follower_scratch_bytes, strict=True)
    return shard, {limits: max(by_rank) for limits, *by_rank in by_candidate}


def _load_shard(loader: Loader, mesh: Mesh, on_progress: Callable[[int], object]) -> _ModelShard:
    model, _ = loader.build(ProgressStore(loader.weight_store(mesh), on_progress), mesh)
    return _ModelShard(loader, mesh, model)


def _load_follower_shard(
    worker: RankWorker, folder: ModelFolder, formats: CacheFormats, candidates: list[StepLimits], layout: StateLayout
) -> list[int]:
    loader = Loader(folder, worker.options, worker.mesh.rank, cache_formats=formats)
    shard = _load_shard(loader, worker.mesh, lambda num_bytes: None)
    worker.store(shard)
    return shard.scratch_bytes(layout, candidates)


def _make_follower_runner(
    worker: RankWorker, num_blocks: int, max_model_len: int, limits: StepLimits, layout: StateLayout
) -> None:
    worker.store(worker.get(_ModelShard).make_runner(layout, num_blocks, max_model_len, limits))
    gc.freeze()  # Each full collection would otherwise stall all ranks while it walks torch's objects.


def staging_bytes(options: Options, budget: MemoryBudget, whole_layout: StateLayout) -> int:
    """The memory for copies of KV state that are on their way to or from the disk cache or other workers."""
    if not options.cache_dir and not budget.staged_bytes:
        return 0
    num_snapshots = 1
    if options.ranks > 1:
        num_snapshots += 1 + options.context_parallel_size  # The ranks' shards exist beside the merged snapshot.
    if budget.staged_bytes:
        num_snapshots += 1  # In each direction, the last chunk may pass the limit.
    total = num_snapshots * whole_layout.serialized_bytes("state") + 2 * budget.staged_bytes
    if options.cache_dir:
        # A load may start while a save's files are still queued, so there is room for both.
        total += whole_layout.serialized_bytes("state") + 2 * STAGING_BYTES
    return total


def size_encoder_cache(
    tower: VisionTower | None, processor: MultimodalProcessor | None, embedding_size: int, allowance: int
) -> tuple[int, int]:
    """How many image tokens' embeddings to keep within `allowance`, and the bytes that this takes.

    The bytes include the scratch for encoding the largest image that fits among those tokens.
    """
    if not processor:
        return 0, 0
    embedding_bytes = 4 * embedding_size
    scratch_bytes_per_token = tower.scratch_bytes_per_token if tower else 0

    def total_bytes(num_tokens: int) -> int:
        largest_image = min(num_tokens, processor.max_image_tokens)
        return num_tokens * embedding_bytes + largest_image * (scratch_bytes_per_token + embedding_bytes)

    candidates = range(1, max(ENCODER_CACHE_TOKENS, processor.max_image_tokens) + 1)
    num_tokens = bisect_right(candidates, allowance, key=total_bytes)
    return num_tokens, total_bytes(num_tokens)
