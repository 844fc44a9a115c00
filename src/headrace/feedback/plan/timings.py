"""How much slower than their roofline a model's ops run on this machine, measured on made-up values."""

import math
import mmap
import statistics
import time
from functools import partial

from headrace.core.costs import Extent, Machine
from headrace.core.system import last_level_cache_bytes
from headrace.feedback.calls import ListedCall
from headrace.feedback.dummy_inputs import Arena, DummyInputs, cold_arena_bytes
from headrace.feedback.machine import time_call
from headrace.ops.memory import reserve
from headrace.ops.reference import Ops

SAMPLES = 5
MOST_WEIGHT_BYTES = 2 << 30  # of one call; a larger one keeps the profile's efficiencies
MOST_CONTEXT = 8192  # beyond it, an op's time is taken to grow as its roofline does
FILLED_BYTES = 64 << 20


class MeasuredOps:
    def __init__(self, ops: Ops, machine: Machine, context: int) -> None:
        self._ops, self._machine, self._context = ops, machine, min(context, MOST_CONTEXT)
        self._weights, self._state = Arena(cold_arena_bytes()), Arena(3 * last_level_cache_bytes())
        self._known: dict[tuple[str, str, int, bool], float] = {}
        self.fill_seconds = _fill_seconds() if ops.device.type == "cpu" else 0.0

    def slowdown(self, listed: ListedCall, rows: float, are_streams: bool) -> float:
        """It is measured at powers of two, the first time that each is needed."""
        if sum(matrix.shape.bytes for matrix in listed.call.matrices.values()) > MOST_WEIGHT_BYTES:
            return 1.0
        power, rest = divmod(math.log2(max(1, rows)), 1)
        below = self._at(listed, 1 << int(power), are_streams)
        return below + rest * (self._at(listed, 2 << int(power), are_streams) - below) if rest else below

    def _at(self, listed: ListedCall, rows: int, are_streams: bool) -> float:
        are_streams &= listed.formula.reads_state
        if (key := (listed.call.op, listed.call.shape, rows, are_streams)) not in self._known:
            extents = [Extent(self._context, 1)] * rows if are_streams else [Extent(max(0, self._context - rows), rows)]
            specimen = DummyInputs(listed.call, extents, self._ops)
            calls = [specimen.make_call(self._weights, self._state) for _ in range(SAMPLES + 1)]
            seconds = statistics.median([time_call(self._ops, partial(call.run, self._ops)) for call in calls][1:])
            self._known[key] = seconds / max(*self._machine.limits(listed.formula.cost(rows, extents)), 1e-12)
        return self._known[key]


def _fill_seconds() -> float:
    """For a byte of the pool that is written for the first time. In a virtual machine, that can take 2 s a gigabyte."""
    memory, started = reserve(FILLED_BYTES).numpy(), time.perf_counter()
    memory[:: mmap.PAGESIZE] = 1
    return (time.perf_counter() - started) / FILLED_BYTES
