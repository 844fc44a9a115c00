"""A worker's process: the model, its station on the engine's thread, and a port."""

import contextlib
import socket
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic

import torch

from headrace.cluster.channel import Channel, ChannelServer
from headrace.cluster.endpoint import EndpointConfig, WorkerEndpoint
from headrace.cluster.membership import WorkerInfo
from headrace.cluster.messages import Address, Link, Message, Payload, SharedSampling
from headrace.cluster.remote_encoder import EncoderEndpoint, RemoteEncoder
from headrace.comm.mesh import Mesh
from headrace.core.errors import EngineError
from headrace.core.load import SchedulerStats
from headrace.core.options import Options
from headrace.core.state import PAGE_TOKENS, StateLayout
from headrace.engine.thread import EngineThread
from headrace.service.loading import Loader
from headrace.service.local import LocalService
from headrace.service.memory_budget import MemoryBudget, MemoryContext
from headrace.service.starting import image_room
from headrace.text.structured_output_manager import StructuredOutputMatcher
from headrace.weights.folder import ModelFolder
from headrace.weights.stores import CountingStore
from headrace.worker.encoder import VisionEncoder


class WorkerHost:
    """Carries what its links hear to the engine's thread. A subclass loads a model, and then calls `_open`."""

    info: WorkerInfo
    load: Callable[[], SchedulerStats]

    def __init__(self, secret: bytes) -> None:
        self._secret, self._links = secret, set[Link]()
        self._room, self._staged_bytes = threading.Condition(), 0

    def check(self) -> None:
        if not self._thread.alive or self._thread.is_stuck:
            raise EngineError(
                str(self._thread.failure or f"its engine {'is stuck' if self._thread.alive else 'failed'}")
            )

    def close(self) -> None:
        """Links go first, so that front ends move their requests and never hear that the engine has stopped."""
        self.server.close()
        for link in list(self._links):
            link.close()
        self._thread.close()

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        """While payloads fill their room, it reads no more, and TCP holds the sender back."""

        def take() -> None:
            try:
                self.endpoint.on_message(link, message, payload)
            finally:
                with self._room:
                    self._staged_bytes -= len(payload)
                    self._room.notify_all()

        with self._room:
            self._staged_bytes += len(payload)
        self._order(take)
        with self._room:
            while len(payload) and self._staged_bytes > self._most_staged_bytes and self._thread.alive:
                self._room.wait(1)

    def on_disconnect(self, link: Link) -> None:
        self._links.discard(link)
        self._order(lambda: self.endpoint.on_disconnect(link))

    def _open(
        self, endpoint: WorkerEndpoint | EncoderEndpoint, thread: EngineThread, ip: str, staged_bytes: int
    ) -> None:
        self.endpoint, self._thread, self._most_staged_bytes = endpoint, thread, staged_bytes
        thread.after_work = endpoint.after_step
        self.server = ChannelServer(ip, self._link)

    def _link(self, peer: Address | socket.socket) -> Channel:
        self._links.add(link := Channel(peer, self._secret, self, "transfer", partial(self._order, lambda: None)))
        return link.start()

    def _order(self, order: Callable[[], None]) -> None:
        with contextlib.suppress(EngineError):
            self._thread.submit(order)


class ModelHost(WorkerHost):
    """A prefill or decode worker."""

    def __init__(
        self,
        model: str | ModelFolder,
        options: Options,
        tenancy: MemoryContext,
        secret: bytes,
        ip: str,
        load_vision_tower: bool,
    ) -> None:
        super().__init__(secret)
        self.service = service = LocalService(model, options, tenancy=tenancy, load_vision_tower=load_vision_tower)
        loader, loaded, engine = service.loader, service.loaded, service.engine
        ranks = zip(loaded.weight_bytes, (layout.page_bytes / PAGE_TOKENS for layout in loaded.layouts), strict=True)
        self.info = WorkerInfo(
            loader.identity(StateLayout([])),
            loaded.image_tokens if loaded.sight else None,
            loader.identity(loaded.whole),
            loaded.max_model_len,
            bool(loaded.whole.snapshot_blocks),
            loaded.blocks,
            tuple(ranks),
        )
        images, width = None, loader.architecture.config.image_embedding_size
        if loaded.sight and not load_vision_tower:

            def rows_of(payload: Payload) -> torch.Tensor:
                return torch.frombuffer(payload, dtype=torch.float32).view(-1, width).to(loader.ops.device)

            images = RemoteEncoder(loaded.image_tokens, self.info.model_identity, rows_of)
            engine.use_encoder(images)
            service.runner.embeddings = images.embeddings
        sizes = {str(kind): loaded.whole.serialized_bytes(kind) for kind in loaded.whole.stored}
        terms, grammar_matcher = (
            EndpointConfig(self.info.state_identity, sizes, loaded.staged_bytes),
            partial(StructuredOutputMatcher, service.structured_output_manager),
        )
        self.load = engine.scheduler.load
        self._open(
            WorkerEndpoint(engine, terms, self._link, monotonic, grammar_matcher, images),
            service.thread,
            ip,
            terms.staged_bytes,
        )

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        if isinstance(message, SharedSampling) and message.rules and message.rules.grammar:
            self.service.structured_output_manager.compile(
                message.rules.grammar
            )  # here, so that no stream waits for it
        super().on_message(link, message, payload)

    def close(self) -> None:
        super().close()
        self.service.close()


class EncoderHost(WorkerHost):
    """An encode worker. It loads only the tower, on one rank."""

    def __init__(
        self, model: str | ModelFolder, options: Options, tenancy: MemoryContext, secret: bytes, ip: str
    ) -> None:
        super().__init__(secret)
        loader = Loader(model, options)
        config, source = loader.architecture.config, loader.weight_store(Mesh(options))
        budget = MemoryBudget.for_device(
            loader.ops.device, options.on_one_rank, config.max_position_embeddings, tenancy
        )
        outline = loader.build_vision_tower(weights := CountingStore(source))
        sight = loader.architecture.multimodal_processor(loader.folder.path) if outline else None
        allowance = budget.remaining_after(weights.bytes + 2 * budget.staged_bytes)
        room, _ = image_room(outline, sight, config.image_embedding_size, allowance)
        self.info = WorkerInfo(loader.identity(StateLayout([])), room if sight else None)
        encoder = VisionEncoder(loader.build_vision_tower(source), room)  # type: ignore[arg-type]  # without one, it is never asked

        def bytes_of(key: bytes) -> Payload:
            return encoder.embeddings[key].cpu().contiguous().numpy().data.cast("B")

        endpoint = EncoderEndpoint(encoder, bytes_of, self.info.model_identity, self._link)
        self.load = endpoint.load
        self._open(endpoint, EngineThread(endpoint), ip, budget.staged_bytes)
