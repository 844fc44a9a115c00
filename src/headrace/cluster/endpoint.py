"""A prefill or decode worker's dealings with front ends and other workers. The two roles differ only in the legs that
they are sent."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from headrace.cache.kv_cache_manager import BlockTable
from headrace.cluster import serialization
from headrace.cluster.kv_transfer import KVReceiver, KVSender
from headrace.cluster.messages import (
    AbortRequest,
    AddRequest,
    Address,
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
    Payload,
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
from headrace.core.load import SchedulerStats
from headrace.core.request import EngineOutput, GrammarMatcher, GrammarSpec
from headrace.core.state import PAGE_TOKENS
from headrace.engine.engine import Engine
from headrace.scheduler.sequence import Sequence

# A lease lasts while its front end is heard from. A loan's also ends if nobody comes for it: its taker may be waiting
# for memory that is held for this very worker.
CACHE_LEASE_SECONDS = 30.0
REMINDER_SECONDS = 2.0  # before a picture is asked for again


@dataclass(frozen=True)
class EndpointConfig:
    """What two workers must agree on, and what this one can spare."""

    identity: bytes  # of the model and its cache formats
    sizes: dict[str, int]  # of a snapshot's pieces, by kind
    staged_bytes: int  # that may wait to be sent


@dataclass(eq=False)
class _StageState:
    name: str
    front: Link
    sequence: Sequence
    source: tuple[Address, str] | None
    block_table: BlockTable | None = None  # that it started with
    started: float | None = None
    taking: KVReceiver | None = None
    giving: KVSender | None = None
    reminded: dict[bytes, float] = field(default_factory=dict)  # of the one picture that it waits for, and when


class WorkerEndpoint:
    """Not thread-safe: all of it runs on the engine's thread, and `tend` follows every step and run of messages."""

    def __init__(
        self, engine: Engine, terms: EndpointConfig, connect: Connect, clock: Clock, grammar_matcher: Callable[[GrammarSpec], GrammarMatcher],
        images: RemoteEncoder | None = None,
    ) -> None:  # fmt: skip
        self.engine, self._terms, self._connect, self._clock = engine, terms, connect, clock
        self._guide, self._images = grammar_matcher, images
        self.stages: dict[str, _StageState] = {}
        self._relaying: dict[str, _StageState] = {}  # those that have yet to start, or that give
        self._fronts: dict[Link, list[Event]] = {}  # with what they have yet to hear
        self.deserializers: dict[Link, serialization.RequestDeserializer] = {}
        self.peers: dict[Link, _StageState] = {}  # a link stays here until it is lost, so that its unsent bytes count
        self._told: SchedulerStats | None = None
        self._preemptions = 0
        engine.scheduler.cache.prefix_cache.events, engine.verdicts = [], []

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        match message:
            case Hello():
                self._report()
                self._fronts[link], scheduler = [], self.engine.scheduler
                self.deserializers[link] = serialization.RequestDeserializer(self._guide)
                changes = list(scheduler.cache.prefix_cache.contents())
                link.send(WorkerReport(scheduler.load(), changes=changes, queue=scheduler.queue()))
            case SharedPrompt() | SharedSampling() | ReleaseShared() if link in self._fronts:
                self.deserializers[link].update_shared(message, payload)
            case AddRequest() if link in self._fronts:
                self._add(link, message)
            case AbortRequest(stage_id=name) if name in self.stages:
                self._end(self.stages[name])
            case PullKV():
                self._give(link, message)
            case KVChunk() if (stage := self.peers.get(link)) and stage.taking and stage.name in self.stages:
                if not stage.taking.receive(message, payload, self.engine.worker.blocks, self._terms.sizes):
                    self._end(stage, TransferFailed(stage.name, "a piece of its snapshot did not fit its lease"))
            case PullRefused(cause=cause) if stage := self.peers.get(link):
                self._end(stage, TransferFailed(stage.name, cause))
            case ImageEmbeddings() if self._images:
                self._images.receive(message, payload)
                link.close()

    def on_disconnect(self, link: Link) -> None:
        if self._fronts.pop(link, None) is not None:
            del self.deserializers[link]
            for each in [each for each in self.stages.values() if each.front is link]:
                self._end(each)
        elif stage := self.peers.pop(link, None):
            if stage.giving and stage.giving.link is link:
                self._end(stage, KVSent(stage.name))  # its taker knows best whether that was a failure
            elif stage.taking and not stage.taking.is_done:
                self._end(stage, TransferFailed(stage.name, "the link to the worker that had its state was lost"))

    def after_step(self) -> None:
        for stage in list(self._relaying.values()):
            self._relay(stage)
        if self._images and self._images.missing_keys:
            self._remind(self._images.missing_keys)
        self._report()

    def _add(self, front: Link, message: AddRequest) -> None:
        request = self.deserializers[front].build_request(message, partial(self._pass, message.stage_id))
        stage = _StageState(message.stage_id, front, self.engine.add_request(request), message.source)
        self.stages[stage.name] = self._relaying[stage.name] = stage
        self._tell(stage, Queued(stage.name))

    def _pass(self, name: str, update: EngineOutput) -> None:
        if stage := self.stages.get(name):
            if stage.started is None and not update.error:
                self._start(stage)
            self._tell(stage, OutputReady(name, update))
            if update.finish_reason:
                self._end(stage)

    def _relay(self, stage: _StageState) -> None:
        sequence = stage.sequence
        stage.block_table = stage.block_table or sequence.block_table
        if not stage.block_table:
            return
        if sequence.block_table is not stage.block_table and (
            sequence.num_tokens_to_send is not None or sequence.awaits_remote_kv
        ):
            self._end(stage, TransferFailed(stage.name, "its memory was needed by other requests"))
        elif not sequence.awaits_remote_kv:
            self._go_on(stage)
        elif not stage.taking:
            self._pull(stage)

    def _go_on(self, stage: _StageState) -> None:
        sequence = stage.sequence
        if stage.started is None:
            self._start(stage)
        if sequence.num_tokens_to_send is None:
            del self._relaying[stage.name]
        elif stage.giving:
            while sum(link.unsent_bytes for link in self.peers) <= self._terms.staged_bytes:
                if not stage.giving.send_next(self.engine.worker.blocks):
                    break
            if stage.giving.is_done:
                self._end(stage, KVSent(stage.name))
        elif (
            sequence.request.kv_transfer_params.is_cache_only
            and self._clock() - (stage.started or 0) > CACHE_LEASE_SECONDS
        ):
            self._end(stage, KVSent(stage.name))

    def _start(self, stage: _StageState) -> None:
        stage.started = self._clock()
        if stage.taking:
            stage.taking.link.close()
        self._tell(
            stage,
            Started(stage.name, stage.sequence.num_cached_tokens, stage.taking.received_bytes if stage.taking else 0),
        )

    def _pull(self, stage: _StageState) -> None:
        assert stage.source
        (address, name), sequence = stage.source, stage.sequence
        wanted = sequence.num_computed_tokens // PAGE_TOKENS, sequence.request.kv_transfer_params.num_remote_tokens
        stage.taking = KVReceiver(link := self._connect(address), sequence, *wanted, self.engine.scheduler.cache.layout)
        self.peers[link] = stage
        link.send(PullKV(name, self._terms.identity, *wanted))

    def _give(self, link: Link, pull: PullKV) -> None:
        stage = self.stages.get(pull.stage_id)
        if pull.identity != self._terms.identity:
            link.send(PullRefused("the worker that has its state runs other weights, formats or kernels"))
        elif (
            not stage
            or stage.giving
            or not stage.sequence.block_table
            or stage.sequence.num_tokens_to_send != pull.num_tokens
        ):
            link.send(PullRefused("the lease on its state has ended"))
        else:
            stage.giving = KVSender(
                link, stage.sequence, pull.first_page, pull.num_tokens, self.engine.scheduler.cache.layout
            )
            self.peers[link] = stage

    def _remind(self, lacking: set[bytes]) -> None:
        assert self._images
        for stage in self.stages.values():
            ahead = stage.sequence.images_ahead(self._images) if stage.sequence.block_table else ()
            for key in lacking.intersection(image.key for _, image in ahead):
                if key not in stage.reminded or self._clock() - stage.reminded[key] > REMINDER_SECONDS:
                    stage.reminded = {key: self._clock()}
                    self._tell(stage, ImageNeeded(stage.name, key))

    def _end(self, stage: _StageState, last: Event | None = None) -> None:
        if not self.stages.pop(stage.name, None):
            return
        self._relaying.pop(stage.name, None)
        self.engine.abort_request(stage.sequence.request)
        if stage.taking:
            stage.taking.link.close()
        if stage.giving and not stage.giving.is_done:
            stage.giving.link.close()
        if last:
            self._tell(stage, last)

    def _tell(self, stage: _StageState, event: Event) -> None:
        if stage.front in self._fronts:
            self._fronts[stage.front].append(event)

    def _report(self) -> None:
        engine, scheduler = self.engine, self.engine.scheduler
        load, prefix_cache, preempted = (
            scheduler.load(),
            scheduler.cache.prefix_cache,
            scheduler.preemptions - self._preemptions,
        )
        changes, verdicts = prefix_cache.events or [], engine.verdicts or []
        queue = scheduler.queue()
        for link, events in self._fronts.items():
            if events or changes or verdicts or preempted or load != self._told:
                link.send(WorkerReport(load, events, changes, engine.token_seconds, preempted, verdicts, queue))
                self._fronts[link] = []
        prefix_cache.events, engine.verdicts, self._told, self._preemptions = [], [], load, scheduler.preemptions
