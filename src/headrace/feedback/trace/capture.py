"""What a traced server hands over: times and sizes, and nothing of any prompt. Times are in nanoseconds."""

import time
from functools import partial
from typing import NamedTuple

from pydantic import BaseModel

from headrace.core.costs import Extent, Formula, Machine
from headrace.feedback.report import Place

MAX_TRACE_SECONDS = 60
MOST_OPS = 400_000
ENGINE = "engine"

now = partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC)  # the native library's clock too


class Site(NamedTuple):
    """A place in the model where an op is called."""

    place: Place
    formula: Formula
    kernels: int  # launched for one call

    @property
    def is_collective(self) -> bool:
        return self.place.op in ("sum_ranks", "collect")


class Interval(NamedTuple):
    """On one thread, intervals nest."""

    name: str
    thread: str
    start: int
    end: int
    site: int = -1  # for the Python around an op


class Pass(NamedTuple):
    """One plan, run on the model or on its draft layer."""

    start: int
    end: int
    drafting: bool
    extents: list[Extent]
    prompt_rows: int


class OpRun(NamedTuple):
    site: int
    within: int  # the index of its pass, or -1 between passes
    rows: int
    start: int
    end: int
    work: int  # that its kernel reported; for a collective, the time that it waited
    busy: list[int]  # for each thread


class Exchange(NamedTuple):
    """An HTTP request."""

    route: str
    start: int
    sent: list[int]  # when each piece of the response left


class Suspect(NamedTuple):
    thread: str
    source: str
    cpu: int


class Tick(NamedTuple):
    """A thread woke, and then had to wait for the GIL until `resumed`."""

    woke: int
    resumed: int
    cpu: dict[str, int]  # that each Python thread used since the tick before
    suspects: list[Suspect]  # if the wait was long: the threads that could have held the GIL


class RankCapture(BaseModel):
    sites: list[Site]
    intervals: list[Interval]
    passes: list[Pass]
    ops: list[OpRun]

    def time_in(self, interval: str) -> int:
        return sum(each.end - each.start for each in self.intervals if each.name == interval)


class Capture(RankCapture):
    """The first rank's, which runs in the server's own process, with the others'."""

    start: int
    end: int
    backend: str
    machine: Machine
    followers: list[RankCapture] = []
    exchanges: list[Exchange] = []
    ticks: list[Tick] = []
