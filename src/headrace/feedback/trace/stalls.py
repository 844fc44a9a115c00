"""Who held the GIL while another thread was ready to run, and who went without."""

from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

from headrace.feedback.report import Place
from headrace.feedback.trace.capture import ENGINE, Capture, Suspect, Tick

KERNEL_CALLS = "headrace/ops/native/library.py"


@dataclass(frozen=True)
class Holder:
    place: Place
    stalls: int
    seconds: float
    longest_seconds: float
    starved: list[str]  # threads that use the CPU at other times, and under half as much during its stalls


def holders(capture: Capture) -> list[Holder]:
    """The longest in all first."""
    native = sorted((run.start, run.end, run.site) for run in capture.ops)
    calls = sorted((each.start, each.end, each.site) for each in capture.intervals if each.name == "call")
    waits = sorted((each.start, each.end, -1) for each in capture.intervals if each.name == "waiting for the GIL")
    blamed: dict[str, list[tuple[Tick, str, int]]] = defaultdict(list)
    for tick in capture.ticks:
        middle = (tick.woke + tick.resumed) // 2
        # The engine did not hold it if it was waiting too, or if its kernels ran on when the wait ended.
        is_cleared = _at(waits, middle) or _at(native, tick.resumed)
        if suspects := [each for each in tick.suspects if each.thread != ENGINE or not is_cleared]:
            holder: Suspect = max(suspects, key=lambda suspect: suspect.cpu)
            during = (_at(calls, middle) or _at(native, middle)) if holder.thread == ENGINE else None
            blamed[holder.thread].append((tick, holder.source, during[2] if during else -1))
    found = [_describe(capture, thread, stalls) for thread, stalls in blamed.items()]
    return sorted(found, key=lambda holder: -holder.seconds)


def _at(intervals: list[tuple[int, int, int]], time: int) -> tuple[int, int, int] | None:
    index = bisect_right(intervals, time, key=lambda interval: interval[0]) - 1
    return intervals[index] if index >= 0 and time < intervals[index][1] else None


def _describe(capture: Capture, thread: str, stalls: list[tuple[Tick, str, int]]) -> Holder:
    waits = [tick.resumed - tick.woke for tick, _, _ in stalls]
    by_place: Counter[tuple[str, int]] = Counter()
    for wait, (_, source, site) in zip(waits, stalls, strict=True):
        by_place[source, site] += wait
    # One that is seen in a kernel call has moved on from the line that held the GIL, since that call lets go of it.
    source, site = max(by_place, key=lambda place: (not place[0].startswith(KERNEL_CALLS), by_place[place]))
    place = capture.sites[site].place if site >= 0 else Place()
    place = place.model_copy(update={"thread": thread, "source": source})
    starved = _starved(capture.ticks, {tick.woke for tick, _, _ in stalls})
    return Holder(place, len(stalls), sum(waits) / 1e9, max(waits) / 1e9, [name for name in starved if name != thread])


def _starved(ticks: list[Tick], stalled: set[int]) -> list[str]:
    """Compares each thread's use of the CPU in the ticks that ended in a stall with its use in the others."""
    cpu: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
    time: Counter[bool] = Counter()
    for before, tick in pairwise(ticks):
        cpu[tick.woke in stalled].update(tick.cpu)
        time[tick.woke in stalled] += tick.resumed - before.resumed
    return [name for name, free in cpu[False].most_common() if cpu[True][name] * time[False] < free * time[True] / 2]
