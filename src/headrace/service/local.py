"""A service whose model runs in this process."""

import contextlib
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from headrace.cache.disk import DiskCache
from headrace.cache.files import CacheFiles
from headrace.comm.numa import pinned
from headrace.core.errors import EngineError
from headrace.core.fields import Json
from headrace.core.multimodal import ImageEncoder
from headrace.core.options import Options
from headrace.core.request import Request
from headrace.core.state import PAGE_TOKENS
from headrace.engine.builder import build_engine
from headrace.engine.engine import Engine
from headrace.engine.executor import InlineExecutor
from headrace.engine.metrics import RequestTimes
from headrace.engine.thread import EngineThread
from headrace.scheduler.kv_connector import KVConnector
from headrace.service.loading import Loader
from headrace.service.memory_budget import MemoryContext
from headrace.service.service import Service
from headrace.service.starting import LoadedModel, load_model
from headrace.speculation.mtp_proposer import MtpProposer
from headrace.speculation.speculator import Speculator
from headrace.weights.folder import ModelFolder


class LocalService(Service):
    def __init__(
        self,
        model: str | Path | ModelFolder,
        options: Options,
        name: str | None = None,
        memory: MemoryContext | None = None,
        media_hosts: Sequence[str] = (),
        connectors: Sequence[KVConnector] = (),
        make_remote_encoder: Callable[[Loader, LoadedModel], ImageEncoder] | None = None,
    ) -> None:
        """The last two are for a worker of a cluster. With `make_remote_encoder`, no vision tower is loaded."""
        self.loader = loader = Loader(model, options, load_vision_tower=make_remote_encoder is None)
        self.options = options = loader.options
        if isinstance(model, ModelFolder):
            model = model.location
        super().__init__(name or str(model), loader.folder.path, loader.architecture.config, media_hosts)
        files = _open_cache_dir(options)  # An unusable folder is refused before the model loads.

        with pinned(loader.cpus[0]), contextlib.ExitStack() as on_failure:
            self.loaded = loaded = load_model(loader, memory or MemoryContext(), self.hooks)
            self.runner = loaded.runner
            self.rank_executor = loaded.rank_executor
            if self.rank_executor:
                on_failure.callback(self.rank_executor.close)
            encoder: ImageEncoder | None = self.runner.encoder
            if make_remote_encoder and loaded.multimodal_processor:
                encoder = make_remote_encoder(loader, loaded)
            self.engine = self._build_engine(files, connectors, encoder)
            self.metrics = self.engine.metrics
            self.thread = EngineThread(self.engine, lambda: self.engine.last_progress_at)
            on_failure.callback(self.thread.close)
            if self.rank_executor:
                self.rank_executor.register_failure_callback(self.thread.fail)
            on_failure.pop_all()
        self._set_limits(loaded.placement.max_model_len, loaded.multimodal_processor, loaded.placement.image_tokens)

    @property
    def status(self) -> str:
        if not self.thread.alive:
            return "stopped"
        if self.thread.is_stuck:
            return "stuck"
        return "busy" if self.engine.has_requests else "ready"

    @property
    def failure(self) -> EngineError | None:
        return self.thread.failure

    def num_waiting(self, unfinished: int) -> int:
        return unfinished - len(self.engine.scheduler.running)

    def workers(self) -> list[Json]:
        worker = {
            "name": "all",
            "role": "all",
            "pid": os.getpid(),
            "node": socket.gethostname(),
            "ranks": self.options.ranks,
            "state": "ready" if self.status == "busy" else self.status,
            "load": asdict(self.engine.scheduler.load()),
        }
        return [worker]

    def close(self) -> None:
        self.engine.interrupt()
        self.thread.close()
        if self.rank_executor:
            self.rank_executor.close()

    def _submit(self, requests: Sequence[Request]) -> None:
        arrivals = [RequestTimes() for _ in requests]

        def add() -> None:
            for request, times in zip(requests, arrivals, strict=True):
                self.engine.add_request(request, times)

        self.thread.submit(add)

    def _cancel(self, requests: Sequence[Request]) -> None:
        def abort() -> None:
            for request in requests:
                self.engine.abort_request(request)

        for request in requests:
            self.engine.interrupt(request)
        with contextlib.suppress(EngineError):
            self.thread.submit(abort)

    def _build_engine(
        self, files: CacheFiles | None, connectors: Sequence[KVConnector], encoder: ImageEncoder | None
    ) -> Engine:
        loaded = self.loaded
        executor = InlineExecutor(loaded.runner)
        disk_cache = None
        if files:
            identity, legacy_identity = self.loader.disk_identities(loaded.whole_layout)
            disk_cache = DiskCache(files, identity, loaded.whole_layout, legacy_identity)
        speculator = None
        if self.options.speculate != "off":
            speculator = Speculator(
                mtp=MtpProposer(executor) if loaded.runner.can_draft else None,
                use_ngram=self.options.speculate != "mtp",
                min_draft_tokens=0 if self.options.speculate == "auto" else 1,
            )
        placement = loaded.placement
        is_streaming = placement.num_expert_slots is not None
        engine = build_engine(
            self.name,
            executor,
            loaded.rank_layouts[0],
            placement.num_blocks,
            placement.scheduler_config,
            enable_prefix_caching=self.options.prefix_cache,
            disk_cache=disk_cache,
            connectors=connectors,
            speculator=speculator,
            encoder=encoder,
            hooks=self.hooks,
            read_expert_stats=loaded.runner.expert_stats if is_streaming else None,
        )
        if loaded.runner.dropped_spans:
            loaded.runner.dropped_spans.poll_cancelled = engine.poll_cancelled
        for rank, layout in enumerate(loaded.rank_layouts):
            engine.metrics.describe_rank(rank, loaded.weight_bytes[rank], layout.page_bytes / PAGE_TOKENS)
        return engine


def _open_cache_dir(options: Options) -> CacheFiles | None:
    if not options.cache_dir:
        return None
    rank_layout = (options.tensor_parallel_size, options.context_parallel_size, options.layer_split)
    return CacheFiles(options.cache_dir.expanduser(), options.cache_dir_size, rank_layout)
