"""Admission, preemption and the step's token budget."""

from bisect import insort
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from operator import attrgetter

from headrace.cache import policy
from headrace.cache.state_cache import Holding, StateCache
from headrace.cache.tree import Match
from headrace.core.load import CallQueue, Load
from headrace.core.plan import MAX_SAVES, MAX_SEQUENCES, MAX_STEP_TOKENS, Save, Span
from headrace.core.state import TENTATIVE_TOKENS
from headrace.core.tokens import common_prefix_length
from headrace.scheduler.draw_budget import within_draw_budget
from headrace.scheduler.fairness import FairQueue, Shares
from headrace.scheduler.replay import ReplayChoice
from headrace.scheduler.sequence import Sequence

# Given how many drafts each stream has room for, returns the drafts to verify.
Propose = Callable[[Mapping[Sequence, int]], Mapping[Sequence, tuple[int, ...]]]

MOST_DRAFTS = 15  # for a model with only pages; slots can take back TENTATIVE_TOKENS
# The most waiting sequences, and tokens of theirs, that one step looks up in the cache. Streams wait meanwhile.
MAX_LOOKUPS = 32
MAX_LOOKUP_TOKENS = 1 << 20
# For this many steps, the head of the queue spares live conversations in the cache, and those who have passed it.
PATIENCE_STEPS = 256


@dataclass(frozen=True)
class Limits:
    step_tokens: int = MAX_STEP_TOKENS
    # Prompt tokens in a step that also decodes. This bounds the gap between a stream's tokens.
    prefill_beside_streams: int = 128
    sequences: int = MAX_SEQUENCES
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

    def __init__(self, cache: StateCache, limits: Limits) -> None:
        self.cache, self.limits = cache, limits
        self.running: list[Sequence] = []  # oldest first, as is the next
        self.waiting: list[Sequence] = []
        self.preemptions = self._arrivals = 0
        self.replay = ReplayChoice()
        self.encoded: Container[bytes] = ()  # the pictures whose embeddings the worker has
        self._releases = 0  # How often a sequence has given up its memory.

    @property
    def reuses(self) -> bool:
        return self.cache.reuse

    def load(self) -> Load:
        backlog = 0
        counted_prompts = set()
        for sequence in self.running + self.waiting:
            prompt = id(sequence.request.prompt)
            if prompt not in counted_prompts:
                backlog += sequence.backlog
            if self.cache.reuse and sequence.request.params.prompt_logprobs is None:  # Its choices compute it once.
                counted_prompts.add(prompt)
        return Load(len(self.running), len(self.waiting), backlog, self.cache.used, self.cache.blocks)

    def queue(self) -> CallQueue:
        """What is ahead of a new call. That takes turns with the others, so each of them counts as one sequence."""
        backlogs: dict[Hashable, int] = {}
        for sequence in self.running + self.waiting:
            if not backlogs.get(sequence.call):
                backlogs[sequence.call] = sequence.backlog
        return CallQueue(len({sequence.call for sequence in self.waiting}), sum(backlogs.values()))

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = self._arrivals = self._arrivals + 1
        if sequence.request.pictures:
            others = chain(reversed(self.waiting), self.running)
            if sibling := next(filter(sequence.shares_prompt_with, others), None):
                sequence.prompt_keys = sibling.prompt_keys
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence, keep_work: bool = True) -> None:
        """Unless its state is in doubt, what it computed stays in the cache."""
        if not (holding := sequence.holding):
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        for reserved in sequence.reserved.values():
            self.cache.cancel_checkpoint(reserved)
        kept = sequence.computed * (keep_work and not sequence.awaits_state and not sequence.request.handover.lends)
        self.cache.release(holding, sequence.keys, kept, sequence.computed - sequence.settled)
        sequence.holding = None
        sequence.reserved = {}
        self._releases += 1

    def schedule(self, propose: Propose | None = None) -> list[tuple[Sequence, Span]]:
        self._make_room()
        self._admit()
        streams = [sequence for sequence in self.running if sequence.is_streaming]
        drafts = propose({stream: self._room_for_drafts(stream, len(streams)) for stream in streams}) if propose else {}
        replay = self.replay.tokens(len(streams)) if self.limits.replay_tokens is None else self.limits.replay_tokens
        work = [(stream, stream.stream_span(drafts.get(stream, ()), replay)) for stream in within_draw_budget(streams)]
        budget = self.limits.step_tokens - sum(len(span.tokens) for _, span in work)
        if streams:
            budget = min(budget, self.limits.prefill_beside_streams)
        counts = _share_out({seq: seq.ready(self.encoded) for seq in self.running if not seq.is_streaming}, budget)
        for sequence in within_draw_budget([sequence for sequence, count in counts.items() if count]):
            count = counts[sequence]
            work.append((sequence, sequence.prompt_span(count, self._saves(sequence, count))))
        return work

    def commit(self, sequence: Sequence, span: Span) -> None:
        """Gives the cache the checkpoints that a span saved, and the pages that were full before its drafts."""
        assert sequence.holding
        for position, reserved in sequence.reserved.items():
            self.cache.add_checkpoint(sequence.holding, sequence.keys, position, reserved, sequence.marks[position])
        sequence.reserved = {}
        self.cache.share_pages(sequence.holding, sequence.keys, min(span.end, len(sequence.tokens)))

    @property
    def _max_num_seqs(self) -> int:
        return min(self.limits.sequences, self.limits.step_tokens)

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        insort(self.waiting, sequence, key=attrgetter("arrival"))
        self.preemptions += 1

    def _make_room(self) -> None:
        """Gives each running sequence room for all its tokens, at the cost of the largest call or else the youngest."""
        victims: Iterator[Sequence] | None = None
        for sequence in list(self.running):
            while sequence.holding and not self.cache.grow(sequence.holding, sequence.goal):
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
        may_follow = self.cache.reuse and not takes_state and not sequence.request.handover.lends
        if may_follow and self._follows_another(sequence, match.position):
            return True
        # A call's first sequence does not wait for the cache's sake while another call runs several.
        is_outnumbered = not num_running[sequence.call] and max(num_running.values(), default=0) > 1
        is_patient = bool(self.running) and not is_overdue and not is_outnumbered
        holding = self._acquire(sequence, match, is_patient) if has_place else None
        if not holding and self._preempt_for(sequence, match, num_running, is_overdue):
            match, takes_state = self._find(sequence)
            holding = self._acquire(sequence, match, is_patient=False)
        if not holding:
            return False
        sequence.holding = holding
        sequence.awaits_state = takes_state
        num_running[sequence.call] += 1
        self._start(sequence, match)
        return True

    def _find(self, sequence: Sequence) -> tuple[Match, bool]:
        """What the cache has for it, and whether it must take the rest from another worker."""
        request = sequence.request
        match = self.cache.find(sequence.keys, sequence.restorable, request.salt)
        if sequence.awaits_state and match.position < request.handover.takes:
            return self.cache.find_pages(sequence.keys, request.handover.takes, request.salt), True
        return match, False

    def _acquire(self, sequence: Sequence, match: Match, is_patient: bool) -> Holding | None:
        """A spare page for each running sequence keeps the newcomer from being preempted as soon as it starts."""
        prompts = sum(not other.is_streaming for other in self.running) if is_patient else None
        return self.cache.acquire(match, sequence.goal, len(self.running), prompts)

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

    def _preempt_for(self, sequence: Sequence, match: Match, num_running: Counter[Hashable], is_overdue: bool) -> bool:
        """Preempts as few as make room for it, and nobody if that cannot be done."""
        if not (victims := self._victims_for(sequence, num_running, is_overdue)):
            return False
        holdings = (victim.holding for victim in victims if victim.holding)
        count = self.cache.releases_needed(match, sequence.goal, len(self.running), holdings)
        if not count:
            return False
        for victim in victims[:count]:
            self._preempt(victim)
            num_running[victim.call] -= 1
        return True

    def _start(self, sequence: Sequence, match: Match) -> None:
        sequence.steps_blocked = 0
        sequence.blocked_at = None
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=attrgetter("arrival"))
        request, sequence.computed, sequence.settled = sequence.request, match.position, match.position
        restored = request.handover.takes if sequence.awaits_state else match.position
        sequence.cached_tokens = min(sequence.cached_tokens, restored)
        if request.handover.lends:
            sequence.gives = restored
        elif self.cache.reuse:
            sequence.marks = policy.marks(
                sequence.prompt_length, request.boundaries, restored, match.shared, self.cache.layout
            )
            if match.position in sequence.marks and match.node.checkpoint is not None:
                self.cache.prefixes.touch(match.node, sequence.marks[match.position])

    def _follows_another(self, sequence: Sequence, restored: int) -> bool:
        """Whether a running prompt is about to compute more of its opening. That one then saves where they part."""
        probe, sequence.awaited = slice(restored, restored + policy.LEAST_GAIN), None
        for other in self.running:
            if (
                other.is_streaming
                or other.awaits_state
                or other.goal < probe.stop
                or other.request.salt != sequence.request.salt
                or other.keys[probe] != sequence.keys[probe]
            ):
                continue
            fork = min(_common_length(sequence, other), sequence.restorable, other.goal)
            if fork > other.computed and fork >= probe.stop and (not sequence.awaited or fork > sequence.awaited[1]):
                sequence.awaited = other, fork
        if sequence.awaited:
            leader, fork = sequence.awaited
            leader.marks[fork] = max(policy.FORK, leader.marks.get(fork, 0))
            for sibling in filter(sequence.shares_prompt_with, self.waiting):  # They need no lookups of their own.
                if sibling.request.handover == sequence.request.handover and sibling.restorable >= fork:
                    sibling.awaited = sequence.awaited
        return sequence.awaited is not None

    def _room_for_drafts(self, stream: Sequence, streams: int) -> int:
        """Drafts never preempt anyone, never outrun the reply, and leave half the step to others."""
        most = TENTATIVE_TOKENS if self.cache.layout.slot_blocks else MOST_DRAFTS
        count = min(
            most, stream.request.max_tokens - stream.generated - 1, self.limits.step_tokens // (2 * streams) - 1
        )
        return (
            count if count > 0 and stream.holding and self.cache.grow(stream.holding, len(stream.tokens) + count) else 0
        )

    def _saves(self, sequence: Sequence, count: int) -> tuple[Save, ...]:
        due = [position for position in sequence.marks if 0 < position - sequence.computed <= count]
        savings = {position: policy.saving(position, sequence.marks) for position in due}
        for position in sorted(due, key=savings.__getitem__, reverse=True)[:MAX_SAVES]:
            if reserved := self.cache.reserve_checkpoint(savings[position]):
                sequence.reserved[position] = reserved
        sequence.reserved = dict(sorted(sequence.reserved.items()))
        return tuple(Save(position, reserved[:-1]) for position, reserved in sequence.reserved.items())


def _common_length(first: Sequence, second: Sequence) -> int:
    if first.shares_prompt_with(second) and len(first.tokens) == len(first.request.prompt):
        return len(first.tokens)
    return common_prefix_length(first.keys, second.keys)


def _still_waits(sequence: Sequence) -> bool:
    if not sequence.awaited:
        return False
    leader, fork = sequence.awaited
    return leader.holding is not None and leader.computed < fork and fork in leader.marks


def _share_out(ready: dict[Sequence, int], budget: int) -> dict[Sequence, int]:
    """The oldest gets at least half, so it cannot starve. The rest goes to the calls with the least left."""
    left_in_call = Counter[Hashable]()
    for sequence in ready:
        left_in_call[sequence.call] += sequence.remaining
    counts = dict.fromkeys(ready, 0)
    for oldest in islice(ready, 1):
        counts[oldest] = min(ready[oldest], (budget + 1) // 2)
        budget -= counts[oldest]
    for sequence in sorted(ready, key=lambda sequence: (left_in_call[sequence.call], sequence.remaining)):
        more = min(ready[sequence] - counts[sequence], budget)
        counts[sequence] += more
        budget -= more
    return counts
