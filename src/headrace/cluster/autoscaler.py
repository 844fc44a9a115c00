"""When a pool grows or shrinks."""

from collections.abc import Sequence

from headrace.core.disagg import Role, WorkerCount
from headrace.core.load import SchedulerStats

GROW_SECONDS, SHRINK_SECONDS = 5.0, 120.0  # that the reason must last: loading a model is slow, and idling is cheap
# A worker has a queue if requests wait for its memory, or beyond these.
QUEUED_TOKENS = 2048  # four of the largest steps
QUEUED_STREAMS = 64


class Autoscaler:
    """One pool's. It changes by one worker at a time."""

    def __init__(self, role: Role, count: WorkerCount) -> None:
        self._role, self._count, self.target = role, count, count.minimum
        self._trend, self._since = 0, 0.0

    def observe(self, loads: Sequence[SchedulerStats], now: float) -> None:
        """`loads` are of the workers that take requests."""
        total, size = sum(loads, SchedulerStats()), len(loads)
        if size != self.target:  # the last change has yet to show
            trend = 0
        elif self._pressure(total, size) > 1:
            trend = 1
        else:
            trend = -1 if size > 1 and self._pressure(total, size - 1) < 0.5 and total.usage < 0.25 else 0
        if trend != self._trend:
            self._trend, self._since = trend, now
        elif trend and now - self._since >= (GROW_SECONDS if trend > 0 else SHRINK_SECONDS):
            self.target, self._trend = min(max(self.target + trend, self._count.minimum), self._count.maximum), 0

    def _pressure(self, total: SchedulerStats, workers: int) -> float:
        streams = total.running / QUEUED_STREAMS if self._role == "decode" else 0
        return max(total.waiting, total.backlog / QUEUED_TOKENS, streams) / max(1, workers)
