"""Decides when to add or remove a worker, for a role whose number of workers is given as a range."""

from collections.abc import Sequence

from headrace.core.disagg import Role, WorkerCount
from headrace.core.load import SchedulerStats

# The load must call for a change for this long before it is made. Shrinking waits longer, because loading a model
# again is slow and an idle worker is cheap.
GROW_SECONDS = 5.0
SHRINK_SECONDS = 120.0
# A worker is overloaded if requests wait for its memory, or if it has more than either of these.
MAX_BACKLOG_TOKENS = 2048
MAX_DECODING_REQUESTS = 64
# A worker is removed only if the rest would be below this pressure, and the block pools are below this usage.
SHRINK_PRESSURE = 0.5
SHRINK_CACHE_USAGE = 0.25


class Autoscaler:
    """Keeps `target`, the number of workers that one role should have. It moves by one worker at a time."""

    def __init__(self, role: Role, count: WorkerCount) -> None:
        self.target = count.minimum
        self._role = role
        self._count = count
        self._pending_change = 0  # The change that the load has called for since `_pending_since`: -1, 0 or 1.
        self._pending_since = 0.0

    def observe(self, loads: Sequence[SchedulerStats], now: float) -> None:
        """Updates the target from the loads of the workers that accept requests."""
        change = self._change_called_for(loads)
        if change != self._pending_change:
            self._pending_change = change
            self._pending_since = now
            return
        delay = GROW_SECONDS if change > 0 else SHRINK_SECONDS
        if change != 0 and now - self._pending_since >= delay:
            self.target = min(max(self.target + change, self._count.minimum), self._count.maximum)
            self._pending_change = 0

    def _change_called_for(self, loads: Sequence[SchedulerStats]) -> int:
        num_workers = len(loads)
        if num_workers != self.target:  # The last change has not taken effect yet.
            return 0
        total = sum(loads, SchedulerStats())
        if self._pressure(total, num_workers) > 1:
            return 1
        has_spare_worker = num_workers > 1 and self._pressure(total, num_workers - 1) < SHRINK_PRESSURE
        if has_spare_worker and total.usage < SHRINK_CACHE_USAGE:
            return -1
        return 0

    def _pressure(self, total: SchedulerStats, num_workers: int) -> float:
        """Returns the load on each of this many workers, on a scale where more than 1 means overloaded."""
        decoding = total.running / MAX_DECODING_REQUESTS if self._role == "decode" else 0
        return max(total.waiting, total.backlog / MAX_BACKLOG_TOKENS, decoding) / max(1, num_workers)
