"""The cost model: how long one step of a worker takes, and what that time is spent on."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache

from headrace.core.costs import Cost, Extent
from headrace.core.options import Options
from headrace.feedback.calls import ListedCall
from headrace.feedback.outline import SAMPLED_ROW_OPS, ModelOutline
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.plan.timings import MeasuredOps
from headrace.offload.estimates import ExpertReads

# The causes of a step's time, as reports name them.
COMPUTE = "compute"
BANDWIDTH = "memory bandwidth"
COLLECTIVES = "links"
LAUNCHES = "kernel launches"
PYTHON = "Python"
DISK = "disk"

# Python's overhead, as `trace` measures it on a server CPU.
PYTHON_SECONDS_PER_STEP = 400e-6
PYTHON_SECONDS_PER_DECODE = 60e-6
# A step that streams experts takes the longer of its reads and its other work, plus this fraction of the shorter.
# In decode, reads overlap only the experts that have arrived and, through look-ahead, a part of the other ops.
DECODE_UNOVERLAPPED_FRACTION = 0.35
PREFILL_UNOVERLAPPED_FRACTION = 0.1
CONTEXT_ROUNDING_BASE = 1.04  # Context lengths are rounded to powers of this, so that most steps' costs are cached.
# Only a layer's KV owner ranks run the first op of each pair, and the other ranks wait for them. It therefore costs
# time as often as the second op runs, however few times the first rank calls it.
_OWNER_OP_TO_MERGE_OP = {"attend_stripe": "merge_stripes", "shortlist_pools": "merge_shortlists"}

SecondsByCause = dict[str, float]


@dataclass(frozen=True)
class ExpertStreaming:
    """How one rank reads its experts from disk."""

    reads: ExpertReads
    disk_bandwidth: float  # The rank's share of the machine's disk.


class StepCostModel:
    def __init__(
        self,
        outline: ModelOutline,
        options: Options,
        device: DeviceProfile,
        measured_ops: MeasuredOps | None,
        streaming: ExpertStreaming | None,
    ) -> None:
        """`outline` must be built without Layer Split, whose broadcasts are assumed to overlap with compute.

        With `measured_ops`, the roofline time of each op is corrected by its measured time on this machine.
        """
        self.streaming = streaming
        self._outline = outline
        self._device = device
        self._machine = device.machine
        self._measured_ops = measured_ops
        self._tensor_parallel_size = options.tensor_parallel_size
        self._context_parallel_size = options.context_parallel_size
        self._cached_step_seconds = cache(self._compute_step_seconds)
        self.page_fault_seconds_per_byte = measured_ops.page_fault_seconds_per_byte if measured_ops else 0.0

        calls_by_op = Counter[str]()
        for (op, _), count in outline.counts.items():
            calls_by_op[op] += count
        self._calls_per_step = dict(outline.counts)
        for op, layer in outline.counts:
            merge_op = _OWNER_OP_TO_MERGE_OP.get(op)
            if merge_op and calls_by_op[merge_op]:
                self._calls_per_step[op, layer] = calls_by_op[merge_op]

    def step_seconds(
        self, num_decodes: int, decode_context: float, num_prefill_tokens: float, prefill_start: float
    ) -> SecondsByCause:
        """Return the time of a step that mixes decoding with one chunk of prefill.

        `num_decodes` requests each decode one token, at a mean context length of `decode_context`. The chunk has
        `num_prefill_tokens` tokens and begins at position `prefill_start`.
        """
        return self._cached_step_seconds(
            num_decodes, _round_context(decode_context), math.ceil(num_prefill_tokens), _round_context(prefill_start)
        )

    def _compute_step_seconds(
        self, num_decodes: int, decode_context: int, num_prefill_tokens: int, prefill_start: int
    ) -> SecondsByCause:
        # Context parallelism divides the prefill tokens among the ranks.
        prefill_rows = math.ceil(num_prefill_tokens / self._context_parallel_size)
        num_rows = num_decodes + prefill_rows
        seconds = defaultdict[str, float](float)
        for (op, layer), listed in self._outline.calls.items():
            formula = listed.formula
            num_calls = self._calls_per_step[op, layer]
            if not formula.reads_state:
                rows = max(1, num_decodes) if (op, layer) in SAMPLED_ROW_OPS else num_rows
                self._add_op(seconds, listed, formula.cost(rows, ()), rows, num_calls, is_decode=False)
            if formula.reads_state and num_decodes:
                one = formula.cost(1, [Extent(decode_context, 1)])
                cost = Cost(
                    format=one.format,
                    operations=num_decodes * one.operations,
                    memory_bytes=num_decodes * one.memory_bytes,
                    cache_bytes=num_decodes * one.cache_bytes,
                )
                self._add_op(seconds, listed, cost, num_decodes, num_calls, is_decode=True)
            if formula.reads_state and prefill_rows:
                # Under context parallelism, each rank makes a second pass of the delta rule, for the linear map that
                # chains its part of the prompt to the other ranks' parts.
                passes = 2 if op == "delta_rule" and self._context_parallel_size > 1 else 1
                cost = formula.cost(prefill_rows, [Extent(prefill_start, prefill_rows)])
                self._add_op(seconds, listed, cost, prefill_rows, num_calls * passes, is_decode=False)
            if not self._measured_ops:  # A measured time already includes the launch.
                seconds[LAUNCHES] += num_calls * listed.num_kernels * self._device.launch_microseconds / 1e6
        seconds[COLLECTIVES] = self._collective_seconds(num_rows, num_prefill_tokens)
        seconds[PYTHON] = PYTHON_SECONDS_PER_STEP + PYTHON_SECONDS_PER_DECODE * num_decodes
        if not self.streaming:
            return seconds
        if prefill_rows:
            read_bytes = self.streaming.reads.prefill_bytes(num_rows)
            unoverlapped_fraction = PREFILL_UNOVERLAPPED_FRACTION
        else:
            read_bytes = self.streaming.reads.decode_bytes(num_decodes)
            unoverlapped_fraction = DECODE_UNOVERLAPPED_FRACTION
        return _overlap_reads(seconds, read_bytes / self.streaming.disk_bandwidth, unoverlapped_fraction)

    def _add_op(
        self, seconds: SecondsByCause, listed: ListedCall, cost: Cost, rows: int, num_calls: int, is_decode: bool
    ) -> None:
        """Add an op's time to `seconds`, under compute or bandwidth, whichever limits it."""
        compute_seconds, memory_seconds = self._machine.limits(cost)
        slowdown = self._measured_ops.slowdown(listed, rows, is_decode) if self._measured_ops else 1
        cause = COMPUTE if compute_seconds > memory_seconds else BANDWIDTH
        seconds[cause] += num_calls * slowdown * max(compute_seconds, memory_seconds)

    def _collective_seconds(self, num_rows: int, num_prefill_tokens: int) -> float:
        collectives = self._outline.collectives
        bytes_per_row = sum(listed.formula.row_bytes for listed in collectives)
        sent_bytes = num_rows * bytes_per_row * (1 - 1 / self._tensor_parallel_size)
        num_collectives = len(collectives)
        if self._context_parallel_size > 1 and num_prefill_tokens:
            # Each stateful layer also sends its recurrent state and its new KV entries to the other context ranks.
            bytes_per_peer = 0
            for key, listed in self._outline.calls.items():
                formula = listed.formula
                if formula.reads_state:
                    num_calls = self._calls_per_step[key]
                    bytes_per_peer += num_calls * (2 * formula.state_bytes + num_prefill_tokens * formula.entry_bytes)
                    num_collectives += num_calls
            sent_bytes += bytes_per_peer * (self._context_parallel_size - 1)
        return sent_bytes / self._device.link_bandwidth + num_collectives * self._device.link_microseconds / 1e6


def _overlap_reads(work: SecondsByCause, read_seconds: float, unoverlapped_fraction: float) -> SecondsByCause:
    """The longer of the reads and the other work counts in full, so that a report names it as the limit."""
    if read_seconds < sum(work.values()):
        return work | {DISK: unoverlapped_fraction * read_seconds}
    return {cause: unoverlapped_fraction * seconds for cause, seconds in work.items()} | {DISK: read_seconds}


def _round_context(num_tokens: float) -> int:
    if num_tokens < 1:
        return 0
    return round(CONTEXT_ROUNDING_BASE ** round(math.log(num_tokens, CONTEXT_ROUNDING_BASE)))
