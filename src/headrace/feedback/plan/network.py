"""Simulated time, links and worker processes, for the real cluster code to run on."""

import gc
import heapq
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Protocol

from headrace.cluster.messages import Address, Link, Listener, Message, Payload
from headrace.engine.thread import Stepper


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


class Network:
    """A sender's messages leave one after another, each for as long as `seconds_of` says, and then take `latency`."""

    def __init__(self, timeline: Timeline, seconds_of: Callable[[Message, Payload], float], latency: float) -> None:
        self.timeline, self.seconds_of, self.latency = timeline, seconds_of, latency
        self.listeners: dict[Address, Listener] = {}
        self.ends: dict[End, None] = {}  # that are open
        self.free_at: dict[Listener, float] = {}

    def connect(self, caller: Listener, address: Address) -> "End":
        near = End(self, caller)
        if callee := self.listeners.get(address):
            near.far = End(self, callee)
            near.far.far = near
        else:
            near.close()
        return near


class End:
    """A `Link`."""

    def __init__(self, network: Network, owner: Listener) -> None:
        self._network, self.owner, self.unsent_bytes = network, owner, 0
        self.far: End | None = None
        self._arrives_at = 0.0
        network.ends[self] = None

    def send(self, message: Message, payload: Payload = b"") -> None:
        network, now = self._network, self._network.timeline.now
        if self.far and self in network.ends:
            if seconds := network.seconds_of(message, payload):
                now = network.free_at[self.owner] = max(now, network.free_at.get(self.owner, 0)) + seconds
            self._arrives_at = max(self._arrives_at, now + network.latency)
            self.unsent_bytes += len(payload)
            network.timeline.at(self._arrives_at, partial(self._arrive, message, payload))

    def close(self) -> None:
        """What is on its way still arrives, at either end, as it would if a reader already had it."""
        if self in self._network.ends:
            del self._network.ends[self]
            timeline = self._network.timeline
            last = max(timeline.now, self.far._arrives_at if self.far else 0)
            timeline.at(last, partial(self.owner.lose, self))
            if self.far:
                timeline.at(max(timeline.now + self._network.latency, self._arrives_at), self.far.close)

    def _arrive(self, message: Message, payload: Payload) -> None:
        assert self.far
        self.unsent_bytes -= len(payload)
        self.far.owner.hear(self.far, message, payload)


class Tended(Listener, Protocol):
    def tend(self) -> None: ...


class Process:
    """A worker's engine thread: it hears what has arrived between steps, and a step takes `spent()` seconds."""

    station: Tended
    stepper: Stepper

    def __init__(self, network: Network, address: Address, spent: Callable[[], float], nap_seconds: float) -> None:
        """While every request waits for another worker, it looks again every `nap_seconds`."""
        self._network, self._timeline, self.address = network, network.timeline, address
        self._spent, self._nap_seconds = spent, nap_seconds
        self._inbox: deque[Callable[[], None]] = deque()
        self._is_due = self._is_napping = self.is_frozen = False
        self.busy_seconds = 0.0
        network.listeners[address] = self

    def connect(self, address: Address) -> Link:
        return self._network.connect(self, address)

    def hear(self, link: Link, message: Message, payload: Payload) -> None:
        self._inbox.append(partial(self.station.hear, link, message, payload))
        self._wake()

    def lose(self, link: Link) -> None:
        self._inbox.append(partial(self.station.lose, link))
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
        self.station.tend()
        if self.stepper.busy and self.stepper.step():
            self.busy_seconds += (seconds := self._spent())
            self._timeline.at(self._timeline.now + seconds, self._turn)
            return
        self.station.tend()
        self._is_due = False
        if self.stepper.busy and not self._is_napping:
            self._is_napping = True
            self._timeline.at(self._timeline.now + self._nap_seconds, self._end_nap)
