"""The cost model: how long a worker's step takes, and what it spends that time on."""

import math
from collections import defaultdict
from functools import cache

from headrace.core.costs import Cost, Extent
from headrace.core.options import Options
from headrace.feedback.calls import ListedCall
from headrace.feedback.outline import SAMPLED_ROW_OPS, ModelOutline
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.plan.timings import MeasuredOps

COMPUTE, BANDWIDTH, LINKS, LAUNCHES, PYTHON = "compute", "memory bandwidth", "links", "kernel launches", "Python"
STEP_SECONDS, SPAN_SECONDS = 400e-6, 60e-6  # of Python, as `trace` shows them on a server's core
# A layer's state is kept by some ranks while the others wait, so the first of each pair runs as often as the second.
_IN_TURNS = {"attend_stripe": "merge_stripes", "shortlist_pools": "merge_shortlists"}
CONTEXT_STEP = 1.04  # contexts are rounded to its powers, so that steps repeat

Seconds = dict[str, float]  # by cause


class StepCostModel:
    def __init__(
        self, outline: ModelOutline, options: Options, device: DeviceProfile, timings: MeasuredOps | None
    ) -> None:
        """`outline` is without Layer Split, whose broadcasts are taken to hide behind compute."""
        self._outline, self._device, self._machine, self._timings = outline, device, device.machine, timings
        self._tensor, self._context = options.tensor_parallel_size, options.context_parallel_size
        by_op = defaultdict[str, int](int)
        for (op, _), count in outline.counts.items():
            by_op[op] += count
        self._counts = {kind: by_op[_IN_TURNS.get(kind[0], "")] or count for kind, count in outline.counts.items()}
        self._known = cache(self._step)
        self.fill_seconds = timings.fill_seconds if timings else 0.0

    def step(self, streams: int, context: float, rows: float = 0, start: float = 0) -> Seconds:
        """Seconds by cause, for some streams at a mean context, beside `rows` of prompts from about `start` on."""
        return self._known(streams, _rounded(context), math.ceil(rows), _rounded(start))

    def _step(self, streams: int, context: int, prompt_rows: int, start: int) -> Seconds:
        device, own_rows = self._device, math.ceil(prompt_rows / self._context)
        rows, seconds = streams + own_rows, defaultdict[str, float](float)
        for kind, listed in self._outline.calls.items():
            formula, count = listed.formula, self._counts[kind]
            if not formula.reads_state:
                own = max(1, streams) if kind in SAMPLED_ROW_OPS else rows
                self._add(seconds, listed, formula.cost(own, ()), own, False, count)
            if formula.reads_state and streams:
                one = formula.cost(1, [Extent(context, 1)])
                self._add(seconds, listed, Cost(one.format, *(streams * x for x in one[1:])), streams, True, count)
            if formula.reads_state and own_rows:
                # A piece of a prompt also works out the map that chains it to the others'.
                times = count * (2 if kind[0] == "delta_rule" and self._context > 1 else 1)
                self._add(seconds, listed, formula.cost(own_rows, [Extent(start, own_rows)]), own_rows, False, times)
            if not self._timings:
                seconds[LAUNCHES] += count * listed.num_kernels * device.launch_microseconds / 1e6
        sent = rows * sum(each.formula.row_bytes for each in self._outline.collectives) * (1 - 1 / self._tensor)
        exchanges = len(self._outline.collectives)
        if self._context > 1 and prompt_rows:
            stateful = [
                (each.formula, self._counts[k]) for k, each in self._outline.calls.items() if each.formula.reads_state
            ]
            sent += sum(n * (2 * f.state_bytes + prompt_rows * f.entry_bytes) for f, n in stateful) * (
                self._context - 1
            )
            exchanges += sum(count for _, count in stateful)
        seconds[LINKS] = sent / device.link_bandwidth + exchanges * device.link_microseconds / 1e6
        seconds[PYTHON] = STEP_SECONDS + SPAN_SECONDS * streams
        return seconds

    def _add(self, seconds: Seconds, listed: ListedCall, cost: Cost, rows: int, are_streams: bool, times: int) -> None:
        arithmetic, traffic = self._machine.limits(cost)
        slowdown = self._timings.slowdown(listed, rows, are_streams) if self._timings else 1
        seconds[COMPUTE if arithmetic > traffic else BANDWIDTH] += times * slowdown * max(arithmetic, traffic)


def _rounded(tokens: float) -> int:
    return round(CONTEXT_STEP ** round(math.log(tokens, CONTEXT_STEP))) if tokens >= 1 else 0
