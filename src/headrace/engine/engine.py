"""The engine's loop: schedule a batch, submit it to the executor, and turn its results into outputs."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakSet

from headrace.core.errors import RankError, StateLostError
from headrace.core.hooks import Hooks
from headrace.core.load import ExpertCacheStats
from headrace.core.multimodal import EncodingError, ImageEncoder
from headrace.core.plan import Executor, Span, SpanResult, StepPlan, StepResult
from headrace.core.request import EngineOutput, FinishReason, PromptProgress, Request
from headrace.engine.metrics import Metrics, RequestTimes
from headrace.scheduler.scheduler import ScheduledBatch, Scheduler
from headrace.scheduler.sequence import Sequence
from headrace.speculation.speculator import Proposal, Speculator, num_accepted

log = logging.getLogger(__name__)

MIN_TIMED_PREFILL_TOKENS = 100  # A step with fewer prefill tokens says little about the speed of prefill.
AVERAGED_STEPS = 8
# Between two steps, the KV connectors may copy for this share of the last step's time.
CONNECTOR_TIME_SHARE = 0.25
IDLE_CONNECTOR_SECONDS = 0.02  # They get this long at a time when there is nothing to run.
# An aborted request's span of at least this many tokens leaves a running step. A shorter one finishes, which is quick,
# and keeps the request's state for the prefix cache.
MIN_INTERRUPTED_TOKENS = 32
# A request fails once this many of its batches have been lost with no token in between, since it may be the cause.
MAX_STATE_LOSSES = 3
PARTIAL_PROGRESS_SECONDS = 1.0  # Within a step that streams experts, a prefill's progress is reported this often.


@dataclass
class _RequestState:
    sequence: Sequence
    times: RequestTimes
    num_state_losses: int = 0  # How often a batch that it was in has been lost since its last token.


class _SubmittedBatch(NamedTuple):
    batch: ScheduledBatch
    plan: StepPlan
    proposal: Proposal | None
    future: Future[StepResult]
    submitted_at: float
    wait_seconds_before: float  # The expert cache's total wait for the disk when the batch was submitted.


class Engine:
    """Not thread-safe: an EngineThread owns it while a service runs. `engine/builder.py` assembles one."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        metrics: Metrics,
        speculator: Speculator | None,
        encoder: ImageEncoder | None,
        hooks: Hooks,
        read_expert_stats: Callable[[], ExpertCacheStats] | None = None,
    ) -> None:
        """`read_expert_stats` is given if the model's experts are streamed from disk."""
        self.scheduler = scheduler
        self.executor = executor
        self.metrics = metrics
        self.speculator = speculator
        self.encoder = encoder
        self.hooks = hooks
        self.token_seconds = 0.0  # A running average of the time that one prefill token takes.
        self.expert_stats = ExpertCacheStats()
        self.last_progress_at = 0.0  # The last time at which a running step was seen to advance.
        self._read_expert_stats = read_expert_stats
        # Other threads set these two, and the engine's thread reads them in the middle of a step.
        self._is_shutdown_requested = False
        self._abort_requested = WeakSet[Request]()
        self._batches_by_plan: dict[int, ScheduledBatch] = {}  # The batches in flight, by the ids of their plans.
        self._expert_stats_lock = threading.Lock()
        self._requests: dict[Request, _RequestState] = {}
        self._in_flight: deque[_SubmittedBatch] = deque()
        self._passes_before_step = 0.0  # The expert cache's `forward_passes` when the last batch was submitted.
        self._partial_progress_at = 0.0
        self._last_step_seconds = 0.0
        self._last_finished_at = 0.0
        self._draft_results: list[tuple[int, int]] | None = None

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    def add_request(self, request: Request, times: RequestTimes | None = None) -> Sequence:
        with self.hooks.span("add"):
            sequence = Sequence(request)
            self._requests[request] = _RequestState(sequence, times or RequestTimes())
            self.scheduler.add_request(sequence)
            return sequence

    def abort_request(self, request: Request) -> None:
        """Does nothing to a request that has already ended."""
        state = self._requests.get(request)
        if state is None:
            return
        with self.hooks.span("abort"):
            if state.sequence.is_in_flight:
                state.sequence.is_aborted = True
            else:
                self._emit(request, EngineOutput(finish_reason="abort"))

    def interrupt(self, request: Request | None = None) -> None:
        """Asks the running step to drop a request's long span early. Without a request, it asks that of every span.

        The caller must then have `abort_request` or `stop` called. This is the one method that any thread may call.
        It affects only steps that stream experts, which can take minutes.
        """
        if request is None:
            self._is_shutdown_requested = True
        else:
            self._abort_requested.add(request)

    def poll_cancelled(self, plan: StepPlan) -> list[int]:
        """The executor calls this, on any thread, as a step advances. Returns the indices of the spans to drop."""
        self.last_progress_at = time.monotonic()
        self._record_expert_stats()
        batch = self._batches_by_plan.get(id(plan), [])
        if self.executor.max_concurrent_batches == 1:  # Then this is the engine's thread, and the only running batch.
            self._report_partial_progress(batch)
        return [
            index
            for index, (sequence, span) in enumerate(batch)
            if len(span.tokens) >= MIN_INTERRUPTED_TOKENS
            and (self._is_shutdown_requested or sequence.request in self._abort_requested)
        ]

    def stop(self, error: str, keep_in_cache: bool) -> None:
        """Fails every request. `keep_in_cache` is False if the engine stops because something has broken."""
        try:
            while keep_in_cache and self._in_flight:
                self._finish_batch(self._in_flight.popleft())  # A sequence in flight could not keep its state.
        except Exception:
            log.exception("Finishing a batch failed")
            keep_in_cache = False
        while self._in_flight:
            self._in_flight.popleft().future.exception()  # This waits, since the batch still writes to its blocks.
        self._batches_by_plan.clear()
        for request in list(self._requests):
            try:
                self._emit(request, EngineOutput(finish_reason="error", error=error), keep_in_cache)
            except Exception:
                log.exception("Freeing a request failed")
                keep_in_cache = False

    def take_draft_results(self) -> list[tuple[int, int]]:
        """The drafts verified and accepted, for each sequence and step. None are recorded before the first call."""
        results = self._draft_results or []
        self._draft_results = []
        return results

    def tidy(self) -> bool:
        """Lets the KV connectors work while there are no requests. Returns False once they have nothing left to do."""
        with self.hooks.span("tidy"):
            while self._in_flight:
                self._finish_batch(self._in_flight.popleft())  # It has the later chunks of requests that have failed.
            return self._poll_executor() and self._poll_connectors(IDLE_CONNECTOR_SECONDS, may_block=True)

    def step(self) -> bool:
        """Returns False if there was nothing to do, because every request waits for another worker."""
        with self.hooks.span("step"):
            if not self._poll_executor():
                return False
            with self.hooks.span("schedule"):
                self.scheduler.admit()
            has_encoded = self._encode_images(self.encoder) if self.encoder else False
            has_submitted = self._submit_batch()
            if not self._in_flight:
                # A connector that ends its work may let a sequence run, so any work of theirs calls for another step.
                is_busy = has_encoded or self.scheduler.has_deferred_sequences
                return self._poll_connectors(IDLE_CONNECTOR_SECONDS, may_block=not is_busy) or is_busy
            if not has_submitted or len(self._in_flight) == self.executor.max_concurrent_batches:
                self._finish_batch(self._in_flight.popleft())
            self._poll_connectors(CONNECTOR_TIME_SHARE * self._last_step_seconds, may_block=False)
            return True

    def _poll_executor(self) -> bool:
        """Returns whether plans can run."""
        status = self.executor.poll()
        if status == "state lost":
            self._recompute_everything()
        return status == "ready"

    def _recompute_everything(self) -> None:
        """Every request goes back to the queue with its output so far, and will go on with the same tokens."""
        self._in_flight.clear()
        self._batches_by_plan.clear()
        lost = [state for state in self._requests.values() if state.sequence.is_in_flight]
        self.scheduler.forget_all_state()
        for state in lost:
            state.num_state_losses += 1
            if state.sequence.is_aborted:
                self._emit(state.sequence.request, EngineOutput(finish_reason="abort"))
            elif state.num_state_losses >= MAX_STATE_LOSSES:
                message = f"a pipeline stage failed {MAX_STATE_LOSSES} times while it ran this request; see the log"
                self._emit(state.sequence.request, EngineOutput(finish_reason="error", error=message))

    def _poll_connectors(self, seconds: float, may_block: bool) -> bool:
        is_active = False
        for connector in self.scheduler.connectors:
            is_active |= connector.poll(seconds, may_block)
        return is_active

    def _submit_batch(self) -> bool:
        with self.hooks.span("schedule"):
            proposal = self._propose_drafts()
            batch = self.scheduler.schedule(proposal.draft_tokens if proposal else {})
        prefills = (self._requests[sequence.request] for sequence, _ in batch if not sequence.num_output_tokens)
        starting = [state for state in prefills if state.times.started is None]
        self.metrics.scheduled(state.times for state in starting)
        for state in starting:
            self._report_progress(state.sequence, state.sequence.num_computed_tokens)
        if not batch:
            return False
        submitted_at = time.perf_counter()
        wait_seconds_before = self.expert_stats.wait_seconds
        self._passes_before_step = self.expert_stats.forward_passes
        self._partial_progress_at = submitted_at
        plan = StepPlan(tuple(span for _, span in batch))
        self._batches_by_plan[id(plan)] = batch
        future = self.executor.submit(plan)
        self._in_flight.append(_SubmittedBatch(batch, plan, proposal, future, submitted_at, wait_seconds_before))
        return True

    def _propose_drafts(self) -> Proposal | None:
        if self.speculator is None:
            return None
        try:
            return self.speculator.propose(self.scheduler.allocate_draft_slots(), is_executor_idle=not self._in_flight)
        except StateLostError:
            return None
        except RankError:
            raise
        except Exception:
            # No request is harmed, because the draft layer writes only what the next step overwrites.
            log.exception("Drafting failed, and is switched off")
            self.speculator = None
            return None

    def _finish_batch(self, submitted: _SubmittedBatch) -> None:
        batch = submitted.batch
        try:
            results = submitted.future.result()
        except StateLostError:
            return  # The next step hears of it from the executor, and takes all batches back.
        except RankError:
            raise
        except Exception as error:
            # The batch's state may be half advanced. Other requests, and the prefix cache, are unharmed.
            log.exception("A step failed")
            # The error's own text stays in the log, since it may quote a path or another caller's tokens.
            message = f"the step failed with {type(error).__name__}; see the log"
            for sequence, _ in batch:
                if sequence.request in self._requests:
                    self._emit(sequence.request, EngineOutput(finish_reason="error", error=message))
            return
        finally:
            del self._batches_by_plan[id(submitted.plan)]
        # With several batches in flight, this one's own time began when the previous one came back.
        now = time.perf_counter()
        seconds = now - max(submitted.submitted_at, self._last_finished_at)
        self._last_finished_at = now
        self._record_step_time(batch, seconds)
        self._record_expert_stats()
        if self.speculator and submitted.proposal and not any(result.error for result in results):
            disk_seconds = min(seconds, self.expert_stats.wait_seconds - submitted.wait_seconds_before)
            self.speculator.observe(submitted.proposal, batch, results, seconds, disk_seconds)
        for (sequence, span), result in zip(batch, results, strict=True):
            self._process_result(sequence, span, result)

    def _record_step_time(self, batch: ScheduledBatch, seconds: float) -> None:
        self._last_step_seconds = seconds
        is_plain_decode = all(len(span.tokens) == 1 for _, span in batch)
        self.scheduler.replay_tuner.observe(len(batch) if is_plain_decode else 0, seconds)
        if not is_plain_decode:
            num_tokens = sum(len(span.tokens) for _, span in batch if not span.drafts)
            if num_tokens >= len(batch) + MIN_TIMED_PREFILL_TOKENS:
                self.token_seconds += (seconds / num_tokens - self.token_seconds) / AVERAGED_STEPS

    def _record_expert_stats(self) -> None:
        if self._read_expert_stats:
            with self._expert_stats_lock:
                stats = self._read_expert_stats()
                self.metrics.streamed_experts(stats - self.expert_stats)
                self.expert_stats = stats

    def _process_result(self, sequence: Sequence, span: Span, result: SpanResult) -> None:
        request = sequence.request
        if request not in self._requests:
            return  # It has failed in an earlier chunk, while this one was in flight.
        if result.error:
            self._drop_request(sequence, result.error)
            return
        self.scheduler.update_from_output(sequence, span)
        if sequence.is_aborted:
            if not sequence.is_in_flight:
                self._emit(request, EngineOutput(finish_reason="abort"))
            return
        if not sequence.num_output_tokens:
            self._report_progress(sequence, sequence.num_computed_tokens)
        if span.drafts:
            accepted = num_accepted(span, result)
            self.metrics.verified(len(span.drafts), accepted)
            if self._draft_results is not None:
                self._draft_results.append((len(span.drafts), accepted))
        for output in sequence.take_outputs(span, result):
            self._emit(request, output)
            if request not in self._requests:
                break

    def _report_progress(self, sequence: Sequence, num_processed: int) -> None:
        request = sequence.request
        started = self._requests[request].times.started
        if request.on_progress is None or started is None:
            return
        time_ms = round(1000 * (time.monotonic() - started))
        progress = PromptProgress(sequence.num_prompt_tokens, sequence.num_cached_tokens, num_processed, time_ms)
        try:
            request.on_progress(progress)
        except Exception:
            log.exception("A request's progress callback failed")

    def _report_partial_progress(self, batch: ScheduledBatch) -> None:
        """One chunk can take minutes when experts are streamed, so it counts in proportion to the layers passed."""
        now = time.perf_counter()
        if now - self._partial_progress_at < PARTIAL_PROGRESS_SECONDS:
            return
        self._partial_progress_at = now
        fraction = self.expert_stats.forward_passes - self._passes_before_step
        for sequence, span in batch:
            if not sequence.num_output_tokens:
                self._report_progress(sequence, min(span.start + int(fraction * len(span.tokens)), span.end - 1))

    def _drop_request(self, sequence: Sequence, error: str) -> None:
        """Ends a request whose span has dropped out of a step, which has left its own state half written."""
        self.scheduler.keep_last_snapshot(sequence)
        if sequence.request in self._abort_requested:
            output = EngineOutput(finish_reason="abort")
        elif self._is_shutdown_requested:
            output = EngineOutput(finish_reason="error", error="the engine has stopped")
        else:
            output = EngineOutput(finish_reason="error", error=error)
        self._emit(sequence.request, output, keep_in_cache=False)

    def _encode_images(self, encoder: ImageEncoder) -> bool:
        """An image is encoded only when a prefill is about to reach it, so never if it lies within a cache hit."""
        lookahead = self.scheduler.config.max_num_batched_tokens
        wanted = [
            (sequence, placeholder.image)
            for sequence in self.scheduler.running
            if sequence.request.images
            for placeholder in sequence.images_ahead(encoder, lookahead)
        ]
        try:
            return encoder.advance([image for _, image in wanted])
        except EncodingError as error:
            log.exception("Encoding an image failed")
            failure = EngineOutput(finish_reason="error", error=str(error))
            for sequence in {sequence for sequence, image in wanted if image.key == error.image.key}:
                if not sequence.is_in_flight:  # One in flight wants the image again, and fails then.
                    self._emit(sequence.request, failure, keep_in_cache=True)
            return True

    def _emit(self, request: Request, output: EngineOutput, keep_in_cache: bool | None = None) -> None:
        """Hands an output to the request's callback. By default, a request keeps its state unless it fails."""
        if keep_in_cache is None:
            keep_in_cache = not output.error
        if output.token is not None:
            state = self._requests[request]
            state.num_state_losses = 0
            self.metrics.token(request, output, state.times)
        # Blocks are freed before the last output goes out, so whoever hears of the end also sees them free.
        if output.finish_reason:
            self._finish_request(request, output.finish_reason, keep_in_cache)
        reason: FinishReason | None = None
        try:
            if request.on_output(output):
                reason = "stop"
        except Exception:
            log.exception("A request's output callback failed")
            reason = "error"
        if reason and request in self._requests:
            self._finish_request(request, reason, keep_in_cache=True)

    def _finish_request(self, request: Request, reason: FinishReason, keep_in_cache: bool) -> None:
        state = self._requests.pop(request)
        keep_in_cache = keep_in_cache and not state.sequence.is_in_flight
        try:
            self.scheduler.finish_request(state.sequence, keep_in_cache)
        except Exception:
            # The engine is about to stop, but `stop` no longer knows of this request.
            request.on_output(EngineOutput(finish_reason="error", error="the engine has stopped"))
            raise
        self.metrics.ended(reason, state.times, len(request.prompt), state.sequence.num_output_tokens)
