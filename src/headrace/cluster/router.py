"""Chooses the workers for a request, weighing each one's prefix cache against its load."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.cluster.messages import Link
from headrace.cluster.prefix_index import BlockHashes, InflightPrefixes, PrefixIndex
from headrace.cluster.serialization import RequestSerializer
from headrace.comm.channel import Address
from headrace.core.disagg import Role
from headrace.core.load import CallQueue, MemoryUse, SchedulerStats
from headrace.core.request import KVTransferParams
from headrace.core.state import PAGE_TOKENS

# A prompt with at most this many uncached tokens is prefilled by its decode worker.
MAX_LOCAL_PREFILL_TOKENS = PAGE_TOKENS

# The unit of every cost below is the time that one token takes to prefill.
REMOTE_PREFILL_COST = 2 * PAGE_TOKENS  # The fixed cost of going through a prefill worker.
CACHE_FETCH_COST = 8  # The fixed cost of fetching a cached prefix from another worker.
TRANSFER_COST_PER_TOKEN = 1 / 32  # The cost of sending one token's KV cache to another worker.
COMPUTE_COST_PER_TOKEN = 2  # A token that must be computed delays its own request, and also the next one in the queue.
DECODING_REQUEST_COST = 256  # The cost of each request that a decode worker has already.
FULL_CACHE_COST = 4096  # The cost of a full block pool, so that a worker with long contexts gets fewer requests.


@dataclass(eq=False)
class WorkerHandle:
    """A front end's link to one worker, and all that it knows of that worker."""

    name: str
    role: Role
    address: Address
    link: Link
    prefix_index: PrefixIndex
    is_draining: bool = False
    load: SchedulerStats | None = None  # This is None until the worker's first report.
    token_seconds: float = 0.0  # The time that the worker takes for one prompt token.
    # The stages that were routed here and do not show in `load` yet, each with the prompt tokens that it will compute.
    unreported_tokens: dict[str, int] = field(default_factory=dict)
    inflight_prefixes: InflightPrefixes = field(default_factory=InflightPrefixes)
    queue: CallQueue = field(default_factory=CallQueue)
    idle_memory: MemoryUse = field(default_factory=MemoryUse)
    serializer: RequestSerializer = field(init=False)

    def __post_init__(self) -> None:
        self.serializer = RequestSerializer(self.link)

    @property
    def accepts_requests(self) -> bool:
        return self.load is not None and not self.is_draining

    @property
    def backlog(self) -> int:
        """The prompt tokens that the worker has yet to compute, including those that it has not reported."""
        reported = self.load.backlog if self.load else 0
        return reported + sum(self.unreported_tokens.values())

    @property
    def num_requests(self) -> int:
        """The worker's running and waiting requests, including those that it has not reported."""
        reported = self.load.requests if self.load else 0
        return reported + len(self.unreported_tokens)


class PlannedStage(NamedTuple):
    """One worker's part in a request. Its `num_remote_tokens` is filled in once the stage before it has started."""

    worker: WorkerHandle
    kv_transfer_params: KVTransferParams


@dataclass(frozen=True)
class RoutingQuery:
    """What the router needs to know of a request."""

    block_hashes: BlockHashes
    wants_prompt_logprobs: bool = False  # If so, the worker that samples must compute every prompt token itself.
    is_prefill_only: bool = False  # The request generates at most one token, so it never decodes.
    may_fetch_cache: bool = True  # Whether one worker may send another a prefix from its cache.
    may_hand_off: bool = True  # Whether prefill and decode may run on different workers.
    # The router fills this with the prompt tokens that each worker has cached. Choices that are routed together share
    # the dictionary, so that each worker's index is searched only once.
    cached_lengths: dict[WorkerHandle, int] = field(default_factory=dict)


class RequestRouter:
    def route(self, workers: Sequence[WorkerHandle], query: RoutingQuery) -> list[PlannedStage]:
        """Returns a request's stages in order, or none while no worker can serve it.

        There are up to three: a worker that sends a prefix from its cache, a prefill worker, and the one that samples.
        """
        self._look_up_cached_lengths(workers, query)
        prefill_workers = [worker for worker in workers if worker.role == "prefill" and worker.accepts_requests]
        decode_workers = [worker for worker in workers if worker.role == "decode" and worker.accepts_requests]
        if prefill_workers and query.is_prefill_only and (query.may_hand_off or not decode_workers):
            return self.plan_prefill(prefill_workers, query, num_tokens_to_send=None)
        if not decode_workers:
            return []
        if not prefill_workers or query.wants_prompt_logprobs or not query.may_hand_off:
            return self.plan_prefill(decode_workers, query, num_tokens_to_send=None)

        num_tokens = query.block_hashes.num_tokens
        decode_worker = min(decode_workers, key=lambda worker: _decode_cost(worker, query))
        num_cached = query.cached_lengths[decode_worker]
        if num_tokens - num_cached <= MAX_LOCAL_PREFILL_TOKENS:
            return [PlannedStage(decode_worker, KVTransferParams(num_expected_cached_tokens=num_cached))]
        prefill_stages = self.plan_prefill(prefill_workers, query, num_tokens_to_send=num_tokens)
        decode_stage = PlannedStage(decode_worker, KVTransferParams(num_expected_cached_tokens=num_tokens))
        return [*prefill_stages, decode_stage]

    def plan_prefill(
        self, candidates: Sequence[WorkerHandle], query: RoutingQuery, num_tokens_to_send: int | None
    ) -> list[PlannedStage]:
        """Returns the stage that computes the prompt, after one that sends it a longer cached prefix if that pays."""
        cache_source = max(query.cached_lengths, key=query.cached_lengths.__getitem__)
        estimates = [_estimate_prefill(worker, cache_source, query) for worker in candidates]
        best = min(estimates, key=lambda estimate: estimate.cost)

        stages = []
        if best.fetches_cache:
            source_params = KVTransferParams(
                num_tokens_to_send=best.num_cached_tokens,
                is_cache_only=True,
                num_expected_cached_tokens=best.num_cached_tokens,
            )
            stages.append(PlannedStage(cache_source, source_params))
        params = KVTransferParams(
            num_tokens_to_send=num_tokens_to_send, num_expected_cached_tokens=best.num_cached_tokens
        )
        stages.append(PlannedStage(best.worker, params))
        return stages

    def _look_up_cached_lengths(self, workers: Sequence[WorkerHandle], query: RoutingQuery) -> None:
        for worker in workers:
            if worker.role == "encode" or worker in query.cached_lengths:
                continue
            if query.wants_prompt_logprobs:
                query.cached_lengths[worker] = 0
            else:
                query.cached_lengths[worker] = worker.prefix_index.num_restorable_tokens(query.block_hashes)


class _PrefillEstimate(NamedTuple):
    worker: WorkerHandle
    cost: float
    num_cached_tokens: int  # The prompt tokens that the worker would not have to compute.
    fetches_cache: bool  # Whether it would get those from another worker's cache.


def _estimate_prefill(worker: WorkerHandle, cache_source: WorkerHandle, query: RoutingQuery) -> _PrefillEstimate:
    """Estimates the cost of computing the prompt on `worker`. `cache_source` has the longest cached prefix of all."""
    prompt = query.block_hashes
    num_local = query.cached_lengths[worker]
    if not query.wants_prompt_logprobs:
        num_local = max(num_local, prompt.num_matching_tokens(worker.inflight_prefixes.pages))

    num_remote = query.cached_lengths[cache_source]
    num_transferred = max(0, num_remote - worker.prefix_index.num_paged_tokens(prompt))
    fetch_cost = CACHE_FETCH_COST + TRANSFER_COST_PER_TOKEN * num_transferred
    fetches_cache = query.may_fetch_cache and num_remote - fetch_cost > num_local

    saved_tokens = num_remote - fetch_cost if fetches_cache else num_local
    queue_cost = _decode_load_cost(worker) if worker.role == "decode" else worker.backlog + worker.num_requests
    return _PrefillEstimate(
        worker=worker,
        cost=queue_cost + COMPUTE_COST_PER_TOKEN * (prompt.num_tokens - saved_tokens),
        num_cached_tokens=num_remote if fetches_cache else num_local,
        fetches_cache=fetches_cache,
    )


def _decode_cost(worker: WorkerHandle, query: RoutingQuery) -> float:
    """Estimates the cost of decoding on `worker`, including that of getting the prompt's KV state there."""
    prompt = query.block_hashes
    num_uncached = prompt.num_tokens - query.cached_lengths[worker]
    if num_uncached <= MAX_LOCAL_PREFILL_TOKENS:
        return _decode_load_cost(worker) + num_uncached
    num_transferred = prompt.num_tokens - worker.prefix_index.num_paged_tokens(prompt)
    return _decode_load_cost(worker) + REMOTE_PREFILL_COST + TRANSFER_COST_PER_TOKEN * num_transferred


def _decode_load_cost(worker: WorkerHandle) -> float:
    """The cost of what a decode worker is doing already. Its memory counts for little until it is nearly full."""
    assert worker.load
    return worker.backlog + DECODING_REQUEST_COST * worker.num_requests + FULL_CACHE_COST * worker.load.usage**4
