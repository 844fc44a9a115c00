"""Admission, preemption and the step's token budget."""

from bisect import insort
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from operator import attrgetter

from headrace.cache import policy
from headrace.cache.kv_cache_manager import BlockTable, KVCacheManager
from headrace.cache.radix_tree import PrefixMatch
from headrace.core.load import CallQueue, SchedulerStats
from headrace.core.plan import MAX_NUM_BATCHED_TOKENS, MAX_NUM_SEQS, MAX_SNAPSHOTS_PER_SPAN, SnapshotSave, Span
from headrace.core.state import MAX_UNCOMMITTED_TOKENS
from headrace.core.tokens import common_prefix_length
from headrace.scheduler.fairness import FairQueue, Shares
from headrace.scheduler.replay import ReplayTuner
from headrace.scheduler.sampling_budget import within_sampling_budget
from headrace.scheduler.sequence import Sequence

# Given how many drafts each stream has room for, returns the drafts to verify.
Propose = Callable[[Mapping[Sequence, int]], Mapping[Sequence, tuple[int, ...]]]

MAX_DRAFT_TOKENS = 15  # for a model with only pages; slots can take back TENTATIVE_TOKENS
# The most waiting sequences, and tokens of theirs, that one step looks up in the cache. Streams wait meanwhile.
MAX_LOOKUPS = 32
MAX_LOOKUP_TOKENS = 1 << 20
# For this many steps, the head of the queue spares live conversations in the cache, and those who have passed it.
PATIENCE_STEPS = 256


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_batched_tokens: int = MAX_NUM_BATCHED_TOKENS
    # Prompt tokens in a step that also decodes. This bounds the gap between a stream's tokens.
    max_prefill_tokens_beside_decode: int = 128
    max_num_seqs: int = MAX_NUM_SEQS
    # Decoded tokens that may wait in the rings before the state is written. None goes by measurement.
    replay_tokens: int | None = None


@dataclass
class _LookupBudget:
    lookups: int = MAX_LOOKUPS
    tokens: int = MAX_LOOKUP_TOKENS

    def spend_on(self, sequence: Sequence) -> bool:
        if self.lookups <= 0 or self.tokens <= 0:
            return False
        self.lookups -= 1
        self.tokens -= len(sequence.tokens)
        return True


class Scheduler:
    """Shares places and memory fairly between calls. The oldest sequence is never preempted, so it always finishes."""

    def __init__(self, cache: KVCacheManager, limits: SchedulerConfig) -> None:
        self.cache, self.config = cache, limits
        self.running: list[Sequence] = []  # oldest first, as is the next
        self.waiting: list[Sequence] = []
        self.preemptions = self._arrivals = 0
        self.replay = ReplayTuner()
        self.encoded: Container[bytes] = ()  # the pictures whose embeddings the worker has
        self._releases = 0  # How often a sequence has given up its memory.

    @property
    def reuses(self) -> bool:
        return self.cache.enable_prefix_caching

    def load(self) -> SchedulerStats:
        backlog = 0
        counted_prompts = set()
        for sequence in self.running + self.waiting:
            prompt = id(sequence.request.prompt)
            if prompt not in counted_prompts:
                backlog += sequence.backlog
            if (
                self.cache.enable_prefix_caching and sequence.request.params.prompt_logprobs is None
            ):  # Its choices compute it once.
                counted_prompts.add(prompt)
        return SchedulerStats(
            len(self.running), len(self.waiting), backlog, self.cache.num_used_blocks, self.cache.num_blocks
        )

    def queue(self) -> CallQueue:
        """What is ahead of a new call. That takes turns with the others, so each of them counts as one sequence."""
        backlogs: dict[Hashable, int] = {}
        for sequence in self.running + self.waiting:
            if not backlogs.get(sequence.call):
                backlogs[sequence.call] = sequence.backlog
        return CallQueue(len({sequence.call for sequence in self.waiting}), sum(backlogs.values()))

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = self._arrivals = self._arrivals + 1
        if sequence.request.images:
            others = chain(reversed(self.waiting), self.running)
            if sibling := next(filter(sequence.shares_prompt_with, others), None):
                sequence.prompt_keys = sibling.prompt_keys
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence, keep_in_cache: bool = True) -> None:
        """Unless its state is in doubt, what it computed stays in the cache."""
        if not (block_table := sequence.block_table):
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        for reserved in sequence.snapshot_reservations.values():
            self.cache.cancel_snapshot(reserved)
        kept = sequence.num_computed_tokens * (
            keep_in_cache and not sequence.awaits_remote_kv and not sequence.request.kv_transfer_params.is_cache_only
        )
        self.cache.free(block_table, sequence.keys, kept, sequence.num_computed_tokens - sequence.num_committed_tokens)
        sequence.block_table = None
        sequence.snapshot_reservations = {}
        self._releases += 1

    def schedule(self, propose: Propose | None = None) -> list[tuple[Sequence, Span]]:
        self._make_room()
        self._admit()
        streams = [sequence for sequence in self.running if sequence.is_decoding]
        drafts = propose({stream: self._room_for_drafts(stream, len(streams)) for stream in streams}) if propose else {}
        replay = self.replay.tokens(len(streams)) if self.config.replay_tokens is None else self.config.replay_tokens
        work = [
            (stream, stream.decode_span(drafts.get(stream, ()), replay)) for stream in within_sampling_budget(streams)
        ]
        budget = self.config.max_num_batched_tokens - sum(len(span.tokens) for _, span in work)
        if streams:
            budget = min(budget, self.config.max_prefill_tokens_beside_decode)
        counts = _share_out({seq: seq.ready(self.encoded) for seq in self.running if not seq.is_decoding}, budget)
        for sequence in within_sampling_budget([sequence for sequence, count in counts.items() if count]):
            count = counts[sequence]
            work.append((sequence, sequence.prefill_span(count, self._saves(sequence, count))))
        return work

    def update_cache(self, sequence: Sequence, span: Span) -> None:
        """Gives the cache the checkpoints that a span saved, and the pages that were full before its drafts."""
        assert sequence.block_table
        for position, reserved in sequence.snapshot_reservations.items():
            self.cache.add_snapshot(
                sequence.block_table, sequence.keys, position, reserved, sequence.snapshot_positions[position]
            )
        sequence.snapshot_reservations = {}
        self.cache.cache_full_pages(sequence.block_table, sequence.keys, min(span.end, len(sequence.tokens)))

    @property
    def _max_num_seqs(self) -> int:
        return min(self.config.max_num_seqs, self.config.max_num_batched_tokens)

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        insort(self.waiting, sequence, key=attrgetter("arrival"))
        self.preemptions += 1

    def _make_room(self) -> None:
        """Gives each running sequence room for all its tokens, at the cost of the largest call or else the youngest."""
        victims: Iterator[Sequence] | None = None
        for sequence in list(self.running):
            while sequence.block_table and not self.cache.append_slots(
                sequence.block_table, sequence.num_target_tokens
            ):
                if victims is None:
                    shares = Shares(self.running, self.cache, self._max_num_seqs)
                    victims = chain(shares.victims(), reversed(shares.oldest_of_each_call()))
                self._preempt(next(victims))

    def _admit(self) -> None:
        """A sequence that finds no room holds up only its own call. It is tried again once memory has been released."""
        if not self.waiting:
            return
        num_running = Counter(sequence.call for sequence in self.running)
        if len(num_running) >= self._max_num_seqs:
            return  # Every place is taken, and no call has more than one.
        queue = FairQueue((sequence for sequence in self.waiting if not _still_waits(sequence)), num_running)
        # Separate budgets keep huge prompts that are tried again and again from delaying a newcomer's first try.
        first_tries = _LookupBudget()
        retries = _LookupBudget()
        is_head = True  # No sequence before this one has been left waiting.
        for sequence in queue:
            if _still_waits(sequence):
                continue
            if is_head and sequence.blocked_at is not None:
                sequence.steps_blocked += 1
            is_overdue = is_head and sequence.steps_blocked >= PATIENCE_STEPS
            has_news = sequence.blocked_at != self._releases or (is_head and sequence.steps_blocked == PATIENCE_STEPS)
            budget = first_tries if sequence.blocked_at is None else retries
            if has_news and budget.spend_on(sequence):
                if self._try_to_start(sequence, num_running, is_overdue):
                    continue
                sequence.blocked_at = self._releases
            elif has_news and is_overdue:
                sequence.steps_blocked = PATIENCE_STEPS - 1  # Its turn comes in the next step.
            is_head = False
            queue.skip_call(sequence)

    def _try_to_start(self, sequence: Sequence, num_running: Counter[Hashable], is_overdue: bool) -> bool:
        """False if there is no room. Otherwise it has started, or waits for another that computes its opening.

        A prompt takes all its pages at once, so that two long ones cannot starve each other half-way.
        """
        has_place = len(self.running) < self._max_num_seqs
        if not has_place and not self._victims_for(sequence, num_running, is_overdue):
            return False
        match, takes_state = self._find(sequence)
        may_follow = (
            self.cache.enable_prefix_caching
            and not takes_state
            and not sequence.request.kv_transfer_params.is_cache_only
        )
        if may_follow and self._follows_another(sequence, match.num_tokens):
            return True
        # A call's first sequence does not wait for the cache's sake while another call runs several.
        is_outnumbered = not num_running[sequence.call] and max(num_running.values(), default=0) > 1
        is_patient = bool(self.running) and not is_overdue and not is_outnumbered
        block_table = self._acquire(sequence, match, is_patient) if has_place else None
        if not block_table and self._preempt_for(sequence, match, num_running, is_overdue):
            match, takes_state = self._find(sequence)
            block_table = self._acquire(sequence, match, is_patient=False)
        if not block_table:
            return False
        sequence.block_table = block_table
        sequence.awaits_remote_kv = takes_state
        num_running[sequence.call] += 1
        self._start(sequence, match)
        return True

    def _find(self, sequence: Sequence) -> tuple[PrefixMatch, bool]:
        """What the cache has for it, and whether it must take the rest from another worker."""
        request = sequence.request
        match = self.cache.match_prefix(sequence.keys, sequence.max_cached_tokens, request.cache_salt)
        if sequence.awaits_remote_kv and match.num_tokens < request.kv_transfer_params.num_remote_tokens:
            return self.cache.match_pages(
                sequence.keys, request.kv_transfer_params.num_remote_tokens, request.cache_salt
            ), True
        return match, False

    def _acquire(self, sequence: Sequence, match: PrefixMatch, is_patient: bool) -> BlockTable | None:
        """A spare page for each running sequence keeps the newcomer from being preempted as soon as it starts."""
        prompts = sum(not other.is_decoding for other in self.running) if is_patient else None
        return self.cache.allocate_slots(match, sequence.num_target_tokens, len(self.running), prompts)

    def _victims_for(self, sequence: Sequence, num_running: Counter[Hashable], is_overdue: bool) -> list[Sequence]:
        """Those that may be preempted to admit it, in order.

        An overdue sequence of a call with nothing running ignores shares, and may also preempt whoever has passed it.
        So it waits only for one sequence of each older call, however many newcomers fit meanwhile.
        """
        may_insist = is_overdue and not num_running[sequence.call]
        if not may_insist and all(count <= 1 for call, count in num_running.items() if call != sequence.call):
            return []
        shares = Shares(self.running, self.cache, self._max_num_seqs)
        if not may_insist:
            return list(shares.victims(above=shares.after_admitting(sequence)))
        younger = [other for other in shares.oldest_of_each_call() if other.arrival > sequence.arrival]
        return [*shares.victims(), *reversed(younger)]

    def _preempt_for(
        self, sequence: Sequence, match: PrefixMatch, num_running: Counter[Hashable], is_overdue: bool
    ) -> bool:
        """Preempts as few as make room for it, and nobody if that cannot be done."""
        if not (victims := self._victims_for(sequence, num_running, is_overdue)):
            return False
        block_tables = (victim.block_table for victim in victims if victim.block_table)
        count = self.cache.releases_needed(match, sequence.num_target_tokens, len(self.running), block_tables)
        if not count:
            return False
        for victim in victims[:count]:
            self._preempt(victim)
            num_running[victim.call] -= 1
        return True

    def _start(self, sequence: Sequence, match: PrefixMatch) -> None:
        sequence.steps_blocked = 0
        sequence.blocked_at = None
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=attrgetter("arrival"))
        request, sequence.num_computed_tokens, sequence.num_committed_tokens = (
            sequence.request,
            match.num_tokens,
            match.num_tokens,
        )
        restored = request.kv_transfer_params.num_remote_tokens if sequence.awaits_remote_kv else match.num_tokens
        sequence.num_cached_tokens = min(sequence.num_cached_tokens, restored)
        if request.kv_transfer_params.is_cache_only:
            sequence.num_tokens_to_send = restored
        elif self.cache.enable_prefix_caching:
            sequence.snapshot_positions = policy.snapshot_positions(
                sequence.num_prompt_tokens, request.message_ends, restored, match.num_shared_tokens, self.cache.layout
            )
            if match.num_tokens in sequence.snapshot_positions and match.node.snapshot is not None:
                self.cache.prefix_cache.touch(match.node, sequence.snapshot_positions[match.num_tokens])

    def _follows_another(self, sequence: Sequence, restored: int) -> bool:
        """Whether a running prompt is about to compute more of its opening. That one then saves where they part."""
        probe, sequence.awaited_prefix = slice(restored, restored + policy.LEAST_GAIN), None
        for other in self.running:
            if (
                other.is_decoding
                or other.awaits_remote_kv
                or other.num_target_tokens < probe.stop
                or other.request.cache_salt != sequence.request.cache_salt
                or other.keys[probe] != sequence.keys[probe]
            ):
                continue
            fork = min(_common_length(sequence, other), sequence.max_cached_tokens, other.num_target_tokens)
            if (
                fork > other.num_computed_tokens
                and fork >= probe.stop
                and (not sequence.awaited_prefix or fork > sequence.awaited_prefix[1])
            ):
                sequence.awaited_prefix = other, fork
        if sequence.awaited_prefix:
            leader, fork = sequence.awaited_prefix
            leader.snapshot_positions[fork] = max(policy.FORK, leader.snapshot_positions.get(fork, 0))
            for sibling in filter(sequence.shares_prompt_with, self.waiting):  # They need no lookups of their own.
                if (
                    sibling.request.kv_transfer_params == sequence.request.kv_transfer_params
                    and sibling.max_cached_tokens >= fork
                ):
                    sibling.awaited_prefix = sequence.awaited_prefix
        return sequence.awaited_prefix is not None

    def _room_for_drafts(self, stream: Sequence, streams: int) -> int:
        """Drafts never preempt anyone, never outrun the reply, and leave half the step to others."""
        most = MAX_UNCOMMITTED_TOKENS if self.cache.layout.slot_blocks else MAX_DRAFT_TOKENS
        count = min(
            most,
            stream.request.max_tokens - stream.num_output_tokens - 1,
            self.config.max_num_batched_tokens // (2 * streams) - 1,
        )
        return (
            count
            if count > 0
            and stream.block_table
            and self.cache.append_slots(stream.block_table, len(stream.tokens) + count)
            else 0
        )

    def _saves(self, sequence: Sequence, count: int) -> tuple[SnapshotSave, ...]:
        due = [
            position for position in sequence.snapshot_positions if 0 < position - sequence.num_computed_tokens <= count
        ]
        savings = {position: policy.saving(position, sequence.snapshot_positions) for position in due}
        for position in sorted(due, key=savings.__getitem__, reverse=True)[:MAX_SNAPSHOTS_PER_SPAN]:
            if reserved := self.cache.reserve_snapshot(savings[position]):
                sequence.snapshot_reservations[position] = reserved
        sequence.snapshot_reservations = dict(sorted(sequence.snapshot_reservations.items()))
        return tuple(
            SnapshotSave(position, reserved[:-1]) for position, reserved in sequence.snapshot_reservations.items()
        )


def _common_length(first: Sequence, second: Sequence) -> int:
    if first.shares_prompt_with(second) and len(first.tokens) == len(first.request.prompt):
        return len(first.tokens)
    return common_prefix_length(first.keys, second.keys)


def _still_waits(sequence: Sequence) -> bool:
    if not sequence.awaited_prefix:
        return False
    leader, fork = sequence.awaited_prefix
    return leader.block_table is not None and leader.num_computed_tokens < fork and fork in leader.snapshot_positions


def _share_out(ready: dict[Sequence, int], budget: int) -> dict[Sequence, int]:
    """The oldest gets at least half, so it cannot starve. The rest goes to the calls with the least left."""
    left_in_call = Counter[Hashable]()
    for sequence in ready:
        left_in_call[sequence.call] += sequence.num_remaining_tokens
    counts = dict.fromkeys(ready, 0)
    for oldest in islice(ready, 1):
        counts[oldest] = min(ready[oldest], (budget + 1) // 2)
        budget -= counts[oldest]
    for sequence in sorted(ready, key=lambda sequence: (left_in_call[sequence.call], sequence.num_remaining_tokens)):
        more = min(ready[sequence] - counts[sequence], budget)
        counts[sequence] += more
        budget -= more
    return counts
