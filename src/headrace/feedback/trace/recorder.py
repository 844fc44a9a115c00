"""Records a running service: its engine and API here, and its ops on every rank."""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from headrace.cluster.channel import Channel
from headrace.cluster.messages import Payload
from headrace.core.errors import RankError
from headrace.feedback.machine import measure_machine
from headrace.feedback.patching import replaced
from headrace.feedback.trace import rank_recorder
from headrace.feedback.trace.capture import ENGINE, MOST_OPS, Capture, Exchange, Interval, RankCapture, now
from headrace.feedback.trace.rank_recorder import RankRecorder
from headrace.feedback.trace.watcher import Watcher
from headrace.service.local import LocalService


class ServiceRecorder(RankRecorder):
    """Make it, and `detach` it, on the engine's thread."""

    def __init__(self, service: LocalService, seconds: float) -> None:
        super().__init__(service.runner)
        self._service, engine = service, service.engine
        self.exchanges: list[Exchange] = []
        self._followers: list[RankCapture] = []
        if rank_executor := service.rank_executor:
            rank_executor.call_followers(rank_recorder.attach)
            self.wrap(rank_executor, "answers", partial(self.timed, "ranks finish"))
        for name in ("step", "add", "abort", "tidy"):
            self.wrap(engine, name, partial(self._outermost, name))
        self.wrap(engine.scheduler, "schedule", partial(self.timed, "schedule"))
        self.wrap(service, "start", partial(self.timed, "submit"))
        for name in ("chat", "raw"):
            self.wrap(service.input_processor, name, partial(self.timed, "tokenise"))
        for name in ("read", "write") if (disk := engine.scheduler.cache.disk) else ():
            self.wrap(disk and disk.files, name, partial(self._disk, name))
        self._start = self._end = now()
        self._idle_since, self._waits = None if engine.has_requests else self._start, False
        self._deadline, self.is_recording = self._start + round(seconds * 1e9), True
        self._watcher = Watcher(threading.current_thread(), self._keep_within_limits)

    def watch_station(self, endpoint: object) -> None:
        """In a worker of a split service."""
        for owner, name in ((endpoint, "hear"), (endpoint, "lose"), (self._service.thread, "after_work")):
            self.wrap(owner, name, partial(self._outermost, "hand-off"))
        write = Channel._write_frame

        def timed(link: Channel, message: bytes, payload: Payload) -> None:
            self.timed("send", write, link, message, payload) if len(payload) else write(link, message, payload)

        self.attached.enter_context(replaced(Channel, "_write_frame", timed))

    def detach(self) -> None:
        if self.is_recording:
            self._wake(end := now())
            self.is_recording, self._end = False, end
            self.attached.close()
            self._watcher.stop()
            with contextlib.suppress(RankError):
                self._followers = (
                    self._service.rank_executor.call_followers(rank_recorder.detach)
                    if self._service.rank_executor
                    else []
                )
            self._machine = measure_machine(self._ops, [self._runner.model.lm_head.data, *self.weights.values()])

    def name_of(self, thread: threading.Thread) -> str:
        return self._watcher.name_of(thread)

    def capture(self) -> Capture:
        """Once it is detached, on any thread."""
        return Capture.model_construct(
            **vars(self.own_capture(self._end)),
            start=self._start,
            end=self._end,
            backend=self._ops.describe(),
            machine=self._machine,
            followers=self._followers,
            exchanges=[exchange._replace(sent=list(exchange.sent)) for exchange in self.exchanges],
            ticks=[tick for tick in self._watcher.ticks if tick.resumed <= self._end],
        )

    def _keep_within_limits(self) -> None:
        is_full = self.ops_seen * self._service.options.ranks > MOST_OPS
        if self._deadline and self._service.is_alive and (now() > self._deadline or is_full):
            self._deadline = 0
            self._service.thread.between_steps(self.detach)

    def _outermost(self, name: str, work: Callable[..., Any], *values: Any) -> Any:
        self._wake(now())
        self._idle_since = None
        result = self.timed(name, work, *values)
        self._waits = result is False if name == "step" else self._waits  # for another worker
        self._idle_since = now() if self._waits or not self._service.engine.has_requests else None
        return result

    def _wake(self, time: int) -> None:
        if self._idle_since:
            self.intervals.append(Interval("no requests", ENGINE, self._idle_since, time))

    def _disk(self, name: str, work: Callable[..., Any], *values: Any) -> Any:
        has_streams = any(sequence.is_decoding for sequence in self._service.engine.scheduler.running)
        return self.timed(f"disk {name}" + " beside streams" * has_streams, work, *values)
