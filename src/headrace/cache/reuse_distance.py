"""Learns how long conversations stay away, so that eviction can keep those that will be back soonest.

LRU assumes that the oldest entry is the least likely to be used next. When conversations take turns, the opposite is
true, and a cache that is slightly too small evicts each one just before it returns. So the cache measures reuse
distances, and ranks entries by their hit density, as LHD does (Beckmann, Chen and Cidon, NSDI 2018).

Distances and ages are counted in admitted requests, never in seconds.
"""

import math
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

# A conversation that has been away for this many requests is forgotten.
MAX_AGE = 1 << 16
BUCKETS_PER_DOUBLING = 3

# A bucket's counts fade over this many requests, plus a multiple of its age, since long absences are seen less often.
FADE_REQUESTS = 128
FADE_AGES = 4

# Until there are measurements, a conversation is expected to stay away for PRIOR_WAIT more requests, plus a multiple
# of its age. That gives the order of LRU. This guess weighs as much as PRIOR_RETURNS measured returns in each bucket.
PRIOR_WAIT = 12
PRIOR_WAIT_AGES = 3
PRIOR_RETURNS = 0.25


@dataclass(slots=True)
class _AgeBucket:
    """What was seen of conversations whose age was at least `start` and less than `stop`."""

    start: int
    stop: int
    num_returns: float = 0.0
    # The requests that were admitted, summed over the conversations that were away and of such an age at the time.
    num_requests_waited: float = 0.0

    @property
    def return_rate(self) -> float:
        """The probability that the next request continues one given conversation of such an age."""
        prior_requests = PRIOR_RETURNS * (PRIOR_WAIT + PRIOR_WAIT_AGES * self.start)
        return (self.num_returns + PRIOR_RETURNS) / (self.num_requests_waited + prior_requests)


class ReuseDistances:
    """The distribution of the number of requests between one turn of a conversation and its next.

    A conversation is recognised by the block hash of one page of its last prompt. That hash is remembered whether or
    not the page stays cached, like an entry of ARC's ghost lists, so misses teach as much as hits.
    """

    def __init__(self) -> None:
        num_edges = BUCKETS_PER_DOUBLING * int(math.log2(MAX_AGE)) + 1
        self._edges = sorted({0, *(round(2 ** (index / BUCKETS_PER_DOUBLING)) for index in range(num_edges))})
        self._buckets = [_AgeBucket(start, stop) for start, stop in pairwise(self._edges)]
        # A conversation is "away" until its next turn arrives. This maps the block hash of each such conversation to
        # the request count at its last admission, oldest first.
        self._last_seen: OrderedDict[int, int] = OrderedDict()
        self._last_seen_times: list[int] = []  # The same times in a list, so that they can be bisected.
        self._hit_densities: dict[int, float] = {}  # Results by bucket index, valid until the next request.

    def record(self, block_hashes: Sequence[int], num_shared_pages: int, now: int) -> bool:
        """Counts an admitted request, and returns whether it continues an earlier one.

        `block_hashes` are those of the prompt's whole pages. Its first `num_shared_pages` were in the cache already.
        """
        self._hit_densities.clear()
        self._forget_until(now - MAX_AGE)
        self._count_waiting(now)

        known_pages = (page for page in reversed(range(len(block_hashes))) if block_hashes[page] in self._last_seen)
        known_page = next(known_pages, None)
        if known_page is not None:
            last_seen = self._last_seen.pop(block_hashes[known_page])
            del self._last_seen_times[bisect_left(self._last_seen_times, last_seen)]
            self._buckets[self._bucket_index(now - 1 - last_seen)].num_returns += 1

        if block_hashes:
            # The prompt's first new page is the one to remember. Earlier pages may be a system prompt that other
            # conversations share, and later ones are more likely to be rewritten by the next turn.
            first_new_page = max(num_shared_pages, known_page or 0)
            self._last_seen[block_hashes[min(first_new_page, len(block_hashes) - 1)]] = now
            self._last_seen_times.append(now)
        return known_page is not None

    def hit_density(self, age: int) -> float:
        """The hits to expect from a conversation of this age, for each request that passes while it is kept.

        It is high for one that is about to return, lower for one that has just left, and near zero for one that has
        stayed away for longer than others ever did.
        """
        index = self._bucket_index(age)
        if index not in self._hit_densities:
            self._hit_densities[index] = self._best_hit_density(index)
        return self._hit_densities[index]

    def _best_hit_density(self, first_bucket: int) -> float:
        """Tries each age at which the cache could give up on the conversation, and returns the best hit density."""
        still_away = 1.0
        expected_hits = 0.0
        expected_requests_kept = 0.0
        best = 0.0
        for bucket in self._buckets[first_bucket:]:
            rate = bucket.return_rate
            returning = still_away * (1 - math.exp(-rate * (bucket.stop - bucket.start)))
            still_away -= returning
            expected_hits += returning
            expected_requests_kept += returning / rate
            best = max(best, expected_hits / expected_requests_kept)
        return best

    def _count_waiting(self, now: int) -> None:
        """Adds one request's wait for each conversation that is away, and fades the older counts."""
        num_at_least_this_old = len(self._last_seen_times)
        for bucket in self._buckets:
            num_older = bisect_left(self._last_seen_times, now - bucket.stop)
            fade = 1 - 1 / (FADE_REQUESTS + FADE_AGES * bucket.start)
            bucket.num_returns *= fade
            bucket.num_requests_waited = bucket.num_requests_waited * fade + num_at_least_this_old - num_older
            num_at_least_this_old = num_older

    def _forget_until(self, time: int) -> None:
        while self._last_seen_times and self._last_seen_times[0] <= time:
            del self._last_seen_times[0]
            self._last_seen.popitem(last=False)

    def _bucket_index(self, age: int) -> int:
        return bisect_right(self._edges, min(max(age, 0), MAX_AGE - 1)) - 1
