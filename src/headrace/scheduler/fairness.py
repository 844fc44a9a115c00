"""Fairness between calls. A call is one request to the API: all of its `n` choices, or its whole batch of prompts.

A call's share is the larger of its fractions of the running places and of the pool's blocks, as in dominant resource
fairness. A waiting sequence preempts only calls whose share is larger than its own call's will be. Each preemption
therefore lowers the largest share involved, and two calls cannot keep preempting each other.
"""

import heapq
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from headrace.cache.kv_cache_manager import KVCacheManager
from headrace.core.state import PAGE_TOKENS
from headrace.scheduler.sequence import Sequence


@dataclass
class _Usage:
    """What one call holds. The pages of a prompt that its choices share are counted once."""

    sequences: list[Sequence] = field(default_factory=list)  # Oldest first.
    blocks: list[int] = field(default_factory=list)  # For each sequence, what it and the older ones hold together.
    prompts: set[int] = field(default_factory=set)


class Shares:
    """The calls' shares at one moment."""

    def __init__(self, running: Iterable[Sequence], cache: KVCacheManager, max_num_seqs: int) -> None:
        self._cache = cache
        self._max_num_seqs = max_num_seqs
        self._calls: dict[Hashable, _Usage] = {}
        for sequence in running:
            usage = self._calls.setdefault(sequence.call, _Usage())
            usage.blocks.append(self._blocks_with(usage, sequence))
            usage.sequences.append(sequence)
            usage.prompts.add(id(sequence.request.prompt))

    def after_admitting(self, sequence: Sequence) -> float:
        """The share that the sequence's call would have if the sequence were admitted."""
        usage = self._calls.get(sequence.call, _Usage())
        return self._share(len(usage.sequences) + 1, self._blocks_with(usage, sequence))

    def victims(self, above: float = 0.0) -> Iterator[Sequence]:
        """The order of preemption: always the youngest sequence of the call that has the largest share left.

        Every call keeps its oldest sequence, and loses no more once its share is down to `above`.
        """
        entries = []
        for usage in self._calls.values():
            for index in range(1, len(usage.sequences)):
                share = self._share(index + 1, usage.blocks[index])
                if share > above:
                    entries.append((share, usage.sequences[index]))
        entries.sort(key=lambda entry: (entry[0], entry[1].arrival), reverse=True)
        return (sequence for _, sequence in entries)

    def oldest_of_each_call(self) -> list[Sequence]:
        """The one sequence of each call that `victims` leaves out, oldest first."""
        return [usage.sequences[0] for usage in self._calls.values()]

    def _share(self, sequences: int, blocks: int) -> float:
        return max(sequences / self._max_num_seqs, blocks / self._cache.num_blocks)

    def _blocks_with(self, usage: _Usage, sequence: Sequence) -> int:
        blocks = self._cache.layout.blocks_for(sequence.num_target_tokens)
        if self._cache.enable_prefix_caching and id(sequence.request.prompt) in usage.prompts:
            blocks -= min(len(sequence.request.prompt), sequence.num_target_tokens) // PAGE_TOKENS
        return blocks + (usage.blocks[-1] if usage.blocks else 0)


class FairQueue:
    """The order of admission in one step: the call with the fewest running sequences first, and the oldest on a tie."""

    def __init__(self, waiting: Iterable[Sequence], num_running: Counter[Hashable]) -> None:
        """The caller keeps `num_running`, which counts each call's running sequences, up to date."""
        self._num_running = num_running
        self._queues: dict[Hashable, deque[Sequence]] = {}
        for sequence in waiting:
            self._queues.setdefault(sequence.call, deque()).append(sequence)
        self._heap = [self._entry(queue) for queue in self._queues.values()]
        heapq.heapify(self._heap)

    def __iter__(self) -> Iterator[Sequence]:
        while self._heap:
            _, _, queue = heapq.heappop(self._heap)
            yield queue.popleft()
            if queue:
                heapq.heappush(self._heap, self._entry(queue))

    def skip_call(self, sequence: Sequence) -> None:
        """Leaves out the rest of the call whose sequence has just been given."""
        self._queues[sequence.call].clear()

    def _entry(self, queue: deque[Sequence]) -> tuple[int, int, deque[Sequence]]:
        return self._num_running[queue[0].call], queue[0].arrival, queue
