"""Works out one worker's memory and step times for a set of options and a device, without loading any weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

from headrace.comm.mesh import Mesh
from headrace.core.options import Options
from headrace.core.state import StateLayout
from headrace.core.system import usable_threads
from headrace.feedback.outline import ModelOutline, counting_store
from headrace.feedback.plan.cost_model import ExpertStreaming, StepCostModel
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.plan.timings import MeasuredOps
from headrace.models.base import ModelConfig
from headrace.models.registry import Architecture
from headrace.offload.estimates import ExpertReads
from headrace.service.loading import Loader
from headrace.service.memory_budget import BLOCK_BOOKKEEPING_BYTES, DEFAULT_MEMORY_UTILIZATION, MemoryBudget
from headrace.service.model_shards import ModelShard, measure_scratch
from headrace.service.placement import ModelSizes, Placement, place
from headrace.service.starting import staging_bytes
from headrace.service.token_budget import ACCELERATOR_RIDGE_POINT, MIN_RIDGE_POINT, ridge_point
from headrace.weights.folder import ModelFolder


@dataclass(frozen=True)
class WorkerDesign:
    """One way to configure a worker on a device."""

    options: Options
    cost_model: StepCostModel
    layout: StateLayout
    transfer_bytes: dict[str, int]  # The size of one page or state snapshot in a KV transfer, by kind of state.
    placement: Placement
    runtime_bytes: int  # One rank's Python, libraries and tokenizer.
    weight_format: str  # The value of --quantization, or "GGUF" if a GGUF file's weights stay as they are stored.

    @property
    def is_streaming(self) -> bool:
        return self.placement.num_expert_slots is not None

    def peak_bytes(self, num_touched_blocks: int) -> int:
        """Return a rank's resident memory. A block takes no memory until it is first written."""
        pool_bytes = num_touched_blocks * (self.layout.block_bytes + BLOCK_BOOKKEEPING_BYTES)
        return self.runtime_bytes + self.placement.weight_bytes + self.placement.scratch_bytes + pool_bytes


class WorkerDesigner:
    """Makes designs for one model on one device. It builds the model without weights once for each set of options.

    `disk_bandwidth` is called only for a design that streams experts. If it is None, no design does.
    """

    def __init__(
        self,
        folder: ModelFolder,
        device: DeviceProfile,
        measured_ops: MeasuredOps | None,
        runtime_bytes: int,
        disk_bandwidth: Callable[[], float] | None,
    ) -> None:
        self._folder = folder
        self._device = device
        self._measured_ops = measured_ops
        self._runtime_bytes = runtime_bytes
        self._disk_bandwidth = disk_bandwidth
        self._loaders: dict[Options, Loader] = {}
        self._outlines: dict[Options, ModelOutline] = {}

    @property
    def can_stream(self) -> bool:
        return self._disk_bandwidth is not None and self.config.active_expert_fraction < 1

    @property
    def is_gguf(self) -> bool:
        return self._folder.gguf is not None

    @cached_property
    def config(self) -> ModelConfig:
        return Architecture.read(self._folder.path).config

    def outline(self, options: Options) -> ModelOutline:
        if options not in self._outlines:
            self._outlines[options] = ModelOutline(self._loader(options), self._threads(options) or 1)
        return self._outlines[options]

    def design(
        self, options: Options, max_request_length: int, transfers_kv: bool, ranks_per_disk: int | None
    ) -> WorkerDesign:
        """Divide the device's memory as `serve` would, and raise LoadError as it would if a request does not fit.

        `ranks_per_disk` counts the ranks of all the workers on one machine. If it is None, experts are not streamed.
        The design's options have a --max-model-len if the longest request would not fit without one.
        """
        can_stream = self.can_stream and ranks_per_disk is not None
        placement, layout = self._place(options, transfers_kv, can_stream)
        if placement.max_model_len < max_request_length and not options.max_model_len:
            options = options.model_copy(update=dict(max_model_len=max_request_length))
            placement, layout = self._place(options, transfers_kv, can_stream)

        outline = self.outline(options.model_copy(update=dict(layer_split=False, context_parallel_size=1)))
        streaming = None
        if placement.num_expert_slots is not None:
            assert self._disk_bandwidth and ranks_per_disk
            active_fraction = self.config.active_expert_fraction
            reads = ExpertReads(_forward_pass_expert_bytes(outline), active_fraction, placement.cached_fraction)
            streaming = ExpertStreaming(reads, self._disk_bandwidth() / ranks_per_disk)

        unsharded_layout = self.outline(options.on_one_rank).layout
        return WorkerDesign(
            options=options,
            cost_model=StepCostModel(outline, options, self._device, self._measured_ops, streaming),
            layout=layout,
            transfer_bytes={str(kind): unsharded_layout.serialized_bytes(kind) for kind in unsharded_layout.stored},
            placement=placement,
            runtime_bytes=self._runtime_bytes,
            weight_format="GGUF" if self.is_gguf and options.quantization != "none" else options.quantization,
        )

    def _place(self, options: Options, transfers_kv: bool, can_stream: bool) -> tuple[Placement, StateLayout]:
        """Return start-up's placement, and the first rank's state layout."""
        outline = self.outline(options)
        loader = outline.recording_loader
        disk_table = self._loader(options).disk_table if self._threads(options) else None
        # The outline has the first rank's sizes, but with the embedding table.
        weights = [] if disk_table else [outline.weight_sizes]
        layouts = [] if disk_table else [outline.layout]
        for rank in range(len(weights), options.ranks):
            counter = counting_store(loader, disk_table.key if disk_table else None)
            _, rank_layout = loader.build(counter, Mesh(loader.options, rank))
            weights.append(counter.sizes)
            layouts.append(rank_layout)
        layout = StateLayout.unify(layouts)[0]

        memory = options.memory or int(DEFAULT_MEMORY_UTILIZATION * self._device.memory)
        budget = MemoryBudget(
            options.model_copy(update=dict(memory=memory)),
            self.config.max_position_embeddings,
            self._device.memory,
            self._runtime_bytes,
            transfers_kv,
        )
        tower = outline.model.vision_tower
        sizes = ModelSizes(
            self.config,
            weights,
            layout,
            staging_bytes=staging_bytes(options, budget, self.outline(options.on_one_rank).layout),
            vision_tower=tower,
            multimodal_processor=loader.architecture.multimodal_processor(self._folder.path) if tower else None,
        )
        shard = ModelShard(
            loader, Mesh(loader.options), outline.model, layout, expert_cache=None, disk_table_config=disk_table
        )
        measure = partial(measure_scratch, shard, None)
        return place(options, budget, sizes, self._ridge_point(options), measure, can_stream), layout

    def seconds_per_image_token(self, options: Options) -> float | None:
        """Return the vision tower's time for one image token on one device, or None if the model has no tower.

        It counts the matrix multiplications with weights, and leaves out attention.
        """
        loader = self._loader(options.on_one_rank)
        counter = counting_store(loader)
        tower = loader.build_vision_tower(counter)
        if not tower:
            return None
        num_parameters = counter.bytes / (2 if options.dtype == "bfloat16" else 4)
        operations = 2 * num_parameters * tower.patches_per_token
        return operations / self._device.machine.operations_per_second[options.dtype]

    def _ridge_point(self, options: Options) -> float:
        """Return what `serve` would assume on this machine or the profile's CPU, or else what the profile implies."""
        threads = self._threads(options)
        if threads:
            return ridge_point(options.device, options.ranks * threads)
        ridge = 1e12 * self._device.int8_tops / (2 * self._device.bandwidth)
        return min(max(ridge, MIN_RIDGE_POINT), ACCELERATOR_RIDGE_POINT)

    def _threads(self, options: Options) -> int | None:
        """Return a rank's threads, or None if the profile does not say that its device is a CPU."""
        if self._measured_ops:
            return options.threads or max(1, usable_threads() // options.ranks)
        if self._device.cores:
            return options.threads or self._device.cores
        return None

    def _loader(self, options: Options) -> Loader:
        if options not in self._loaders:
            # The profile's device is not in this machine, and the shapes are the same on every back end.
            on_cpu = options.model_copy(update=dict(device="cpu", backend="native", threads=1))
            self._loaders[options] = Loader(self._folder, on_cpu)
        return self._loaders[options]


def _forward_pass_expert_bytes(outline: ModelOutline) -> int:
    """Return the bytes of a rank's routed experts on disk, without the MTP layer's, which only drafts read."""
    sizes = outline.weight_sizes
    num_layers_run = sum(count for (op, _), count in outline.counts.items() if op == "experts")
    return sum(layer.num_routed * layer.record_bytes for layer in sizes.moe_layers[:num_layers_run])
