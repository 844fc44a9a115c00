"""A worker's process: its model, its endpoint on the engine's thread, and the port that it listens on."""

import contextlib
import socket
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic

import torch

from headrace.cluster.endpoint import EndpointConfig, WorkerEndpoint
from headrace.cluster.kv_transfer import RemoteKVConnector
from headrace.cluster.membership import WorkerInfo
from headrace.cluster.messages import DECODER, AbortRequest, Connect, Link, Message, SharedSampling
from headrace.cluster.remote_encoder import EncoderEndpoint, RemoteEncoder
from headrace.comm.channel import Address, Channel, ChannelServer, Payload
from headrace.comm.mesh import Mesh
from headrace.core.errors import EngineError
from headrace.core.hooks import Hooks
from headrace.core.load import SchedulerStats
from headrace.core.multimodal import EncoderCache
from headrace.core.options import Options
from headrace.core.state import StateLayout
from headrace.engine.thread import EngineThread
from headrace.pipeline.launcher import StageLauncher
from headrace.service.loading import Loader
from headrace.service.memory_budget import MemoryBudget, MemoryContext
from headrace.service.pipeline_service import open_engine_service
from headrace.service.placement import size_encoder_cache
from headrace.text.structured_output_manager import StructuredOutputMatcher
from headrace.weights.folder import ModelFolder
from headrace.weights.stores import CountingStore
from headrace.worker.encoder import VisionEncoder


class WorkerHost:
    """Carries the messages that arrive on a worker's links to the engine's thread. A subclass loads the model."""

    def __init__(
        self,
        info: WorkerInfo,
        make_endpoint: Callable[[Connect], WorkerEndpoint | EncoderEndpoint],
        thread: EngineThread | None,
        secret: bytes,
        ip: str,
        max_staged_bytes: int,
        hooks: Hooks,
    ) -> None:
        """Without a `thread`, the endpoint is stepped on a new one. Received payloads may take `max_staged_bytes`."""
        self.info = info
        self._secret = secret
        self._hooks = hooks
        self._links: set[Link] = set()
        self._max_staged_bytes = max_staged_bytes
        self._staged_bytes = 0  # Of the payloads that have been received and not yet handled.
        self._staging_freed = threading.Condition()
        self.endpoint = make_endpoint(self._open_link)
        if thread is None:
            assert isinstance(self.endpoint, EncoderEndpoint)
            thread = EngineThread(self.endpoint)
        self._thread = thread
        thread.call_after_work(self._after_work)
        self.server = ChannelServer(ip, self._open_link)

    def load(self) -> SchedulerStats:
        if isinstance(self.endpoint, EncoderEndpoint):
            return self.endpoint.load()
        return self.endpoint.engine.scheduler.load()

    def check(self) -> None:
        """Raises an error if the engine can no longer work, so that the supervisor replaces this worker."""
        if not self._thread.alive:
            raise EngineError(str(self._thread.failure or "its engine failed"))
        if self._thread.is_stuck:
            raise EngineError("its engine is stuck")

    def close(self) -> None:
        """The links close first, so that front ends move their requests and never hear that the engine has stopped."""
        self.server.close()
        for link in list(self._links):
            link.close()
        self._close_engine()

    def _close_engine(self) -> None:
        self._thread.close()

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        """Blocks the link's reading thread while payloads fill the staging memory, so that TCP slows the sender."""

        def handle() -> None:
            try:
                with self._hooks.span("hand-off"):
                    self.endpoint.on_message(link, message, payload)
            finally:
                with self._staging_freed:
                    self._staged_bytes -= len(payload)
                    self._staging_freed.notify_all()

        with self._staging_freed:
            self._staged_bytes += len(payload)
        self._submit(handle)
        with self._staging_freed:
            while len(payload) and self._staged_bytes > self._max_staged_bytes and self._thread.alive:
                self._staging_freed.wait(1)

    def on_disconnect(self, link: Link) -> None:
        self._links.discard(link)
        self._submit(lambda: self.endpoint.on_disconnect(link))

    def _after_work(self) -> None:
        with self._hooks.span("hand-off"):
            self.endpoint.after_step()

    def _open_link(self, peer: Address | socket.socket) -> Channel:
        # An empty task wakes the engine's thread when a link has room again, and the endpoint then sends more.
        wake = partial(self._submit, lambda: None)
        link = Channel(peer, self._secret, DECODER, self, "transfer", on_sent=wake, hooks=self._hooks)
        self._links.add(link)
        return link.start()

    def _submit(self, task: Callable[[], None]) -> None:
        with contextlib.suppress(EngineError):
            self._thread.submit(task)


class ModelHost(WorkerHost):
    """A prefill or decode worker. Without its own vision tower, it gets images' embeddings from encode workers."""

    def __init__(
        self,
        model: str | ModelFolder,
        options: Options,
        memory: MemoryContext,
        secret: bytes,
        ip: str,
        load_vision_tower: bool,
        launcher: StageLauncher | None = None,
    ) -> None:
        """`launcher` starts the stages, if the worker is a pipeline."""
        connector = RemoteKVConnector()
        self.service = service = open_engine_service(
            model,
            options,
            memory=memory,
            connectors=[connector],
            make_remote_encoder=None if load_vision_tower else _make_remote_encoder,
            launcher=launcher,
        )
        loaded = service.model
        whole = loaded.whole_layout
        info = WorkerInfo(
            model_identity=service.loader.identity(StateLayout([])),
            max_image_tokens=loaded.placement.image_tokens if loaded.multimodal_processor else None,
            state_identity=service.loader.identity(whole),
            max_model_len=loaded.placement.max_model_len,
            has_recurrent_state=whole.snapshot_blocks > 0,
            num_blocks=loaded.placement.num_blocks,
            rank_sizes=tuple(loaded.rank_sizes),
        )
        chunk_bytes = {str(kind): whole.serialized_bytes(kind) for kind in whole.stored}
        encoder = service.engine.encoder

        def make_endpoint(connect: Connect) -> WorkerEndpoint:
            return WorkerEndpoint(
                service.engine,
                connector,
                EndpointConfig(info.state_identity, chunk_bytes, loaded.max_staged_bytes, loaded.idle_memory),
                connect,
                clock=monotonic,
                make_matcher=partial(StructuredOutputMatcher, service.structured_output_manager),
                remote_encoder=encoder if isinstance(encoder, RemoteEncoder) else None,
            )

        super().__init__(info, make_endpoint, service.thread, secret, ip, loaded.max_staged_bytes, service.hooks)

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        if isinstance(message, SharedSampling) and message.rules and message.rules.grammar:
            # The grammar is compiled here, on the link's thread, so that no decoding request waits for it.
            self.service.structured_output_manager.compile(message.rules.grammar)
        if isinstance(message, AbortRequest):
            self._interrupt_stages(link, message.stage_id)
        super().on_message(link, message, payload)

    def on_disconnect(self, link: Link) -> None:
        self._interrupt_stages(link)
        super().on_disconnect(link)

    def _interrupt_stages(self, frontend: Link, stage_id: str | None = None) -> None:
        """Tells a running step that one of a front end's stages, or all of them, are about to be aborted."""
        assert isinstance(self.endpoint, WorkerEndpoint)
        stages = self.endpoint.stages  # The engine's thread may change this meanwhile.
        for stage in [stages.get(stage_id)] if stage_id else list(stages.values()):
            if stage and stage.sequence and stage.frontend is frontend:
                self.service.engine.interrupt(stage.sequence.request)

    def _close_engine(self) -> None:
        self.service.close()


def _make_remote_encoder(loader: Loader, embeddings: EncoderCache[torch.Tensor]) -> RemoteEncoder:
    width = loader.architecture.config.image_embedding_size

    def to_embeddings(payload: Payload) -> torch.Tensor:
        return torch.frombuffer(payload, dtype=torch.float32).view(-1, width).to(loader.ops.device)

    return RemoteEncoder(embeddings, loader.identity(StateLayout([])), to_embeddings)


class EncoderHost(WorkerHost):
    """An encode worker. It loads only the vision tower, on one rank."""

    def __init__(
        self, model: str | ModelFolder, options: Options, memory: MemoryContext, secret: bytes, ip: str
    ) -> None:
        loader = Loader(model, options)
        config = loader.architecture.config
        store = loader.weight_store(Mesh(options))
        budget = MemoryBudget.for_device(loader.ops.device, options.on_one_rank, config.max_position_embeddings, memory)
        counter = CountingStore(store)
        tower_outline = loader.build_vision_tower(counter)
        processor = loader.architecture.multimodal_processor(loader.folder.path) if tower_outline else None
        allowance = budget.remaining_after(counter.bytes + 2 * budget.staged_bytes)
        cache_tokens, _ = size_encoder_cache(tower_outline, processor, config.image_embedding_size, allowance)
        info = WorkerInfo(loader.identity(StateLayout([])), max_image_tokens=cache_tokens if processor else None)
        # A model may have no tower. The supervisor then removes this worker before it is sent any image.
        encoder = VisionEncoder(loader.build_vision_tower(store), EncoderCache(cache_tokens))  # type: ignore[arg-type]

        def serialize(key: bytes) -> Payload:
            return encoder.embeddings[key].cpu().contiguous().numpy().data.cast("B")

        make_endpoint = partial(EncoderEndpoint, encoder, serialize, info.model_identity)
        super().__init__(info, make_endpoint, None, secret, ip, budget.staged_bytes, Hooks())
