"""Embeddings between workers: the station of an encode worker, and the encoder of a worker that has no tower."""

import logging
from collections.abc import Callable, Sequence, Sized
from typing import Any

from headrace.cluster import parcels
from headrace.cluster.messages import (
    Address,
    Connect,
    Embeddings,
    Encode,
    Encoded,
    Forget,
    Hello,
    Link,
    Message,
    Payload,
    Report,
)
from headrace.core.load import Load
from headrace.core.pictures import Encoder, EncodingError, Picture, Shelf

log = logging.getLogger(__name__)

_Errand = tuple[Link, bytes, Address]  # who asked, for which picture, and for whom


class DeliveredPictures:
    """An `Encoder` that only waits. What comes when there is no room is dropped, and asked for again."""

    def __init__(self, room: int, identity: bytes, rows_of: Callable[[Payload], Sized]) -> None:
        self.embeddings, self._identity, self._rows_of = Shelf[Any](room), identity, rows_of
        self.lacking: set[bytes] = set()  # of those that are wanted now, as many as there is room for

    def __contains__(self, key: object, /) -> bool:
        return key in self.embeddings

    def advance(self, wanted: Sequence[Picture]) -> bool:
        lacking, shelf = self.embeddings.want(wanted), self.embeddings
        free = shelf.room - sum(len(shelf[key]) for key in {picture.key for picture in wanted} & shelf.keys())
        self.lacking = set()
        for picture in lacking:
            if picture.tokens > shelf.room:
                raise EncodingError(picture)
            if picture.key not in self.lacking and (free := free - picture.tokens) >= 0:
                self.lacking.add(picture.key)
        return False

    def take(self, message: Embeddings, payload: Payload) -> None:
        if message.identity == self._identity and message.key not in self:
            rows = self._rows_of(payload)
            if self.embeddings.make_room(len(rows)):
                self.embeddings[message.key] = rows
                self.lacking.discard(message.key)


class EncodeStation:
    """Encodes pictures in the order that they were asked for. An `EngineThread` runs it as it would an engine."""

    def __init__(
        self, encoder: Encoder, bytes_of: Callable[[bytes], Payload], identity: bytes, connect: Connect
    ) -> None:
        """`bytes_of` gives the embeddings of a key that the encoder has."""
        self._encoder, self._bytes_of, self._identity, self._connect = encoder, bytes_of, identity, connect
        self._fronts: set[Link] = set()
        self._waiting: dict[_Errand, Picture] = {}
        self._delivering: dict[Link, _Errand] = {}
        self._told = Load()

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def load(self) -> Load:
        tokens = [picture.tokens for picture in list(self._waiting.values())]
        return Load(len(tokens[:1]) + len(self._delivering), len(tokens[1:]), sum(tokens))

    def hear(self, link: Link, message: Message, payload: Payload) -> None:
        match message:
            case Hello():
                self._fronts.add(link)
                link.send(Report(self.load()))
            case Encode(pixels=pixels, to=to):
                self._waiting[link, pixels.key, to] = parcels.picture_of(pixels, payload)
            case Forget(key=key, to=to):
                self._waiting.pop((link, key, to), None)

    def lose(self, link: Link) -> None:
        """The receiver closes a delivery's link. If it was lost instead, the receiver will ask again."""
        self._fronts.discard(link)
        self._waiting = {errand: picture for errand, picture in self._waiting.items() if errand[0] is not link}
        if errand := self._delivering.pop(link, None):
            errand[0].send(Encoded(*errand[1:]))

    def step(self) -> bool:
        known = [errand for errand in self._waiting if errand[1] in self._encoder]
        for errand in known:
            del self._waiting[errand]
            self._delivering[link := self._connect(errand[2])] = errand
            link.send(Embeddings(self._identity, errand[1]), self._bytes_of(errand[1]))
        if self._waiting and not known:
            (front, key, to), picture = next(iter(self._waiting.items()))
            try:
                if not self._encoder.advance([picture]):
                    raise EncodingError(picture)  # it is larger than all the room
            except EncodingError as error:
                del self._waiting[front, key, to]
                log.exception("Encoding a picture failed")
                cause = "see the log" if error.__cause__ else "there is no memory for it"
                front.send(Encoded(key, to, f"{error}: {cause}"))
        return True

    def tend(self) -> None:
        if (load := self.load()) != self._told:
            self._told = load
            for link in self._fronts:
                link.send(Report(load))

    def tidy(self) -> bool:
        return False

    def stop(self, error: str, keep_work: bool) -> None:
        """Front ends send their errands elsewhere once they lose this worker."""
