"""A capture in the Trace Event Format, which ui.perfetto.dev opens."""

import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from headrace.feedback.trace.accounts import phase_of
from headrace.feedback.trace.capture import ENGINE, Capture

MOST_THREAD_TRACKS = 4  # each repeats every op

Event = dict[str, Any]


def write_timeline(capture: Capture, path: Path) -> None:
    data = to_json({"traceEvents": list(_events(capture)), "displayTimeUnit": "ms"})
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)


def _events(capture: Capture) -> Iterator[Event]:
    tracks = {ENGINE: 1}

    def at(time: int, kind: str, name: str, **more: Any) -> Event:
        return {"ph": kind, "pid": 1, "name": name, "ts": (time - capture.start) / 1e3, **more}

    def between(start: int, end: int, name: str, track: str, **details: Any) -> Event:
        return at(
            start, "X", name, dur=(end - start) / 1e3, tid=tracks.setdefault(track, len(tracks) + 1), args=details
        )

    for each in capture.intervals:
        name = f"call {capture.sites[each.site].place.op}" if each.site >= 0 else each.name
        yield between(each.start, each.end, name, each.thread)
    for run in capture.passes:
        rows, context = sum(e.rows for e in run.extents), max(e.start + e.rows for e in run.extents)
        yield between(run.start, run.end, phase_of(run), "passes", rows=rows, spans=len(run.extents), context=context)
    for op in capture.ops:
        place = capture.sites[op.site].place
        details = dict(layer=place.layer, shape=place.shape, source=place.source, rows=op.rows)
        yield between(op.start, op.end, str(place.op), ENGINE, **details)
        # A thread's time in an op is known as a sum, and is drawn from the op's start.
        for thread, busy in enumerate(op.busy[:MOST_THREAD_TRACKS] if len(op.busy) > 1 else ()):
            if busy > 0:
                yield between(op.start, min(op.end, op.start + busy), str(place.op), f"kernel thread {thread}")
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
    yield at(capture.start, "M", "process_name", args={"name": "headrace"})
    yield from (at(capture.start, "M", "thread_name", tid=tid, args={"name": name}) for name, tid in tracks.items())
