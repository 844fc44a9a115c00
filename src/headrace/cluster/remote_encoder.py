"""Embeddings between workers: the station of an encode worker, and the encoder of a worker that has no tower."""

import logging
from collections.abc import Callable, Sequence, Sized
from typing import Any

from headrace.cluster import serialization
from headrace.cluster.messages import (
    Address,
    CancelEncode,
    Connect,
    EncodeDone,
    EncodeImage,
    Hello,
    ImageEmbeddings,
    Link,
    Message,
    Payload,
    WorkerReport,
)
from headrace.core.load import SchedulerStats
from headrace.core.multimodal import EncoderCache, EncodingError, ImageEncoder, ImageInput

log = logging.getLogger(__name__)

_Errand = tuple[Link, bytes, Address]  # who asked, for which picture, and for whom


class RemoteEncoder:
    """An `ImageEncoder` that only waits. What comes when there is no room is dropped, and asked for again."""

    def __init__(self, room: int, identity: bytes, rows_of: Callable[[Payload], Sized]) -> None:
        self.embeddings, self._identity, self._rows_of = EncoderCache[Any](room), identity, rows_of
        self.missing_keys: set[bytes] = set()  # of those that are wanted now, as many as there is room for

    def __contains__(self, key: object, /) -> bool:
        return key in self.embeddings

    def advance(self, wanted: Sequence[ImageInput]) -> bool:
        lacking, shelf = self.embeddings.want(wanted), self.embeddings
        free = shelf.room - sum(len(shelf[key]) for key in {image.key for image in wanted} & shelf.keys())
        self.missing_keys = set()
        for image in lacking:
            if image.tokens > shelf.room:
                raise EncodingError(image)
            if image.key not in self.missing_keys and (free := free - image.tokens) >= 0:
                self.missing_keys.add(image.key)
        return False

    def receive(self, message: ImageEmbeddings, payload: Payload) -> None:
        if message.identity == self._identity and message.key not in self:
            rows = self._rows_of(payload)
            if self.embeddings.make_room(len(rows)):
                self.embeddings[message.key] = rows
                self.missing_keys.discard(message.key)


class EncoderEndpoint:
    """Encodes pictures in the order that they were asked for. An `EngineThread` runs it as it would an engine."""

    def __init__(
        self, encoder: ImageEncoder, bytes_of: Callable[[bytes], Payload], identity: bytes, connect: Connect
    ) -> None:
        """`bytes_of` gives the embeddings of a key that the encoder has."""
        self._encoder, self._bytes_of, self._identity, self._connect = encoder, bytes_of, identity, connect
        self._fronts: set[Link] = set()
        self._waiting: dict[_Errand, ImageInput] = {}
        self._delivering: dict[Link, _Errand] = {}
        self._told = SchedulerStats()

    @property
    def has_requests(self) -> bool:
        return bool(self._waiting)

    def load(self) -> SchedulerStats:
        tokens = [image.tokens for image in list(self._waiting.values())]
        return SchedulerStats(len(tokens[:1]) + len(self._delivering), len(tokens[1:]), sum(tokens))

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        match message:
            case Hello():
                self._fronts.add(link)
                link.send(WorkerReport(self.load()))
            case EncodeImage(image=pixels, destination=to):
                self._waiting[link, pixels.key, to] = serialization.image_from_payload(pixels, payload)
            case CancelEncode(key=key, destination=to):
                self._waiting.pop((link, key, to), None)

    def on_disconnect(self, link: Link) -> None:
        """The receiver closes a delivery's link. If it was lost instead, the receiver will ask again."""
        self._fronts.discard(link)
        self._waiting = {errand: image for errand, image in self._waiting.items() if errand[0] is not link}
        if errand := self._delivering.pop(link, None):
            errand[0].send(EncodeDone(*errand[1:]))

    def step(self) -> bool:
        known = [errand for errand in self._waiting if errand[1] in self._encoder]
        for errand in known:
            del self._waiting[errand]
            self._delivering[link := self._connect(errand[2])] = errand
            link.send(ImageEmbeddings(self._identity, errand[1]), self._bytes_of(errand[1]))
        if self._waiting and not known:
            (front, key, to), image = next(iter(self._waiting.items()))
            try:
                if not self._encoder.advance([image]):
                    raise EncodingError(image)  # it is larger than all the room
            except EncodingError as error:
                del self._waiting[front, key, to]
                log.exception("Encoding a picture failed")
                cause = "see the log" if error.__cause__ else "there is no memory for it"
                front.send(EncodeDone(key, to, f"{error}: {cause}"))
        return True

    def after_step(self) -> None:
        if (load := self.load()) != self._told:
            self._told = load
            for link in self._fronts:
                link.send(WorkerReport(load))

    def tidy(self) -> bool:
        return False

    def stop(self, error: str, keep_in_cache: bool) -> None:
        """Front ends send their errands elsewhere once they lose this worker."""
