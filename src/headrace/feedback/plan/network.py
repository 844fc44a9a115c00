"""Simulated time, links and worker processes, for the real cluster code to run on."""

import gc
import heapq
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Protocol

from headrace.cluster.messages import Address, Link, Message, MessageHandler, Payload
from headrace.engine.thread import Steppable


class Timeline:
    def __init__(self) -> None:
        self.now, self._due, self._order = 0.0, list[tuple[float, int, Callable[[], object]]](), count()

    def clock(self) -> float:
        return self.now

    def at(self, time: float, work: Callable[[], object]) -> None:
        heapq.heappush(self._due, (time, next(self._order), work))

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        """Or until nothing is left to happen."""
        collects = gc.isenabled()
        gc.disable()  # it would walk all the prefix trees over and over, and find nothing
        try:
            while self._due and not until():
                self.now, _, work = heapq.heappop(self._due)
                work()
        finally:
            if collects:
                gc.enable()


class SimulatedNetwork:
    """A sender's messages leave one after another, each for as long as `seconds_of` says, and then take `latency`."""

    def __init__(self, timeline: Timeline, seconds_of: Callable[[Message, Payload], float], latency: float) -> None:
        self.timeline, self.seconds_of, self.latency = timeline, seconds_of, latency
        self.listeners: dict[Address, MessageHandler] = {}
        self.open_links: dict[SimulatedLink, None] = {}  # that are open
        self.free_at: dict[MessageHandler, float] = {}

    def connect(self, caller: MessageHandler, address: Address) -> "SimulatedLink":
        near = SimulatedLink(self, caller)
        if callee := self.listeners.get(address):
            near.far = SimulatedLink(self, callee)
            near.far.far = near
        else:
            near.close()
        return near


class SimulatedLink:
    """A `Link`."""

    def __init__(self, network: SimulatedNetwork, owner: MessageHandler) -> None:
        self._network, self.owner, self.unsent_bytes = network, owner, 0
        self.far: SimulatedLink | None = None
        self._arrives_at = 0.0
        network.open_links[self] = None

    def send(self, message: Message, payload: Payload = b"") -> None:
        network, now = self._network, self._network.timeline.now
        if self.far and self in network.open_links:
            if seconds := network.seconds_of(message, payload):
                now = network.free_at[self.owner] = max(now, network.free_at.get(self.owner, 0)) + seconds
            self._arrives_at = max(self._arrives_at, now + network.latency)
            self.unsent_bytes += len(payload)
            network.timeline.at(self._arrives_at, partial(self._arrive, message, payload))

    def close(self) -> None:
        """What is on its way still arrives, at either end, as it would if a reader already had it."""
        if self in self._network.open_links:
            del self._network.open_links[self]
            timeline = self._network.timeline
            last = max(timeline.now, self.far._arrives_at if self.far else 0)
            timeline.at(last, partial(self.owner.on_disconnect, self))
            if self.far:
                timeline.at(max(timeline.now + self._network.latency, self._arrives_at), self.far.close)

    def _arrive(self, message: Message, payload: Payload) -> None:
        assert self.far
        self.unsent_bytes -= len(payload)
        self.far.owner.on_message(self.far, message, payload)


class Tended(MessageHandler, Protocol):
    def after_step(self) -> None: ...


class SimulatedWorker:
    """A worker's engine thread: it hears what has arrived between steps, and a step takes `spent()` seconds."""

    endpoint: Tended
    stepper: Steppable

    def __init__(
        self, network: SimulatedNetwork, address: Address, spent: Callable[[], float], poll_seconds: float
    ) -> None:
        """While every request waits for another worker, it looks again every `nap_seconds`."""
        self._network, self._timeline, self.address = network, network.timeline, address
        self._spent, self._nap_seconds = spent, poll_seconds
        self._inbox: deque[Callable[[], None]] = deque()
        self._is_due = self._is_napping = self.is_frozen = False
        self.busy_seconds = 0.0
        network.listeners[address] = self

    def connect(self, address: Address) -> Link:
        return self._network.connect(self, address)

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        self._inbox.append(partial(self.endpoint.on_message, link, message, payload))
        self._wake()

    def on_disconnect(self, link: Link) -> None:
        self._inbox.append(partial(self.endpoint.on_disconnect, link))
        self._wake()

    def _wake(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._timeline.at(self._timeline.now, self._turn)

    def _end_nap(self) -> None:
        self._is_napping = False
        self._wake()

    def _turn(self) -> None:
        if self.is_frozen:
            return
        while self._inbox:
            self._inbox.popleft()()
        self.endpoint.after_step()
        if self.stepper.has_requests and self.stepper.step():
            self.busy_seconds += (seconds := self._spent())
            self._timeline.at(self._timeline.now + seconds, self._turn)
            return
        self.endpoint.after_step()
        self._is_due = False
        if self.stepper.has_requests and not self._is_napping:
            self._is_napping = True
            self._timeline.at(self._timeline.now + self._nap_seconds, self._end_nap)
