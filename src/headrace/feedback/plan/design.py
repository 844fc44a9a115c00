"""One way to build a worker on a device: what it holds, and how fast it steps."""

from dataclasses import dataclass
from functools import cached_property

from headrace.core.options import Options
from headrace.core.state import StateLayout
from headrace.feedback.outline import ModelOutline
from headrace.feedback.plan.cost_model import StepCostModel
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.plan.timings import MeasuredOps
from headrace.models.base import ModelConfig
from headrace.models.registry import Architecture
from headrace.service.loading import Loader
from headrace.service.memory_budget import BLOCK_BOOKKEEPING_BYTES, DEFAULT_MEMORY_UTILIZATION, MemoryBudget
from headrace.service.starting import image_room, staging_bytes
from headrace.weights.folder import ModelFolder
from headrace.weights.stores import CountingStore
from headrace.worker.runner import ModelRunner


@dataclass(frozen=True)
class WorkerDesign:
    options: Options
    pace: StepCostModel
    layout: StateLayout
    serialized_bytes: dict[str, int]  # by kind
    blocks: int
    # Of each rank:
    runtime_bytes: int
    weight_bytes: int
    scratch_bytes: int  # that every step uses
    reserved_bytes: int  # for pictures and for state on its way

    def bytes_with(self, blocks: int) -> int:
        state = blocks * (self.layout.block_bytes + BLOCK_BOOKKEEPING_BYTES)
        return self.runtime_bytes + self.weight_bytes + self.scratch_bytes + state


class WorkerDesigner:
    def __init__(
        self, folder: ModelFolder, device: DeviceProfile, timings: MeasuredOps | None, runtime_bytes: int
    ) -> None:
        self._folder, self._device, self._timings, self._runtime_bytes = folder, device, timings, runtime_bytes
        self._outlines: dict[Options, tuple[Loader, ModelOutline]] = {}

    @cached_property
    def config(self) -> ModelConfig:
        return Architecture.read(self._folder.path).config

    def outline(self, options: Options) -> ModelOutline:
        return self._outlined(options)[1]

    def design(self, options: Options, longest: int, hands_over: bool) -> WorkerDesign:
        """Raises LoadError, as `serve` would, if a request of the longest length does not fit."""
        loader, own = self._outlined(options)
        whole, config = self.outline(options.on_one_rank).layout, self.config
        memory = options.memory or int(DEFAULT_MEMORY_UTILIZATION * self._device.memory)
        limits = options.model_copy(update=dict(memory=memory, max_model_len=options.max_model_len or longest))
        budget = MemoryBudget(
            limits, config.max_position_embeddings, self._device.memory, self._runtime_bytes, hands_over
        )
        budget.max_model_len = options.max_model_len or config.max_position_embeddings
        scratch = ModelRunner(own.model, own.recording_ops, own.layout, 1, 1).scratch_bytes
        reserved = staging_bytes(options, budget, whole)
        sight = loader.architecture.multimodal_processor(self._folder.path) if own.model.vision_tower else None
        allowance = budget.encoder_allowance(own.weight_bytes, scratch + reserved, own.layout)
        reserved += image_room(own.model.vision_tower, sight, config.image_embedding_size, allowance)[1]
        blocks = budget.size_block_pool(own.weight_bytes, scratch + reserved, own.layout)[0]
        steps = self.outline(options.model_copy(update=dict(layer_split=False, context_parallel_size=1)))
        sizes = {str(kind): whole.serialized_bytes(kind) for kind in whole.stored}
        held = self._runtime_bytes, own.weight_bytes, scratch, reserved
        return WorkerDesign(
            options, StepCostModel(steps, options, self._device, self._timings), own.layout, sizes, blocks, *held
        )

    def image_seconds(self, options: Options) -> float | None:
        """For one token of a picture, on one device: the tower's products, without its attention."""
        loader = self._outlined(options.on_one_rank)[0]
        if not (tower := loader.build_vision_tower(tally := CountingStore(None))):
            return None
        parameters = tally.bytes / (2 if options.dtype == "bfloat16" else 4)
        return 2 * parameters * tower.patches_per_token / self._device.machine.operations_per_second[options.dtype]

    def _outlined(self, options: Options) -> tuple[Loader, ModelOutline]:
        if options not in self._outlines:
            # A profile's device is not here, and any back end gives the shapes.
            loader = Loader(self._folder, options.model_copy(update=dict(device="cpu", backend="native", threads=1)))
            self._outlines[options] = loader, ModelOutline(loader)
        return self._outlines[options]
