"""Attributes every nanosecond of the engine's thread to one cause, and compares each op's time with the roofline."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cache

from headrace.core.costs import Cost, Extent, Formula
from headrace.feedback.places import in_any_layer
from headrace.feedback.trace.capture import ENGINE, NO_PASS, CallSite, Capture, Interval, ModelPass, OpRun

# The causes, as reports name them. docs/feedback.md says what each one covers.
COMPUTE = "compute"
MEMORY = "memory traffic"
COLLECTIVES = "collectives"
THREADS_IDLE = "idle: threads in ops"
RANKS = "idle: other ranks"
STAGES = "idle: other stages"
DISPATCH = "dispatch"
SCHEDULING = "scheduling"
GIL = "idle: GIL"
DISK = "idle: disk"
EXPERT_READS = "idle: experts from disk"
NO_REQUESTS = "idle: no requests"
UNACCOUNTED = "unaccounted"
CAUSES = (
    COMPUTE,
    MEMORY,
    COLLECTIVES,
    THREADS_IDLE,
    RANKS,
    STAGES,
    DISPATCH,
    SCHEDULING,
    GIL,
    DISK,
    EXPERT_READS,
    NO_REQUESTS,
    UNACCOUNTED,
)

# A tuned kernel reaches about this share of a peak. Loads, conversions and the ends of its loops take the rest.
TUNED_SHARE = 0.8

# The cause of an interval's self time, by the interval's name. That of any other interval is SCHEDULING.
_CAUSE_BY_INTERVAL = {
    "run": DISPATCH,
    "draft": DISPATCH,
    "call": DISPATCH,
    "waiting for the GIL": GIL,
    "disk read": DISK,
    "disk write": DISK,
    "disk read beside streams": DISK,
    "disk write beside streams": DISK,
    "no requests": NO_REQUESTS,
    "ranks finish": RANKS,
    "loan is late": RANKS,
    "wait for stages": STAGES,
}


@dataclass
class OpTotals:
    """The sums over all calls of one op at the same place in every decoder layer, in one phase such as decode."""

    site: CallSite  # The first of those places.
    phase: str
    calls: int = 0
    rows: int = 0
    seconds: float = 0.0
    least_seconds: float = 0.0  # The time that the calls would take at the roofline.
    tuned_seconds: float = 0.0  # The time that they would take in a tuned kernel.
    compute_bound_seconds: float = 0.0  # The part of `least_seconds` that comes from compute-bound calls.
    idle_seconds: float = 0.0  # The time for which the average kernel thread had no work during the calls.
    operations: float = 0.0
    traffic_bytes: float = 0.0

    @staticmethod
    def sum(parts: Sequence["OpTotals"]) -> "OpTotals":
        """Adds up several totals of one phase. The sum has the site of the first."""
        _site, _phase, *amounts = fields(OpTotals)
        sums = {amount.name: sum(getattr(part, amount.name) for part in parts) for amount in amounts}
        return OpTotals(parts[0].site, parts[0].phase, **sums)

    @property
    def format_name(self) -> str:
        return self.site.formula.format.name.lower()

    @property
    def roofline_share(self) -> float:
        return self.least_seconds / self.seconds

    @property
    def gain_seconds(self) -> float:
        """The time that a tuned kernel can be expected to save."""
        return max(0.0, self.seconds - self.tuned_seconds)

    @property
    def winnable_seconds(self) -> float:
        """The time that would be saved if the op reached the roofline."""
        return max(0.0, self.seconds - self.least_seconds)

    @property
    def limit(self) -> str:
        """Whether the op is mostly compute-bound or mostly memory-bound."""
        return COMPUTE if 2 * self.compute_bound_seconds > self.least_seconds else MEMORY


@dataclass
class TimeAttribution:
    """Where the engine thread's time went during one capture. The counters are in nanoseconds."""

    seconds: float  # The length of the capture.
    causes: Counter[str] = field(default_factory=Counter)
    steps: list[tuple[Interval, Counter[str]]] = field(default_factory=list)  # Each step, with its own time by cause.
    # The time of intervals less that of the intervals and ops nested in them, by the interval's name and call site.
    self_times: Counter[tuple[str, int]] = field(default_factory=Counter)
    ops: list[OpTotals] = field(default_factory=list)  # The op with the most time to save comes first.

    @property
    def busy_seconds(self) -> float:
        """The time in which the engine had requests to work on."""
        return self.seconds - self.causes[NO_REQUESTS] / 1e9


def phase_of(model_pass: ModelPass | None) -> str:
    """Returns the phase that reports file an op under. None stands for an op that ran between passes."""
    if model_pass is None:
        return "between"
    if model_pass.drafting:
        return "draft"
    return "prefill" if model_pass.prompt_rows else "decode"


def attribute_time(capture: Capture) -> TimeAttribution:
    """Walks the nested intervals and ops of the engine's thread, and gives each one's self time to its cause."""
    attribution = TimeAttribution(seconds=(capture.end - capture.start) / 1e9)
    op_totals = _OpTotalsBuilder(capture)
    events: list[Interval | OpRun] = [interval for interval in capture.intervals if interval.thread == ENGINE]
    events += capture.ops
    events.sort(key=lambda event: (event.start, -event.end))  # An interval comes before everything nested in it.

    open_intervals: list[Interval] = []
    causes: Counter[str] = Counter()  # The time of the current outermost event, which is usually a step.
    for event in events:
        while open_intervals and open_intervals[-1].end <= event.start:
            open_intervals.pop()
        duration = event.end - event.start
        if open_intervals:
            parent = open_intervals[-1]
            causes[_cause_of(parent)] -= duration
            attribution.self_times[parent.name, parent.site] -= duration
        else:
            attribution.causes.update(causes)
            causes = Counter()
            if isinstance(event, Interval) and event.name == "step":
                attribution.steps.append((event, causes))

        if isinstance(event, Interval):
            causes[_cause_of(event)] += duration
            attribution.self_times[event.name, event.site] += duration
            open_intervals.append(event)
        elif capture.sites[event.site].is_collective:
            waited = event.work
            causes[RANKS] += waited
            causes[COLLECTIVES] += duration - waited
        else:
            if event.disk_wait:
                causes[EXPERT_READS] += event.disk_wait
                duration -= event.disk_wait
            idle = max(0, duration - sum(event.busy) // len(event.busy))
            limit = op_totals.add(event, idle)
            causes[limit] += duration - idle
            causes[THREADS_IDLE] += idle
    attribution.causes.update(causes)
    attribution.causes[UNACCOUNTED] = capture.end - capture.start - attribution.causes.total()
    attribution.ops = sorted(op_totals.totals.values(), key=lambda totals: -totals.winnable_seconds)
    return attribution


def _cause_of(interval: Interval) -> str:
    return _CAUSE_BY_INTERVAL.get(interval.name, SCHEDULING)


class _OpTotalsBuilder:
    """Adds up op calls by their op, their place in a decoder layer, their shape and their phase."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        # No change to a kernel wins back the time for which other programs had its core.
        self._tuned_share = TUNED_SHARE * (capture.core_share if capture.is_native else 1)
        self.totals: dict[tuple[object, ...], OpTotals] = {}
        self._site_keys = [
            (site.place.op, in_any_layer(site.place.layer or ""), site.place.shape) for site in capture.sites
        ]
        # Most layers have equal cost formulas, so costs are cached. A formula's number is quicker to hash than it is.
        self._formulas: list[Formula] = list(dict.fromkeys(site.formula for site in capture.sites))
        numbers = {formula: number for number, formula in enumerate(self._formulas)}
        self._formula_numbers = [numbers[site.formula] for site in capture.sites]
        self._cached_roofline = cache(self._roofline)

    def add(self, run: OpRun, idle_nanoseconds: int) -> str:
        """Adds one call. Returns COMPUTE or MEMORY, whichever limits that call."""
        phase = phase_of(None if run.pass_index == NO_PASS else self._capture.passes[run.pass_index])
        key = (self._site_keys[run.site], phase)
        if key not in self.totals:
            self.totals[key] = OpTotals(self._capture.sites[run.site], phase)
        totals = self.totals[key]
        cost, compute_seconds, memory_seconds = self._cached_roofline(
            self._formula_numbers[run.site], run.pass_index, run.rows, run.work
        )
        totals.calls += 1
        totals.rows += run.rows
        totals.seconds += (run.end - run.start - run.disk_wait) / 1e9
        totals.idle_seconds += idle_nanoseconds / 1e9
        totals.least_seconds += max(compute_seconds, memory_seconds)
        usable_share = self._capture.machine.usable_share(totals.format_name)
        totals.tuned_seconds += max(compute_seconds / usable_share, memory_seconds) / self._tuned_share
        totals.operations += cost.operations
        totals.traffic_bytes += cost.memory_bytes or cost.cache_bytes
        if compute_seconds > memory_seconds:
            totals.compute_bound_seconds += compute_seconds
            return COMPUTE
        return MEMORY

    def _roofline(self, formula_number: int, pass_index: int, rows: int, work: int) -> tuple[Cost, float, float]:
        """Returns a call's cost, and the seconds that its arithmetic and its memory traffic need on this machine."""
        extents = [Extent(0, rows)] if pass_index == NO_PASS else self._capture.passes[pass_index].extents
        cost = self._formulas[formula_number].cost(rows, extents, work)
        return cost, *self._capture.machine.limits(cost)
