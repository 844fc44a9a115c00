"""Admission, preemption and the step's token budget."""

from collections import deque
from dataclasses import dataclass

from headrace.cache.state_cache import StateCache
from headrace.core.plan import MAX_SEQUENCES, MAX_STEP_TOKENS, Span
from headrace.scheduler.sequence import Sequence


@dataclass(frozen=True)
class Limits:
    step_tokens: int = MAX_STEP_TOKENS
    # Prompt tokens in a step that also decodes. This bounds the gap between a stream's tokens.
    prefill_beside_streams: int = 128
    sequences: int = MAX_SEQUENCES


class Scheduler:
    """Sequences hold memory in order of arrival: the oldest is never preempted, so it always finishes."""

    def __init__(self, cache: StateCache, limits: Limits) -> None:
        self.cache, self.limits = cache, limits
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()  # all younger than those running
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.holding else self.waiting).remove(sequence)
        self.cache.release(sequence.holding)

    def schedule(self) -> list[tuple[Sequence, Span]]:
        self._make_room()
        self._admit()
        streams = [sequence for sequence in self.running if sequence.pending == 1 and sequence.generated]
        prompts = [sequence for sequence in self.running if sequence.pending > 1 or not sequence.generated]
        budget = self.limits.step_tokens - len(streams)
        if streams:
            budget = min(budget, self.limits.prefill_beside_streams)
        counts = dict.fromkeys(streams, 1) | _share_out(prompts, budget)
        return [(sequence, sequence.next_span(count)) for sequence, count in counts.items() if count]

    def _make_room(self) -> None:
        """Gives each running sequence room for all its tokens, at the cost of the youngest, which starts again."""
        index = 0
        while index < len(self.running):
            if self.cache.grow(self.running[index].holding, len(self.running[index].tokens)):
                index += 1
                continue
            youngest = self.running.pop()
            self.cache.release(youngest.holding)
            youngest.computed = 0
            self.waiting.appendleft(youngest)
            self.preemptions += 1

    def _admit(self) -> None:
        """A prompt takes all its pages at once, so that two long ones cannot starve each other half-way."""
        most = min(self.limits.sequences, self.limits.step_tokens)
        while self.waiting and len(self.running) < most:
            sequence = self.waiting[0]
            # A spare page for each running sequence keeps the newcomer from being preempted as soon as it starts.
            if not self.cache.grow(sequence.holding, len(sequence.tokens), spare=len(self.running)):
                break
            self.running.append(self.waiting.popleft())


def _share_out(prompts: list[Sequence], budget: int) -> dict[Sequence, int]:
    """The oldest gets at least half, so it cannot starve. The rest goes to the shortest, so they do not wait for it."""
    counts = dict.fromkeys(prompts, 0)
    if prompts:
        counts[prompts[0]] = min(prompts[0].pending, (budget + 1) // 2)
        budget -= counts[prompts[0]]
    for sequence in sorted(prompts, key=lambda sequence: sequence.pending):
        more = min(sequence.pending - counts[sequence], budget)
        counts[sequence] += more
        budget -= more
    return counts
