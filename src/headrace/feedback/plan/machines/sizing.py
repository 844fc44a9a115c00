"""Gives start-up's own placement code what it needs to know of a model, without loading or downloading a weight."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from headrace.comm.mesh import Mesh
from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.core.plan import StepLimits
from headrace.core.stage import WHOLE_MODEL, PipelineStage
from headrace.core.state import StateLayout
from headrace.feedback.outline import ModelOutline
from headrace.models.base import Model, ModelConfig
from headrace.offload.embedding import DiskTableConfig
from headrace.ops.batch import Batch
from headrace.ops.reference import Ops
from headrace.ops.triton.scratch import triton_scratch_bytes
from headrace.ops.types import Staged
from headrace.service.host_placement import place_beside_host
from headrace.service.loading import Loader
from headrace.service.memory_budget import HostBudget, MemoryBudget
from headrace.service.model_shards import ModelShard
from headrace.service.placement import ModelSizes, Placement, place
from headrace.service.starting import require_draft_layer, staging_bytes
from headrace.service.token_budget import ridge_point
from headrace.weights.folder import ModelFolder
from headrace.weights.stores import CountingStore, WeightSizes, WeightStore

RankSizes = tuple[list[WeightSizes], list[StateLayout]]


class _TritonSizedOps(Ops):
    """It stands in for the triton back end, which need not be installed here, and never runs."""

    def stage(self, forward: Callable[[Batch], Tensor], probe: Batch) -> Staged:
        return Staged(forward, triton_scratch_bytes(probe))


class WeightlessLoader(Loader):
    """A loader for another machine's device. It remembers what it has built, since a search asks again and again."""

    def __init__(self, folder: ModelFolder, options: Options, load_vision_tower: bool) -> None:
        on_cpu = options.model_copy(update=dict(device="cpu", backend="native"))
        super().__init__(folder, on_cpu, load_vision_tower=load_vision_tower)
        self._is_for_gpu = options.device != "cpu"
        if self._is_for_gpu:
            self.ops = (_TritonSizedOps if options.backend == "triton" else Ops)(torch.device("cpu"))
        # The loaders of its stages share these.
        self._rank_sizes: dict[tuple[PipelineStage, bool], RankSizes] = {}
        self._models: dict[PipelineStage, tuple[Model, StateLayout]] = {}

    def weight_store(self, mesh: Mesh | None = None) -> WeightStore:
        """If the weights are not on this disk, every tensor of config.json is taken to exist, in BF16."""
        with contextlib.suppress(LoadError):
            if not self.folder.needs_download():
                return CountingStore(super().weight_store(mesh))
        return CountingStore(None, gguf=self.gguf_checkpoint)

    def rank_sizes(self, lean: bool = False) -> RankSizes:
        if (self.stage, lean) not in self._rank_sizes:
            self._rank_sizes[self.stage, lean] = super().rank_sizes(lean)
        return self._rank_sizes[self.stage, lean]

    def build_without_weights(self) -> tuple[Model, StateLayout]:
        if self.stage not in self._models:
            self._models[self.stage] = super().build_without_weights()
        return self._models[self.stage]

    @property
    def disk_table(self) -> DiskTableConfig | None:
        return None if self._is_for_gpu else super().disk_table


class StageSizer:
    """Does for one stage, or for a whole model, what `ModelStarter.place` does at start-up."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._weights, (self.layout,) = loader.rank_sizes()
        self._model, self._whole_layout = loader.build_without_weights()
        self._scratch_bytes: dict[StepLimits, int] = {}

    def place(self, options: Options, budget: MemoryBudget, host_budget: HostBudget | None) -> Placement:
        """`options` must have the threads. There is a `host_budget` only for a GPU. It raises as start-up would."""
        loader = self._loader
        require_draft_layer(options, self._model)
        tower = self._model.vision_tower
        sizes = ModelSizes(
            loader.architecture.config,
            self._weights,
            self.layout,
            staging_bytes=staging_bytes(options, budget, self._whole_layout),
            vision_tower=tower if loader.load_vision_tower else None,
            multimodal_processor=loader.architecture.multimodal_processor(loader.folder.path) if tower else None,
        )
        ridge = ridge_point(options.device, options.threads or 1)
        if host_budget:
            return place_beside_host(options, budget, host_budget, sizes, ridge, self._measure_scratch, True)
        return place(options, budget, sizes, ridge, self._measure_scratch, True)

    def _measure_scratch(self, candidates: list[StepLimits]) -> Mapping[StepLimits, int]:
        shard = ModelShard(self._loader, Mesh(), self._model, self.layout, None, self._loader.disk_table)
        unknown = [limits for limits in candidates if limits not in self._scratch_bytes]
        self._scratch_bytes.update(zip(unknown, shard.scratch_bytes(unknown), strict=True))
        return {limits: self._scratch_bytes[limits] for limits in candidates}


@dataclass(frozen=True)
class _LoaderKey:
    device: str
    backend: str
    threads: int | None  # A CPU's scratch memory depends on these.
    load_vision_tower: bool


class ModelSizer:
    """The loaders and sizers of one model in one choice of number formats, each made when it is first needed."""

    def __init__(self, folder: ModelFolder, options: Options) -> None:
        self.folder = folder
        self.options = options
        self._loaders: dict[_LoaderKey, WeightlessLoader] = {}
        self._sizers: dict[tuple[WeightlessLoader, PipelineStage], StageSizer] = {}

    @property
    def config(self) -> ModelConfig:
        return self.outline.config

    @cached_property
    def outline(self) -> ModelOutline:
        return ModelOutline(self._loader(_LoaderKey("cpu", "auto", 1, load_vision_tower=False)))

    def driver_loader(self, threads: int) -> Loader:
        """Returns the loader with which a pipeline's driver divides the layers."""
        return self._loader(_LoaderKey("cpu", "auto", threads, load_vision_tower=False))

    def stage_sizer(self, options: Options, stage: PipelineStage = WHOLE_MODEL) -> StageSizer:
        """Of `options`, only the device, the back end and the threads may differ from this sizer's own."""
        threads = options.threads if options.device == "cpu" else 1
        backend = "auto" if options.device == "cpu" else options.backend
        loader = self._loader(_LoaderKey(options.device, backend, threads, load_vision_tower=stage.num_stages == 1))
        if (loader, stage) not in self._sizers:
            self._sizers[loader, stage] = StageSizer(loader.for_stage(stage))
        return self._sizers[loader, stage]

    def _loader(self, key: _LoaderKey) -> WeightlessLoader:
        if key not in self._loaders:
            options = self.options.model_copy(update=dict(device=key.device, backend=key.backend, threads=key.threads))
            self._loaders[key] = WeightlessLoader(self.folder, options, key.load_vision_tower)
        return self._loaders[key]
