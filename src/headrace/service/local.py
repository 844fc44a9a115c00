"""A service whose model runs in this process, alone or as the first of several ranks."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from headrace.comm.numa import pinned
from headrace.core.options import Options
from headrace.core.state import PAGE_TOKENS
from headrace.engine.executor import InlineExecutor
from headrace.scheduler.kv_connector import KVConnector
from headrace.service.engine_service import EngineService, MakeRemoteEncoder, RunnableModel
from headrace.service.loading import Loader
from headrace.service.memory_budget import MemoryContext
from headrace.service.starting import load_model
from headrace.weights.folder import ModelFolder


class LocalService(EngineService):
    def __init__(
        self,
        model: str | Path | ModelFolder,
        options: Options,
        name: str | None = None,
        memory: MemoryContext | None = None,
        media_hosts: Sequence[str] = (),
        connectors: Sequence[KVConnector] = (),
        make_remote_encoder: MakeRemoteEncoder | None = None,
    ) -> None:
        """The last two are for a worker of a cluster. With `make_remote_encoder`, no vision tower is loaded."""
        loader = Loader(model, options, load_vision_tower=make_remote_encoder is None)
        super().__init__(model, name, loader, loader.options, media_hosts)
        with pinned(loader.cpus[0]), contextlib.ExitStack() as on_failure:
            self.loaded = load_model(loader, memory or MemoryContext(), self.hooks)
            self.runner = self.loaded.runner
            self.rank_executor = self.loaded.rank_executor
            if self.rank_executor:
                on_failure.callback(self.rank_executor.close)
            self._start_engine(self._describe_model(), connectors, make_remote_encoder)
            on_failure.callback(self.thread.close)
            if self.runner.dropped_spans:
                self.runner.dropped_spans.poll_cancelled = self.engine.poll_cancelled
            if self.rank_executor:
                self.rank_executor.register_failure_callback(self.thread.fail)
            on_failure.pop_all()

    def close(self) -> None:
        super().close()
        if self.rank_executor:
            self.rank_executor.close()

    def _describe_model(self) -> RunnableModel:
        loaded = self.loaded
        placement = loaded.placement
        page_bytes_per_token = [layout.page_bytes / PAGE_TOKENS for layout in loaded.rank_layouts]
        return RunnableModel(
            executor=InlineExecutor(self.runner),
            block_layout=loaded.rank_layouts[0],
            whole_layout=loaded.whole_layout,
            placement=placement,
            can_draft=self.runner.can_draft,
            read_expert_stats=self.runner.expert_stats if self.runner.expert_cache else None,
            multimodal_processor=loaded.multimodal_processor,
            embeddings=self.runner.embeddings,
            encoder=self.runner.encoder,
            rank_sizes=list(zip(loaded.weight_bytes, page_bytes_per_token, strict=True)),
            idle_memory=placement.memory_use(loaded.weight_bytes),
            max_staged_bytes=loaded.max_staged_bytes,
        )
