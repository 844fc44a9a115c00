"""Statistics of how busy one engine is, or several together."""

from dataclasses import dataclass, replace
from typing import Protocol


@dataclass(frozen=True, slots=True)
class SchedulerStats:
    running: int = 0  # The requests that hold blocks.
    waiting: int = 0
    backlog: int = 0  # The prompt tokens that running and waiting requests have yet to compute.
    used_blocks: int = 0
    blocks: int = 0
    cached_blocks: int = 0  # The blocks that only the prefix cache holds.

    def __add__(self, other: "SchedulerStats") -> "SchedulerStats":
        return SchedulerStats(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))

    @property
    def requests(self) -> int:
        return self.running + self.waiting

    @property
    def usage(self) -> float:
        return self.used_blocks / max(1, self.blocks)


@dataclass(frozen=True, slots=True)
class MemoryUse:
    """The bytes that a model has for each use, summed over its processes and devices."""

    weights: int = 0
    expert_cache: int = 0
    scratch: int = 0  # For a step's activations, for images, and for KV state on its way to or from elsewhere.
    # The last three are the block pool.
    requests: int = 0
    prefix_cache: int = 0
    free: int = 0

    def __add__(self, other: "MemoryUse") -> "MemoryUse":
        return MemoryUse(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))

    def under_load(self, load: SchedulerStats) -> "MemoryUse":
        """Splits an idle engine's `free` bytes among requests, the prefix cache and free blocks, as in `load`."""
        requests = self.free * load.used_blocks // max(1, load.blocks)
        prefix_cache = self.free * load.cached_blocks // max(1, load.blocks)
        return replace(self, requests=requests, prefix_cache=prefix_cache, free=self.free - requests - prefix_cache)


@dataclass(frozen=True, slots=True)
class CallQueue:
    """What is ahead of a new call. A call's `n` choices, or its batch of prompts, count as one request here."""

    waiting: int = 0
    backlog: int = 0  # The prompt tokens that they have yet to compute.


@dataclass(frozen=True, slots=True)
class ExpertCacheStats:
    """What an expert cache has done since its start, or in some interval."""

    queries: int = 0  # Each expert that a layer needs in a step counts once.
    hits: int = 0  # The queries for which nothing was read, not even ahead of time.
    read_bytes: int = 0
    wait_seconds: float = 0.0  # The time for which steps had nothing to compute until a read ended.
    forward_passes: float = 0.0  # Each MoE layer that begins adds its share of one, so this grows during a step.

    def __add__(self, other: "ExpertCacheStats") -> "ExpertCacheStats":
        return ExpertCacheStats(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))

    def __sub__(self, other: "ExpertCacheStats") -> "ExpertCacheStats":
        return ExpertCacheStats(*(getattr(self, name) - getattr(other, name) for name in self.__slots__))


class StatsSource(Protocol):
    """What the metrics read from: one engine's scheduler, or a front end's dispatcher."""

    @property
    def preemptions(self) -> int: ...

    @property
    def enable_prefix_caching(self) -> bool:
        """Whether prefix caching is enabled."""

    def load(self) -> SchedulerStats:
        """This may be called on any thread."""
