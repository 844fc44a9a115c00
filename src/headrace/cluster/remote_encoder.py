"""Image embeddings between workers: an encode worker's endpoint, and the encoder of a worker with no vision tower."""

import logging
from collections.abc import Callable, Sequence, Sized
from typing import Any, NamedTuple

from headrace.cluster import serialization
from headrace.cluster.messages import (
    CancelEncode,
    Connect,
    EncodeDone,
    EncodeImage,
    Hello,
    ImageEmbeddings,
    Link,
    Message,
    WorkerReport,
)
from headrace.comm.channel import Address, Payload
from headrace.core.load import SchedulerStats
from headrace.core.multimodal import EncoderCache, EncodingError, ImageEncoder, ImageInput

log = logging.getLogger(__name__)


class RemoteEncoder:
    """An `ImageEncoder` that computes nothing, and only keeps the embeddings that encode workers send it.

    Embeddings that arrive when its encoder cache has no room are dropped, and are asked for again later.
    """

    def __init__(
        self, embeddings: EncoderCache[Any], identity: bytes, decode_payload: Callable[[Payload], Sized]
    ) -> None:
        """`identity` is a hash of the weights, and `decode_payload` turns bytes into [tokens, width] embeddings."""
        self.embeddings = embeddings
        self.missing_keys: set[bytes] = set()  # The images to ask for: those that are needed now, as far as they fit.
        self._identity = identity
        self._decode_payload = decode_payload

    def __contains__(self, key: object, /) -> bool:
        return key in self.embeddings

    def advance(self, wanted: Sequence[ImageInput]) -> bool:
        """Updates `missing_keys`. It always returns False, because there is no work that it can do itself."""
        cache = self.embeddings
        missing = cache.want(wanted)
        cached_keys = {image.key for image in wanted} & cache.keys()
        free_tokens = cache.room - sum(len(cache[key]) for key in cached_keys)
        self.missing_keys = set()
        for image in missing:
            if image.tokens > cache.room:
                raise EncodingError(image)
            if image.key in self.missing_keys:
                continue
            free_tokens -= image.tokens
            if free_tokens >= 0:
                self.missing_keys.add(image.key)
        return False

    def receive(self, message: ImageEmbeddings, payload: Payload) -> None:
        if message.identity != self._identity or message.key in self:
            return
        rows = self._decode_payload(payload)
        if self.embeddings.make_room(len(rows)):
            self.embeddings[message.key] = rows
            self.missing_keys.discard(message.key)


class _Delivery(NamedTuple):
    """A front end's order to send one image's embeddings to one worker."""

    front_end: Link
    key: bytes
    destination: Address


class EncoderEndpoint:
    """An encode worker's queue. It encodes images in the order of their arrival, and sends out their embeddings.

    An `EngineThread` runs it in place of an engine.
    """

    def __init__(
        self, encoder: ImageEncoder, embedding_bytes: Callable[[bytes], Payload], identity: bytes, connect: Connect
    ) -> None:
        """`embedding_bytes` takes the key of an image that the encoder has, and `identity` is a hash of the weights."""
        self._encoder = encoder
        self._embedding_bytes = embedding_bytes
        self._identity = identity
        self._connect = connect
        self._front_ends: set[Link] = set()
        self._waiting: dict[_Delivery, ImageInput] = {}
        self._sending: dict[Link, _Delivery] = {}  # Each delivery has a link of its own.
        self._reported_load = SchedulerStats()

    @property
    def has_requests(self) -> bool:
        return bool(self._waiting)

    def load(self) -> SchedulerStats:
        """The first image in the queue counts as running, and so does each one that is being sent."""
        images = list(self._waiting.values())  # The health check calls this from another thread.
        num_encoding = min(1, len(images))
        return SchedulerStats(
            running=num_encoding + len(self._sending),
            waiting=len(images) - num_encoding,
            backlog=sum(image.tokens for image in images),
        )

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        match message:
            case Hello():
                self._front_ends.add(link)
                link.send(WorkerReport(self.load()))
            case EncodeImage(image=header, destination=destination):
                image = serialization.image_from_payload(header, payload)
                self._waiting[_Delivery(link, header.key, destination)] = image
            case CancelEncode(key=key, destination=destination):
                self._waiting.pop(_Delivery(link, key, destination), None)

    def on_disconnect(self, link: Link) -> None:
        """Drops a lost front end's images, or reports a delivery as done.

        The receiver closes a delivery's link once it has the embeddings. If the link broke instead, it will ask again.
        """
        self._front_ends.discard(link)
        self._waiting = {delivery: image for delivery, image in self._waiting.items() if delivery.front_end is not link}
        if delivery := self._sending.pop(link, None):
            delivery.front_end.send(EncodeDone(delivery.key, delivery.destination))

    def step(self) -> bool:
        """Sends all embeddings that are ready. If none is, it works for a moment on the first image in the queue."""
        ready = [delivery for delivery in self._waiting if delivery.key in self._encoder]
        for delivery in ready:
            self._send_embeddings(delivery)
        if self._waiting and not ready:
            self._encode_first_image()
        return True

    @property
    def has_transfers(self) -> bool:
        return False

    def after_step(self) -> None:
        """Reports the load to every front end, if it has changed."""
        load = self.load()
        if load != self._reported_load:
            self._reported_load = load
            for link in self._front_ends:
                link.send(WorkerReport(load))

    def tidy(self) -> bool:
        """An encode worker has no work to do while it is idle."""
        return False

    def stop(self, error: str, keep_in_cache: bool) -> None:
        """There is nothing to end here, because front ends send their images elsewhere once they lose this worker."""

    def _send_embeddings(self, delivery: _Delivery) -> None:
        del self._waiting[delivery]
        link = self._connect(delivery.destination)
        self._sending[link] = delivery
        link.send(ImageEmbeddings(self._identity, delivery.key), self._embedding_bytes(delivery.key))

    def _encode_first_image(self) -> None:
        delivery, image = next(iter(self._waiting.items()))
        try:
            made_progress = self._encoder.advance([image])
            if not made_progress:  # The image is larger than the whole encoder cache.
                raise EncodingError(image)
        except EncodingError as error:
            del self._waiting[delivery]
            log.exception("Encoding an image failed")
            cause = "see the log" if error.__cause__ else "there is no memory for it"
            delivery.front_end.send(EncodeDone(delivery.key, delivery.destination, error=f"{error}: {cause}"))
