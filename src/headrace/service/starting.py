"""From a loader to a runner, on one rank or several, that keeps within its memory."""

import contextlib
import gc
import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from headrace.comm.follower import RankWorker
from headrace.comm.mesh import Mesh
from headrace.comm.multiproc_executor import MultiprocExecutor
from headrace.core.errors import LoadError, RankError
from headrace.core.options import Options
from headrace.core.state import StateLayout
from headrace.layers.build_context import CacheFormats
from headrace.models.base import Model
from headrace.models.multimodal import MultimodalProcessor, VisionTower
from headrace.service.loading import Loader
from headrace.service.memory_budget import MemoryBudget, MemoryContext
from headrace.service.progress import progress
from headrace.weights.folder import ModelFolder
from headrace.weights.stores import ProgressStore
from headrace.worker.driver import DriverModelRunner
from headrace.worker.rank import ParallelModelRunner
from headrace.worker.runner import ModelRunner

log = logging.getLogger(__name__)

KEPT_IMAGE_TOKENS = 16_384  # embeddings, where memory allows


@dataclass(frozen=True)
class Loaded:
    runner: ModelRunner
    whole: StateLayout  # as one rank would hold the state, and as snapshots do
    layouts: list[StateLayout]  # this and the next: for each rank
    weight_bytes: list[int]
    blocks: int
    max_model_len: int
    sight: MultimodalProcessor | None
    image_tokens: int  # the most of one picture that there is memory for
    rank_executor: MultiprocExecutor | None
    staged_bytes: int  # that may wait to be sent to other workers; as much again may wait to be taken in


@dataclass(frozen=True)
class _Share:
    """One rank's part of the model, loaded."""

    loader: Loader
    mesh: Mesh
    model: Model

    def runner_arguments(self, layout: StateLayout, blocks: int, tokens: int, room: int = 0) -> tuple[Any, ...]:
        vocabulary = self.loader.architecture.config.vocab_size
        return self.model, self.loader.ops, layout, blocks, tokens, room, self.mesh, vocabulary

    def runner(self, layout: StateLayout, blocks: int, tokens: int, room: int = 0) -> ModelRunner:
        if self.mesh.size == 1:
            return ModelRunner(self.model, self.loader.ops, layout, blocks, tokens, room)
        return ParallelModelRunner(*self.runner_arguments(layout, blocks, tokens, room))

    def scratch_bytes(self, layout: StateLayout) -> int:
        """Staging the model is the one way to learn it, and a pool of one block is enough for that."""
        return self.runner(layout, 1, 1).scratch_bytes


def start(loader: Loader, tenancy: MemoryContext | None = None) -> Loaded:
    """Everything that can be checked is checked before the slow step that would waste it."""
    options = loader.options
    context = loader.architecture.config.max_position_embeddings
    budget = MemoryBudget.for_device(loader.ops.device, options, context, tenancy or MemoryContext())
    # Before any download, the least that it could need: a checkpoint may lack its draft layer and its tower.
    least, layouts = loader.rank_sizes(lean=True)
    budget.size_block_pool(max(least), 0, layouts[0])
    weights, layouts = loader.rank_sizes()
    budget.size_block_pool(max(weights), 0, layouts[0])
    outline, whole = loader.build_without_weights()
    if options.speculate == "mtp" and not outline.draft:
        raise LoadError("--speculate mtp needs a draft layer, and this checkpoint has none")
    sight = loader.architecture.multimodal_processor(loader.folder.path) if outline.vision_tower else None
    if options.kv_cache_dtype == "mixed":
        # On a CPU, the memory of the ranks that have yet to start is free for measuring too.
        loader.calibrate_cache_formats(budget.total * (options.ranks if loader.ops.device.type == "cpu" else 1))
        layouts, whole = loader.rank_sizes()[1], loader.build_without_weights()[1]
    rank_executor = MultiprocExecutor(options, loader.cpus) if options.ranks > 1 else None
    try:
        return _load(loader, rank_executor, budget, weights, layouts, whole, sight)
    except BaseException as error:
        if rank_executor:
            rank_executor.close()
        if isinstance(error, RankError):
            raise LoadError(str(error)) from error
        raise


def _load(
    loader: Loader, rank_executor: MultiprocExecutor | None, budget: MemoryBudget, weights: list[int], layouts: list[StateLayout],
    whole: StateLayout, sight: MultimodalProcessor | None,
) -> Loaded:  # fmt: skip
    mesh, layout = rank_executor.mesh if rank_executor else Mesh(), layouts[0]
    others = (
        rank_executor.collective_rpc(_load_share, loader.folder, loader.cache_formats, each=layouts)
        if rank_executor
        else None
    )
    with others or contextlib.nullcontext(list[int]()) as scratches, progress("Loading", weights[0]) as advance:

        def note(size: int) -> None:
            advance(size)
            if rank_executor:
                rank_executor.check()

        share = _share_of(loader, mesh, note)
        scratch = share.scratch_bytes(layout)
    scratch = max([scratch, *scratches]) + staging_bytes(loader.options, budget, whole)
    allowance = budget.encoder_allowance(max(weights), scratch, layout)
    room, image_bytes = image_room(
        share.model.vision_tower, sight, loader.architecture.config.image_embedding_size, allowance
    )
    scratch += image_bytes
    blocks, length = budget.size_block_pool(max(weights), scratch, layout)
    each = f"{mesh.size} ranks, and on each: " if rank_executor else ""
    log.info("%s%s; %s", each, loader.ops.describe(), budget.describe(max(weights), scratch, layout))
    if sight and room < sight.max_image_tokens:
        log.warning("There is memory for pictures of %d tokens, and the model takes %d", room, sight.max_image_tokens)
    facts = whole, layouts, weights, blocks, length, sight, room, rank_executor, budget.staged_bytes
    if not rank_executor:
        return Loaded(share.runner(layout, blocks, length, room), *facts)
    if not loader.ops.has_collectives:
        rank_executor.connect_gloo()
    with rank_executor.collective_rpc(_open_runner, blocks, length, each=layouts):
        runner = DriverModelRunner(rank_executor, whole, layouts, *share.runner_arguments(layout, blocks, length, room))
    rank_executor.enable_hang_detection()
    return Loaded(runner, *facts)


def _share_of(loader: Loader, mesh: Mesh, advance: Callable[[int], object]) -> _Share:
    return _Share(loader, mesh, loader.build(ProgressStore(loader.weight_store(mesh), advance), mesh)[0])


def _load_share(rank_worker: RankWorker, folder: ModelFolder, formats: CacheFormats, layout: StateLayout) -> int:
    loader = Loader(folder, rank_worker.options, rank_worker.mesh.rank, cache_formats=formats)
    share = _share_of(loader, rank_worker.mesh, lambda size: None)
    rank_worker.store(share)
    return share.scratch_bytes(layout)


def _open_runner(rank_worker: RankWorker, blocks: int, length: int, layout: StateLayout) -> None:
    rank_worker.store(rank_worker.get(_Share).runner(layout, blocks, length))
    gc.freeze()  # or each full collection would stall the group while it walks torch's objects


def staging_bytes(options: Options, budget: MemoryBudget, whole: StateLayout) -> int:
    """For snapshots on their way to and from the disk or other workers."""
    if not options.cache_dir and not budget.staged_bytes:
        return 0
    # A checkpoint and each rank's share of it. Between workers, one more: each direction's last may overstep its room.
    checkpoints = (2 + options.context_parallel_size if options.ranks > 1 else 1) + bool(budget.staged_bytes)
    return checkpoints * whole.serialized_bytes("state") + 2 * budget.staged_bytes


def image_room(
    tower: VisionTower | None, sight: MultimodalProcessor | None, width: int, allowance: int
) -> tuple[int, int]:
    """How many tokens' embeddings to keep, and the bytes of those and of encoding the largest picture among them."""
    if not sight:
        return 0, 0
    row_bytes, encoding_bytes = 4 * width, tower.scratch_bytes_per_token if tower else 0

    def size(tokens: int) -> int:
        return tokens * row_bytes + min(tokens, sight.max_image_tokens) * (encoding_bytes + row_bytes)

    tokens = bisect_right(range(1, max(KEPT_IMAGE_TOKENS, sight.max_image_tokens) + 1), allowance, key=size)
    return tokens, size(tokens)
