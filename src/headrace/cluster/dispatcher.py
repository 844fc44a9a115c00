"""A front end's requests, each on its way through the workers.

A request is a relay of legs. Each is sent once the leg before it has started, so no worker holds memory for a giver
that is itself still waiting for memory. Whatever goes wrong, all legs are cancelled and the request is routed again
with the tokens that it has; caches make that cheap, and the same tokens follow.
"""

import logging
from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from headrace.cluster import parcels
from headrace.cluster.directory import Trail
from headrace.cluster.errands import Errands
from headrace.cluster.messages import (
    Address,
    Cancel,
    Encoded,
    Event,
    Gave,
    Hello,
    Link,
    Lost,
    Message,
    Payload,
    Queued,
    Report,
    Started,
    Updated,
    Wants,
)
from headrace.cluster.router import Member, Needs, Router, Stop
from headrace.core.errors import OverloadError
from headrace.core.load import Load
from headrace.core.pictures import cache_keys
from headrace.core.request import Request, Update
from headrace.core.tokens import JoinedTokens, Tokens
from headrace.engine.metrics import Metrics, Timing

log = logging.getLogger(__name__)

# Of failures in a row, without a token between them.
BORROWS_BELOW, HANDS_OFF_BELOW, MOST_FAILURES = 1, 3, 5
LONGEST_WAIT_SECONDS = 600  # for a prompt's turn; OpenAI's and Anthropic's clients have given up by then


@dataclass(eq=False)
class Flight:
    request: Request
    prompt_keys: Tokens  # This and the next are shared by the choices of one prompt.
    prompt_trail: Trail
    timing: Timing = field(default_factory=Timing)
    reply: Tokens = field(default_factory=lambda: array("i"))
    legs: dict[str, Stop] = field(default_factory=dict)  # that have not ended, in order; none while it has no route
    sent: set[str] = field(default_factory=set)
    cached_tokens: int = 0
    failures: int = 0


class Dispatcher:
    """Not thread-safe. With `encodes_apart`, pictures go to encode workers, and the others never see a pixel."""

    def __init__(
        self, model_name: str, names: Iterator[str], reuses: bool, encodes_apart: bool, blocks: int = 0
    ) -> None:
        """`names` are for legs, and no other front end has the same."""
        self.router, self.reuses, self.preemptions = Router(), reuses, 0
        self.members: dict[Link, Member] = {}
        self.flights: dict[Request, Flight] = {}
        self._names, self._encodes_apart, self._by_leg = names, encodes_apart, dict[str, Flight]()
        self.errands = Errands[Flight](lambda: list(self.members.values()))
        self.metrics = Metrics(model_name, self, blocks)
        self._handoffs = self.metrics.counter("headrace:handoffs", "Snapshots that one worker took from another")
        self._handed_bytes = self.metrics.counter("headrace:handoff_bytes", "Their bytes")
        self._resumed = self.metrics.counter("headrace:resumed_requests", "Requests routed again after a failure")

    def load(self) -> Load:
        """Of the workers that hold requests' state, whichever front end sent those."""
        return sum((m.load for m in list(self.members.values()) if m.load and m.role != "encode"), Load())

    def join(self, member: Member) -> None:
        self.members[member.link] = member
        member.link.send(Hello())

    def add(self, requests: Sequence[Request]) -> None:
        """All of them, or none if they would wait too long."""
        ready = [member for member in self.members.values() if member.takes_work]
        pool = [m for m in ready if m.role == "prefill"] or [m for m in ready if m.role == "decode"]
        if (wait := min(map(self._seconds_of_queue, pool), default=0)) > LONGEST_WAIT_SECONDS:
            raise OverloadError(f"the prompts that are waiting will take {wait:,.0f} seconds")
        prompts: dict[Hashable, tuple[Tokens, Trail]] = {}
        for request in requests:
            identity = parcels.prompt_identity(request)
            if identity not in prompts:
                keys = cache_keys(request.prompt, request.pictures)
                prompts[identity] = keys, Trail(keys, request.salt)
            self.flights[request] = Flight(request, *prompts[identity])
        self._launch([self.flights[request] for request in requests])

    def waiting_calls(self) -> int:
        """In the workers' queues, whichever front end sent them."""
        return sum(member.queue.waiting for member in self.members.values())

    def abort(self, request: Request) -> None:
        if flight := self.flights.get(request):
            self._report(flight, Update(finish_reason="abort"))

    def stop(self, error: str) -> None:
        for flight in list(self.flights.values()):
            self._report(flight, Update(finish_reason="error", error=error))

    def hear(self, link: Link, message: Message, payload: Payload) -> None:
        if not (member := self.members.get(link)):
            return
        if isinstance(message, Encoded):
            for flight in self.errands.finish(member, message):
                if message.error:
                    self._report(flight, Update(finish_reason="error", error=message.error))
        elif isinstance(message, Report):
            self._take_report(member, message)

    def lose(self, link: Link) -> None:
        if member := self.members.pop(link, None):
            self.errands.reassign()
            stranded = [f for f in self.flights.values() if any(stop.member is member for stop in f.legs.values())]
            self._resume(stranded, f"{member.name} was lost")

    def _seconds_of_queue(self, member: Member) -> float:
        """How long a new call would wait there. It takes turns with other calls, so each counts as one request."""
        promised: dict[Hashable, int] = {}
        for leg, tokens in member.promised.items():
            request = self._by_leg[leg].request
            promised.setdefault(leg if request.parent_id is None else request.parent_id, tokens)
        return (member.queue.backlog + sum(promised.values())) * member.token_seconds

    def _take_report(self, member: Member, report: Report) -> None:
        is_new, member.load, member.token_seconds = member.load is None, report.load, report.token_seconds
        member.queue = report.queue
        self.preemptions += report.preemptions
        self.metrics.scheduled(())  # it counts the preemptions
        for drafts, accepted in report.verdicts:
            self.metrics.verified(drafts, accepted)
        for change in report.changes:
            member.directory.apply(change)
        for event in report.events:
            if flight := self._by_leg.get(event.leg):
                self._take_event(flight, member, event)
        if is_new:
            self.errands.reassign()
            self._launch([flight for flight in self.flights.values() if not flight.legs])

    def _take_event(self, flight: Flight, member: Member, event: Event) -> None:
        match event:
            case Updated(update=update):
                member.underway.discard(event.leg)
                self._report(flight, update if flight.reply else replace(update, cached_tokens=flight.cached_tokens))
            case Queued():
                member.promised.pop(event.leg, None)
            case Started():
                self._pass_on(flight, event)
            case Wants(key=key):
                picture = next(picture for _, picture in flight.request.pictures if picture.key == key)
                self.errands.order(flight, picture, member.address)
            case Gave():
                self._forget(flight, event.leg)
            case Lost(cause=cause):
                self._resume([flight], f"{member.name}: {cause}")

    def _launch(self, flights: Iterable[Flight]) -> None:
        previous: Needs | None = None
        for flight in flights:
            needs = self._needs_of(flight)
            if previous and previous.trail is needs.trail and previous.is_scored == needs.is_scored:
                needs = replace(needs, depths=previous.depths)
            self._route(flight, needs)
            previous = needs

    def _needs_of(self, flight: Flight) -> Needs:
        request = flight.request
        trail = flight.prompt_trail
        if flight.reply:
            trail = Trail(JoinedTokens(flight.prompt_keys, flight.reply[:]), request.salt, start=trail)
        return Needs(
            trail,
            is_scored=request.params.prompt_logprobs is not None and not flight.reply,
            is_brief=request.max_tokens - len(flight.reply) <= 1,
            may_borrow=flight.failures < BORROWS_BELOW,
            may_hand_off=flight.failures < HANDS_OFF_BELOW,
        )

    def _route(self, flight: Flight, needs: Needs) -> None:
        request = flight.request
        trail = needs.trail
        for stop in self.router.route(list(self.members.values()), needs):
            member, handover, leg = *stop, next(self._names)
            flight.legs[leg], self._by_leg[leg] = stop, flight
            member.promised[leg] = 0 if handover.lends else trail.tokens - handover.expected
            if member.promised[leg] and self.reuses:
                member.underway.add(leg, trail)
            for placement in request.pictures if self._encodes_apart and not handover.lends else ():
                if placement.end > handover.expected:  # so that it is encoded while the text before it is prefilled
                    self.errands.order(flight, placement.picture, member.address)
        if flight.legs:
            flight.cached_tokens = len(request.prompt)
            self._send(flight, next(iter(flight.legs)), 0, None)

    def _send(self, flight: Flight, leg: str, takes: int, source: tuple[Address, str] | None) -> None:
        member, handover = flight.legs[leg]
        flight.sent.add(leg)
        handover = replace(handover, takes=takes)
        member.packer.submit(flight.request, flight.reply, leg, handover, source, not self._encodes_apart)

    def _pass_on(self, flight: Flight, event: Started) -> None:
        member, handover = flight.legs[event.leg]
        legs = list(flight.legs)
        place = legs.index(event.leg)
        for earlier in legs[:place]:  # it had no need of them
            self._cancel(flight, earlier)
        self._handoffs.inc(event.taken_bytes > 0)
        self._handed_bytes.inc(event.taken_bytes)
        if not handover.lends:
            flight.cached_tokens = min(flight.cached_tokens, event.restored)
            self.metrics.scheduled([flight.timing])
        if handover.gives is not None:
            gives = event.restored if handover.lends else handover.gives
            self._send(flight, legs[place + 1], gives, (member.address, event.leg))

    def _resume(self, flights: Sequence[Flight], cause: str) -> None:
        for flight in flights:
            self._ground(flight)
            flight.failures += 1
            if flight.failures >= MOST_FAILURES:
                error = f"the request failed on {MOST_FAILURES} workers in a row; the last time, {cause}"
                self._report(flight, Update(finish_reason="error", error=error))
            else:
                log.info("Routing a request again after %d tokens: %s", len(flight.reply), cause)
                self._resumed.inc()
        self._launch([flight for flight in flights if flight.request in self.flights])

    def _report(self, flight: Flight, update: Update) -> None:
        request, reason = flight.request, update.finish_reason
        if update.token is not None:
            self.metrics.token(request, update, flight.timing)
            flight.reply.append(update.token)
            flight.failures = 0
        try:
            if request.listener(update):
                reason = reason or "stop"
        except Exception:
            log.exception("A request's listener failed")
            reason = reason or "error"
        if reason:
            self._ground(flight)
            del self.flights[request]
            self.metrics.ended(reason, flight.timing, len(request.prompt), len(flight.reply))

    def _ground(self, flight: Flight) -> None:
        for leg in list(flight.legs):
            self._cancel(flight, leg)
        if flight.request.pictures:
            self.errands.drop(flight)

    def _cancel(self, flight: Flight, leg: str) -> None:
        if leg in flight.sent:
            flight.legs[leg].member.link.send(Cancel(leg))
        self._forget(flight, leg)

    def _forget(self, flight: Flight, leg: str) -> None:
        member = flight.legs.pop(leg).member
        del self._by_leg[leg]
        flight.sent.discard(leg)
        member.promised.pop(leg, None)
        member.underway.discard(leg)
        member.packer.release(leg)
