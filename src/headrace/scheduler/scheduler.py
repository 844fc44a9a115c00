"""Admission, preemption and the step's token budget."""

from bisect import insort
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

from headrace.cache import policy
from headrace.cache.state_cache import StateCache
from headrace.cache.tree import Match
from headrace.core.load import Load
from headrace.core.plan import MAX_SAVES, MAX_SEQUENCES, MAX_STEP_TOKENS, Save, Span
from headrace.core.state import TENTATIVE_TOKENS
from headrace.core.tokens import common_length
from headrace.scheduler.replay import ReplayChoice
from headrace.scheduler.sequence import Sequence

# Given how many drafts each stream has room for, returns the drafts to verify.
Propose = Callable[[Mapping[Sequence, int]], Mapping[Sequence, tuple[int, ...]]]

MOST_DRAFTS = 15  # for a model with only pages; slots can take back TENTATIVE_TOKENS
# Waiting requests looked at in one step. Each may search the cache and copy a state, and streams wait meanwhile.
MOST_CONSIDERED = 32
PATIENCE_STEPS = 256  # that a request waits at most, where starting would evict another's live conversation


@dataclass(frozen=True)
class Limits:
    step_tokens: int = MAX_STEP_TOKENS
    # Prompt tokens in a step that also decodes. This bounds the gap between a stream's tokens.
    prefill_beside_streams: int = 128
    sequences: int = MAX_SEQUENCES
    # Decoded tokens that may wait in the rings before the state is written. None goes by measurement.
    replay_tokens: int | None = None


class Scheduler:
    """Sequences hold memory in order of arrival: the oldest is never preempted, so it always finishes."""

    def __init__(self, cache: StateCache, limits: Limits) -> None:
        self.cache, self.limits = cache, limits
        self.running: list[Sequence] = []  # oldest first, as is the next
        self.waiting: list[Sequence] = []
        self.preemptions = self._arrivals = 0
        self.replay = ReplayChoice()
        self.encoded: Container[bytes] = ()  # the pictures whose embeddings the worker has
        self._blocked: Sequence | None = None  # found no room, and none has been freed since

    @property
    def reuses(self) -> bool:
        return self.cache.reuse

    def load(self) -> Load:
        backlog = sum(sequence.backlog for sequence in self.running + self.waiting)
        return Load(len(self.running), len(self.waiting), backlog, self.cache.used, self.cache.blocks)

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = self._arrivals = self._arrivals + 1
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
        sequence.holding, sequence.reserved, self._blocked = None, {}, None

    def schedule(self, propose: Propose | None = None) -> list[tuple[Sequence, Span]]:
        self._make_room()
        self._admit()
        streams = [sequence for sequence in self.running if sequence.is_streaming]
        drafts = propose({stream: self._room_for_drafts(stream, len(streams)) for stream in streams}) if propose else {}
        replay = self.replay.tokens(len(streams)) if self.limits.replay_tokens is None else self.limits.replay_tokens
        work = [(stream, stream.stream_span(drafts.get(stream, ()), replay)) for stream in streams]
        budget = self.limits.step_tokens - sum(len(span.tokens) for _, span in work)
        if streams:
            budget = min(budget, self.limits.prefill_beside_streams)
        counts = _share_out({seq: seq.ready(self.encoded) for seq in self.running if not seq.is_streaming}, budget)
        return work + [(seq, seq.prompt_span(count, self._saves(seq, count))) for seq, count in counts.items() if count]

    def commit(self, sequence: Sequence, span: Span) -> None:
        """Gives the cache the checkpoints that a span saved, and the pages that were full before its drafts."""
        assert sequence.holding
        for position, reserved in sequence.reserved.items():
            self.cache.add_checkpoint(sequence.holding, sequence.keys, position, reserved, sequence.marks[position])
        sequence.reserved = {}
        self.cache.share_pages(sequence.holding, sequence.keys, min(span.end, len(sequence.tokens)))

    def _make_room(self) -> None:
        """Gives each running sequence room for all its tokens, at the cost of the youngest."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if sequence.holding and self.cache.grow(sequence.holding, sequence.goal):
                index += 1
                continue
            self.remove(youngest := self.running[-1])
            insort(self.waiting, youngest, key=attrgetter("arrival"))
            self.preemptions += 1

    def _admit(self) -> None:
        """A prompt takes all its pages at once, so that two long ones cannot starve each other half-way."""
        candidates = (sequence for sequence in self.waiting if not _still_waits(sequence))
        for sequence in list(islice(candidates, MOST_CONSIDERED)):
            if len(self.running) >= min(self.limits.sequences, self.limits.step_tokens):
                break
            if sequence is self._blocked:
                sequence.steps_blocked += 1
                if sequence.steps_blocked != PATIENCE_STEPS:
                    break
            match = self.cache.find(sequence.keys, sequence.restorable, sequence.request.salt)
            handover = sequence.request.handover
            takes_state = sequence.awaits_state and match.position < handover.takes
            if takes_state:
                match = self.cache.find_pages(sequence.keys, handover.takes, sequence.request.salt)
            elif self.cache.reuse and not handover.lends and self._follows_another(sequence, match.position):
                continue
            prompts = sum(not other.is_streaming for other in self.running)
            is_patient = bool(self.running) and sequence.steps_blocked < PATIENCE_STEPS
            # A spare page for each running sequence keeps the newcomer from being preempted as soon as it starts.
            sequence.holding = self.cache.acquire(
                match, sequence.goal, len(self.running), prompts if is_patient else None
            )
            if not sequence.holding:
                self._blocked = sequence
                break
            sequence.awaits_state = takes_state
            self._start(sequence, match)

    def _start(self, sequence: Sequence, match: Match) -> None:
        self._blocked = None
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=attrgetter("arrival"))
        request, sequence.computed, sequence.settled = sequence.request, match.position, match.position
        restored = request.handover.takes if sequence.awaits_state else match.position
        sequence.cached_tokens = min(sequence.cached_tokens, restored)
        if request.handover.lends:
            sequence.gives = restored
        elif self.cache.reuse:
            sequence.marks = policy.marks(
                len(request.prompt), request.boundaries, restored, match.shared, self.cache.layout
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
                or other.request.salt != sequence.request.salt
                or other.keys[probe] != sequence.keys[probe]
            ):
                continue
            fork = min(common_length(sequence.keys.tobytes(), other.keys.tobytes()), sequence.restorable, other.goal)
            if fork > other.computed and fork >= probe.stop and (not sequence.awaited or fork > sequence.awaited[1]):
                sequence.awaited = other, fork
        if sequence.awaited:
            leader, fork = sequence.awaited
            leader.marks[fork] = max(policy.FORK, leader.marks.get(fork, 0))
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


def _still_waits(sequence: Sequence) -> bool:
    if not sequence.awaited:
        return False
    leader, fork = sequence.awaited
    return leader.holding is not None and leader.computed < fork and fork in leader.marks


def _share_out(ready: dict[Sequence, int], budget: int) -> dict[Sequence, int]:
    """The oldest gets at least half, so it cannot starve. The rest goes to the shortest, so they do not wait for it."""
    counts = dict.fromkeys(ready, 0)
    for oldest in islice(ready, 1):
        counts[oldest] = min(ready[oldest], (budget + 1) // 2)
        budget -= counts[oldest]
    for sequence in sorted(ready, key=attrgetter("remaining")):
        more = min(ready[sequence] - counts[sequence], budget)
        counts[sequence] += more
        budget -= more
    return counts
