"""The data that a traced server sends to `headrace trace`: times and sizes, and nothing of any prompt.

All times are in nanoseconds on the monotonic clock.
"""

import time
from functools import partial
from typing import NamedTuple

from pydantic import BaseModel

from headrace.core.costs import Extent, Formula, Machine
from headrace.core.options import Options
from headrace.feedback.report import Place

MAX_OP_CALLS = 400_000  # A trace ends by itself once all ranks together have recorded this many.
ENGINE = "engine"  # The name that captures give to the thread that runs the steps.
NO_SITE = -1
NO_PASS = -1

now = partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC)  # The native library reads the same clock.


class CallSite(NamedTuple):
    """A place in the model at which an op is called."""

    place: Place
    formula: Formula  # The cost of a call in any step.
    num_kernels: int  # How many native kernels one call launches.
    is_gguf: bool = False  # Whether it multiplies by a GGUF file's stored weights, which have kernels of their own.

    @property
    def is_collective(self) -> bool:
        return self.place.op in ("sum_ranks", "collect")


class Interval(NamedTuple):
    """A named stretch of one thread's time. Two intervals of one thread either nest or do not overlap."""

    name: str
    thread: str
    start: int
    end: int
    site: int = NO_SITE  # For a "call" interval, which is the Python around one op, the index of that op's call site.


class ModelPass(NamedTuple):
    """One plan that the model runner ran, on the model or on its MTP layer, with the sampling that followed."""

    start: int
    end: int
    drafting: bool
    extents: list[Extent]  # The position and length of each span.
    prompt_rows: int  # How many of its tokens were prefilled.


class OpRun(NamedTuple):
    """One call of an op."""

    site: int  # An index into the capture's call sites.
    pass_index: int  # An index into the capture's passes, or NO_PASS for a call between passes.
    rows: int
    start: int
    end: int
    work: int  # What the kernel reported: how many experts it read, or for a collective, how long it waited.
    busy: list[int]  # The time for which each kernel thread worked.
    disk_wait: int = 0  # The time for which the call waited for experts from disk.


class HttpRequestTimes(NamedTuple):
    """The timing of one HTTP request."""

    route: str
    start: int
    sent: list[int]  # The time at which each part of the response was sent.


class GilSuspect(NamedTuple):
    """A thread that may have held the GIL while the GIL monitor waited for it."""

    thread: str
    source: str  # The line at which the thread stood afterwards.
    cpu: int  # The CPU time that it had used since the previous sample.


class GilSample(NamedTuple):
    """One measurement by the GIL monitor, whose thread woke at `woke` and got the GIL at `resumed`."""

    woke: int
    resumed: int
    cpu: dict[str, int]  # The CPU time that each Python thread had used since the previous sample.
    suspects: list[GilSuspect]  # This is empty unless the wait was long.


class RankCapture(BaseModel):
    """What one rank recorded."""

    sites: list[CallSite]
    intervals: list[Interval]
    passes: list[ModelPass]
    ops: list[OpRun]

    def time_in(self, interval_name: str) -> int:
        """Returns the total length of the intervals with this name."""
        return sum(interval.end - interval.start for interval in self.intervals if interval.name == interval_name)


class ServedModel(BaseModel):
    """What a worker runs, so that a report on a URL can name the model and suggest other flags."""

    location: str  # A MODEL that means it in any working directory of the worker's machine.
    options: Options
    is_gguf: bool
    is_packed: bool
    supports_int8_kv_cache: bool
    weight_bytes: int  # The first rank's, with the experts that are on disk.
    max_memory_bytes: int  # The largest --memory for which its machine has room just now.


class Capture(RankCapture):
    """What one worker recorded: the capture of its driver rank, which also runs the engine, and its other ranks'.

    A pipeline's driver runs no op and measures no machine. Its `stages` have those.
    """

    start: int
    end: int
    backend: str
    is_native: bool = False
    machine: Machine
    core_share: float = 1.0  # Of the time in which the engine's thread was ready to run, the share that it had a core.
    served: ServedModel | None = None  # A stage has none of its own.
    followers: list[RankCapture] = []
    requests: list[HttpRequestTimes] = []
    gil_samples: list[GilSample] = []
    stages: list["StageCapture"] = []
    lost_stages: list[int] = []  # The stages that died or were replaced during the trace.


class StageCapture(Capture):
    """What one pipeline stage's ranks recorded, on the clock of the stage's own machine."""

    index: int
    host: str
    first_layer: int
    last_layer: int
    clock_offset: int = 0  # How far that clock is ahead of the driver's.


Capture.model_rebuild()
