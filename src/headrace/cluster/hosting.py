"""A worker's process: the model, its station on the engine's thread, and a port."""

import contextlib
import socket
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic

import torch

from headrace.cluster.channel import Channel, Port
from headrace.cluster.messages import Address, Link, Message, Payload, SharedSampling
from headrace.cluster.pictures import DeliveredPictures, EncodeStation
from headrace.cluster.roster import Facts
from headrace.cluster.station import Station, Terms
from headrace.comm.mesh import Mesh
from headrace.core.errors import EngineError
from headrace.core.load import Load
from headrace.core.options import Options
from headrace.core.state import PAGE_TOKENS, StateLayout
from headrace.engine.thread import EngineThread
from headrace.service.budget import Budget, Tenancy
from headrace.service.loading import Loader
from headrace.service.local import LocalService
from headrace.service.starting import picture_room
from headrace.text.guide import ReplyGuide
from headrace.weights.folder import ModelFolder
from headrace.weights.stores import Tally
from headrace.worker.encoder import PictureEncoder


class Host:
    """Carries what its links hear to the engine's thread. A subclass loads a model, and then calls `_open`."""

    facts: Facts
    load: Callable[[], Load]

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
        self.port.close()
        for link in list(self._links):
            link.close()
        self._thread.close()

    def hear(self, link: Link, message: Message, payload: Payload) -> None:
        """While payloads fill their room, it reads no more, and TCP holds the sender back."""

        def take() -> None:
            try:
                self.station.hear(link, message, payload)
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

    def lose(self, link: Link) -> None:
        self._links.discard(link)
        self._order(lambda: self.station.lose(link))

    def _open(self, station: Station | EncodeStation, thread: EngineThread, ip: str, staged_bytes: int) -> None:
        self.station, self._thread, self._most_staged_bytes = station, thread, staged_bytes
        thread.after_work = station.tend
        self.port = Port(ip, self._link)

    def _link(self, peer: Address | socket.socket) -> Channel:
        self._links.add(link := Channel(peer, self._secret, self, "transfer", partial(self._order, lambda: None)))
        return link.start()

    def _order(self, order: Callable[[], None]) -> None:
        with contextlib.suppress(EngineError):
            self._thread.order(order)


class ModelHost(Host):
    """A prefill or decode worker."""

    def __init__(
        self, model: str | ModelFolder, options: Options, tenancy: Tenancy, secret: bytes, ip: str, keeps_tower: bool
    ) -> None:
        super().__init__(secret)
        self.service = service = LocalService(model, options, tenancy=tenancy, keeps_tower=keeps_tower)
        loader, loaded, engine = service.loader, service.loaded, service.engine
        ranks = zip(loaded.weight_bytes, (layout.page_bytes / PAGE_TOKENS for layout in loaded.layouts), strict=True)
        self.facts = Facts(
            loader.identity(StateLayout([])),
            loaded.picture_tokens if loaded.sight else None,
            loader.identity(loaded.whole),
            loaded.max_model_len,
            bool(loaded.whole.checkpoint_blocks),
            loaded.blocks,
            tuple(ranks),
        )
        pictures, width = None, loader.architecture.config.picture_width
        if loaded.sight and not keeps_tower:

            def rows_of(payload: Payload) -> torch.Tensor:
                return torch.frombuffer(payload, dtype=torch.float32).view(-1, width).to(loader.ops.device)

            pictures = DeliveredPictures(loaded.picture_tokens, self.facts.model_identity, rows_of)
            engine.use_encoder(pictures)
            service.runner.embeddings = pictures.embeddings
        sizes = {str(kind): loaded.whole.snapshot_bytes(kind) for kind in loaded.whole.stored}
        terms, guide = Terms(self.facts.state_identity, sizes, loaded.staged_bytes), partial(ReplyGuide, service.guides)
        self.load = engine.scheduler.load
        self._open(
            Station(engine, terms, self._link, monotonic, guide, pictures), service.thread, ip, terms.staged_bytes
        )

    def hear(self, link: Link, message: Message, payload: Payload) -> None:
        if isinstance(message, SharedSampling) and message.rules and message.rules.grammar:
            self.service.guides.compile(message.rules.grammar)  # here, so that no stream waits for it
        super().hear(link, message, payload)

    def close(self) -> None:
        super().close()
        self.service.close()


class TowerHost(Host):
    """An encode worker. It loads only the tower, on one rank."""

    def __init__(self, model: str | ModelFolder, options: Options, tenancy: Tenancy, secret: bytes, ip: str) -> None:
        super().__init__(secret)
        loader = Loader(model, options)
        config, source = loader.architecture.config, loader.source(Mesh(options))
        budget = Budget.on(loader.ops.device, options.on_one_rank, config.max_position_embeddings, tenancy)
        outline = loader.build_tower(weights := Tally(source))
        sight = loader.architecture.sight(loader.folder.path) if outline else None
        allowance = budget.beside(weights.bytes + 2 * budget.staged_bytes)
        room, _ = picture_room(outline, sight, config.picture_width, allowance)
        self.facts = Facts(loader.identity(StateLayout([])), room if sight else None)
        encoder = PictureEncoder(loader.build_tower(source), room)  # type: ignore[arg-type]  # without one, it is never asked

        def bytes_of(key: bytes) -> Payload:
            return encoder.embeddings[key].cpu().contiguous().numpy().data.cast("B")

        station = EncodeStation(encoder, bytes_of, self.facts.model_identity, self._link)
        self.load = station.load
        self._open(station, EngineThread(station), ip, budget.staged_bytes)
