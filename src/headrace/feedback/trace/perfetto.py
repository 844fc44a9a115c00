"""Writes captures as a timeline in Chrome's Trace Event Format, which ui.perfetto.dev opens."""

import gzip
from collections.abc import Iterator, Mapping
from itertools import count, pairwise
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from headrace.feedback.trace.attribution import phase_of
from headrace.feedback.trace.capture import ENGINE, NO_SITE, Capture, RankCapture

MAX_THREAD_TRACKS = 4  # Each kernel thread's track repeats every op, so only the first few are drawn.
# Captures that start within this many nanoseconds of the first one are taken to share its clock.
SAME_CLOCK_NANOSECONDS = 60 * 10**9

TraceEvent = dict[str, Any]


def write_timeline(captures: Mapping[str, Capture], path: Path) -> None:
    """Writes one timeline of these captures, whose keys are the workers' names.

    Workers on one machine share a clock. A worker on another machine does not, so it is drawn as starting at time 0.
    A pipeline's stages are drawn on their driver's clock.
    """
    first_start = min(capture.start for capture in captures.values())
    process_numbers = count()
    events: list[TraceEvent] = []
    for name, capture in captures.items():
        shares_clock = capture.start - first_start < SAME_CLOCK_NANOSECONDS
        origin = first_start if shares_clock else capture.start
        name = name or "headrace"
        events += _worker_events(capture, f"{name} driver" if capture.stages else name, origin, process_numbers)
        for stage in capture.stages:
            events += _worker_events(stage, f"{name} stage {stage.index}", origin + stage.clock_offset, process_numbers)
    data = to_json({"traceEvents": events, "displayTimeUnit": "ms"})
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)


class _ProcessTimeline:
    """Makes the events of one process of the timeline, and gives each of its tracks a thread id."""

    def __init__(self, number: int, origin: int) -> None:
        """`origin` is the time that is drawn as 0."""
        self._pid = number + 1
        self._origin = origin
        self.track_ids = {ENGINE: 1000 * number + 1}

    def event(self, time: int, phase: str, name: str, **fields: Any) -> TraceEvent:
        """`phase` is the format's event type: "M" is metadata, "C" a counter, and "b", "n" and "e" are async."""
        return {"ph": phase, "pid": self._pid, "name": name, "ts": (time - self._origin) / 1e3, **fields}

    def bar(self, start: int, end: int, name: str, track: str, **details: Any) -> TraceEvent:
        """Returns a complete event, which is drawn as a bar on the named track."""
        track_id = self.track_ids.setdefault(track, self.track_ids[ENGINE] + len(self.track_ids))
        return self.event(start, "X", name, dur=(end - start) / 1e3, tid=track_id, args=details)


def _worker_events(capture: Capture, worker: str, origin: int, process_numbers: Iterator[int]) -> Iterator[TraceEvent]:
    """Draws each of a worker's ranks as a process. Requests and the GIL belong to the driver rank's."""
    for rank, rank_capture in enumerate([capture, *capture.followers]):
        process = _ProcessTimeline(next(process_numbers), origin)
        if rank == 0:
            yield from _request_events(capture, process)
            yield from _gil_events(capture, process)
        yield from _rank_events(rank_capture, process)
        name = f"{worker} rank {rank}" if capture.followers else worker
        yield process.event(capture.start, "M", "process_name", args={"name": name})
        for track, track_id in process.track_ids.items():
            yield process.event(capture.start, "M", "thread_name", tid=track_id, args={"name": track})


def _rank_events(capture: RankCapture, process: _ProcessTimeline) -> Iterator[TraceEvent]:
    for interval in capture.intervals:
        name = interval.name if interval.site == NO_SITE else f"call {capture.sites[interval.site].place.op}"
        yield process.bar(interval.start, interval.end, name, interval.thread)

    for model_pass in capture.passes:
        yield process.bar(
            model_pass.start,
            model_pass.end,
            phase_of(model_pass),
            "passes",
            rows=sum(extent.rows for extent in model_pass.extents),
            spans=len(model_pass.extents),
            context=max(extent.start + extent.rows for extent in model_pass.extents),
        )

    for run in capture.ops:
        site = capture.sites[run.site]
        op = str(site.place.op)
        details = dict(layer=site.place.layer, shape=site.place.shape, source=site.place.source, rows=run.rows)
        yield process.bar(run.start, run.end, op, ENGINE, **details)
        # A collective's wait and a thread's busy time are known only as totals, so they are drawn from the op's start.
        if site.is_collective and run.work:
            yield process.bar(run.start, run.start + run.work, "waiting for other ranks", "collectives")
        if len(run.busy) > 1:
            for thread, busy in enumerate(run.busy[:MAX_THREAD_TRACKS]):
                if busy > 0:
                    yield process.bar(run.start, min(run.end, run.start + busy), op, f"kernel thread {thread}")


def _request_events(capture: Capture, process: _ProcessTimeline) -> Iterator[TraceEvent]:
    for index, request in enumerate(capture.requests):
        identity = dict(cat="request", id=index)
        yield process.event(request.start, "b", request.route, **identity)
        for time in request.sent:
            yield process.event(time, "n", "sent", **identity)
        yield process.event(max(request.sent, default=capture.end), "e", request.route, **identity)


def _gil_events(capture: Capture, process: _ProcessTimeline) -> Iterator[TraceEvent]:
    """Draws each Python thread's CPU use as a counter, and each long wait for the GIL as a bar."""
    threads = sorted({thread for sample in capture.gil_samples for thread in sample.cpu})
    for previous, sample in pairwise(capture.gil_samples):
        elapsed = sample.resumed - previous.resumed
        percentages = {thread: round(100 * sample.cpu.get(thread, 0) / elapsed) for thread in threads}
        yield process.event(previous.resumed, "C", "CPU %", args=percentages)
        if sample.suspects:
            sources = {suspect.thread: suspect.source for suspect in sample.suspects}
            yield process.bar(sample.woke, sample.resumed, "GIL held", "GIL", **sources)
