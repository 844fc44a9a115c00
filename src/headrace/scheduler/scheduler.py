"""Continuous batching: admission, preemption, and the token budget of each step."""

from bisect import insort
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from headrace.cache import policy
from headrace.cache.kv_cache_manager import BlockTable, KVCacheManager
from headrace.cache.radix_tree import PrefixMatch
from headrace.core.load import CallQueue, SchedulerStats
from headrace.core.plan import MAX_SNAPSHOTS_PER_SPAN, SnapshotSave, Span
from headrace.core.sizes import ceil_div
from headrace.core.state import MAX_UNCOMMITTED_TOKENS
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.fairness import FairQueue, Shares
from headrace.scheduler.kv_connector import KVConnector
from headrace.scheduler.prefix_sharing import is_waiting_for_prefix, wait_for_shared_prefix
from headrace.scheduler.replay import ReplayTuner
from headrace.scheduler.sampling_budget import within_sampling_budget
from headrace.scheduler.sequence import RequestStatus, Sequence

MAX_DRAFT_TOKENS = 15  # For a model without recurrent state. A state slot can take back MAX_UNCOMMITTED_TOKENS.
# One step looks up at most this many waiting sequences, and tokens of theirs, because decoding waits meanwhile.
MAX_LOOKUPS = 32
MAX_LOOKUP_TOKENS = 1 << 20
# For this many steps, the head of the queue evicts no active conversation and preempts no sequence that has passed it.
PATIENCE_STEPS = 256

ScheduledBatch = list[tuple[Sequence, Span]]


class _Admission(Enum):
    """The result of one attempt to admit a sequence."""

    DONE = auto()  # It has started, or waits for a prefix that a running sequence is computing.
    BLOCKED = auto()  # It cannot start yet. Sequences of other calls may pass it.
    SOON = auto()  # Its blocks are about to become free, so no other sequence may take them.


class _CacheHit(NamedTuple):
    local: PrefixMatch
    connector: KVConnector | None = None  # This has a longer prefix than the prefix cache, if it is set.
    num_external_tokens: int = 0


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
    """Shares running places and blocks fairly between calls. The oldest sequence is never preempted, so it finishes.

    Each step calls `admit`, then `allocate_draft_slots` if it speculates, and then `schedule`. A decoding sequence is
    left out of later batches until `update_from_output` has been called for it. A prefill's next chunk need not wait.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        config: SchedulerConfig,
        connectors: Iterable[KVConnector] = (),
        encoded_images: Container[bytes] = (),
    ) -> None:
        """`encoded_images` holds the keys of the images whose embeddings the model runner has."""
        self.cache = cache
        self.config = config
        self.connectors = list(connectors)
        self.running: list[Sequence] = []  # Those that hold blocks, even if a connector still fills them. Oldest first.
        self.waiting: list[Sequence] = []  # Oldest first.
        self.preemptions = 0
        self.has_deferred_sequences = False  # Whether the last batch left one out to wait for its grammar mask.
        self.replay_tuner = ReplayTuner()
        self._encoded_images = encoded_images
        self._num_arrivals = 0
        self._num_batches = 0
        self._num_finished_loads = 0
        self._decode_only_steps_left = 0  # Prefill pauses for these, unless nothing decodes any more.
        self._without_slots: set[Sequence] = set()  # These sit out this step, because their next block is not free yet.
        self._is_draining = False  # Whether a preemption waits for the batches in flight to come back.
        self._admission_paused_at: int | None = None  # No sequence is admitted while `_memory_version` equals this.

    @property
    def enable_prefix_caching(self) -> bool:
        return self.cache.enable_prefix_caching

    def load(self) -> SchedulerStats:
        backlog = 0
        counted_prompts = set()
        for sequence in self.running + self.waiting:
            prompt = id(sequence.request.prompt)
            if prompt not in counted_prompts:
                backlog += sequence.backlog
            # The choices for one prompt compute it once, unless each needs its log-probabilities.
            if self.cache.enable_prefix_caching and sequence.request.params.prompt_logprobs is None:
                counted_prompts.add(prompt)
        return SchedulerStats(
            running=len(self.running),
            waiting=len(self.waiting),
            backlog=backlog,
            used_blocks=self.cache.num_used_blocks,
            blocks=self.cache.num_blocks,
            cached_blocks=self.cache.prefix_cache.idle_blocks,
        )

    def queue(self) -> CallQueue:
        """The work ahead of a new call. Calls take turns, so each of the others counts as one sequence."""
        backlogs: dict[Hashable, int] = {}
        for sequence in self.running + self.waiting:
            if not backlogs.get(sequence.call):
                backlogs[sequence.call] = sequence.backlog
        return CallQueue(waiting=len({sequence.call for sequence in self.waiting}), backlog=sum(backlogs.values()))

    def add_request(self, sequence: Sequence) -> None:
        self._num_arrivals += 1
        sequence.arrival = self._num_arrivals
        if sequence.request.images:
            others = chain(reversed(self.waiting), self.running)
            sibling = next(filter(sequence.shares_prompt_with, others), None)
            if sibling:
                sequence.prompt_keys = sibling.prompt_keys  # They would otherwise each hold a copy of the prompt.
        self.waiting.append(sequence)

    def finish_request(self, sequence: Sequence, keep_in_cache: bool = True) -> None:
        """`keep_in_cache` is False after a failure, which may have left the sequence's state half written."""
        if sequence.block_table:
            self._free(sequence, keep_in_cache)
        else:
            self.waiting.remove(sequence)
        sequence.status = RequestStatus.FINISHED

    def forget_all_state(self) -> None:
        """For when the block pool's contents are lost: every sequence will be computed again from its tokens."""
        for sequence in list(self.running):
            self._requeue(sequence, keep_in_cache=False)
        for connector in self.connectors:
            connector.on_state_lost()
        self.cache.reset_prefix_cache()

    def keep_last_snapshot(self, sequence: Sequence) -> None:
        """For a sequence whose step is lost: the snapshot from before that step now counts as its end."""
        match = self.cache.match_prefix(sequence.keys, sequence.num_computed_tokens, sequence.request.cache_salt)
        self.cache.promote_snapshot(match.node, policy.END)

    def admit(self) -> None:
        """Gives running sequences the blocks for their next step, and then starts as many waiting ones as fit."""
        self._is_draining = False
        self._finish_loads()
        self._append_slots()
        if self.waiting and not self._without_slots and self._admission_paused_at != self._memory_version:
            self._admit_waiting()

    def allocate_draft_slots(self) -> dict[Sequence, int]:
        """Returns how many draft tokens each decoding sequence may have in this step, and gives it blocks for them.

        Drafts preempt nobody, never pass `max_tokens`, and leave half of the token budget to prefills.
        """
        decoding = [sequence for sequence in self._schedulable() if sequence.is_decoding]
        if not decoding:
            return {}
        limit = MAX_UNCOMMITTED_TOKENS if self.cache.layout.slot_blocks else MAX_DRAFT_TOKENS
        limit = min(limit, self.config.max_num_batched_tokens // (2 * len(decoding)) - 1)
        slots = {}
        for sequence in decoding:
            assert sequence.block_table
            count = min(limit, sequence.request.max_tokens - sequence.num_output_tokens - 1)
            if count <= 0 or not self.cache.append_slots(sequence.block_table, len(sequence.tokens) + count):
                count = 0
            slots[sequence] = count
        return slots

    def schedule(self, draft_tokens: Mapping[Sequence, tuple[int, ...]]) -> ScheduledBatch:
        """The next batch, from the sequences that `admit` has started.

        Every decoding sequence gets its token, and chunked prefills share the rest of the budget.
        """
        decoding: list[Sequence] = []
        prefilling: list[Sequence] = []
        for sequence in self._schedulable():
            (decoding if sequence.is_decoding else prefilling).append(sequence)
        replay_tokens = self.config.replay_tokens
        if replay_tokens is None:
            replay_tokens = self.replay_tuner.max_replay_tokens(len(decoding))

        self.has_deferred_sequences = False
        batch = []
        token_budget = self.config.max_num_batched_tokens
        for sequence in self._within_sampling_budget(decoding):
            span = sequence.decode_span(draft_tokens.get(sequence, ()), replay_tokens)
            batch.append((sequence, span))
            token_budget -= len(span.tokens)
        is_any_decoding = bool(decoding) or any(each.is_decoding and each.is_in_flight for each in self.running)
        if is_any_decoding:
            token_budget = min(token_budget, self.config.max_prefill_tokens_beside_decode)
        if prefilling and self.config.num_pipeline_stages > 1:
            num_prompt_tokens = sum(each.num_target_tokens - each.num_cached_tokens for each in prefilling)
            token_budget = min(token_budget, self.config.pipelined_chunk_tokens(num_prompt_tokens))
        if is_any_decoding and self._decode_only_steps_left:
            if decoding:
                self._decode_only_steps_left -= 1
        elif prefilling:
            prefills = list(self._schedule_prefills(prefilling, token_budget))
            batch += prefills
            num_tokens = sum(len(span.tokens) for _, span in prefills) if is_any_decoding else 0
            self._decode_only_steps_left = min(num_tokens, self.config.decode_steps_per_prefill)
        self._num_batches += 1
        for sequence in decoding:
            sequence.last_batch = self._num_batches  # A deferred one gives up its turn, or it would block others.
        for sequence, span in batch:
            sequence.num_tokens_in_flight += len(span.tokens)
            sequence.last_batch = self._num_batches
        return batch

    def update_from_output(self, sequence: Sequence, span: Span) -> None:
        """Counts a span that has run, and gives the prefix cache its snapshots and the pages that are now full."""
        assert sequence.block_table
        sequence.num_tokens_in_flight -= len(span.tokens)
        for save in span.saves:
            reserved = sequence.snapshot_reservations.pop(save.position)
            probability = sequence.snapshot_positions[save.position]
            self.cache.add_snapshot(sequence.block_table, sequence.keys, save.position, reserved, probability)
        sequence.mark_computed(span)
        self.cache.cache_full_pages(sequence.block_table, sequence.keys, sequence.num_computed_tokens)

    @property
    def _memory_version(self) -> int:
        """This changes whenever a sequence that could not be admitted may have become admissible."""
        return self.cache.num_releases + self._num_finished_loads

    def _schedulable(self) -> list[Sequence]:
        if self._is_draining:
            return []
        sequences = [
            sequence
            for sequence in self.running
            if sequence.status is RequestStatus.RUNNING
            and (not sequence.num_tokens_in_flight or (sequence.num_unscheduled_tokens and not sequence.is_aborted))
            and sequence not in self._without_slots
        ]
        if self.config.num_pipeline_stages == 1:
            return sequences
        # Each batch takes an equal part of the decoding sequences, those that have waited longest.
        batch_size = ceil_div(sum(each.is_decoding for each in self.running), self.config.num_pipeline_stages)
        decoding = sorted((each for each in sequences if each.is_decoding), key=attrgetter("last_batch"))
        left_out = set(decoding[batch_size:])
        return [sequence for sequence in sequences if sequence not in left_out]

    def _within_sampling_budget(self, sequences: list[Sequence]) -> Iterator[Sequence]:
        num_deferred = len(sequences)
        for sequence in within_sampling_budget(sequences):
            num_deferred -= 1
            yield sequence
        self.has_deferred_sequences |= num_deferred > 0

    def _schedule_prefills(self, sequences: list[Sequence], token_budget: int) -> Iterator[tuple[Sequence, Span]]:
        lookahead = self.config.max_num_batched_tokens
        wanted = {sequence: sequence.num_schedulable_tokens(self._encoded_images, lookahead) for sequence in sequences}
        chunk_sizes = _divide_token_budget({each: count for each, count in wanted.items() if count}, token_budget)
        for sequence in self._within_sampling_budget([sequence for sequence in sequences if chunk_sizes.get(sequence)]):
            num_tokens = chunk_sizes[sequence]
            yield sequence, sequence.prefill_span(num_tokens, self._reserve_snapshots(sequence, num_tokens))

    def _reserve_snapshots(self, sequence: Sequence, num_tokens: int) -> tuple[SnapshotSave, ...]:
        """Takes blocks for the snapshots that fall within the sequence's next chunk, the most valuable first."""
        start = sequence.num_scheduled_tokens
        positions = sequence.snapshot_positions
        is_cut_short = num_tokens < sequence.num_unscheduled_tokens
        if positions and is_cut_short and self.config.streams_experts and num_tokens >= policy.MIN_INTERVAL:
            positions.setdefault(start + num_tokens, policy.ASIDE)
        savings = {at: policy.saving(at, positions) for at in positions if start < at <= start + num_tokens}
        reservations = {}
        for position in sorted(savings, key=savings.__getitem__, reverse=True)[:MAX_SNAPSHOTS_PER_SPAN]:
            reserved = self.cache.reserve_snapshot(savings[position])
            if reserved:
                reservations[position] = reserved
        sequence.snapshot_reservations |= reservations
        # The last reserved block is for a copy of the unfinished page, which the cache makes after the step.
        return tuple(SnapshotSave(at, reserved[:-1]) for at, reserved in sorted(reservations.items()))

    # Freeing and preemption.

    def _free(self, sequence: Sequence, keep_in_cache: bool) -> None:
        assert sequence.block_table
        self.running.remove(sequence)
        for reserved in sequence.snapshot_reservations.values():
            self.cache.cancel_snapshot(reserved)
        if keep_in_cache and sequence.status is RequestStatus.RUNNING:
            num_pending = sequence.num_computed_tokens - sequence.num_committed_tokens
            self.cache.free_into_cache(sequence.block_table, sequence.keys, sequence.num_computed_tokens, num_pending)
        else:
            self.cache.free(sequence.block_table)
        sequence.block_table = None
        sequence.snapshot_reservations = {}
        sequence.num_external_tokens = 0
        sequence.num_tokens_in_flight = 0

    def _requeue(self, sequence: Sequence, keep_in_cache: bool = True) -> None:
        self._free(sequence, keep_in_cache)
        sequence.status = RequestStatus.PREEMPTED
        insort(self.waiting, sequence, key=attrgetter("arrival"))

    def _preempt_request(self, sequence: Sequence) -> None:
        """Its state goes to the prefix cache, so it resumes from whatever of that has not been evicted by then."""
        self._requeue(sequence)
        self.preemptions += 1

    def _must_drain(self) -> bool:
        """A sequence in flight cannot be preempted. So when a preemption is due, all batches must first come back."""
        self._is_draining = any(sequence.is_in_flight for sequence in self.running)
        return self._is_draining

    def _append_slots(self) -> None:
        """Gives each running sequence room for all its tokens, by preempting the largest call or else the youngest."""
        self._without_slots.clear()
        victims: Iterator[Sequence] | None = None
        for sequence in list(self.running):
            while sequence.block_table and not self.cache.append_slots(
                sequence.block_table, sequence.num_target_tokens
            ):
                if any(connector.release_blocks() for connector in self.connectors):
                    continue
                if self.cache.unsaved_snapshots or self._must_drain():
                    self._without_slots.add(sequence)
                    break
                if victims is None:
                    shares = Shares(self.running, self.cache, self.config.max_running)
                    victims = chain(shares.victims(), reversed(shares.oldest_of_each_call()))
                self._preempt_request(next(victims))

    # Admission.

    def _finish_loads(self) -> None:
        for connector in self.connectors:
            for sequence, block_table, has_succeeded in connector.get_finished():
                self._num_finished_loads += 1
                if sequence.block_table is not block_table:
                    continue  # It was aborted or preempted meanwhile.
                if has_succeeded:
                    self._set_running(sequence, sequence.num_external_tokens)
                else:
                    self._requeue(sequence)

    def _admit_waiting(self) -> None:
        """A sequence that finds no room holds up only its own call. It is tried again once blocks have been freed."""
        num_running = Counter(sequence.call for sequence in self.running)
        if len(num_running) >= self.config.max_running:
            return  # Every place is taken, and no call has more than one.
        queue = FairQueue((sequence for sequence in self.waiting if not is_waiting_for_prefix(sequence)), num_running)
        # Separate budgets keep huge prompts that are tried again and again from delaying a newcomer's first try.
        first_tries = _LookupBudget()
        retries = _LookupBudget()
        is_head = True  # No sequence before this one has been left waiting.
        for sequence in queue:
            if is_waiting_for_prefix(sequence):
                continue
            if is_head and sequence.blocked_at is not None:
                sequence.num_steps_blocked += 1
            is_overdue = is_head and sequence.num_steps_blocked >= PATIENCE_STEPS
            is_newly_overdue = is_head and sequence.num_steps_blocked == PATIENCE_STEPS
            is_worth_trying = sequence.blocked_at != self._memory_version or is_newly_overdue
            budget = first_tries if sequence.blocked_at is None else retries
            if is_worth_trying and budget.spend_on(sequence):
                admission = self._try_to_admit(sequence, num_running, is_overdue)
                if admission is _Admission.DONE:
                    continue
                if admission is _Admission.SOON:
                    sequence.blocked_at = None
                    return
                sequence.blocked_at = self._memory_version
            elif is_worth_trying and is_overdue:
                sequence.num_steps_blocked = PATIENCE_STEPS - 1  # It is newly overdue again in the next step.
            is_head = False
            queue.skip_call(sequence)

    def _try_to_admit(self, sequence: Sequence, num_running: Counter[Hashable], is_overdue: bool) -> _Admission:
        """A prompt takes all its pages at once, so that two long ones cannot starve each other half-way."""
        has_place = len(self.running) < self.config.max_running
        if not has_place and not self._victims_for(sequence, num_running, is_overdue):
            return _Admission.BLOCKED
        hit = self._look_up(sequence)
        if hit is None:
            return _Admission.BLOCKED
        may_wait = self.cache.enable_prefix_caching and hit.connector is None
        if may_wait and wait_for_shared_prefix(sequence, hit.local.num_tokens, self.running, self.waiting):
            return _Admission.DONE

        # A call's first sequence does not wait for the cache's sake while another call runs several.
        is_outnumbered = not num_running[sequence.call] and max(num_running.values(), default=0) > 1
        is_patient = bool(self.running) and not is_overdue and not is_outnumbered
        if has_place and self._allocate_and_start(sequence, hit, num_running, is_patient):
            return _Admission.DONE
        # A failed allocation may have evicted the matched pages, and a preemption adds some, so look up again.
        hit = self._look_up(sequence)
        if hit is None:
            return _Admission.BLOCKED
        if has_place and self._waits_for_disk_writes(sequence, hit):
            return _Admission.SOON
        victims = self._victims_needed(sequence, hit, num_running, is_overdue)
        if not victims:
            return _Admission.BLOCKED
        if self._must_drain():
            return _Admission.SOON
        for victim in victims:
            self._preempt_request(victim)
            num_running[victim.call] -= 1
        hit = self._look_up(sequence)
        if hit and self._allocate_and_start(sequence, hit, num_running, is_patient=False):
            return _Admission.DONE
        hit = self._look_up(sequence)
        return _Admission.SOON if hit and self._waits_for_disk_writes(sequence, hit) else _Admission.BLOCKED

    def _look_up(self, sequence: Sequence) -> _CacheHit | None:
        """The longest prefix that the prefix cache or a connector has. None if a connector asks it to try later."""
        salt = sequence.request.cache_salt
        local = self.cache.match_prefix(sequence.keys, sequence.max_cached_tokens, salt)
        best_connector = None
        longest = local.num_tokens
        for connector in self.connectors:
            num_tokens = connector.get_num_matched_tokens(sequence, local.num_tokens)
            if num_tokens is None:
                return None
            if num_tokens > longest:
                best_connector = connector
                longest = num_tokens
        if best_connector is None:
            return _CacheHit(local)
        return _CacheHit(self.cache.match_pages(sequence.keys, longest, salt), best_connector, longest)

    def _allocate_and_start(
        self, sequence: Sequence, hit: _CacheHit, num_running: Counter[Hashable], is_patient: bool
    ) -> bool:
        """A spare page for each running sequence keeps the newcomer from being preempted as soon as it starts."""
        num_prefills = sum(not other.is_decoding for other in self.running) if is_patient else None
        block_table = self.cache.allocate_slots(hit.local, sequence.num_target_tokens, len(self.running), num_prefills)
        if block_table is None:
            return False
        num_running[sequence.call] += 1
        self._start(sequence, block_table, hit)
        return True

    def _waits_for_disk_writes(self, sequence: Sequence, hit: _CacheHit) -> bool:
        """Pauses admission if the sequence would fit, but for snapshots that cannot be evicted until they are saved."""
        if not self.cache.unsaved_snapshots:
            return False
        if not self.cache.would_fit(hit.local, sequence.num_target_tokens, len(self.running)):
            return False
        self._admission_paused_at = self._memory_version
        return True

    def _victims_for(self, sequence: Sequence, num_running: Counter[Hashable], is_overdue: bool) -> list[Sequence]:
        """The sequences that may be preempted to admit this one, in the order of their preemption.

        An overdue sequence of a call with nothing running ignores shares, and may also preempt whoever has passed it.
        So it waits only for one sequence of each older call, however many newcomers fit meanwhile.
        """
        ignores_shares = is_overdue and not num_running[sequence.call]
        if not ignores_shares and all(count <= 1 for call, count in num_running.items() if call != sequence.call):
            return []
        shares = Shares(self.running, self.cache, self.config.max_running)
        if not ignores_shares:
            return list(shares.victims(above=shares.after_admitting(sequence)))
        younger = [other for other in shares.oldest_of_each_call() if other.arrival > sequence.arrival]
        return [*shares.victims(), *reversed(younger)]

    def _victims_needed(
        self, sequence: Sequence, hit: _CacheHit, num_running: Counter[Hashable], is_overdue: bool
    ) -> list[Sequence]:
        """The fewest sequences whose preemption makes room for this one. Empty if all possible victims are too few."""
        victims = self._victims_for(sequence, num_running, is_overdue)
        if not victims:
            return []
        block_tables = (victim.block_table for victim in victims if victim.block_table)
        count = self.cache.num_frees_needed(hit.local, sequence.num_target_tokens, len(self.running), block_tables)
        return victims[: count or 0]

    def _start(self, sequence: Sequence, block_table: BlockTable, hit: _CacheHit) -> None:
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=attrgetter("arrival"))
        sequence.block_table = block_table
        sequence.num_steps_blocked = 0
        sequence.blocked_at = None

        num_cached_tokens = max(hit.local.num_tokens, hit.num_external_tokens)
        sequence.num_cached_tokens = min(sequence.num_cached_tokens, num_cached_tokens)
        if self.cache.enable_prefix_caching:
            self.cache.prefix_cache.record_request(sequence.keys, hit.local)
            sequence.snapshot_positions = self.cache.plan_snapshots(
                hit.local, sequence.num_prompt_tokens, sequence.request.message_ends, num_cached_tokens
            )
        if hit.connector is None:
            self._set_running(sequence, num_cached_tokens)
            return
        sequence.status = RequestStatus.WAITING_FOR_REMOTE_KVS
        sequence.num_computed_tokens = hit.local.num_tokens
        sequence.num_external_tokens = hit.num_external_tokens
        hit.connector.start_load(sequence)

    def _set_running(self, sequence: Sequence, num_computed_tokens: int) -> None:
        sequence.status = RequestStatus.RUNNING
        sequence.num_computed_tokens = num_computed_tokens
        sequence.num_committed_tokens = num_computed_tokens
        sequence.num_external_tokens = 0


def _divide_token_budget(wanted: dict[Sequence, int], token_budget: int) -> dict[Sequence, int]:
    """Each prefill's chunk size. `wanted` has the tokens that each could take, oldest first.

    The oldest gets at least half, so it cannot starve. The rest goes to the calls that have the least left to compute,
    so that a short prompt does not wait for a long one.
    """
    left_in_call = Counter[Hashable]()
    for sequence in wanted:
        left_in_call[sequence.call] += sequence.num_remaining_tokens
    chunk_sizes = dict.fromkeys(wanted, 0)
    for oldest in islice(wanted, 1):
        chunk_sizes[oldest] = min(wanted[oldest], (token_budget + 1) // 2)
        token_budget -= chunk_sizes[oldest]
    for sequence in sorted(wanted, key=lambda sequence: (left_in_call[sequence.call], sequence.num_remaining_tokens)):
        more = min(wanted[sequence] - chunk_sizes[sequence], token_budget)
        chunk_sizes[sequence] += more
        token_budget -= more
    return chunk_sizes
