"""Works out from the GIL monitor's samples which threads held the GIL for long, and which threads they starved."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from headrace.feedback.report import Place
from headrace.feedback.trace.capture import ENGINE, NO_SITE, Capture, GilSample, Interval, OpRun

NATIVE_CALL_SOURCE = "headrace/ops/native/library.py"  # Native kernels are called from this file, without the GIL.


@dataclass(frozen=True)
class GilHolder:
    """A thread that kept the GIL monitor waiting, with the totals of those waits."""

    place: Place  # The thread, and the line and op at which it held the GIL for longest.
    num_stalls: int
    seconds: float
    longest_seconds: float
    starved: list[str]  # The threads that used less than half of their usual CPU time during these stalls.


class _Stall(NamedTuple):
    """One long wait for the GIL, with where its holder stood."""

    sample: GilSample
    source: str
    site: int  # The call site of the op that the engine was in, if the engine was the holder.

    @property
    def nanoseconds(self) -> int:
        return self.sample.resumed - self.sample.woke


def gil_holders(capture: Capture) -> list[GilHolder]:
    """Blames each long wait on the suspect that used the most CPU time. The worst holder comes first."""
    ops = sorted(capture.ops, key=lambda run: run.start)
    intervals = sorted(capture.intervals, key=lambda interval: interval.start)
    op_calls = [interval for interval in intervals if interval.name == "call"]
    engine_waits = [interval for interval in intervals if interval.name == "waiting for the GIL"]

    stalls_by_thread: dict[str, list[_Stall]] = defaultdict(list)
    for sample in capture.gil_samples:
        middle = (sample.woke + sample.resumed) // 2
        suspects = sample.suspects
        # The engine was not the holder if it was waiting too, or if its kernels were still running when the wait ended.
        if _event_at(engine_waits, middle) or _event_at(ops, sample.resumed):
            suspects = [suspect for suspect in suspects if suspect.thread != ENGINE]
        if not suspects:
            continue
        holder = max(suspects, key=lambda suspect: suspect.cpu)
        site = NO_SITE
        if holder.thread == ENGINE:
            op = _event_at(op_calls, middle) or _event_at(ops, middle)
            site = op.site if op else NO_SITE
        stalls_by_thread[holder.thread].append(_Stall(sample, holder.source, site))
    holders = [_summarize(capture, thread, stalls) for thread, stalls in stalls_by_thread.items()]
    return sorted(holders, key=lambda holder: -holder.seconds)


def _event_at(events: Sequence[Interval | OpRun], time: int) -> Interval | OpRun | None:
    """Returns the event that was in progress at `time`. The events must be in order and must not overlap."""
    index = bisect_right(events, time, key=lambda event: event.start) - 1
    return events[index] if index >= 0 and time < events[index].end else None


def _summarize(capture: Capture, thread: str, stalls: list[_Stall]) -> GilHolder:
    time_by_place: Counter[tuple[str, int]] = Counter()
    for stall in stalls:
        time_by_place[stall.source, stall.site] += stall.nanoseconds
    # A native call releases the GIL, so a thread that was seen in one had already left the line that held it.
    python_places = [(source, site) for source, site in time_by_place if not source.startswith(NATIVE_CALL_SOURCE)]
    source, site = max(python_places or time_by_place, key=lambda place: time_by_place[place])
    place = Place() if site == NO_SITE else capture.sites[site].place
    starved = _starved_threads(capture.gil_samples, {stall.sample.woke for stall in stalls})
    return GilHolder(
        place=place.model_copy(update={"thread": thread, "source": source}),
        num_stalls=len(stalls),
        seconds=time_by_place.total() / 1e9,
        longest_seconds=max(stall.nanoseconds for stall in stalls) / 1e9,
        starved=[name for name in starved if name != thread],
    )


def _starved_threads(samples: list[GilSample], stall_times: set[int]) -> list[str]:
    """Returns the threads whose rate of CPU use in the stalled samples is under half of that in the other samples."""
    stalled_cpu: Counter[str] = Counter()
    normal_cpu: Counter[str] = Counter()
    stalled_time = 0
    normal_time = 0
    for previous, sample in pairwise(samples):
        if sample.woke in stall_times:
            stalled_cpu.update(sample.cpu)
            stalled_time += sample.resumed - previous.resumed
        else:
            normal_cpu.update(sample.cpu)
            normal_time += sample.resumed - previous.resumed
    # The two rates are cross-multiplied, because either time may be zero.
    return [name for name, cpu in normal_cpu.most_common() if stalled_cpu[name] * normal_time < cpu * stalled_time / 2]
