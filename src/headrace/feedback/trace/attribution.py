"""Gives every nanosecond of the engine's thread to one cause, and sets each op against the roofline."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache

from headrace.core.costs import Cost, Extent, Formula
from headrace.feedback.places import in_any_layer
from headrace.feedback.trace.capture import ENGINE, Capture, Interval, OpRun, Pass, Site

COMPUTE, MEMORY, DISPATCH, SCHEDULING = "compute", "memory traffic", "dispatch", "scheduling"
THREADS_IDLE, GIL, DISK, NO_REQUESTS = "idle: threads in ops", "idle: GIL", "idle: disk", "idle: no requests"
COLLECTIVES, RANKS = "collectives", "idle: other ranks"
UNACCOUNTED = "unaccounted"
CAUSES = (COMPUTE, MEMORY, COLLECTIVES, THREADS_IDLE, RANKS, DISPATCH, SCHEDULING, GIL, DISK, NO_REQUESTS, UNACCOUNTED)
# By the first word of an interval's name.
_CAUSE_OF = {"run": DISPATCH, "draft": DISPATCH, "call": DISPATCH, "waiting": GIL, "disk": DISK, "no": NO_REQUESTS}
_CAUSE_OF |= {"ranks": RANKS, "loan": RANKS}


@dataclass
class OpAccount:
    """One op at one place of every layer, in one phase. Times are in seconds."""

    site: Site
    phase: str
    calls: int = 0
    rows: int = 0
    seconds: float = 0.0
    least_seconds: float = 0.0  # at the roofline
    compute_seconds: float = 0.0  # of those, in calls that the multipliers limit
    idle_seconds: float = 0.0  # of the average thread
    operations: float = 0.0
    traffic_bytes: float = 0.0

    @property
    def winnable_seconds(self) -> float:
        return max(0.0, self.seconds - self.least_seconds)

    @property
    def limit(self) -> str:
        return COMPUTE if 2 * self.compute_seconds > self.least_seconds else MEMORY


@dataclass
class Accounts:
    seconds: float
    causes: Counter[str] = field(default_factory=Counter)  # nanoseconds, as in the next two
    steps: list[tuple[Interval, Counter[str]]] = field(default_factory=list)
    own: Counter[tuple[str, int]] = field(default_factory=Counter)  # by an interval's name and site, less what it holds
    ops: list[OpAccount] = field(default_factory=list)  # the most to win first

    @property
    def busy_seconds(self) -> float:
        return self.seconds - self.causes[NO_REQUESTS] / 1e9


def phase_of(run: Pass | None) -> str:
    return "between" if run is None else "draft" if run.drafting else "prefill" if run.prompt_rows else "decode"


def attribute_time(capture: Capture) -> Accounts:
    accounts, ledger = Accounts((capture.end - capture.start) / 1e9), _Ledger(capture)
    spans: list[Interval | OpRun] = [*(each for each in capture.intervals if each.thread == ENGINE), *capture.ops]
    enclosing: list[Interval] = []
    step: Counter[str] = Counter()
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        while enclosing and enclosing[-1].end <= span.start:
            enclosing.pop()
        length = span.end - span.start
        if enclosing:
            step[_cause_of(parent := enclosing[-1])] -= length
            accounts.own[parent.name, parent.site] -= length
        else:
            accounts.causes.update(step)
            step = Counter()
            if isinstance(span, Interval) and span.name == "step":
                accounts.steps.append((span, step))
        if isinstance(span, Interval):
            step[_cause_of(span)] += length
            accounts.own[span.name, span.site] += length
            enclosing.append(span)
        elif capture.sites[span.site].is_collective:
            step[RANKS] += span.work
            step[COLLECTIVES] += length - span.work
        else:
            idle = max(0, length - sum(span.busy) // len(span.busy))
            step[ledger.enter(span, idle)] += length - idle
            step[THREADS_IDLE] += idle
    accounts.causes.update(step)
    accounts.causes[UNACCOUNTED] = capture.end - capture.start - accounts.causes.total()
    accounts.ops = sorted(ledger.accounts.values(), key=lambda account: -account.winnable_seconds)
    return accounts


def _cause_of(interval: Interval) -> str:
    return _CAUSE_OF.get(interval.name.partition(" ")[0], SCHEDULING)


class _Ledger:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self.accounts: dict[tuple[object, ...], OpAccount] = {}
        # Layers have equal formulas, so a pass's cost is worked out once for all of them.
        numbers: dict[Formula, int] = defaultdict(lambda: len(numbers))
        self._formula_of = [numbers[site.formula] for site in capture.sites]
        self._formulas, self._cost = list(numbers), cache(self._work_out)
        self._kinds = [(s.place.op, in_any_layer(s.place.layer or ""), s.place.shape) for s in capture.sites]

    def enter(self, run: OpRun, idle: int) -> str:
        """Returns what limits this call."""
        phase = phase_of(self._capture.passes[run.within] if run.within >= 0 else None)
        if not (account := self.accounts.get(key := (self._kinds[run.site], phase))):
            account = self.accounts[key] = OpAccount(self._capture.sites[run.site], phase)
        cost, compute, traffic = self._cost(self._formula_of[run.site], run.within, run.rows, run.work)
        account.calls += 1
        account.rows += run.rows
        account.seconds += (run.end - run.start) / 1e9
        account.idle_seconds += idle / 1e9
        account.least_seconds += max(compute, traffic)
        account.compute_seconds += compute * (compute > traffic)
        account.operations += cost.operations
        account.traffic_bytes += cost.memory_bytes or cost.cache_bytes
        return COMPUTE if compute > traffic else MEMORY

    def _work_out(self, formula: int, within: int, rows: int, work: int) -> tuple[Cost, float, float]:
        extents = self._capture.passes[within].extents if within >= 0 else [Extent(0, rows)]
        cost = self._formulas[formula].cost(rows, extents, work)
        return cost, *self._capture.machine.limits(cost)
