"""A capture in the Trace Event Format, which ui.perfetto.dev opens."""

import gzip
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from headrace.feedback.trace.attribution import phase_of
from headrace.feedback.trace.capture import ENGINE, Capture, RankCapture

MOST_THREAD_TRACKS = 4  # each repeats every op
SAME_CLOCK = 60 * 10**9

Event = dict[str, Any]


def write_timeline(captures: Mapping[str, Capture], path: Path) -> None:
    """By worker. Workers on one machine share a clock; one whose clock is far off is drawn from the same start."""
    first, numbers = min(capture.start for capture in captures.values()), count()
    events = [
        event
        for name, capture in captures.items()
        for event in _events(
            capture, name or "headrace", first if capture.start - first < SAME_CLOCK else capture.start, numbers
        )
    ]
    data = to_json({"traceEvents": events, "displayTimeUnit": "ms"})
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)


def _events(capture: Capture, worker: str, origin: int, numbers: Iterator[int]) -> Iterator[Event]:
    """Each rank is a process."""
    leader = _Process(next(numbers), origin)
    yield from _server_events(capture, leader)
    for rank, own in enumerate([capture, *capture.followers]):
        process = _Process(next(numbers), origin) if rank else leader
        yield from _rank_events(own, process)
        name = f"{worker} rank {rank}" if capture.followers else worker
        yield process.at(capture.start, "M", "process_name", args={"name": name})
        for track, number in process.tracks.items():
            yield process.at(capture.start, "M", "thread_name", tid=number, args={"name": track})


class _Process:
    def __init__(self, number: int, origin: int) -> None:
        self._number, self._origin, self.tracks = number, origin, {ENGINE: 1000 * number + 1}

    def at(self, time: int, kind: str, name: str, **more: Any) -> Event:
        return {"ph": kind, "pid": self._number + 1, "name": name, "ts": (time - self._origin) / 1e3, **more}

    def between(self, start: int, end: int, name: str, track: str, **details: Any) -> Event:
        number = self.tracks.setdefault(track, self.tracks[ENGINE] + len(self.tracks))
        return self.at(start, "X", name, dur=(end - start) / 1e3, tid=number, args=details)


def _rank_events(capture: RankCapture, process: _Process) -> Iterator[Event]:
    between = process.between
    for each in capture.intervals:
        name = f"call {capture.sites[each.site].place.op}" if each.site >= 0 else each.name
        yield between(each.start, each.end, name, each.thread)
    for run in capture.passes:
        rows, context = sum(e.rows for e in run.extents), max(e.start + e.rows for e in run.extents)
        yield between(run.start, run.end, phase_of(run), "passes", rows=rows, spans=len(run.extents), context=context)
    for op in capture.ops:
        place = (site := capture.sites[op.site]).place
        details = dict(layer=place.layer, shape=place.shape, source=place.source, rows=op.rows)
        yield between(op.start, op.end, str(place.op), ENGINE, **details)
        # A wait, like a thread's time in an op, is known as a sum, and is drawn from the op's start.
        if site.is_collective and op.work:
            yield between(op.start, op.start + op.work, "waiting for other ranks", "collectives")
        for thread, busy in enumerate(op.busy[:MOST_THREAD_TRACKS] if len(op.busy) > 1 else ()):
            if busy > 0:
                yield between(op.start, min(op.end, op.start + busy), str(place.op), f"kernel thread {thread}")


def _server_events(capture: Capture, process: _Process) -> Iterator[Event]:
    at, between = process.at, process.between
    for index, exchange in enumerate(capture.exchanges):
        own = dict(cat="request", id=index)
        yield at(exchange.start, "b", exchange.route, **own)
        yield from (at(time, "n", "sent", **own) for time in exchange.sent)
        yield at(max(exchange.sent, default=capture.end), "e", exchange.route, **own)
    threads = sorted({name for tick in capture.ticks for name in tick.cpu})
    for before, tick in zip(capture.ticks, capture.ticks[1:], strict=False):
        shares = {name: round(100 * tick.cpu.get(name, 0) / (tick.resumed - before.resumed)) for name in threads}
        yield at(before.resumed, "C", "CPU %", args=shares)
        if tick.suspects:
            stood = {suspect.thread: suspect.source for suspect in tick.suspects}
            yield between(tick.woke, tick.resumed, "GIL held", "GIL", **stood)
