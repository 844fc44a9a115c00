"""A service whose layers run in pipeline stages. This process, the driver, has the engine and the vision tower."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from headrace.comm.mesh import Mesh
from headrace.core.errors import EngineError
from headrace.core.fields import Json
from headrace.core.load import MemoryUse
from headrace.core.multimodal import EncoderCache
from headrace.core.options import Options
from headrace.core.system import available_memory
from headrace.pipeline.connection import StageLayouts
from headrace.pipeline.executor import PipelineExecutor
from headrace.pipeline.launcher import LocalLauncher, StageLauncher
from headrace.scheduler.kv_connector import KVConnector
from headrace.service.engine_service import EngineService, MakeRemoteEncoder, RunnableModel
from headrace.service.loading import Loader
from headrace.service.local import LocalService
from headrace.service.memory_budget import DEFAULT_MEMORY_UTILIZATION, ENCODER_FRACTION, MemoryBudget, MemoryContext
from headrace.service.placement import size_encoder_cache
from headrace.service.stage_group import StageGroup
from headrace.service.stage_sizes import check_num_stages
from headrace.service.starting import require_draft_layer, staging_bytes
from headrace.weights.folder import ModelFolder
from headrace.weights.stores import CountingStore
from headrace.worker.encoder import VisionEncoder


def open_engine_service(
    model: str | Path | ModelFolder,
    options: Options,
    name: str | None = None,
    memory: MemoryContext | None = None,
    media_hosts: Sequence[str] = (),
    connectors: Sequence[KVConnector] = (),
    make_remote_encoder: MakeRemoteEncoder | None = None,
    launcher: StageLauncher | None = None,
) -> EngineService:
    """Opens a `PipelineService` if the options ask for stages, and otherwise a `LocalService`."""
    arguments = (model, options, name, memory, media_hosts, connectors, make_remote_encoder)
    if options.pipeline_parallel_size == 1:
        return LocalService(*arguments)
    return PipelineService(*arguments, launcher or LocalLauncher())


class PipelineService(EngineService):
    def __init__(
        self,
        model: str | Path | ModelFolder,
        options: Options,
        name: str | None,
        memory: MemoryContext | None,
        media_hosts: Sequence[str],
        connectors: Sequence[KVConnector],
        make_remote_encoder: MakeRemoteEncoder | None,
        launcher: StageLauncher,
    ) -> None:
        # The accelerators belong to the stages, and this machine need not have one.
        on_cpu = {} if options.device == "cpu" else dict(device="cpu", backend="auto")
        loader = Loader(model, options.model_copy(update=on_cpu), load_vision_tower=False)
        options = loader.options.model_copy(update=options.model_dump(include={"device", "backend", "threads"}))
        super().__init__(model, name, loader, options, media_hosts)
        check_num_stages(loader, options.pipeline_parallel_size)
        with contextlib.ExitStack() as on_failure:
            runnable = self._load(launcher, memory or MemoryContext(), make_remote_encoder is None, on_failure)
            self._start_engine(runnable, connectors, make_remote_encoder)
            on_failure.pop_all()
        self._executor.poll_cancelled = self.engine.poll_cancelled
        self._executor.wake_engine = self._wake_engine
        self._executor.on_fatal_error = self.thread.fail

    @property
    def status(self) -> str:
        return "starting" if self.thread.alive and self._executor.is_restarting else super().status

    def workers(self) -> list[Json]:
        (driver,) = super().workers()
        num_layers = self.loader.architecture.config.num_hidden_layers
        driver["stages"] = []
        for stage in self.stage_group.stages:
            layers = stage.layers.layers(num_layers)
            process = stage.process
            driver["stages"].append({"pid": process.pid, "host": process.host, "layers": [layers[0], layers[-1]]})
        return [driver]

    def close(self) -> None:
        super().close()
        self._executor.close()

    def _wake_engine(self) -> None:
        with contextlib.suppress(EngineError):
            self.thread.submit(lambda: None)

    def _load(
        self, launcher: StageLauncher, memory: MemoryContext, has_vision_tower: bool, on_failure: contextlib.ExitStack
    ) -> RunnableModel:
        loader = self.loader
        options = self.options
        config = loader.architecture.config
        budget = self._driver_budget(memory)
        if options.kv_cache_dtype == "mixed":
            loader.calibrate_cache_formats(DEFAULT_MEMORY_UTILIZATION * available_memory())
        outline, whole_layout = loader.build_without_weights()
        require_draft_layer(options, outline)

        processor = loader.architecture.multimodal_processor(loader.folder.path) if outline.vision_tower else None
        store = loader.weight_store(Mesh(options))
        tower_counter = CountingStore(store)
        tower_outline = loader.build_vision_tower(tower_counter) if has_vision_tower else None
        allowance = int(ENCODER_FRACTION * budget.remaining_after(tower_counter.bytes))
        image_tokens, image_bytes = size_encoder_cache(tower_outline, processor, config.image_embedding_size, allowance)
        launcher.prepare(options, tower_counter.bytes + image_bytes + staging_bytes(options, budget, whole_layout))

        self.stage_group = StageGroup(loader, options, launcher, image_tokens)
        on_failure.callback(self.stage_group.close)
        stages = self.stage_group.stages
        # The stages' placements differ only in their weights. The scheduler must know if any of them streams experts.
        placement = max((stage.placement for stage in stages), key=lambda each: each.num_expert_slots is not None)
        embeddings = EncoderCache[Tensor](placement.image_tokens)
        tower = loader.build_vision_tower(store) if tower_outline else None
        layouts = StageLayouts(whole_layout, [stage.loaded.layout for stage in stages])
        self._executor = PipelineExecutor(self.stage_group, layouts, embeddings, self.hooks)
        on_failure.callback(self._executor.close)
        _, rank_layouts = loader.rank_sizes()
        idle_memory = MemoryUse(weights=tower_counter.bytes, scratch=image_bytes)
        for stage in stages:
            idle_memory += stage.placement.memory_use([weight_bytes for weight_bytes, _ in stage.loaded.rank_sizes])
        return RunnableModel(
            executor=self._executor,
            block_layout=rank_layouts[0],
            whole_layout=whole_layout,
            placement=placement,
            can_draft=outline.draft is not None,
            read_expert_stats=None if placement.num_expert_slots is None else self._executor.expert_stats,
            multimodal_processor=processor,
            embeddings=embeddings,
            encoder=VisionEncoder(tower, embeddings) if tower else None,
            rank_sizes=[sizes for stage in stages for sizes in stage.loaded.rank_sizes],
            idle_memory=idle_memory,
            max_staged_bytes=budget.staged_bytes,
        )

    def _driver_budget(self, memory: MemoryContext) -> MemoryBudget:
        """The driver sizes its encoder cache and its buffers as if it had the memory of one stage."""
        options = self.options.on_one_rank.model_copy(update={"memory": None})
        share_bytes = self.options.memory or memory.share_bytes
        share_bytes = share_bytes or available_memory() // self.options.pipeline_parallel_size
        context_length = self.loader.architecture.config.max_position_embeddings
        memory = replace(memory, owns_process=False, share_bytes=share_bytes)
        return MemoryBudget.for_device(self.loader.ops.device, options, context_length, memory)
