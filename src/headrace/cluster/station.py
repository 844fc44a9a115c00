"""A prefill or decode worker's dealings with front ends and other workers. The two roles differ only in the legs that
they are sent."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from headrace.cache.state_cache import Holding
from headrace.cluster import parcels
from headrace.cluster.handoff import Giving, Taking
from headrace.cluster.messages import (
    Address,
    Cancel,
    Clock,
    Connect,
    Embeddings,
    Event,
    Gave,
    Hello,
    Link,
    Lost,
    Message,
    Payload,
    Piece,
    Pull,
    Queued,
    Refusal,
    Report,
    SharedPrompt,
    SharedSampling,
    Started,
    Submit,
    Unshare,
    Updated,
    Wants,
)
from headrace.cluster.pictures import DeliveredPictures
from headrace.core.load import Load
from headrace.core.request import Guide, Rules, Update
from headrace.core.state import PAGE_TOKENS
from headrace.engine.engine import Engine
from headrace.scheduler.sequence import Sequence

# A lease lasts while its front end is heard from. A loan's also ends if nobody comes for it: its taker may be waiting
# for memory that is held for this very worker.
LOAN_SECONDS = 30.0
REMINDER_SECONDS = 2.0  # before a picture is asked for again


@dataclass(frozen=True)
class Terms:
    """What two workers must agree on, and what this one can spare."""

    identity: bytes  # of the model and its cache formats
    sizes: dict[str, int]  # of a snapshot's pieces, by kind
    staged_bytes: int  # that may wait to be sent


@dataclass(eq=False)
class _Leg:
    name: str
    front: Link
    sequence: Sequence
    source: tuple[Address, str] | None
    holding: Holding | None = None  # that it started with
    started: float | None = None
    taking: Taking | None = None
    giving: Giving | None = None
    reminded: dict[bytes, float] = field(default_factory=dict)  # of the one picture that it waits for, and when


class Station:
    """Not thread-safe: all of it runs on the engine's thread, and `tend` follows every step and run of messages."""

    def __init__(
        self, engine: Engine, terms: Terms, connect: Connect, clock: Clock, guide: Callable[[Rules], Guide],
        pictures: DeliveredPictures | None = None,
    ) -> None:  # fmt: skip
        self.engine, self._terms, self._connect, self._clock = engine, terms, connect, clock
        self._guide, self._pictures = guide, pictures
        self.legs: dict[str, _Leg] = {}
        self._relaying: dict[str, _Leg] = {}  # those that have yet to start, or that give
        self._fronts: dict[Link, list[Event]] = {}  # with what they have yet to hear
        self.unpackers: dict[Link, parcels.Unpacker] = {}
        self.peers: dict[Link, _Leg] = {}  # a link stays here until it is lost, so that its unsent bytes count
        self._told: Load | None = None
        self._preemptions = 0
        engine.scheduler.cache.prefixes.journal, engine.verdicts = [], []

    def hear(self, link: Link, message: Message, payload: Payload) -> None:
        match message:
            case Hello():
                self._report()
                self._fronts[link], scheduler = [], self.engine.scheduler
                self.unpackers[link] = parcels.Unpacker(self._guide)
                changes = list(scheduler.cache.prefixes.contents())
                link.send(Report(scheduler.load(), changes=changes, queue=scheduler.queue()))
            case SharedPrompt() | SharedSampling() | Unshare() if link in self._fronts:
                self.unpackers[link].take(message, payload)
            case Submit() if link in self._fronts:
                self._add(link, message)
            case Cancel(leg=name) if name in self.legs:
                self._end(self.legs[name])
            case Pull():
                self._give(link, message)
            case Piece() if (leg := self.peers.get(link)) and leg.taking and leg.name in self.legs:
                if not leg.taking.take(message, payload, self.engine.worker.blocks, self._terms.sizes):
                    self._end(leg, Lost(leg.name, "a piece of its snapshot did not fit its lease"))
            case Refusal(cause=cause) if leg := self.peers.get(link):
                self._end(leg, Lost(leg.name, cause))
            case Embeddings() if self._pictures:
                self._pictures.take(message, payload)
                link.close()

    def lose(self, link: Link) -> None:
        if self._fronts.pop(link, None) is not None:
            del self.unpackers[link]
            for each in [each for each in self.legs.values() if each.front is link]:
                self._end(each)
        elif leg := self.peers.pop(link, None):
            if leg.giving and leg.giving.link is link:
                self._end(leg, Gave(leg.name))  # its taker knows best whether that was a failure
            elif leg.taking and not leg.taking.is_done:
                self._end(leg, Lost(leg.name, "the link to the worker that had its state was lost"))

    def tend(self) -> None:
        for leg in list(self._relaying.values()):
            self._relay(leg)
        if self._pictures and self._pictures.lacking:
            self._remind(self._pictures.lacking)
        self._report()

    def _add(self, front: Link, message: Submit) -> None:
        request = self.unpackers[front].request(message, partial(self._pass, message.leg))
        leg = _Leg(message.leg, front, self.engine.add(request), message.source)
        self.legs[leg.name] = self._relaying[leg.name] = leg
        self._tell(leg, Queued(leg.name))

    def _pass(self, name: str, update: Update) -> None:
        if leg := self.legs.get(name):
            if leg.started is None and not update.error:
                self._start(leg)
            self._tell(leg, Updated(name, update))
            if update.finish_reason:
                self._end(leg)

    def _relay(self, leg: _Leg) -> None:
        sequence = leg.sequence
        leg.holding = leg.holding or sequence.holding
        if not leg.holding:
            return
        if sequence.holding is not leg.holding and (sequence.gives is not None or sequence.awaits_state):
            self._end(leg, Lost(leg.name, "its memory was needed by other requests"))
        elif not sequence.awaits_state:
            self._go_on(leg)
        elif not leg.taking:
            self._pull(leg)

    def _go_on(self, leg: _Leg) -> None:
        sequence = leg.sequence
        if leg.started is None:
            self._start(leg)
        if sequence.gives is None:
            del self._relaying[leg.name]
        elif leg.giving:
            while sum(link.unsent_bytes for link in self.peers) <= self._terms.staged_bytes:
                if not leg.giving.send_next(self.engine.worker.blocks):
                    break
            if leg.giving.is_done:
                self._end(leg, Gave(leg.name))
        elif sequence.request.handover.lends and self._clock() - (leg.started or 0) > LOAN_SECONDS:
            self._end(leg, Gave(leg.name))

    def _start(self, leg: _Leg) -> None:
        leg.started = self._clock()
        if leg.taking:
            leg.taking.link.close()
        self._tell(leg, Started(leg.name, leg.sequence.cached_tokens, leg.taking.taken_bytes if leg.taking else 0))

    def _pull(self, leg: _Leg) -> None:
        assert leg.source
        (address, name), sequence = leg.source, leg.sequence
        wanted = sequence.computed // PAGE_TOKENS, sequence.request.handover.takes
        leg.taking = Taking(link := self._connect(address), sequence, *wanted, self.engine.scheduler.cache.layout)
        self.peers[link] = leg
        link.send(Pull(name, self._terms.identity, *wanted))

    def _give(self, link: Link, pull: Pull) -> None:
        leg = self.legs.get(pull.leg)
        if pull.identity != self._terms.identity:
            link.send(Refusal("the worker that has its state runs other weights, formats or kernels"))
        elif not leg or leg.giving or not leg.sequence.holding or leg.sequence.gives != pull.tokens:
            link.send(Refusal("the lease on its state has ended"))
        else:
            leg.giving = Giving(link, leg.sequence, pull.first_page, pull.tokens, self.engine.scheduler.cache.layout)
            self.peers[link] = leg

    def _remind(self, lacking: set[bytes]) -> None:
        assert self._pictures
        for leg in self.legs.values():
            ahead = leg.sequence.pictures_ahead(self._pictures) if leg.sequence.holding else ()
            for key in lacking.intersection(picture.key for _, picture in ahead):
                if key not in leg.reminded or self._clock() - leg.reminded[key] > REMINDER_SECONDS:
                    leg.reminded = {key: self._clock()}
                    self._tell(leg, Wants(leg.name, key))

    def _end(self, leg: _Leg, last: Event | None = None) -> None:
        if not self.legs.pop(leg.name, None):
            return
        self._relaying.pop(leg.name, None)
        self.engine.abort(leg.sequence.request)
        if leg.taking:
            leg.taking.link.close()
        if leg.giving and not leg.giving.is_done:
            leg.giving.link.close()
        if last:
            self._tell(leg, last)

    def _tell(self, leg: _Leg, event: Event) -> None:
        if leg.front in self._fronts:
            self._fronts[leg.front].append(event)

    def _report(self) -> None:
        engine, scheduler = self.engine, self.engine.scheduler
        load, prefixes, preempted = (
            scheduler.load(),
            scheduler.cache.prefixes,
            scheduler.preemptions - self._preemptions,
        )
        changes, verdicts = prefixes.journal or [], engine.verdicts or []
        queue = scheduler.queue()
        for link, events in self._fronts.items():
            if events or changes or verdicts or preempted or load != self._told:
                link.send(Report(load, events, changes, engine.token_seconds, preempted, verdicts, queue))
                self._fronts[link] = []
        prefixes.journal, engine.verdicts, self._told, self._preemptions = [], [], load, scheduler.preemptions
