"""A prefill or decode worker's side of the protocol with front ends and other workers.

The two roles run the same code, and differ only in the stages that front ends send them. A stage may pull a prefix's KV
state from the stage before it, and then either generates the output or holds its own state for the next stage to pull.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from headrace.cache.kv_cache_manager import BlockTable
from headrace.cluster import serialization
from headrace.cluster.kv_transfer import CacheLease, KVReceiver, KVSender, KVSource, RemoteKVConnector
from headrace.cluster.messages import (
    AbortRequest,
    AddRequest,
    Clock,
    Connect,
    Event,
    Hello,
    ImageEmbeddings,
    ImageNeeded,
    KVChunk,
    KVSent,
    Link,
    Message,
    OutputReady,
    PrefillAdvanced,
    PullKV,
    PullRefused,
    Queued,
    ReleaseShared,
    SharedPrompt,
    SharedSampling,
    Started,
    TransferFailed,
    WorkerReport,
)
from headrace.cluster.remote_encoder import RemoteEncoder
from headrace.comm.channel import Address, Payload
from headrace.core.load import MemoryUse, SchedulerStats
from headrace.core.request import EngineOutput, GrammarMatcher, GrammarSpec, PromptProgress
from headrace.core.state import PAGE_TOKENS
from headrace.engine.engine import Engine
from headrace.scheduler.sequence import RequestStatus, Sequence

# A stage holds its blocks for as long as its front end is connected. A lease on a cached prefix also ends if nobody
# pulls it in this time, because the puller may be waiting for memory that its own worker holds for this one.
CACHE_LEASE_SECONDS = 30.0
IMAGE_RETRY_SECONDS = 2.0  # A missing image is asked for again after this long.


@dataclass(frozen=True)
class EndpointConfig:
    identity: bytes  # A hash of the model and its cache formats. Two workers exchange state only if theirs are equal.
    chunk_bytes: dict[str, int]  # The size of a page and of a snapshot as they are sent.
    max_unsent_bytes: int  # No more KV state is copied out for sending while this much waits in the links.
    idle_memory: MemoryUse = field(default_factory=MemoryUse)


@dataclass(eq=False)
class _Stage:
    """One worker's part in a request. It has a sequence in the engine, or else only a lease on a cached prefix."""

    stage_id: str
    frontend: Link
    sequence: Sequence | None = None
    lease: CacheLease | None = None
    previous: tuple[Address, str] | None = None  # The worker and the stage that it pulls KV state from.
    sends_kv: bool = False
    block_table: BlockTable | None = None  # The one last seen. If it differs now, the stage has lost its blocks.
    started_at: float | None = None
    receiver: KVReceiver | None = None
    sender: KVSender | None = None
    # The image that it waits for, and when it last asked for that.
    image_asked_at: dict[bytes, float] = field(default_factory=dict)

    @property
    def kv(self) -> KVSource:
        source = self.sequence or self.lease
        assert source
        return source


class WorkerEndpoint:
    """Not thread-safe. It runs on the engine's thread, which calls `after_step` after each step and run of messages."""

    def __init__(
        self,
        engine: Engine,
        connector: RemoteKVConnector,
        config: EndpointConfig,
        connect: Connect,
        clock: Clock,
        make_matcher: Callable[[GrammarSpec], GrammarMatcher],
        remote_encoder: RemoteEncoder | None = None,
    ) -> None:
        """`connector` must be one of the engine's, and `remote_encoder`, if there is one, its image encoder."""
        self.engine = engine
        self.config = config
        self.stages: dict[str, _Stage] = {}
        self.deserializers: dict[Link, serialization.RequestDeserializer] = {}
        # The links to other workers. One stays here until it is closed, so that its unsent bytes are counted.
        self.peers: dict[Link, _Stage] = {}
        self._connector = connector
        self._cache = engine.scheduler.cache
        self._connect = connect
        self._clock = clock
        self._make_matcher = make_matcher
        self._remote_encoder = remote_encoder
        self._transferring: dict[str, _Stage] = {}  # The stages that have yet to start, or that send KV state.
        self._unreported_events: dict[Link, list[Event]] = {}  # For each front end.
        self._reported_stats: SchedulerStats | None = None
        self._reported_preemptions = 0
        self._reported_expert_stats = engine.expert_stats

    @property
    def has_transfers(self) -> bool:
        return bool(self._transferring)

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        match message:
            case Hello():
                self._add_frontend(link)
            case SharedPrompt() | SharedSampling() | ReleaseShared() if link in self.deserializers:
                self.deserializers[link].update_shared(message, payload)
            case AddRequest() if link in self.deserializers:
                self._add_stage(link, message)
            case AbortRequest(stage_id=stage_id) if stage_id in self.stages:
                self._end(self.stages[stage_id])
            case PullKV():
                self._accept_pull(link, message)
            case KVChunk() if link in self.peers:
                self._receive(self.peers[link], message, payload)
            case PullRefused(cause=cause) if link in self.peers:
                self._fail(self.peers[link], cause)
            case ImageEmbeddings() if self._remote_encoder:
                self._remote_encoder.receive(message, payload)
                link.close()

    def on_disconnect(self, link: Link) -> None:
        if link in self.deserializers:
            del self.deserializers[link]
            del self._unreported_events[link]
            for stage in [stage for stage in self.stages.values() if stage.frontend is link]:
                self._end(stage)
        elif link in self.peers:
            stage = self.peers.pop(link)
            if stage.sender and stage.sender.link is link:
                self._end(stage, KVSent(stage.stage_id))  # The receiver reports it, if that was a failure.
            elif stage.receiver and not stage.receiver.is_done:
                self._fail(stage, "the link to the worker that had its state was lost")

    def after_step(self) -> None:
        for stage in list(self._transferring.values()):
            self._advance(stage)
        if self._remote_encoder and self._remote_encoder.missing_keys:
            self._ask_for_images(self._remote_encoder)
        self._report()

    def _add_frontend(self, link: Link) -> None:
        self._report()  # The new front end gets the whole radix tree, so it must not get earlier changes too.
        self._unreported_events[link] = []
        self.deserializers[link] = serialization.RequestDeserializer(self._make_matcher)
        scheduler = self.engine.scheduler
        contents = list(self._cache.prefix_cache.contents())
        memory = self.config.idle_memory
        link.send(WorkerReport(scheduler.load(), changes=contents, queue=scheduler.queue(), idle_memory=memory))

    def _add_stage(self, frontend: Link, message: AddRequest) -> None:
        on_output = partial(self._on_output, message.stage_id)
        on_progress = partial(self._on_progress, message.stage_id)
        request = self.deserializers[frontend].build_request(message, on_output, on_progress)
        params = request.kv_transfer_params
        stage = _Stage(message.stage_id, frontend, previous=message.source)
        stage.sends_kv = params.num_tokens_to_send is not None
        if params.is_cache_only:
            stage.lease = CacheLease(self._cache, request, num_spare_blocks=len(self.engine.scheduler.running))
            self._connector.leases.add(stage.lease)
        else:
            stage.sequence = self.engine.add_request(request)
            if params.num_remote_tokens:
                self._connector.expected.add(stage.sequence)
        self.stages[stage.stage_id] = stage
        self._transferring[stage.stage_id] = stage
        self._queue_event(stage, Queued(stage.stage_id))
        if stage.lease:
            stage.block_table = stage.lease.block_table
            self._start(stage)

    def _on_output(self, stage_id: str, output: EngineOutput) -> None:
        stage = self.stages.get(stage_id)
        if stage is None:
            return
        if stage.started_at is None and not output.error:
            self._start(stage)
        self._queue_event(stage, OutputReady(stage_id, output))
        if output.finish_reason:
            self._end(stage)

    def _on_progress(self, stage_id: str, progress: PromptProgress) -> None:
        if stage := self.stages.get(stage_id):
            self._queue_event(stage, PrefillAdvanced(stage_id, progress))

    def _advance(self, stage: _Stage) -> None:
        """Takes a stage through its transfers: it pulls the prefix, reports its start, and sends its state."""
        sequence = stage.sequence
        stage.block_table = stage.block_table or stage.kv.block_table
        has_lost_blocks = stage.kv.block_table is not stage.block_table
        is_receiving = sequence in self._connector.loading and stage.started_at is None
        is_sending = stage.sends_kv and stage.started_at is not None
        if has_lost_blocks and ((is_receiving and stage.receiver) or is_sending):
            self._fail(stage, "its memory was needed by other requests")
            return
        if has_lost_blocks:
            stage.block_table = stage.kv.block_table  # Nothing depended on the old blocks.
        if sequence and sequence.status is not RequestStatus.RUNNING:
            if is_receiving and stage.block_table is None:
                self._fail(stage, "its memory was needed by other requests")
            elif is_receiving and stage.receiver is None:
                self._pull(stage, sequence)
            return
        if stage.started_at is None:
            self._start(stage)
        if not stage.sends_kv:
            del self._transferring[stage.stage_id]
        elif stage.sender:
            self._send(stage, stage.sender)
        elif stage.lease and self._clock() - (stage.started_at or 0) > CACHE_LEASE_SECONDS:
            self._end(stage, KVSent(stage.stage_id))

    def _start(self, stage: _Stage) -> None:
        stage.started_at = self._clock()
        received_bytes = 0
        if stage.receiver:
            stage.receiver.link.close()
            received_bytes = stage.receiver.received_bytes
        if stage.sequence:
            self._forget_load(stage.sequence)
        num_cached_tokens = stage.sequence.num_cached_tokens if stage.sequence else stage.kv.num_computed_tokens
        self._queue_event(stage, Started(stage.stage_id, num_cached_tokens, received_bytes))

    def _pull(self, stage: _Stage, sequence: Sequence) -> None:
        assert stage.previous
        address, previous_stage_id = stage.previous
        first_page = sequence.num_computed_tokens // PAGE_TOKENS  # The earlier pages were in the prefix cache.
        link = self._connect(address)
        stage.receiver = KVReceiver(link, sequence, first_page, sequence.num_external_tokens, self._cache)
        self.peers[link] = stage
        link.send(PullKV(previous_stage_id, self.config.identity, first_page, sequence.num_external_tokens))

    def _receive(self, stage: _Stage, chunk: KVChunk, payload: Payload) -> None:
        if stage.receiver is None or stage.sequence is None or stage.stage_id not in self.stages:
            return
        if not stage.receiver.receive(chunk, payload, self.config.chunk_bytes):
            self._fail(stage, "a chunk of its KV state did not fit the blocks that it holds")
        elif stage.receiver.is_done:
            self._connector.finish_load(stage.sequence)

    def _accept_pull(self, link: Link, pull: PullKV) -> None:
        stage = self.stages.get(pull.stage_id)
        if pull.identity != self.config.identity:
            link.send(PullRefused("the worker that has its state runs other weights, formats or kernels"))
            return
        is_offered = stage and stage.sends_kv and not stage.sender and stage.kv.block_table
        if stage is None or not is_offered or stage.kv.num_target_tokens != pull.num_tokens:
            link.send(PullRefused("the lease on its state has ended"))
            return
        stage.sender = KVSender(link, stage.kv, pull.first_page, pull.num_tokens, self._cache, self.engine.executor)
        self.peers[link] = stage

    def _send(self, stage: _Stage, sender: KVSender) -> None:
        max_reads = max(1, self.config.max_unsent_bytes // max(1, 2 * self.config.chunk_bytes["page"]))
        while sum(link.unsent_bytes for link in self.peers) <= self.config.max_unsent_bytes:
            if not sender.send_next(max_reads):
                break
        if sender.is_sent:
            self._end(stage, KVSent(stage.stage_id))

    def _ask_for_images(self, encoder: RemoteEncoder) -> None:
        lookahead = self.engine.scheduler.config.max_num_batched_tokens
        for stage in self.stages.values():
            if stage.sequence is None:
                continue
            ahead = {placeholder.image.key for placeholder in stage.sequence.images_ahead(encoder, lookahead)}
            for key in ahead & encoder.missing_keys:
                asked_at = stage.image_asked_at.get(key)
                if asked_at is None or self._clock() - asked_at > IMAGE_RETRY_SECONDS:
                    stage.image_asked_at = {key: self._clock()}
                    self._queue_event(stage, ImageNeeded(stage.stage_id, key))

    def _fail(self, stage: _Stage, cause: str) -> None:
        """The front end then routes the request again."""
        self._end(stage, TransferFailed(stage.stage_id, cause))

    def _end(self, stage: _Stage, last_event: Event | None = None) -> None:
        if self.stages.pop(stage.stage_id, None) is None:
            return
        self._transferring.pop(stage.stage_id, None)
        if stage.sequence:
            self._forget_load(stage.sequence)
            self.engine.abort_request(stage.sequence.request)
        if stage.lease:
            self._connector.leases.discard(stage.lease)
            stage.lease.release()
        if stage.receiver:
            stage.receiver.link.close()
        if stage.sender and not stage.sender.is_sent:
            stage.sender.link.close()
        if last_event:
            self._queue_event(stage, last_event)

    def _forget_load(self, sequence: Sequence) -> None:
        """If the sequence is preempted from now on, it recomputes its prefix, because the previous stage has ended."""
        self._connector.expected.discard(sequence)
        self._connector.loading.discard(sequence)

    def _queue_event(self, stage: _Stage, event: Event) -> None:
        if stage.frontend in self._unreported_events:
            self._unreported_events[stage.frontend].append(event)

    def _report(self) -> None:
        """Sends each front end its events and the worker's load, if anything has changed."""
        scheduler = self.engine.scheduler
        stats = scheduler.load()
        cache_events = self._cache.take_events()
        draft_results = self.engine.take_draft_results()
        preemptions = scheduler.preemptions - self._reported_preemptions
        expert_stats = self.engine.expert_stats - self._reported_expert_stats
        has_news = cache_events or draft_results or preemptions or expert_stats.queries or stats != self._reported_stats
        queue = scheduler.queue()
        for link, events in self._unreported_events.items():
            if events or has_news:
                report = WorkerReport(
                    stats,
                    events=events,
                    changes=cache_events,
                    token_seconds=self.engine.token_seconds,
                    preemptions=preemptions,
                    draft_results=draft_results,
                    queue=queue,
                    expert_stats=expert_stats,
                )
                link.send(report)
                self._unreported_events[link] = []
        self._reported_stats = stats
        self._reported_preemptions = scheduler.preemptions
        self._reported_expert_stats = self.engine.expert_stats
