"""The pictures that a front end has asked encode workers to deliver."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from xxhash import xxh3_64_intdigest

from headrace.cluster import parcels
from headrace.cluster.messages import Address, Encode, Encoded, Forget
from headrace.cluster.router import Member
from headrace.core.pictures import Picture

SLACK_TOKENS = 2048  # that a picture's own encoder, which may have it already, may be busier than the idlest

Owner = TypeVar("Owner", bound=Hashable)


@dataclass
class _Errand(Generic[Owner]):
    picture: Picture
    owners: set[Owner] = field(default_factory=set)
    encoder: Member | None = None


class Errands(Generic[Owner]):
    def __init__(self, members: Callable[[], Sequence[Member]]) -> None:
        self._members = members
        self.open: dict[tuple[bytes, Address], _Errand[Owner]] = {}

    def order(self, owner: Owner, picture: Picture, to: Address) -> None:
        errand = self.open.setdefault((picture.key, to), _Errand(picture))
        errand.owners.add(owner)
        if not errand.encoder:
            self._assign(errand, to)

    def finish(self, encoder: Member, message: Encoded) -> set[Owner]:
        """Returns whose it was."""
        if (errand := self.open.get((message.key, message.to))) and errand.encoder is encoder:
            return self.open.pop((message.key, message.to)).owners
        return set()

    def drop(self, owner: Owner) -> None:
        for place, errand in list(self.open.items()):
            errand.owners.discard(owner)
            if not errand.owners and (encoder := self.open.pop(place).encoder):
                encoder.link.send(Forget(*place))

    def reassign(self) -> None:
        """After a worker has come or gone."""
        members = self._members()
        for (_, to), errand in self.open.items():
            if errand.encoder not in members:
                self._assign(errand, to)

    def _assign(self, errand: _Errand[Owner], to: Address) -> None:
        picture, errand.encoder = errand.picture, None
        queues = {member: 0 for member in self._members() if member.role == "encode" and member.takes_work}
        for other in self.open.values():
            if other.encoder in queues:
                queues[other.encoder] += other.picture.tokens
        if near := [member for member, tokens in queues.items() if tokens <= min(queues.values()) + SLACK_TOKENS]:
            errand.encoder = max(near, key=lambda member: xxh3_64_intdigest(member.name.encode() + picture.key))
            errand.encoder.link.send(Encode(parcels.describe(picture), to), picture.patches.tobytes())
