"""A discrete-event simulation of time, network links and worker processes, on which the real cluster code runs."""

import gc
import heapq
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Protocol

from headrace.cluster.messages import Link, Message, MessageHandler
from headrace.comm.channel import Address, Payload
from headrace.engine.thread import Steppable


class Timeline:
    """The simulated clock and its queue of events."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []  # A heap of (time, serial number, callback).
        self._serial_numbers = count()  # Events at the same time run in the order in which they were scheduled.

    def clock(self) -> float:
        return self.now

    def at(self, time: float, callback: Callable[[], object]) -> None:
        heapq.heappush(self._events, (time, next(self._serial_numbers), callback))

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        """Run events in order of time, until `until` returns True or no event is left."""
        gc_was_enabled = gc.isenabled()
        gc.disable()  # The collector would scan every worker's radix tree again and again, and find no garbage.
        try:
            while self._events and not until():
                self.now, _, callback = heapq.heappop(self._events)
                callback()
        finally:
            if gc_was_enabled:
                gc.enable()


class SimulatedNetwork:
    """Each sender transmits one message at a time, which takes `transmit_seconds`. It arrives `latency` later."""

    def __init__(
        self, timeline: Timeline, transmit_seconds: Callable[[Message, Payload], float], latency: float
    ) -> None:
        self.timeline = timeline
        self.transmit_seconds = transmit_seconds
        self.latency = latency
        self.listeners: dict[Address, MessageHandler] = {}
        self.open_links: dict[SimulatedLink, None] = {}  # A dict serves as an ordered set, so that runs repeat exactly.
        self.busy_until: dict[
            MessageHandler, float
        ] = {}  # When each sender will have transmitted all that it has queued.

    def connect(self, caller: MessageHandler, address: Address) -> "SimulatedLink":
        """Return the caller's end of a new connection. It is already closed if nothing listens at the address."""
        link = SimulatedLink(self, caller)
        callee = self.listeners.get(address)
        if callee:
            link.peer = SimulatedLink(self, callee)
            link.peer.peer = link
        else:
            link.close()
        return link


class SimulatedLink:
    """One end of a connection. It implements the cluster's `Link` protocol."""

    def __init__(self, network: SimulatedNetwork, owner: MessageHandler) -> None:
        self._network = network
        self.owner = owner  # It receives the messages that arrive at this end.
        self.peer: SimulatedLink | None = None
        self.unsent_bytes = 0
        self._last_arrival_time = 0.0  # When the last message sent from this end arrives. Messages never overtake.
        network.open_links[self] = None

    def send(self, message: Message, payload: Payload = b"") -> None:
        network = self._network
        if not self.peer or self not in network.open_links:
            return
        sent_time = network.timeline.now
        transmit_seconds = network.transmit_seconds(message, payload)
        if transmit_seconds:
            sent_time = max(sent_time, network.busy_until.get(self.owner, 0)) + transmit_seconds
            network.busy_until[self.owner] = sent_time
        self._last_arrival_time = max(self._last_arrival_time, sent_time + network.latency)
        self.unsent_bytes += len(payload)
        network.timeline.at(self._last_arrival_time, partial(self._deliver, message, payload))

    def close(self) -> None:
        """Messages in flight in either direction still arrive, as they would if a reader thread already had them."""
        network = self._network
        if self not in network.open_links:
            return
        del network.open_links[self]
        timeline = network.timeline
        last_incoming_time = self.peer._last_arrival_time if self.peer else 0
        timeline.at(max(timeline.now, last_incoming_time), partial(self.owner.on_disconnect, self))
        if self.peer:
            timeline.at(max(timeline.now + network.latency, self._last_arrival_time), self.peer.close)

    def _deliver(self, message: Message, payload: Payload) -> None:
        assert self.peer
        self.unsent_bytes -= len(payload)
        self.peer.owner.on_message(self.peer, message, payload)


class PolledEndpoint(MessageHandler, Protocol):
    """The part of a worker that talks to other processes. The engine's thread polls it between steps."""

    @property
    def has_transfers(self) -> bool:
        """Whether it needs polling even if the engine has no requests."""

    def after_step(self) -> None: ...


class SimulatedWorker:
    """A worker's engine thread. It handles the messages that have arrived, runs one step, and repeats."""

    # The caller sets these after construction, because they need this worker's `connect`.
    endpoint: PolledEndpoint
    stepper: Steppable

    def __init__(
        self, network: SimulatedNetwork, address: Address, last_step_seconds: Callable[[], float], poll_seconds: float
    ) -> None:
        """`last_step_seconds` returns the simulated duration of the step that has just run.

        While all of its requests are waiting for other workers, the worker wakes every `poll_seconds`.
        """
        self._network = network
        self._timeline = network.timeline
        self.address = address
        self._last_step_seconds = last_step_seconds
        self._poll_seconds = poll_seconds
        self._inbox: deque[Callable[[], None]] = deque()
        self._is_iteration_scheduled = False
        self._is_poll_scheduled = False
        self.is_frozen = False  # Setting this simulates a hung process, whose links stay open.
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
        if not self._is_iteration_scheduled:
            self._is_iteration_scheduled = True
            self._timeline.at(self._timeline.now, self._run_iteration)

    def _on_poll_timer(self) -> None:
        self._is_poll_scheduled = False
        self._wake()

    def _run_iteration(self) -> None:
        if self.is_frozen:
            return
        while self._inbox:
            handle_event = self._inbox.popleft()
            handle_event()
        self.endpoint.after_step()
        if self.stepper.has_requests and self.stepper.step():
            seconds = self._last_step_seconds()
            self.busy_seconds += seconds
            self._timeline.at(self._timeline.now + seconds, self._run_iteration)
            return

        # No step could run, so the worker sleeps until a message arrives or the poll timer fires.
        self.endpoint.after_step()
        self._is_iteration_scheduled = False
        is_waiting = self.stepper.has_requests or self.endpoint.has_transfers
        if is_waiting and not self._is_poll_scheduled:
            self._is_poll_scheduled = True
            self._timeline.at(self._timeline.now + self._poll_seconds, self._on_poll_timer)
