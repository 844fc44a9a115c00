"""Works out one worker's memory and step times for a set of options and a device, without loading any weights."""

from dataclasses import dataclass
from functools import cached_property

from headrace.core.options import Options
from headrace.core.plan import StepLimits
from headrace.core.state import StateLayout
from headrace.core.system import usable_threads
from headrace.feedback.outline import ModelOutline
from headrace.feedback.plan.cost_model import StepCostModel
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.plan.timings import MeasuredOps
from headrace.models.base import ModelConfig
from headrace.models.registry import Architecture
from headrace.service.loading import Loader
from headrace.service.memory_budget import BLOCK_BOOKKEEPING_BYTES, DEFAULT_MEMORY_UTILIZATION, MemoryBudget
from headrace.service.placement import size_encoder_cache
from headrace.service.starting import staging_bytes
from headrace.service.token_budget import (
    ACCELERATOR_RIDGE_POINT,
    MIN_RIDGE_POINT,
    candidate_limits,
    choose_limits,
    ridge_point,
)
from headrace.weights.folder import ModelFolder
from headrace.weights.stores import CountingStore
from headrace.worker.runner import ModelRunner


@dataclass(frozen=True)
class WorkerDesign:
    """One way to configure a worker on a device."""

    options: Options
    cost_model: StepCostModel
    layout: StateLayout
    transfer_bytes: dict[str, int]  # The size of one page or state snapshot in a KV transfer, by kind of state.
    step_limits: StepLimits
    num_blocks: int  # The size of the block pool.
    # The remaining fields are for one rank.
    runtime_bytes: int  # Python, the libraries and the tokenizer.
    weight_bytes: int
    scratch_bytes: int  # The activations of a step.
    reserved_bytes: int  # Set aside for the vision tower, the encoder cache and the buffers of KV transfers.

    def peak_bytes(self, num_touched_blocks: int) -> int:
        """Return a rank's resident memory. A block takes no memory until it is first written."""
        pool_bytes = num_touched_blocks * (self.layout.block_bytes + BLOCK_BOOKKEEPING_BYTES)
        return self.runtime_bytes + self.weight_bytes + self.scratch_bytes + pool_bytes


class WorkerDesigner:
    """Makes designs for one model on one device. It builds the model without weights once for each set of options."""

    def __init__(
        self, folder: ModelFolder, device: DeviceProfile, measured_ops: MeasuredOps | None, runtime_bytes: int
    ) -> None:
        self._folder = folder
        self._device = device
        self._measured_ops = measured_ops
        self._runtime_bytes = runtime_bytes
        self._loaders: dict[Options, Loader] = {}
        self._outlines: dict[Options, ModelOutline] = {}

    @cached_property
    def config(self) -> ModelConfig:
        return Architecture.read(self._folder.path).config

    def outline(self, options: Options) -> ModelOutline:
        if options not in self._outlines:
            self._outlines[options] = ModelOutline(self._loader(options))
        return self._outlines[options]

    def design(self, options: Options, max_request_length: int, transfers_kv: bool) -> WorkerDesign:
        """Divide the device's memory as `serve` would, and raise LoadError as it would if a request does not fit."""
        config = self.config
        outline = self.outline(options)
        unsharded_layout = self.outline(options.on_one_rank).layout

        memory = options.memory or int(DEFAULT_MEMORY_UTILIZATION * self._device.memory)
        max_model_len = options.max_model_len or max_request_length
        limits = options.model_copy(update=dict(memory=memory, max_model_len=max_model_len))
        budget = MemoryBudget(
            limits, config.max_position_embeddings, self._device.memory, self._runtime_bytes, transfers_kv
        )
        # Only the workload's longest request has to fit, but the pool is capped as it would be for a real server.
        budget.max_model_len = options.max_model_len or config.max_position_embeddings

        scratch_by_limits = {
            each: ModelRunner(outline.model, outline.recording_ops, outline.layout, 1, 1, limits=each).scratch_bytes
            for each in candidate_limits(options, config, self._ridge_point(options))
        }
        step_limits = choose_limits(
            scratch_by_limits, budget.spare_beside_full_context(outline.weight_bytes, outline.layout)
        )
        scratch_bytes = scratch_by_limits[step_limits]
        reserved_bytes = staging_bytes(options, budget, unsharded_layout)
        tower = outline.model.vision_tower
        processor = self._loader(options).architecture.multimodal_processor(self._folder.path) if tower else None
        image_allowance = budget.encoder_allowance(outline.weight_bytes, scratch_bytes + reserved_bytes, outline.layout)
        _, image_bytes = size_encoder_cache(tower, processor, config.image_embedding_size, image_allowance)
        reserved_bytes += image_bytes
        num_blocks = budget.size_block_pool(outline.weight_bytes, scratch_bytes + reserved_bytes, outline.layout)[0]

        tensor_parallel_only = options.model_copy(update=dict(layer_split=False, context_parallel_size=1))
        return WorkerDesign(
            options=options,
            cost_model=StepCostModel(self.outline(tensor_parallel_only), options, self._device, self._measured_ops),
            layout=outline.layout,
            transfer_bytes={str(kind): unsharded_layout.serialized_bytes(kind) for kind in unsharded_layout.stored},
            step_limits=step_limits,
            num_blocks=num_blocks,
            runtime_bytes=self._runtime_bytes,
            weight_bytes=outline.weight_bytes,
            scratch_bytes=scratch_bytes,
            reserved_bytes=reserved_bytes,
        )

    def seconds_per_image_token(self, options: Options) -> float | None:
        """Return the vision tower's time for one image token on one device, or None if the model has no tower.

        It counts the matrix multiplications with weights, and leaves out attention.
        """
        counter = CountingStore(None)
        tower = self._loader(options.on_one_rank).build_vision_tower(counter)
        if not tower:
            return None
        num_parameters = counter.bytes / (2 if options.dtype == "bfloat16" else 4)
        operations = 2 * num_parameters * tower.patches_per_token
        return operations / self._device.machine.operations_per_second[options.dtype]

    def _ridge_point(self, options: Options) -> float:
        """Return what `serve` would assume on this machine, or else what the device's profile implies."""
        if self._measured_ops:
            return ridge_point(options.device, options.ranks * (options.threads or usable_threads() // options.ranks))
        ridge = 1e12 * self._device.int8_tops / (2 * self._device.bandwidth)
        return min(max(ridge, MIN_RIDGE_POINT), ACCELERATOR_RIDGE_POINT)

    def _loader(self, options: Options) -> Loader:
        if options not in self._loaders:
            # The profile's device is not in this machine, and the shapes are the same on every back end.
            on_cpu = options.model_copy(update=dict(device="cpu", backend="native", threads=1))
            self._loaders[options] = Loader(self._folder, on_cpu)
        return self._loaders[options]
