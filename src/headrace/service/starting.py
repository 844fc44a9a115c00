"""Loads a model onto one rank or several, after deciding what fits in the memory budget."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from headrace.comm.multiproc_executor import MultiprocExecutor
from headrace.core.errors import LoadError, RankError
from headrace.core.hooks import Hooks
from headrace.core.options import Options
from headrace.core.sizes import format_size
from headrace.core.state import StateLayout
from headrace.kv_connector.disk import STAGING_BYTES
from headrace.models.base import Model
from headrace.models.multimodal import MultimodalProcessor
from headrace.offload.store import measure_disk
from headrace.ops.backends import can_stream_experts, can_use_host, open_host_ops
from headrace.service.host_placement import min_device_bytes, place_beside_host
from headrace.service.loading import Loader
from headrace.service.memory_budget import HostBudget, MemoryBudget, MemoryContext
from headrace.service.model_shards import ModelShard, ShardRecipe, build_shards, make_follower_runner, measure_scratch
from headrace.service.placement import (
    HostPlacement,
    ModelSizes,
    Placement,
    explaining_refusal,
    min_weight_bytes,
    place,
)
from headrace.service.startup_report import describe_gguf, describe_host, describe_memory, describe_streaming
from headrace.service.token_budget import ridge_point
from headrace.weights.manifest import BLOBS_FILE
from headrace.weights.stores import WeightSizes
from headrace.worker.driver import DriverModelRunner
from headrace.worker.runner import ModelRunner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    runner: ModelRunner
    rank_executor: MultiprocExecutor | None
    whole_layout: StateLayout  # The state as a single rank would hold it, and as it is stored and sent.
    rank_layouts: list[StateLayout]
    weight_bytes: list[int]  # What each rank holds in memory.
    placement: Placement
    multimodal_processor: MultimodalProcessor | None
    max_staged_bytes: int  # This much KV state may wait to be sent to other workers, and as much to be taken in.


@dataclass(frozen=True)
class _Outline:
    sizes: ModelSizes
    rank_layouts: list[StateLayout]
    whole_layout: StateLayout


def load_model(loader: Loader, memory: MemoryContext, hooks: Hooks) -> LoadedModel:
    starter = ModelStarter(loader, memory, hooks)
    with starter.stopping_ranks_on_failure():
        return starter.load(starter.place())


class ModelStarter:
    """Loads a model, or one pipeline stage of it. The two steps are apart so that stages can agree on their sizes.

    Everything that can be checked is checked before the slow step that it would waste.
    """

    def __init__(self, loader: Loader, memory: MemoryContext, hooks: Hooks) -> None:
        options = loader.options
        if loader.folder.gguf and loader.stage.is_first:
            log.info("%s", describe_gguf(loader.folder.gguf))
        context_length = loader.architecture.config.max_position_embeddings
        self.loader = loader
        self.budget = MemoryBudget.for_device(loader.ops.device, options, context_length, memory)
        self._host_budget = _find_host_budget(loader, memory)
        self._outline = _check_sizes(loader, self.budget)
        weights = self._outline.sizes.weights
        self._may_stream = can_stream_experts(loader.ops) and all(each.can_stream for each in weights)
        self._may_offload = self._may_stream or bool(self._host_budget and weights[0].moe_layers)
        self._shard: ModelShard | None = None  # The one whose scratch memory was measured.
        self._rank_executor = MultiprocExecutor(options, loader.cpus, hooks) if options.ranks > 1 else None

    @contextlib.contextmanager
    def stopping_ranks_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._rank_executor:
                self._rank_executor.close()
            if isinstance(error, RankError):
                raise LoadError(str(error)) from error
            raise

    def place(self, max_num_batched_tokens: int | None = None) -> Placement:
        """The placement needs the size of the scratch memory, which a back end tells only for a model that is built.

        So a model whose experts may have to stay on disk, or on the host, is first built without its weights.
        """
        loader = self.loader
        options = loader.options
        if max_num_batched_tokens:
            options = options.model_copy(update={"max_num_batched_tokens": max_num_batched_tokens})
        self._shard = self._shard or self._build(with_weights=not self._may_offload)
        ridge = ridge_point(loader.ops.device.type, options.ranks * (options.threads or 1))
        scratch_bytes = partial(measure_scratch, self._shard, self._rank_executor)
        sizes = self._outline.sizes
        if self._host_budget:
            return place_beside_host(options, self.budget, self._host_budget, sizes, ridge, scratch_bytes, True)
        return place(options, self.budget, sizes, ridge, scratch_bytes, self._may_stream)

    def load(self, placement: Placement) -> LoadedModel:
        loader = self.loader
        outline = self._outline
        shard = self._shard
        if placement.host:
            self._open_host(placement, placement.host)
        if shard is None or self._may_offload:
            if placement.num_expert_slots is not None:
                loader.prepare_streaming()  # The driver makes a packed copy before the followers look for it.
            shard = self._build(num_expert_slots=placement.num_expert_slots, host=placement.host)
        if loader.folder.gguf:
            loader.require_unchanged_files()  # From here on, the reader of streamed experts watches the files itself.
        _report(shard, placement, self.budget, self._host_budget, outline.sizes)
        return LoadedModel(
            runner=_make_runners(shard, self._rank_executor, placement, outline),
            rank_executor=self._rank_executor,
            whole_layout=outline.whole_layout,
            rank_layouts=outline.rank_layouts,
            weight_bytes=[placement.rank_weight_bytes(each) for each in outline.sizes.weights],
            placement=placement,
            multimodal_processor=outline.sizes.multimodal_processor,
            max_staged_bytes=self.budget.staged_bytes,
        )

    def _open_host(self, placement: Placement, host: HostPlacement) -> None:
        """A stage that replaces another gets its placement, and may find less memory free than that one did."""
        loader = self.loader
        assert self._host_budget
        if self._host_budget.remaining_after(placement.host_bytes) < 0:
            needed = format_size(placement.host_bytes)
            left = format_size(max(0, self._host_budget.remaining_after(0)))
            raise LoadError(f"it needs {needed} of the CPU's memory, and has only {left} now")
        host_ops = open_host_ops(loader.ops, self._host_budget.threads)
        layer_names = [layer.name for layer in host.weights.moe_layers]
        loader.host_arithmetic = f"{host_ops.arithmetic} {layer_names} {host.min_upload_tokens}"

    def _build(
        self, with_weights: bool = True, num_expert_slots: int | None = None, host: HostPlacement | None = None
    ) -> ModelShard:
        recipes = [
            ShardRecipe(sizes, layout, self.loader.disk_table, with_weights, num_expert_slots, host)
            for sizes, layout in zip(self._outline.sizes.weights, self._outline.rank_layouts, strict=True)
        ]
        return build_shards(self.loader, self._rank_executor, recipes)


def require_draft_layer(options: Options, model: Model) -> None:
    if options.speculate == "mtp" and model.stage.is_last and not model.draft:
        raise LoadError("--speculate mtp needs a draft layer, and this checkpoint has none")


def _find_host_budget(loader: Loader, memory: MemoryContext) -> HostBudget | None:
    """Returns None unless the CPU can take the experts that do not fit on the device."""
    ops = loader.ops
    if can_use_host(ops, loader.options):
        return HostBudget.for_machine(loader.options, memory)
    if loader.options.host_memory is None:
        return None
    if ops.device.type == "cpu":
        raise LoadError("--host-memory is for a model on a GPU; on the CPU, --memory limits all of it")
    raise LoadError(f"--host-memory has no use with the back end {ops.name}, whose own `stage` needs one device")


def _check_weights_fit(
    loader: Loader, budget: MemoryBudget, weights: Sequence[WeightSizes], layout: StateLayout
) -> None:
    if can_use_host(loader.ops, loader.options):
        budget.size_block_pool(min_device_bytes(weights), 0, layout)
        return
    with explaining_refusal(weights):
        budget.size_block_pool(min_weight_bytes(weights, can_stream_experts(loader.ops)), 0, layout)


def _check_sizes(loader: Loader, budget: MemoryBudget) -> _Outline:
    """Raises an error if the model cannot fit, or cannot run as the options ask."""
    options = loader.options
    # This first check needs no download. It leaves out the MTP layer and the vision tower, which may be absent.
    weights, layouts = loader.rank_sizes(lean=True)
    _check_weights_fit(loader, budget, weights, layouts[0])
    weights, layouts = loader.rank_sizes()
    _check_weights_fit(loader, budget, weights, layouts[0])

    model, whole_layout = loader.build_without_weights()
    require_draft_layer(options, model)
    processor = loader.architecture.multimodal_processor(loader.folder.path) if model.vision_tower else None
    if options.kv_cache_dtype == "mixed" and loader.stage.num_stages == 1:  # A pipeline's driver has calibrated.
        # On a CPU, the memory of the ranks that have yet to start is free for the calibration too.
        num_budgets = options.ranks if loader.ops.device.type == "cpu" else 1
        loader.calibrate_cache_formats(num_budgets * budget.remaining_after(0))
        _, layouts = loader.rank_sizes()
        _, whole_layout = loader.build_without_weights()
    sizes = ModelSizes(
        loader.architecture.config,
        weights,
        layouts[0],
        staging_bytes=staging_bytes(options, budget, whole_layout),
        vision_tower=model.vision_tower if loader.load_vision_tower else None,
        multimodal_processor=processor,
    )
    return _Outline(sizes, layouts, whole_layout)


def _report(
    shard: ModelShard, placement: Placement, budget: MemoryBudget, host_budget: HostBudget | None, sizes: ModelSizes
) -> None:
    num_ranks = shard.mesh.size
    opening = f"{num_ranks} ranks, and on each: " if num_ranks > 1 else ""
    log.info("%s%s; %s", opening, shard.loader.ops.describe(), describe_memory(placement, budget, sizes.layout))
    lines = []
    memory = budget.total
    if placement.host and host_budget:
        lines += describe_host(placement, placement.host, host_budget, shard.loader.ops)
        memory = host_budget.total
    if shard.disk_table_config:
        log.info("The tied embedding table is read from a temporary file in %s", shard.disk_table_config.folder)
    if placement.weights.ngram_table_bytes:
        table_size = format_size(placement.weights.ngram_table_bytes)
        log.info("The n-gram table (%s) stays on disk, and each token reads a few of its rows", table_size)
    if shard.expert_cache:
        path = next(iter(shard.expert_cache.reader.files))
        if path.name == BLOBS_FILE:
            path = path.parent
        disk_speed = measure_disk(shard.expert_cache) / num_ranks
        lines += describe_streaming(placement, memory, path, disk_speed)
    for line in lines:
        log.info("%s%s", "On each rank: " if num_ranks > 1 else "", line)


def _make_runners(
    shard: ModelShard, rank_executor: MultiprocExecutor | None, placement: Placement, outline: _Outline
) -> ModelRunner:
    """Makes every rank's model runner, and returns the driver's."""
    loader = shard.loader
    num_blocks = placement.num_blocks
    max_model_len = placement.max_model_len
    limits = placement.step_limits
    runner: ModelRunner
    if rank_executor is None:
        runner = shard.make_runner(num_blocks, max_model_len, limits, placement.image_tokens)
    else:
        if not loader.ops.has_collectives:
            rank_executor.connect_gloo()
        with rank_executor.collective_rpc(make_follower_runner, num_blocks, max_model_len, limits):
            runner = DriverModelRunner(
                rank_executor,
                outline.whole_layout,
                outline.rank_layouts,
                shard.model,
                loader.ops,
                shard.layout,
                num_blocks,
                max_model_len,
                placement.image_tokens,
                limits,
                shard.mesh,
                loader.architecture.config.vocab_size,
            )
        rank_executor.enable_hang_detection()
    shard.attach_offloaded_weights(runner)
    return runner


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
