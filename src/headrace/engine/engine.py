"""The one loop: schedule, run, report."""

import logging

from headrace.core.plan import StepPlan, Worker
from headrace.core.request import FinishReason, Request, Update
from headrace.engine.metrics import Metrics, Timing
from headrace.scheduler.scheduler import Scheduler
from headrace.scheduler.sequence import Sequence

log = logging.getLogger(__name__)


class Engine:
    """Not thread-safe: EngineThread owns it while a service runs."""

    def __init__(self, scheduler: Scheduler, worker: Worker, metrics: Metrics) -> None:
        self.scheduler, self.worker, self.metrics = scheduler, worker, metrics
        self._live: dict[Request, tuple[Sequence, Timing]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._live)

    def add(self, request: Request, timing: Timing | None = None) -> None:
        sequence = Sequence(request)
        self._live[request] = sequence, timing or Timing()
        self.scheduler.add(sequence)

    def abort(self, request: Request) -> None:
        """Does nothing to a request that has already ended."""
        if request in self._live:
            self._report(request, Update(finish_reason="abort"))

    def fail_all(self, error: str) -> None:
        for request in list(self._live):
            self._report(request, Update(finish_reason="error", error=error))

    def step(self) -> None:
        work = self.scheduler.schedule()
        self.metrics.scheduled()
        try:
            results = self.worker.run(StepPlan(tuple(span for _, span in work)))
        except Exception as error:
            # Their state may be half advanced. Requests outside the step are unharmed.
            log.exception("A step failed")
            for sequence, _ in work:
                self._report(sequence.request, Update(finish_reason="error", error=f"the step failed: {error!r}"))
            return
        for (sequence, span), result in zip(work, results, strict=True):
            if update := sequence.advance(span, result):
                self._report(sequence.request, update)

    def _report(self, request: Request, update: Update) -> None:
        if update.token is not None:
            self.metrics.token(request, self._live[request][1])
        # Memory is freed before the last update goes out, so whoever hears of the end also sees it free.
        if update.finish_reason:
            self._end(request, update.finish_reason)
        try:
            reason: FinishReason | None = "stop" if request.listener(update) else None
        except Exception:
            log.exception("A request's listener failed")
            reason = "error"
        if reason and request in self._live:
            self._end(request, reason)

    def _end(self, request: Request, reason: FinishReason) -> None:
        sequence, timing = self._live.pop(request)
        self.scheduler.remove(sequence)
        self.metrics.ended(reason, timing)
