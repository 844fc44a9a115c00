"""A service whose engine runs in this process. A subclass loads the model, and says what executes its plans."""

import contextlib
import logging
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from torch import Tensor

from headrace.cache.disk import DiskCache
from headrace.cache.files import CacheFiles
from headrace.core.errors import EngineError
from headrace.core.fields import Json
from headrace.core.load import ExpertCacheStats, MemoryUse
from headrace.core.multimodal import EncoderCache, ImageEncoder
from headrace.core.options import Options
from headrace.core.plan import Executor
from headrace.core.request import Request
from headrace.core.state import StateLayout
from headrace.engine.builder import build_engine
from headrace.engine.engine import Engine
from headrace.engine.metrics import RequestTimes
from headrace.engine.thread import EngineThread
from headrace.models.multimodal import MultimodalProcessor
from headrace.scheduler.kv_connector import KVConnector
from headrace.service.loading import Loader
from headrace.service.placement import Placement
from headrace.service.service import Service
from headrace.speculation.mtp_proposer import MtpProposer
from headrace.speculation.speculator import Speculator
from headrace.weights.folder import ModelFolder

log = logging.getLogger(__name__)

MakeRemoteEncoder = Callable[[Loader, EncoderCache[Tensor]], ImageEncoder]


@dataclass(frozen=True)
class RunnableModel:
    """What an engine needs to know of a loaded model, wherever its layers are."""

    executor: Executor
    block_layout: StateLayout  # It says how many blocks a state slot and a snapshot take.
    whole_layout: StateLayout  # The state as a single rank would hold it, and as it is stored and sent.
    placement: Placement
    can_draft: bool
    read_expert_stats: Callable[[], ExpertCacheStats] | None  # This is set if experts are streamed from disk.
    multimodal_processor: MultimodalProcessor | None
    embeddings: EncoderCache[Tensor]
    encoder: ImageEncoder | None
    rank_sizes: Sequence[tuple[int, float]]  # For each rank, its bytes of weights, and of KV cache for a token.
    idle_memory: MemoryUse
    max_staged_bytes: int  # This much KV state may wait to be sent to other workers, and as much to be taken in.


class EngineService(Service):
    def __init__(
        self,
        model: str | Path | ModelFolder,
        name: str | None,
        loader: Loader,
        options: Options,
        media_hosts: Sequence[str],
    ) -> None:
        self.loader = loader
        self.options = options
        if isinstance(model, ModelFolder):
            model = model.location
        super().__init__(name or str(model), loader.folder.path, loader.architecture.config, options, media_hosts)
        self._cache_files = _open_cache_dir(options)  # An unusable folder is refused before the model loads.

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

    def memory_use(self) -> MemoryUse:
        return self.model.idle_memory.under_load(self.engine.scheduler.load())

    def close(self) -> None:
        self.engine.interrupt()
        self.thread.close()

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

    def _start_engine(
        self, model: RunnableModel, connectors: Sequence[KVConnector], make_remote_encoder: MakeRemoteEncoder | None
    ) -> None:
        self.model = model
        processor = model.multimodal_processor
        if processor and model.placement.image_tokens < processor.max_image_tokens:
            message = "There is memory for images of %d tokens, and the model takes %d"
            log.warning(message, model.placement.image_tokens, processor.max_image_tokens)
        encoder = model.encoder
        if make_remote_encoder and processor:
            encoder = make_remote_encoder(self.loader, model.embeddings)
        self.engine = self._build_engine(connectors, encoder)
        self.metrics = self.engine.metrics
        for rank, (weight_bytes, cache_bytes_per_token) in enumerate(model.rank_sizes):
            self.metrics.describe_rank(rank, weight_bytes, cache_bytes_per_token)
        self._set_limits(model.placement.max_model_len, processor, model.placement.image_tokens)
        self.thread = EngineThread(self.engine, lambda: self.engine.last_progress_at)

    def _build_engine(self, connectors: Sequence[KVConnector], encoder: ImageEncoder | None) -> Engine:
        model = self.model
        disk_cache = None
        if self._cache_files:
            identity, legacy_identity = self.loader.disk_identities(model.whole_layout)
            disk_cache = DiskCache(self._cache_files, identity, model.whole_layout, legacy_identity)
        speculator = None
        if self.options.speculate != "off":
            speculator = Speculator(
                mtp=MtpProposer(model.executor) if model.can_draft else None,
                use_ngram=self.options.speculate != "mtp",
                min_draft_tokens=0 if self.options.speculate == "auto" else 1,
            )
        return build_engine(
            self.name,
            model.executor,
            model.block_layout,
            model.placement.num_blocks,
            model.placement.scheduler_config,
            enable_prefix_caching=self.options.prefix_cache,
            disk_cache=disk_cache,
            connectors=connectors,
            speculator=speculator,
            encoder=encoder,
            hooks=self.hooks,
            read_expert_stats=model.read_expert_stats,
        )


def _open_cache_dir(options: Options) -> CacheFiles | None:
    if not options.cache_dir:
        return None
    rank_layout = (options.tensor_parallel_size, options.context_parallel_size, options.layer_split)
    return CacheFiles(options.cache_dir.expanduser(), options.cache_dir_size, rank_layout)
