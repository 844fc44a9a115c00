"""The one loop: schedule, run, report."""

import logging
import time
from collections.abc import Mapping

from headrace.core.errors import RankError
from headrace.core.multimodal import EncodingError, ImageEncoder
from headrace.core.plan import Runner, StepPlan
from headrace.core.request import EngineOutput, FinishReason, Request
from headrace.engine.metrics import Metrics, RequestTimes
from headrace.scheduler.scheduler import Scheduler
from headrace.scheduler.sequence import Sequence
from headrace.speculation.speculator import Speculator, num_accepted

log = logging.getLogger(__name__)

TIMED_ROWS, PACE_STEPS = 100, 8  # a step with fewer of prompts' rows says little about their pace


class Engine:
    """Not thread-safe: EngineThread owns it while a service runs."""

    def __init__(
        self,
        scheduler: Scheduler,
        worker: Runner,
        metrics: Metrics,
        speculator: Speculator | None = None,
        encoder: ImageEncoder | None = None,
    ) -> None:
        self.scheduler, self.worker, self.metrics, self.speculator = scheduler, worker, metrics, speculator
        self.use_encoder(encoder)
        self.token_seconds = 0.0  # that prompts' tokens have lately taken
        self.verdicts: list[tuple[int, int]] | None = None  # drafts verified and accepted, for whoever sets it
        self._live: dict[Request, tuple[Sequence, RequestTimes]] = {}

    @property
    def has_requests(self) -> bool:
        return bool(self._live)

    def use_encoder(self, encoder: ImageEncoder | None) -> None:
        self.encoder, self.scheduler.encoded = encoder, encoder or ()

    def add_request(self, request: Request, timing: RequestTimes | None = None) -> Sequence:
        sequence = Sequence(request)
        self._live[request] = sequence, timing or RequestTimes()
        self.scheduler.add(sequence)
        return sequence

    def abort_request(self, request: Request) -> None:
        """Does nothing to a request that has already ended."""
        if request in self._live:
            self._report(request, EngineOutput(finish_reason="abort"))

    def stop(self, error: str, keep_in_cache: bool) -> None:
        """Fails every request."""
        for request in list(self._live):
            self._report(request, EngineOutput(finish_reason="error", error=error), keep_in_cache)

    def tidy(self) -> bool:
        """Does one piece of the work that can wait until there is no other. False if there was none."""
        return self.scheduler.cache.prefix_cache.store_one()

    def step(self) -> bool:
        """False if every request waits for another worker."""
        has_encoded = self._encode(self.encoder) if self.encoder else False
        work = self.scheduler.schedule(self._propose if self.speculator else None)
        self.metrics.scheduled(
            self._live[sequence.request][1] for sequence, _ in work if not sequence.num_output_tokens
        )
        if not work:
            return has_encoded
        started = time.perf_counter()
        try:
            results = self.worker.run(StepPlan(tuple(span for _, span in work)))
        except RankError:
            raise
        except Exception as error:
            # Their state may be half advanced. Requests outside the step, and the cache, are unharmed.
            log.exception("A step failed")
            # The error's own text stays in the log, since it may quote a path or another caller's tokens.
            failure = EngineOutput(
                finish_reason="error", error=f"the step failed with {type(error).__name__}; see the log"
            )
            for sequence, _ in work:
                self._report(sequence.request, failure)
            return True
        seconds = time.perf_counter() - started
        self.scheduler.replay.observe(len(work) * all(len(span.tokens) == 1 for _, span in work), seconds)
        if (rows := sum(len(span.tokens) for _, span in work if not span.drafts)) >= len(work) + TIMED_ROWS:
            self.token_seconds += (seconds / rows - self.token_seconds) / PACE_STEPS
        if self.speculator:
            self.speculator.observe(work, results, seconds)
        for (sequence, span), result in zip(work, results, strict=True):
            self.scheduler.update_cache(sequence, span)
            if span.drafts:
                verdict = len(span.drafts), num_accepted(span, result)
                self.metrics.verified(*verdict)
                if self.verdicts is not None:
                    self.verdicts.append(verdict)
            for update in sequence.advance(span, result):
                self._report(sequence.request, update)
                if sequence.request not in self._live:
                    break
        return True

    def _encode(self, encoder: ImageEncoder) -> bool:
        """A picture is encoded only when a prompt is about to reach it, so never where the prefix cache is past it."""
        shown = (sequence for sequence in self.scheduler.running if sequence.request.images)
        wanted = [(sequence, image) for sequence in shown for _, image in sequence.images_ahead(encoder)]
        try:
            return encoder.advance([image for _, image in wanted])
        except EncodingError as error:
            log.exception("Encoding a picture failed")
            for request in {sequence.request for sequence, image in wanted if image.key == error.image.key}:
                self._report(request, EngineOutput(finish_reason="error", error=str(error)), keep_in_cache=True)
            return True

    def _propose(self, room: Mapping[Sequence, int]) -> Mapping[Sequence, tuple[int, ...]]:
        try:
            return self.speculator.propose(room) if self.speculator else {}
        except RankError:
            raise
        except Exception:
            log.exception("Drafting failed, and is switched off")  # it writes only what the step overwrites
            self.speculator = None
            return {}

    def _report(self, request: Request, update: EngineOutput, keep_in_cache: bool = False) -> None:
        if update.token is not None:
            self.metrics.token(request, update, self._live[request][1])
        # Memory is freed before the last update goes out, so whoever hears of the end also sees it free.
        if update.finish_reason:
            self._end(request, update.finish_reason, keep_in_cache or not update.error)
        try:
            reason: FinishReason | None = "stop" if request.on_output(update) else None
        except Exception:
            log.exception("A request's listener failed")
            reason = "error"
        if reason and request in self._live:
            self._end(request, reason, keep_in_cache=True)

    def _end(self, request: Request, reason: FinishReason, keep_in_cache: bool) -> None:
        sequence, timing = self._live.pop(request)
        self.scheduler.remove(sequence, keep_in_cache)
        self.metrics.ended(reason, timing, len(request.prompt), sequence.num_output_tokens)
