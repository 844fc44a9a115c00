"""Takes each of a front end's requests through its stages on the workers.

A stage is sent only once the stage before it has started, so no worker holds blocks for KV state whose sender is
itself still waiting for blocks. Whatever goes wrong, all of a request's stages are aborted, and it is routed again
with the output that it has so far. Prefix caches make that cheap, and the same tokens follow.
"""

import logging
import time
from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from headrace.cluster import serialization
from headrace.cluster.encoder_jobs import EncoderJobs
from headrace.cluster.messages import (
    AbortRequest,
    EncodeDone,
    Event,
    Hello,
    ImageNeeded,
    KVSent,
    Link,
    Message,
    OutputReady,
    PrefillAdvanced,
    Queued,
    Started,
    TransferFailed,
    WorkerReport,
)
from headrace.cluster.prefix_index import BlockHashes
from headrace.cluster.router import PlannedStage, RequestRouter, RoutingQuery, WorkerHandle
from headrace.comm.channel import Address, Payload
from headrace.core.errors import OverloadError
from headrace.core.load import MemoryUse, SchedulerStats
from headrace.core.multimodal import cache_keys
from headrace.core.request import EngineOutput, PromptProgress, Request
from headrace.core.tokens import JoinedTokens, Tokens
from headrace.engine.metrics import Metrics, RequestTimes

log = logging.getLogger(__name__)

# A request that keeps failing is given simpler routes. These count failures in a row, with no token between them.
FAILURES_BEFORE_NO_CACHE_FETCH = 1
FAILURES_BEFORE_NO_HAND_OFF = 3
MAX_FAILURES = 5
# A new request is refused if it would wait longer than this for its prefill. By then, OpenAI's and Anthropic's clients
# have timed out.
MAX_QUEUE_SECONDS = 600


@dataclass(eq=False)
class RequestState:
    """A front end's record of one unfinished request."""

    request: Request
    # The choices of one prompt share these two.
    prompt_keys: Tokens  # The prompt's tokens as the prefix cache compares them.
    prompt_hashes: BlockHashes
    times: RequestTimes = field(default_factory=RequestTimes)
    output_tokens: Tokens = field(default_factory=lambda: array("i"))
    # The stages that have not ended, by id and in order. This is empty while no worker can serve the request.
    stages: dict[str, PlannedStage] = field(default_factory=dict)
    sent_stage_ids: set[str] = field(default_factory=set)
    num_cached_tokens: int = 0  # The prompt tokens that none of its stages computes.
    prefill_started_at: float | None = None  # Worked out from the worker's reports, which come only after a step.
    num_failures: int = 0  # The count starts again with each token.


class Dispatcher:
    """Routes requests, sends their stages to workers, and passes their outputs on. It is not thread-safe."""

    def __init__(
        self,
        model_name: str,
        stage_ids: Iterator[str],
        enable_prefix_caching: bool,
        has_encode_workers: bool,
        num_blocks: int = 0,
    ) -> None:
        """No other front end may use the same `stage_ids`.

        With `has_encode_workers`, images go to those, and the other workers are sent no pixels. `num_blocks` is the
        size of all the workers' block pools together, for the metrics.
        """
        self.router = RequestRouter()
        self.enable_prefix_caching = enable_prefix_caching
        self.preemptions = 0
        self.workers: dict[Link, WorkerHandle] = {}
        self.requests: dict[Request, RequestState] = {}
        self.encoder_jobs = EncoderJobs[RequestState](lambda: list(self.workers.values()))
        self._stage_ids = stage_ids
        self._has_encode_workers = has_encode_workers
        self._request_of_stage: dict[str, RequestState] = {}
        self.metrics = Metrics(model_name, self, num_blocks)
        self._handoffs = self.metrics.counter("headrace:handoffs", "Transfers of KV state between workers")
        self._handoff_bytes = self.metrics.counter("headrace:handoff_bytes", "Bytes of KV state sent between workers")
        self._resumed = self.metrics.counter("headrace:resumed_requests", "Requests routed again after a failure")

    def load(self) -> SchedulerStats:
        """Returns the total load of the prefill and decode workers, which includes other front ends' requests."""
        workers = list(self.workers.values())  # The metrics call this from another thread.
        return sum((worker.load for worker in workers if worker.load and worker.role != "encode"), SchedulerStats())

    def memory_use(self) -> MemoryUse:
        """Returns the total over the prefill and decode workers. An encode worker does not report its memory."""
        uses = (worker.idle_memory.under_load(worker.load) for worker in self.workers.values() if worker.load)
        return sum(uses, MemoryUse())

    def num_waiting_calls(self) -> int:
        """Returns the number of calls in the workers' queues, which includes other front ends' calls."""
        return sum(worker.queue.waiting for worker in self.workers.values())

    def add_worker(self, worker: WorkerHandle) -> None:
        """The worker is given requests once it has answered with its first report."""
        self.workers[worker.link] = worker
        worker.link.send(Hello())

    def add(self, requests: Sequence[Request]) -> None:
        """Admits and routes all of these requests, or raises `OverloadError` and admits none."""
        self._check_queue_time()
        prompts: dict[Hashable, tuple[Tokens, BlockHashes]] = {}
        for request in requests:
            identity = serialization.prompt_identity(request)
            if identity not in prompts:
                keys = cache_keys(request.prompt, request.images)
                prompts[identity] = keys, BlockHashes(keys, request.cache_salt)
            prompt_keys, prompt_hashes = prompts[identity]
            self.requests[request] = RequestState(request, prompt_keys, prompt_hashes)
        self._route_all([self.requests[request] for request in requests])

    def abort(self, request: Request) -> None:
        if state := self.requests.get(request):
            self._emit_output(state, EngineOutput(finish_reason="abort"))

    def stop(self, error: str) -> None:
        """Ends every unfinished request with this error."""
        for state in list(self.requests.values()):
            self._fail_request(state, error)

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        worker = self.workers.get(link)
        if worker is None:
            return
        if isinstance(message, EncodeDone):
            for state in self.encoder_jobs.finish(worker, message):
                if message.error:
                    self._fail_request(state, message.error)
        elif isinstance(message, WorkerReport):
            self._on_report(worker, message)

    def on_disconnect(self, link: Link) -> None:
        """Forgets a worker, and routes again every request that had a stage on it."""
        worker = self.workers.pop(link, None)
        if worker is None:
            return
        self.encoder_jobs.reassign()
        affected = [
            state for state in self.requests.values() if any(stage.worker is worker for stage in state.stages.values())
        ]
        self._retry(affected, f"{worker.name} was lost")

    def _check_queue_time(self) -> None:
        ready = [worker for worker in self.workers.values() if worker.accepts_requests]
        prefill_workers = [worker for worker in ready if worker.role == "prefill"]
        decode_workers = [worker for worker in ready if worker.role == "decode"]
        seconds = min(map(self._queue_seconds, prefill_workers or decode_workers), default=0)
        if seconds > MAX_QUEUE_SECONDS:
            raise OverloadError(f"the prompts that are waiting will take {seconds:,.0f} seconds")

    def _queue_seconds(self, worker: WorkerHandle) -> float:
        """Estimates how long a new call would wait at this worker.

        Calls take turns there, so only one request of each earlier call is ahead of the new one.
        """
        unreported_by_call: dict[Hashable, int] = {}
        for stage_id, num_tokens in worker.unreported_tokens.items():
            parent_id = self._request_of_stage[stage_id].request.parent_id
            call = stage_id if parent_id is None else parent_id
            unreported_by_call.setdefault(call, num_tokens)
        return (worker.queue.backlog + sum(unreported_by_call.values())) * worker.token_seconds

    def _on_report(self, worker: WorkerHandle, report: WorkerReport) -> None:
        is_first_report = worker.load is None
        worker.load = report.load
        worker.token_seconds = report.token_seconds
        worker.queue = report.queue
        worker.idle_memory = report.idle_memory or worker.idle_memory
        self.preemptions += report.preemptions
        self.metrics.scheduled(())  # With no requests to time, this only brings the preemption counter up to date.
        for num_drafts, num_accepted in report.draft_results:
            self.metrics.verified(num_drafts, num_accepted)
        if report.expert_stats.queries:
            self.metrics.streamed_experts(report.expert_stats)
        for change in report.changes:
            worker.prefix_index.apply(change)
        for event in report.events:
            if state := self._request_of_stage.get(event.stage_id):
                self._on_event(state, worker, event)
        if is_first_report:
            # Images and requests that no worker could serve so far may be served by this one.
            self.encoder_jobs.reassign()
            self._route_all([state for state in self.requests.values() if not state.stages])

    def _on_event(self, state: RequestState, worker: WorkerHandle, event: Event) -> None:
        match event:
            case OutputReady(update=output):
                worker.inflight_prefixes.discard(event.stage_id)
                if not state.output_tokens:
                    # A decode worker counts the tokens of a remote prefill as cached, but the client must not.
                    output = replace(output, num_cached_tokens=state.num_cached_tokens)
                    if not output.error:
                        self._report_progress(state, state.num_cached_tokens, len(state.request.prompt))
                self._emit_output(state, output)
            case PrefillAdvanced(progress=progress):
                # A decode worker reports a remote prefill as a cache hit, which is left out here.
                if progress.cache <= state.num_cached_tokens and progress.processed < progress.total:
                    state.prefill_started_at = time.monotonic() - progress.time_ms / 1000
                    self._report_progress(state, progress.cache, progress.processed)
            case Queued():
                worker.unreported_tokens.pop(event.stage_id, None)
            case Started():
                self._on_stage_started(state, event)
            case ImageNeeded(key=key):
                image = next(image for _, image in state.request.images if image.key == key)
                self.encoder_jobs.add(state, image, worker.address)
            case KVSent():
                self._remove_stage(state, event.stage_id)
            case TransferFailed(cause=cause):
                self._retry([state], f"{worker.name}: {cause}")

    def _report_progress(self, state: RequestState, num_cached: int, num_processed: int) -> None:
        request = state.request
        if request.on_progress and not state.output_tokens:
            time_ms = round(1000 * (time.monotonic() - (state.prefill_started_at or state.times.arrived)))
            request.on_progress(PromptProgress(len(request.prompt), num_cached, num_processed, time_ms))

    def _route_all(self, states: Iterable[RequestState]) -> None:
        previous: RoutingQuery | None = None
        for state in states:
            query = self._routing_query(state)
            # Choices of one prompt come one after another, and can reuse the same cache lookups.
            if (
                previous
                and previous.block_hashes is query.block_hashes
                and previous.wants_prompt_logprobs == query.wants_prompt_logprobs
            ):
                query = replace(query, cached_lengths=previous.cached_lengths)
            self._route(state, query)
            previous = query

    def _routing_query(self, state: RequestState) -> RoutingQuery:
        request = state.request
        block_hashes = state.prompt_hashes
        if state.output_tokens:
            # After a failure, the output so far is prefilled as if it were part of the prompt.
            keys = JoinedTokens(state.prompt_keys, state.output_tokens[:])
            block_hashes = BlockHashes(keys, request.cache_salt, prefix=state.prompt_hashes)
        return RoutingQuery(
            block_hashes,
            wants_prompt_logprobs=request.params.prompt_logprobs is not None and not state.output_tokens,
            is_prefill_only=request.max_tokens - len(state.output_tokens) <= 1,
            may_fetch_cache=state.num_failures < FAILURES_BEFORE_NO_CACHE_FETCH,
            may_hand_off=state.num_failures < FAILURES_BEFORE_NO_HAND_OFF,
        )

    def _route(self, state: RequestState, query: RoutingQuery) -> None:
        """Plans a request's stages, and sends the first."""
        for stage in self.router.route(list(self.workers.values()), query):
            self._add_stage(state, stage, query.block_hashes)
        if state.stages:
            state.num_cached_tokens = len(state.request.prompt)  # Each stage that starts lowers this.
            first_stage_id = next(iter(state.stages))
            self._send_stage(state, first_stage_id, num_remote_tokens=0, source=None)

    def _add_stage(self, state: RequestState, stage: PlannedStage, block_hashes: BlockHashes) -> None:
        """Records a planned stage, so that later routing takes account of it even before it is sent."""
        worker, params = stage
        stage_id = next(self._stage_ids)
        state.stages[stage_id] = stage
        self._request_of_stage[stage_id] = state
        worker.serializer.reserve(
            stage_id,
            state.request,
            with_pixels=not self._has_encode_workers and not params.is_cache_only,
            with_sampling=params.num_tokens_to_send is None,
        )
        if params.is_cache_only:
            worker.unreported_tokens[stage_id] = 0
            return

        num_tokens_to_compute = block_hashes.num_tokens - params.num_expected_cached_tokens
        worker.unreported_tokens[stage_id] = num_tokens_to_compute
        if num_tokens_to_compute and self.enable_prefix_caching:
            worker.inflight_prefixes.add(stage_id, block_hashes)
        if self._has_encode_workers:
            # Asking for the uncached images now lets them be encoded while the text before them is prefilled.
            for placeholder in state.request.images:
                if placeholder.end > params.num_expected_cached_tokens:
                    self.encoder_jobs.add(state, placeholder.image, worker.address)

    def _send_stage(
        self, state: RequestState, stage_id: str, num_remote_tokens: int, source: tuple[Address, str] | None
    ) -> None:
        worker, params = state.stages[stage_id]
        state.sent_stage_ids.add(stage_id)
        params = replace(params, num_remote_tokens=num_remote_tokens)
        worker.serializer.send(stage_id, state.output_tokens, params, source)

    def _on_stage_started(self, state: RequestState, event: Started) -> None:
        """Ends the stages before one that has started, and sends the stage after it."""
        worker, params = state.stages[event.stage_id]
        stage_ids = list(state.stages)
        index = stage_ids.index(event.stage_id)
        for earlier_id in stage_ids[:index]:  # This stage has all the KV state that it needs from those.
            self._abort_stage(state, earlier_id)
        if event.received_bytes > 0:
            self._handoffs.inc()
            self._handoff_bytes.inc(event.received_bytes)
        if not params.is_cache_only:
            state.num_cached_tokens = min(state.num_cached_tokens, event.num_cached_tokens)
            self.metrics.scheduled([state.times])
        if params.num_tokens_to_send is not None:
            # A cache-only stage sends as much as its cache really had, which may be less than the router expected.
            num_remote_tokens = event.num_cached_tokens if params.is_cache_only else params.num_tokens_to_send
            self._send_stage(state, stage_ids[index + 1], num_remote_tokens, source=(worker.address, event.stage_id))

    def _retry(self, states: Sequence[RequestState], cause: str) -> None:
        """Routes these requests again after a failure, except those that have now failed too often."""
        for state in states:
            self._abort_all_stages(state)
            state.num_failures += 1
            if state.num_failures >= MAX_FAILURES:
                error = f"the request failed on {MAX_FAILURES} workers in a row; the last time, {cause}"
                self._fail_request(state, error)
            else:
                log.info("Routing a request again after %d tokens: %s", len(state.output_tokens), cause)
                self._resumed.inc()
        self._route_all([state for state in states if state.request in self.requests])

    def _fail_request(self, state: RequestState, error: str) -> None:
        self._emit_output(state, EngineOutput(finish_reason="error", error=error))

    def _emit_output(self, state: RequestState, output: EngineOutput) -> None:
        """Passes an output to the request's callback, and ends the request if the output or the callback says so."""
        request = state.request
        finish_reason = output.finish_reason
        if output.token is not None:
            self.metrics.token(request, output, state.times)
            state.output_tokens.append(output.token)
            state.num_failures = 0
        try:
            should_stop = request.on_output(output)
            if should_stop:
                finish_reason = finish_reason or "stop"
        except Exception:
            log.exception("A request's output callback failed")
            finish_reason = finish_reason or "error"
        if finish_reason:
            self._abort_all_stages(state)
            del self.requests[request]
            self.metrics.ended(finish_reason, state.times, len(request.prompt), len(state.output_tokens))

    def _abort_all_stages(self, state: RequestState) -> None:
        for stage_id in list(state.stages):
            self._abort_stage(state, stage_id)
        if state.request.images:
            self.encoder_jobs.remove_owner(state)

    def _abort_stage(self, state: RequestState, stage_id: str) -> None:
        if stage_id in state.sent_stage_ids:
            state.stages[stage_id].worker.link.send(AbortRequest(stage_id))
        self._remove_stage(state, stage_id)

    def _remove_stage(self, state: RequestState, stage_id: str) -> None:
        worker = state.stages.pop(stage_id).worker
        del self._request_of_stage[stage_id]
        state.sent_stage_ids.discard(stage_id)
        worker.unreported_tokens.pop(stage_id, None)
        worker.inflight_prefixes.discard(stage_id)
        worker.serializer.release(stage_id)
