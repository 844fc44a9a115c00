"""One way to build a worker on a device: what it holds, and how fast it steps."""

from dataclasses import dataclass
from functools import cached_property

from headrace.core.options import Options
from headrace.core.state import StateLayout
from headrace.feedback.outline import Outline
from headrace.feedback.plan.device import Device
from headrace.feedback.plan.pace import Pace
from headrace.feedback.plan.timings import Timings
from headrace.models.base import TextConfig
from headrace.models.registry import Architecture
from headrace.service.budget import BLOCK_BOOKKEEPING_BYTES, DEFAULT_SHARE, Budget
from headrace.service.loading import Loader
from headrace.service.starting import picture_room, staging_bytes
from headrace.weights.folder import ModelFolder
from headrace.weights.stores import Tally
from headrace.worker.runner import Runner


@dataclass(frozen=True)
class Design:
    options: Options
    pace: Pace
    layout: StateLayout
    snapshot_bytes: dict[str, int]  # by kind
    blocks: int
    # Of each rank:
    runtime_bytes: int
    weight_bytes: int
    scratch_bytes: int  # that every step uses
    reserved_bytes: int  # for pictures and for state on its way

    def bytes_with(self, blocks: int) -> int:
        state = blocks * (self.layout.block_bytes + BLOCK_BOOKKEEPING_BYTES)
        return self.runtime_bytes + self.weight_bytes + self.scratch_bytes + state


class Designer:
    def __init__(self, folder: ModelFolder, device: Device, timings: Timings | None, runtime_bytes: int) -> None:
        self._folder, self._device, self._timings, self._runtime_bytes = folder, device, timings, runtime_bytes
        self._outlines: dict[Options, tuple[Loader, Outline]] = {}

    @cached_property
    def config(self) -> TextConfig:
        return Architecture.read(self._folder.path).config

    def outline(self, options: Options) -> Outline:
        return self._outlined(options)[1]

    def design(self, options: Options, longest: int, hands_over: bool) -> Design:
        """Raises LoadError, as `serve` would, if a request of the longest length does not fit."""
        loader, own = self._outlined(options)
        whole, config = self.outline(options.on_one_rank).layout, self.config
        memory = options.memory or int(DEFAULT_SHARE * self._device.memory)
        limits = options.model_copy(update=dict(memory=memory, max_model_len=options.max_model_len or longest))
        budget = Budget(limits, config.max_position_embeddings, self._device.memory, self._runtime_bytes, hands_over)
        budget.longest = options.max_model_len or config.max_position_embeddings
        scratch = Runner(own.model, own.lister, own.layout, 1, 1).scratch_bytes
        reserved = staging_bytes(options, budget, whole)
        sight = loader.architecture.sight(self._folder.path) if own.model.tower else None
        allowance = budget.for_pictures(own.weight_bytes, scratch + reserved, own.layout)
        reserved += picture_room(own.model.tower, sight, config.picture_width, allowance)[1]
        blocks = budget.divide(own.weight_bytes, scratch + reserved, own.layout)[0]
        steps = self.outline(options.model_copy(update=dict(layer_split=False, context_parallel_size=1)))
        sizes = {str(kind): whole.snapshot_bytes(kind) for kind in whole.stored}
        held = self._runtime_bytes, own.weight_bytes, scratch, reserved
        return Design(options, Pace(steps, options, self._device, self._timings), own.layout, sizes, blocks, *held)

    def picture_seconds(self, options: Options) -> float | None:
        """For one token of a picture, on one device: the tower's products, without its attention."""
        loader = self._outlined(options.on_one_rank)[0]
        if not (tower := loader.build_tower(tally := Tally(None))):
            return None
        parameters = tally.bytes / (2 if options.dtype == "bfloat16" else 4)
        return 2 * parameters * tower.patches_a_token / self._device.machine.operations_per_second[options.dtype]

    def _outlined(self, options: Options) -> tuple[Loader, Outline]:
        if options not in self._outlines:
            # A profile's device is not here, and any back end gives the shapes.
            loader = Loader(self._folder, options.model_copy(update=dict(device="cpu", backend="native", threads=1)))
            self._outlines[options] = loader, Outline(loader)
        return self._outlines[options]
