"""The pictures that a front end has asked encode workers to deliver."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from xxhash import xxh3_64_intdigest

from headrace.cluster import serialization
from headrace.cluster.messages import Address, CancelEncode, EncodeDone, EncodeImage
from headrace.cluster.router import WorkerHandle
from headrace.core.multimodal import ImageInput

SLACK_TOKENS = 2048  # that a picture's own encoder, which may have it already, may be busier than the idlest

Owner = TypeVar("Owner", bound=Hashable)


@dataclass
class _Errand(Generic[Owner]):
    image: ImageInput
    owners: set[Owner] = field(default_factory=set)
    encoder: WorkerHandle | None = None


class EncoderJobs(Generic[Owner]):
    def __init__(self, members: Callable[[], Sequence[WorkerHandle]]) -> None:
        self._members = members
        self.pending: dict[tuple[bytes, Address], _Errand[Owner]] = {}

    def order(self, owner: Owner, image: ImageInput, to: Address) -> None:
        errand = self.pending.setdefault((image.key, to), _Errand(image))
        errand.owners.add(owner)
        if not errand.encoder:
            self._assign(errand, to)

    def finish(self, encoder: WorkerHandle, message: EncodeDone) -> set[Owner]:
        """Returns whose it was."""
        if (errand := self.pending.get((message.key, message.destination))) and errand.encoder is encoder:
            return self.pending.pop((message.key, message.destination)).owners
        return set()

    def drop(self, owner: Owner) -> None:
        for place, errand in list(self.pending.items()):
            errand.owners.discard(owner)
            if not errand.owners and (encoder := self.pending.pop(place).encoder):
                encoder.link.send(CancelEncode(*place))

    def reassign(self) -> None:
        """After a worker has come or gone."""
        members = self._members()
        for (_, to), errand in self.pending.items():
            if errand.encoder not in members:
                self._assign(errand, to)

    def _assign(self, errand: _Errand[Owner], to: Address) -> None:
        image, errand.encoder = errand.image, None
        queues = {member: 0 for member in self._members() if member.role == "encode" and member.accepts_requests}
        for other in self.pending.values():
            if other.encoder in queues:
                queues[other.encoder] += other.image.tokens
        if near := [member for member, tokens in queues.items() if tokens <= min(queues.values()) + SLACK_TOKENS]:
            errand.encoder = max(near, key=lambda member: xxh3_64_intdigest(member.name.encode() + image.key))
            errand.encoder.link.send(EncodeImage(serialization.image_header(image), to), image.patches.tobytes())
