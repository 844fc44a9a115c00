"""What an op must compute and move in a step, and how long a machine needs for that at the least."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from headrace.core.plan import Span
from headrace.core.state import Format


class Extent(NamedTuple):
    """All that a span's cost depends on."""

    start: int
    rows: int
    settles: bool = True  # whether it writes the recurrent state

    @staticmethod
    def of(span: Span) -> "Extent":
        return Extent(span.start, len(span.tokens), span.unsettled < len(span.tokens))


class Cost(NamedTuple):
    format: Format
    operations: float  # a multiplication and an addition are two
    memory_bytes: float  # weights and state, which a step meets once and so finds in no cache
    cache_bytes: float  # activations


@dataclass(frozen=True)
class Formula:
    """An op's cost at one place in a model, for any step."""

    format: Format = Format.FLOAT32
    row_operations: int = 0
    row_bytes: int = 0
    weight_bytes: int = 0
    state_bytes: int = 0  # for each span
    rewrites_state: bool = False
    # Each row takes `chosen` of the experts.
    expert_bytes: int = 0
    experts: int = 0
    chosen: int = 0
    # A row reads the entries before it: none unless there are more than the least, and no more than the most.
    entry_operations: int = 0
    entry_bytes: int = 0
    tokens_per_entry: int = 1
    least_entries: int = 0
    most_entries: int = 0  # 0 is no limit

    @property
    def reads_state(self) -> bool:
        return bool(self.state_bytes or self.entry_bytes)

    def cost(self, rows: int, extents: Sequence[Extent], experts_read: int = 0) -> Cost:
        """Without `experts_read`, it supposes that every expert is as likely as any other."""
        operations, memory = float(rows * self.row_operations), float(self.weight_bytes)
        if self.experts:
            expected = self.experts * (1 - (1 - self.chosen / self.experts) ** rows)
            memory += self.expert_bytes * (experts_read or expected)
        for start, count, settles in extents if self.reads_state else ():
            memory += self.state_bytes * (1 + (settles and self.rewrites_state))
            if self.entry_bytes:
                read = self._entries_read(start + count) - self._entries_read(start)
                operations += read * self.entry_operations
                memory += min(read, (start + count) // self.tokens_per_entry) * self.entry_bytes
        return Cost(self.format, operations, memory, rows * self.row_bytes)

    def _entries_read(self, tokens: int) -> int:
        """By all of a sequence's first rows together."""
        size, first = self.tokens_per_entry, (self.least_entries + 1) * self.tokens_per_entry
        full = max(first, self.most_entries * size) if self.most_entries else tokens + 1  # the first row at the limit

        def uncapped(rows: int) -> int:
            whole, rest = divmod(rows + 1, size)
            return size * whole * (whole - 1) // 2 + rest * whole

        growing = uncapped(min(tokens, full - 1)) - uncapped(min(tokens, first - 1))
        return growing + max(0, tokens - full + 1) * self.most_entries


@dataclass(frozen=True)
class Machine:
    """Measured rates, for all threads together."""

    memory_bytes_per_second: float
    cache_bytes_per_second: float
    operations_per_second: dict[str, float]  # by the format's name in lower case

    def limits(self, cost: Cost) -> tuple[float, float]:
        """The seconds that the arithmetic needs, and those that the traffic needs. At best they overlap wholly."""
        traffic = max(cost.memory_bytes / self.memory_bytes_per_second, cost.cache_bytes / self.cache_bytes_per_second)
        return cost.operations / self.operations_per_second[cost.format.name.lower()], traffic
