"""Chooses the workers for a request. Every cost is in tokens of prefill."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.cluster.messages import Address, Link
from headrace.cluster.prefix_index import BlockHashes, InflightPrefixes, PrefixIndex
from headrace.cluster.serialization import RequestSerializer
from headrace.core.disagg import Role
from headrace.core.load import CallQueue, SchedulerStats
from headrace.core.request import KVTransferParams
from headrace.core.state import PAGE_TOKENS

MAX_LOCAL_PREFILL_TOKENS = PAGE_TOKENS  # so many are prefilled where they will decode
HAND_OFF = 2 * PAGE_TOKENS  # going by way of a prefill worker, beside the pages
LOAN = 8  # likewise, fetching a checkpoint
SENT_TOKEN = 1 / 32  # sending a token's page, against computing it
OWN_WORK = 2  # a request's own tokens delay it, and also whoever comes next
STREAM = 256  # a request that a decode worker has already
FULL_POOL = 4096  # as a pool fills, so a worker with long contexts gets fewer


@dataclass(eq=False)
class WorkerHandle:
    """A worker, as a front end knows it."""

    name: str
    role: Role
    address: Address
    link: Link
    prefix_index: PrefixIndex
    is_draining: bool = False
    load: SchedulerStats | None = None  # None until it first reports
    token_seconds: float = 0.0
    # By leg: the tokens to compute of those that its load does not show yet; and the prompts that it is working on.
    unreported_tokens: dict[str, int] = field(default_factory=dict)
    inflight_prefixes: InflightPrefixes = field(default_factory=InflightPrefixes)
    queue: CallQueue = field(default_factory=CallQueue)
    serializer: RequestSerializer = field(init=False)

    def __post_init__(self) -> None:
        self.serializer = RequestSerializer(self.link)

    @property
    def accepts_requests(self) -> bool:
        return self.load is not None and not self.is_draining

    @property
    def backlog(self) -> int:
        return (self.load.backlog if self.load else 0) + sum(self.unreported_tokens.values())

    @property
    def num_requests(self) -> int:
        return (self.load.requests if self.load else 0) + len(self.unreported_tokens)


class PlannedStage(NamedTuple):
    worker: WorkerHandle
    kv_transfer_params: KVTransferParams  # what it takes is known only once the stop before has started


@dataclass(frozen=True)
class RoutingQuery:
    block_hashes: BlockHashes
    wants_prompt_logprobs: bool = False  # then every token is computed, in the worker that replies
    is_prefill_only: bool = False  # one token at most, so it never decodes
    may_fetch_cache: bool = True
    may_hand_off: bool = True
    # What each worker could restore. Choices that are routed together share this, and so search each directory once.
    cached_lengths: dict[WorkerHandle, int] = field(default_factory=dict)


class RequestRouter:
    def route(self, members: Sequence[WorkerHandle], needs: RoutingQuery) -> list[PlannedStage]:
        """Perhaps a lender, perhaps a prefill worker, and the worker that replies. Empty while no worker can."""
        trail, ready = needs.block_hashes, [member for member in members if member.accepts_requests]
        prefill, decode = ([member for member in ready if member.role == role] for role in ("prefill", "decode"))
        depths = needs.cached_lengths
        for member in members:
            if member.role != "encode" and member not in depths:
                depths[member] = 0 if needs.wants_prompt_logprobs else member.prefix_index.num_restorable_tokens(trail)
        if prefill and needs.is_prefill_only and (needs.may_hand_off or not decode):
            return self._prefill(prefill, depths, needs, gives=None)
        if not decode:
            return []
        if not prefill or needs.wants_prompt_logprobs or not needs.may_hand_off:
            return self._prefill(decode, depths, needs, gives=None)

        def cost(member: WorkerHandle) -> float:
            if (rest := trail.num_tokens - depths[member]) <= MAX_LOCAL_PREFILL_TOKENS:
                return _crowding(member) + rest
            return (
                _crowding(member)
                + HAND_OFF
                + SENT_TOKEN * (trail.num_tokens - member.prefix_index.num_paged_tokens(trail))
            )

        last = min(decode, key=cost)
        if trail.num_tokens - depths[last] <= MAX_LOCAL_PREFILL_TOKENS:
            return [PlannedStage(last, KVTransferParams(num_expected_cached_tokens=depths[last]))]
        return [
            *self._prefill(prefill, depths, needs, gives=trail.num_tokens),
            PlannedStage(last, KVTransferParams(num_expected_cached_tokens=trail.num_tokens)),
        ]

    def _prefill(
        self, pool: Sequence[WorkerHandle], depths: dict[WorkerHandle, int], needs: RoutingQuery, gives: int | None
    ) -> list[PlannedStage]:
        """The worker that computes the prompt, after the one that lends it a deeper checkpoint if that pays."""
        trail, lender = needs.block_hashes, max(depths, key=depths.__getitem__)

        def offer(member: WorkerHandle) -> tuple[float, list[PlannedStage]]:
            coming = 0 if needs.wants_prompt_logprobs else trail.num_matching_tokens(member.inflight_prefixes.pages)
            own = max(depths[member], coming)
            fee = LOAN + SENT_TOKEN * max(0, depths[lender] - member.prefix_index.num_paged_tokens(trail))
            borrows = needs.may_fetch_cache and depths[lender] - fee > own
            wait = _crowding(member) if member.role == "decode" else member.backlog + member.num_requests
            loan = [
                PlannedStage(
                    lender,
                    KVTransferParams(
                        num_tokens_to_send=depths[lender], is_cache_only=True, num_expected_cached_tokens=depths[lender]
                    ),
                )
            ] * borrows
            stops = [
                *loan,
                PlannedStage(
                    member,
                    KVTransferParams(
                        num_tokens_to_send=gives, num_expected_cached_tokens=depths[lender] if borrows else own
                    ),
                ),
            ]
            return wait + OWN_WORK * (trail.num_tokens - (depths[lender] - fee if borrows else own)), stops

        return min(map(offer, pool), key=lambda offered: offered[0])[1]


def _crowding(member: WorkerHandle) -> float:
    assert member.load
    return member.backlog + STREAM * member.num_requests + FULL_POOL * member.load.usage**4
