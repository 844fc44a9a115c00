"""Measures how much slower than their roofline a model's ops run on this machine, using dummy inputs."""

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

NUM_SAMPLES = 5
MAX_WEIGHT_BYTES = 2 << 30  # A call with more weights than this is not timed, and keeps the profile's efficiencies.
MAX_CONTEXT = 8192  # Ops are timed at this context length at most. Beyond it, their time is scaled by the roofline.
PAGE_FAULT_PROBE_BYTES = 64 << 20


class MeasuredOps:
    def __init__(self, ops: Ops, machine: Machine, context_length: int, max_rows: float = math.inf) -> None:
        """A call with more than `max_rows` is taken to be as far from its roofline as one with that many."""
        self._max_rows = max_rows
        self._ops = ops
        self._machine = machine
        self._context_length = min(context_length, MAX_CONTEXT)
        self._weights = Arena(cold_arena_bytes())
        self._state = Arena(3 * last_level_cache_bytes())
        self._slowdowns: dict[tuple[str, str, int, bool], float] = {}  # Keyed by (op, shape, rows, is_decode).
        self.page_fault_seconds_per_byte = _measure_page_faults() if ops.device.type == "cpu" else 0.0

    def slowdown(self, listed: ListedCall, num_rows: float, is_decode: bool) -> float:
        """Return an op's time divided by its roofline time.

        With `is_decode`, each row belongs to a different sequence, and otherwise they are one chunk of a prompt.
        Only powers of two are measured, each when it is first needed, and other sizes are interpolated.
        """
        if sum(matrix.shape.bytes for matrix in listed.call.matrices.values()) > MAX_WEIGHT_BYTES:
            return 1.0
        power, fraction = divmod(math.log2(max(1, min(num_rows, self._max_rows))), 1)
        below = self._measure(listed, 1 << int(power), is_decode)
        if not fraction:
            return below
        above = self._measure(listed, 2 << int(power), is_decode)
        return below + fraction * (above - below)

    def _measure(self, listed: ListedCall, num_rows: int, is_decode: bool) -> float:
        is_decode = is_decode and listed.formula.reads_state  # To a stateless op, decode and prefill rows are alike.
        key = (listed.call.op, listed.call.shape, num_rows, is_decode)
        if key not in self._slowdowns:
            if is_decode:
                extents = [Extent(self._context_length, 1)] * num_rows
            else:
                extents = [Extent(max(0, self._context_length - num_rows), num_rows)]
            inputs = DummyInputs(listed.call, extents, self._ops)
            calls = [inputs.make_call(self._weights, self._state) for _ in range(1 + NUM_SAMPLES)]
            samples = [time_call(self._ops, partial(call.run, self._ops)) for call in calls]
            seconds = statistics.median(samples[1:])  # The first call is a warm-up.
            roofline_seconds = max(self._machine.limits(listed.formula.cost(num_rows, extents)))
            self._slowdowns[key] = seconds / max(roofline_seconds, 1e-12)
        return self._slowdowns[key]


def _measure_page_faults() -> float:
    """Return the seconds for each byte of memory that is written for the first time, as the block pool's is.

    In a virtual machine, those page faults can take 2 s a gigabyte.
    """
    memory = reserve(PAGE_FAULT_PROBE_BYTES).numpy()
    start = time.perf_counter()
    memory[:: mmap.PAGESIZE] = 1
    return (time.perf_counter() - start) / PAGE_FAULT_PROBE_BYTES
