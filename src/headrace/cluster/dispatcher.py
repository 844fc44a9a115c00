"""A front end's requests, each on its way through the workers.

A request is a relay of legs. Each is sent once the leg before it has started, so no worker holds memory for a giver
that is itself still waiting for memory. Whatever goes wrong, all legs are cancelled and the request is routed again
with the tokens that it has; caches make that cheap, and the same tokens follow.
"""

import logging
from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from headrace.cluster import serialization
from headrace.cluster.encoder_jobs import EncoderJobs
from headrace.cluster.messages import (
    AbortRequest,
    Address,
    EncodeDone,
    Event,
    Hello,
    ImageNeeded,
    KVSent,
    Link,
    Message,
    OutputReady,
    Payload,
    Queued,
    Started,
    TransferFailed,
    WorkerReport,
)
from headrace.cluster.prefix_index import BlockHashes
from headrace.cluster.router import PlannedStage, RequestRouter, RoutingQuery, WorkerHandle
from headrace.core.errors import OverloadError
from headrace.core.load import SchedulerStats
from headrace.core.multimodal import cache_keys
from headrace.core.request import EngineOutput, Request
from headrace.core.tokens import JoinedTokens, Tokens
from headrace.engine.metrics import Metrics, RequestTimes

log = logging.getLogger(__name__)

# Of failures in a row, without a token between them.
BORROWS_BELOW, HANDS_OFF_BELOW, MAX_FAILURES = 1, 3, 5
MAX_QUEUE_SECONDS = 600  # for a prompt's turn; OpenAI's and Anthropic's clients have given up by then


@dataclass(eq=False)
class RequestState:
    request: Request
    prompt_keys: Tokens  # This and the next are shared by the choices of one prompt.
    prompt_hashes: BlockHashes
    timing: RequestTimes = field(default_factory=RequestTimes)
    output_tokens: Tokens = field(default_factory=lambda: array("i"))
    stages: dict[str, PlannedStage] = field(
        default_factory=dict
    )  # that have not ended, in order; none while it has no route
    sent: set[str] = field(default_factory=set)
    num_cached_tokens: int = 0
    failures: int = 0


class Dispatcher:
    """Not thread-safe. With `encodes_apart`, pictures go to encode workers, and the others never see a pixel."""

    def __init__(
        self, model_name: str, names: Iterator[str], reuses: bool, has_encode_workers: bool, blocks: int = 0
    ) -> None:
        """`names` are for legs, and no other front end has the same."""
        self.router, self.reuses, self.preemptions = RequestRouter(), reuses, 0
        self.workers: dict[Link, WorkerHandle] = {}
        self.requests: dict[Request, RequestState] = {}
        self._names, self._has_encode_workers, self._request_of_stage = (
            names,
            has_encode_workers,
            dict[str, RequestState](),
        )
        self.encoder_jobs = EncoderJobs[RequestState](lambda: list(self.workers.values()))
        self.metrics = Metrics(model_name, self, blocks)
        self._handoffs = self.metrics.counter("headrace:handoffs", "Snapshots that one worker took from another")
        self._handed_bytes = self.metrics.counter("headrace:handoff_bytes", "Their bytes")
        self._resumed = self.metrics.counter("headrace:resumed_requests", "Requests routed again after a failure")

    def load(self) -> SchedulerStats:
        """Of the workers that hold requests' state, whichever front end sent those."""
        return sum((m.load for m in list(self.workers.values()) if m.load and m.role != "encode"), SchedulerStats())

    def add_worker(self, member: WorkerHandle) -> None:
        self.workers[member.link] = member
        member.link.send(Hello())

    def add(self, requests: Sequence[Request]) -> None:
        """All of them, or none if they would wait too long."""
        ready = [member for member in self.workers.values() if member.accepts_requests]
        pool = [m for m in ready if m.role == "prefill"] or [m for m in ready if m.role == "decode"]
        if (wait := min(map(self._seconds_of_queue, pool), default=0)) > MAX_QUEUE_SECONDS:
            raise OverloadError(f"the prompts that are waiting will take {wait:,.0f} seconds")
        prompts: dict[Hashable, tuple[Tokens, BlockHashes]] = {}
        for request in requests:
            identity = serialization.prompt_identity(request)
            if identity not in prompts:
                keys = cache_keys(request.prompt, request.images)
                prompts[identity] = keys, BlockHashes(keys, request.cache_salt)
            self.requests[request] = RequestState(request, *prompts[identity])
        self._launch([self.requests[request] for request in requests])

    def num_waiting_calls(self) -> int:
        """In the workers' queues, whichever front end sent them."""
        return sum(member.queue.waiting for member in self.workers.values())

    def abort(self, request: Request) -> None:
        if flight := self.requests.get(request):
            self._report(flight, EngineOutput(finish_reason="abort"))

    def stop(self, error: str) -> None:
        for flight in list(self.requests.values()):
            self._report(flight, EngineOutput(finish_reason="error", error=error))

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        if not (member := self.workers.get(link)):
            return
        if isinstance(message, EncodeDone):
            for flight in self.encoder_jobs.finish(member, message):
                if message.error:
                    self._report(flight, EngineOutput(finish_reason="error", error=message.error))
        elif isinstance(message, WorkerReport):
            self._take_report(member, message)

    def on_disconnect(self, link: Link) -> None:
        if member := self.workers.pop(link, None):
            self.encoder_jobs.reassign()
            stranded = [f for f in self.requests.values() if any(stop.worker is member for stop in f.stages.values())]
            self._resume(stranded, f"{member.name} was lost")

    def _seconds_of_queue(self, member: WorkerHandle) -> float:
        """How long a new call would wait there. It takes turns with other calls, so each counts as one request."""
        promised: dict[Hashable, int] = {}
        for stage, tokens in member.unreported_tokens.items():
            request = self._request_of_stage[stage].request
            promised.setdefault(stage if request.parent_id is None else request.parent_id, tokens)
        return (member.queue.backlog + sum(promised.values())) * member.token_seconds

    def _take_report(self, member: WorkerHandle, report: WorkerReport) -> None:
        is_new, member.load, member.token_seconds = member.load is None, report.load, report.token_seconds
        member.queue = report.queue
        self.preemptions += report.preemptions
        self.metrics.scheduled(())  # it counts the preemptions
        for drafts, accepted in report.draft_results:
            self.metrics.verified(drafts, accepted)
        for change in report.changes:
            member.prefix_index.apply(change)
        for event in report.events:
            if flight := self._request_of_stage.get(event.stage_id):
                self._take_event(flight, member, event)
        if is_new:
            self.encoder_jobs.reassign()
            self._launch([flight for flight in self.requests.values() if not flight.stages])

    def _take_event(self, flight: RequestState, member: WorkerHandle, event: Event) -> None:
        match event:
            case OutputReady(update=update):
                member.inflight_prefixes.discard(event.stage_id)
                self._report(
                    flight,
                    update if flight.output_tokens else replace(update, num_cached_tokens=flight.num_cached_tokens),
                )
            case Queued():
                member.unreported_tokens.pop(event.stage_id, None)
            case Started():
                self._pass_on(flight, event)
            case ImageNeeded(key=key):
                image = next(image for _, image in flight.request.images if image.key == key)
                self.encoder_jobs.order(flight, image, member.address)
            case KVSent():
                self._forget(flight, event.stage_id)
            case TransferFailed(cause=cause):
                self._resume([flight], f"{member.name}: {cause}")

    def _launch(self, flights: Iterable[RequestState]) -> None:
        previous: RoutingQuery | None = None
        for flight in flights:
            needs = self._needs_of(flight)
            if (
                previous
                and previous.block_hashes is needs.block_hashes
                and previous.wants_prompt_logprobs == needs.wants_prompt_logprobs
            ):
                needs = replace(needs, cached_lengths=previous.cached_lengths)
            self._route(flight, needs)
            previous = needs

    def _needs_of(self, flight: RequestState) -> RoutingQuery:
        request = flight.request
        trail = flight.prompt_hashes
        if flight.output_tokens:
            trail = BlockHashes(
                JoinedTokens(flight.prompt_keys, flight.output_tokens[:]), request.cache_salt, start=trail
            )
        return RoutingQuery(
            trail,
            wants_prompt_logprobs=request.params.prompt_logprobs is not None and not flight.output_tokens,
            is_prefill_only=request.max_tokens - len(flight.output_tokens) <= 1,
            may_fetch_cache=flight.failures < BORROWS_BELOW,
            may_hand_off=flight.failures < HANDS_OFF_BELOW,
        )

    def _route(self, flight: RequestState, needs: RoutingQuery) -> None:
        request = flight.request
        trail = needs.block_hashes
        for stop in self.router.route(list(self.workers.values()), needs):
            member, kv_transfer_params, stage = *stop, next(self._names)
            flight.stages[stage], self._request_of_stage[stage] = stop, flight
            member.unreported_tokens[stage] = (
                0
                if kv_transfer_params.is_cache_only
                else trail.num_tokens - kv_transfer_params.num_expected_cached_tokens
            )
            if member.unreported_tokens[stage] and self.reuses:
                member.inflight_prefixes.add(stage, trail)
            for placement in (
                request.images if self._has_encode_workers and not kv_transfer_params.is_cache_only else ()
            ):
                if (
                    placement.end > kv_transfer_params.num_expected_cached_tokens
                ):  # so that it is encoded while the text before it is prefilled
                    self.encoder_jobs.order(flight, placement.image, member.address)
        if flight.stages:
            flight.num_cached_tokens = len(request.prompt)
            self._send(flight, next(iter(flight.stages)), 0, None)

    def _send(self, flight: RequestState, stage: str, takes: int, source: tuple[Address, str] | None) -> None:
        member, kv_transfer_params = flight.stages[stage]
        flight.sent.add(stage)
        kv_transfer_params = replace(kv_transfer_params, num_remote_tokens=takes)
        member.serializer.submit(
            flight.request, flight.output_tokens, stage, kv_transfer_params, source, not self._has_encode_workers
        )

    def _pass_on(self, flight: RequestState, event: Started) -> None:
        member, kv_transfer_params = flight.stages[event.stage_id]
        stages = list(flight.stages)
        place = stages.index(event.stage_id)
        for earlier in stages[:place]:  # it had no need of them
            self._cancel(flight, earlier)
        self._handoffs.inc(event.received_bytes > 0)
        self._handed_bytes.inc(event.received_bytes)
        if not kv_transfer_params.is_cache_only:
            flight.num_cached_tokens = min(flight.num_cached_tokens, event.num_cached_tokens)
            self.metrics.scheduled([flight.timing])
        if kv_transfer_params.num_tokens_to_send is not None:
            gives = (
                event.num_cached_tokens if kv_transfer_params.is_cache_only else kv_transfer_params.num_tokens_to_send
            )
            self._send(flight, stages[place + 1], gives, (member.address, event.stage_id))

    def _resume(self, flights: Sequence[RequestState], cause: str) -> None:
        for flight in flights:
            self._ground(flight)
            flight.failures += 1
            if flight.failures >= MAX_FAILURES:
                error = f"the request failed on {MAX_FAILURES} workers in a row; the last time, {cause}"
                self._report(flight, EngineOutput(finish_reason="error", error=error))
            else:
                log.info("Routing a request again after %d tokens: %s", len(flight.output_tokens), cause)
                self._resumed.inc()
        self._launch([flight for flight in flights if flight.request in self.requests])

    def _report(self, flight: RequestState, update: EngineOutput) -> None:
        request, reason = flight.request, update.finish_reason
        if update.token is not None:
            self.metrics.token(request, update, flight.timing)
            flight.output_tokens.append(update.token)
            flight.failures = 0
        try:
            if request.on_output(update):
                reason = reason or "stop"
        except Exception:
            log.exception("A request's listener failed")
            reason = reason or "error"
        if reason:
            self._ground(flight)
            del self.requests[request]
            self.metrics.ended(reason, flight.timing, len(request.prompt), len(flight.output_tokens))

    def _ground(self, flight: RequestState) -> None:
        for stage in list(flight.stages):
            self._cancel(flight, stage)
        if flight.request.images:
            self.encoder_jobs.drop(flight)

    def _cancel(self, flight: RequestState, stage: str) -> None:
        if stage in flight.sent:
            flight.stages[stage].worker.link.send(AbortRequest(stage))
        self._forget(flight, stage)

    def _forget(self, flight: RequestState, stage: str) -> None:
        member = flight.stages.pop(stage).worker
        del self._request_of_stage[stage]
        flight.sent.discard(stage)
        member.unreported_tokens.pop(stage, None)
        member.inflight_prefixes.discard(stage)
        member.serializer.release(stage)
