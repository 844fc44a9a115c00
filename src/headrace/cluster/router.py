"""Chooses the workers for a request. Every cost is in tokens of prefill."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.cluster.directory import Directory, Trail, Underway
from headrace.cluster.messages import Address, Link
from headrace.cluster.parcels import Packer
from headrace.core.load import CallQueue, Load
from headrace.core.pools import Role
from headrace.core.request import Handover
from headrace.core.state import PAGE_TOKENS

SHORT_REMAINDER = PAGE_TOKENS  # so many are prefilled where they will decode
HAND_OFF = 2 * PAGE_TOKENS  # going by way of a prefill worker, beside the pages
LOAN = 8  # likewise, fetching a checkpoint
SENT_TOKEN = 1 / 32  # sending a token's page, against computing it
OWN_WORK = 2  # a request's own tokens delay it, and also whoever comes next
STREAM = 256  # a request that a decode worker has already
FULL_POOL = 4096  # as a pool fills, so a worker with long contexts gets fewer


@dataclass(eq=False)
class Member:
    """A worker, as a front end knows it."""

    name: str
    role: Role
    address: Address
    link: Link
    directory: Directory
    is_draining: bool = False
    load: Load | None = None  # None until it first reports
    token_seconds: float = 0.0
    # By leg: the tokens to compute of those that its load does not show yet; and the prompts that it is working on.
    promised: dict[str, int] = field(default_factory=dict)
    underway: Underway = field(default_factory=Underway)
    queue: CallQueue = field(default_factory=CallQueue)
    packer: Packer = field(init=False)

    def __post_init__(self) -> None:
        self.packer = Packer(self.link)

    @property
    def takes_work(self) -> bool:
        return self.load is not None and not self.is_draining

    @property
    def backlog(self) -> int:
        return (self.load.backlog if self.load else 0) + sum(self.promised.values())

    @property
    def requests(self) -> int:
        return (self.load.requests if self.load else 0) + len(self.promised)


class Stop(NamedTuple):
    member: Member
    handover: Handover  # what it takes is known only once the stop before has started


@dataclass(frozen=True)
class Needs:
    trail: Trail
    is_scored: bool = False  # then every token is computed, in the worker that replies
    is_brief: bool = False  # one token at most, so it never decodes
    may_borrow: bool = True
    may_hand_off: bool = True
    # What each worker could restore. Choices that are routed together share this, and so search each directory once.
    depths: dict[Member, int] = field(default_factory=dict)


class Router:
    def route(self, members: Sequence[Member], needs: Needs) -> list[Stop]:
        """Perhaps a lender, perhaps a prefill worker, and the worker that replies. Empty while no worker can."""
        trail, ready = needs.trail, [member for member in members if member.takes_work]
        prefill, decode = ([member for member in ready if member.role == role] for role in ("prefill", "decode"))
        depths = needs.depths
        for member in members:
            if member.role != "encode" and member not in depths:
                depths[member] = 0 if needs.is_scored else member.directory.restorable(trail)
        if prefill and needs.is_brief and (needs.may_hand_off or not decode):
            return self._prefill(prefill, depths, needs, gives=None)
        if not decode:
            return []
        if not prefill or needs.is_scored or not needs.may_hand_off:
            return self._prefill(decode, depths, needs, gives=None)

        def cost(member: Member) -> float:
            if (rest := trail.tokens - depths[member]) <= SHORT_REMAINDER:
                return _crowding(member) + rest
            return _crowding(member) + HAND_OFF + SENT_TOKEN * (trail.tokens - member.directory.paged(trail))

        last = min(decode, key=cost)
        if trail.tokens - depths[last] <= SHORT_REMAINDER:
            return [Stop(last, Handover(expected=depths[last]))]
        return [*self._prefill(prefill, depths, needs, gives=trail.tokens), Stop(last, Handover(expected=trail.tokens))]

    def _prefill(
        self, pool: Sequence[Member], depths: dict[Member, int], needs: Needs, gives: int | None
    ) -> list[Stop]:
        """The worker that computes the prompt, after the one that lends it a deeper checkpoint if that pays."""
        trail, lender = needs.trail, max(depths, key=depths.__getitem__)

        def offer(member: Member) -> tuple[float, list[Stop]]:
            coming = 0 if needs.is_scored else trail.tokens_among(member.underway.pages)
            own = max(depths[member], coming)
            fee = LOAN + SENT_TOKEN * max(0, depths[lender] - member.directory.paged(trail))
            borrows = needs.may_borrow and depths[lender] - fee > own
            wait = _crowding(member) if member.role == "decode" else member.backlog + member.requests
            loan = [Stop(lender, Handover(gives=depths[lender], lends=True, expected=depths[lender]))] * borrows
            stops = [*loan, Stop(member, Handover(gives=gives, expected=depths[lender] if borrows else own))]
            return wait + OWN_WORK * (trail.tokens - (depths[lender] - fee if borrows else own)), stops

        return min(map(offer, pool), key=lambda offered: offered[0])[1]


def _crowding(member: Member) -> float:
    assert member.load
    return member.backlog + STREAM * member.requests + FULL_POOL * member.load.usage**4
