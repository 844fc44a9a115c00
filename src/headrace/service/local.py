"""A service whose model runs in this process."""

import contextlib
import os
import socket
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from headrace.cache.disk import DiskCache
from headrace.cache.files import CacheFiles
from headrace.cache.kv_cache_manager import KVCacheManager
from headrace.comm.numa import pinned
from headrace.core.errors import EngineError
from headrace.core.fields import Json
from headrace.core.options import Options
from headrace.core.request import Request
from headrace.core.state import PAGE_TOKENS
from headrace.engine.engine import Engine
from headrace.engine.metrics import Metrics, RequestTimes
from headrace.engine.thread import EngineThread
from headrace.scheduler.scheduler import Scheduler, SchedulerConfig
from headrace.service.loading import Loader
from headrace.service.memory_budget import MemoryContext
from headrace.service.service import Service
from headrace.service.starting import Loaded, start
from headrace.speculation.mtp_proposer import MtpProposer
from headrace.speculation.speculator import Speculator
from headrace.weights.folder import ModelFolder


class LocalService(Service):
    def __init__(
        self, model: str | Path | ModelFolder, options: Options, name: str | None = None,
        tenancy: MemoryContext | None = None, media_hosts: Sequence[str] = (), load_vision_tower: bool = True,
    ) -> None:  # fmt: skip
        self.loader = loader = Loader(model, options, load_vision_tower=load_vision_tower)
        given = (model.hub_name or model.path) if isinstance(model, ModelFolder) else model
        super().__init__(name or str(given), loader.folder.path, loader.architecture.config, media_hosts)
        makers = options.tensor_parallel_size, options.context_parallel_size, options.layer_split
        files = (
            CacheFiles(options.cache_dir.expanduser(), options.cache_dir_size, makers) if options.cache_dir else None
        )

        with pinned(loader.cpus[0]), contextlib.ExitStack() as unless_started:
            self.loaded = loaded = start(loader, tenancy)
            self.options, self.runner, self.rank_executor = options, loaded.runner, loaded.rank_executor
            if self.rank_executor:
                unless_started.callback(self.rank_executor.close)
            disk = None
            if files:
                identity, legacy_identity = loader.disk_identities(loaded.whole)
                disk = DiskCache(files, identity, loaded.whole, self.runner.blocks, legacy_identity)
            self.engine = _assemble(self.name, loaded, options, disk)
            self.metrics, self.thread = self.engine.metrics, EngineThread(self.engine)
            unless_started.callback(self.thread.close)
            if self.rank_executor:
                self.rank_executor.register_failure_callback(self.thread.fail)
            unless_started.pop_all()
        self._set_limits(loaded.max_model_len, loaded.sight, loaded.image_tokens)

    @property
    def status(self) -> str:
        if not self.thread.alive:
            return "stopped"
        return "stuck" if self.thread.is_stuck else "busy" if self.engine.has_requests else "ready"

    @property
    def failure(self) -> EngineError | None:
        return self.thread.failure

    def num_waiting(self, unfinished: int) -> int:
        return unfinished - len(self.engine.scheduler.running)

    def workers(self) -> list[Json]:
        own = dict(name="all", role="all", pid=os.getpid(), node=socket.gethostname(), ranks=self.options.ranks)
        state = "ready" if self.status == "busy" else self.status
        return [own | dict(state=state, load=asdict(self.engine.scheduler.load()))]

    def close(self) -> None:
        self.thread.close()
        if self.rank_executor:
            self.rank_executor.close()

    def _submit(self, requests: Sequence[Request]) -> None:
        timings = [RequestTimes() for _ in requests]

        def add() -> None:
            for request, timing in zip(requests, timings, strict=True):
                self.engine.add_request(request, timing)

        self.thread.submit(add)

    def _cancel(self, requests: Sequence[Request]) -> None:
        def abort() -> None:
            for request in requests:
                self.engine.abort_request(request)

        with contextlib.suppress(EngineError):
            self.thread.submit(abort)


def _assemble(name: str, loaded: Loaded, options: Options, disk: DiskCache | None) -> Engine:
    runner = loaded.runner
    cache = KVCacheManager(loaded.layouts[0], loaded.blocks, runner.blocks, options.prefix_cache, disk)
    metrics = Metrics(name, scheduler := Scheduler(cache, SchedulerConfig()))
    for rank, (weight_bytes, layout) in enumerate(zip(loaded.weight_bytes, loaded.layouts, strict=True)):
        metrics.describe_rank(rank, weight_bytes, layout.page_bytes / PAGE_TOKENS)
    mtp, chosen = MtpProposer(runner) if runner.can_draft else None, options.speculate != "auto"
    speculator = Speculator(mtp, lookup=options.speculate != "mtp", least=int(chosen))
    return Engine(scheduler, runner, metrics, None if options.speculate == "off" else speculator, runner.encoder)
