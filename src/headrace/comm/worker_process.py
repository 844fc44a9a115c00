"""Starts, calls and monitors a worker process. Ranks, pipeline stages and disaggregated workers all begin here.

On another machine, a Ray actor holds the `WorkerProcess` and passes calls on to it: see `cluster/actor.py`.
"""

import contextlib
import logging
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import count
from typing import Any, Protocol, TypeVar

import msgspec

from headrace.comm.channel import HEARTBEAT_SECONDS, Channel, Payload
from headrace.comm.worker_main import Call, Return
from headrace.core.errors import WorkerDiedError

EXIT_WAIT_SECONDS = 0.5  # A dying process's socket closes a moment before its exit status can be read.

Result = TypeVar("Result")
_DECODER = msgspec.msgpack.Decoder(Return)


class Worker(Protocol):
    """A worker process on this machine or on another."""

    def call(self, function: Callable[..., Result], *arguments: Any, in_background: bool = False) -> Future[Result]:
        """Has the process run `function(worker_context, *arguments)`, after the calls before it.

        With `in_background`, it runs at once on another thread. If the process dies, the future has `WorkerDiedError`.
        """

    def detect_hangs(self, seconds: float) -> None:
        """From now on, the process is killed if it is stopped, or blocks within a call, for this long.

        This is off at first, because a process that is loading its weights may wait a long time for a disk.
        """

    def kill(self) -> None: ...


class WorkerProcess:
    """A `Worker` that is a child of this process. It inherits this thread's CPU affinity."""

    def __init__(
        self,
        name: str,
        *,
        inherited_fds: Sequence[int] = (),
        log_level: int | None = None,
        on_death: Callable[[str], None] = lambda cause: None,
    ) -> None:
        """`name` begins its log lines. `on_death` is told the cause on another thread, even after `kill`."""
        self._on_death = on_death
        self._call_ids = count()
        self._calls: dict[int, tuple[Future[Any], Callable[[Payload], Any]]] = {}
        self._cause_of_death: str | None = None
        self._lock = threading.Lock()
        if log_level is None:
            log_level = logging.getLogger("headrace").getEffectiveLevel()
        own_end, child_end = socket.socketpair()
        with child_end:
            self._process = _spawn(name, log_level, child_end.fileno(), inherited_fds)
        self.pid = self._process.pid
        self._name = f"{name} (process {self.pid})"
        self._channel = Channel(own_end, b"", _DECODER, self, name, max_missed_heartbeats=math.inf).start()

    def call(self, function: Callable[..., Result], *arguments: Any, in_background: bool = False) -> Future[Result]:
        return self._send_call(pickle.dumps((function, arguments)), in_background, pickle.loads)

    def call_pickled(self, pickled_call: bytes, in_background: bool) -> Future[bytes]:
        """Like `call`, for a caller that only passes on the pickled call and its pickled result."""
        return self._send_call(pickled_call, in_background, bytes)

    def detect_hangs(self, seconds: float) -> None:
        self._channel.max_missed_heartbeats = seconds / HEARTBEAT_SECONDS

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _send_call(self, payload: bytes, in_background: bool, convert: Callable[[Payload], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            if self._cause_of_death:
                future.set_exception(WorkerDiedError(self._cause_of_death))
                return future
            call_id = next(self._call_ids)
            self._calls[call_id] = future, convert
        self._channel.send(Call(call_id, in_background), payload)
        return future

    def on_message(self, link: Channel, message: Return, payload: Payload) -> None:
        future, convert = self._calls.pop(message.call_id)
        try:
            if message.has_failed:
                raise pickle.loads(payload)
            result = convert(payload)
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    def on_disconnect(self, link: Channel) -> None:
        if link.has_timed_out:
            seconds = link.max_missed_heartbeats * HEARTBEAT_SECONDS
            cause = f"{self._name} hangs: it has made no progress for {seconds:.0f} seconds"
        else:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_WAIT_SECONDS)
            cause = f"{self._name} {_describe_exit(self._process.returncode)}"
        self.kill()
        with self._lock:
            self._cause_of_death = cause
        self._on_death(cause)
        while self._calls:
            _, (future, _) = self._calls.popitem()
            future.set_exception(WorkerDiedError(cause))


def _spawn(name: str, log_level: int, socket_fd: int, inherited_fds: Sequence[int]) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-P", "-m", "headrace.comm.worker_main", name]
    command += [str(number) for number in (log_level, os.getpid(), socket_fd)]
    environment = {
        "OMP_WAIT_POLICY": "PASSIVE",  # Torch's idle threads must not spin on the cores that the kernels use.
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),  # The worker must find the same modules as this process.
        # Several processes cannot draw progress bars on one terminal, so they log instead.
        "TTY_COMPATIBLE": "0",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    # The worker inherits this mask, so these signals cannot end it before it has started to ignore them.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    try:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=(socket_fd, *inherited_fds), env=environment
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _describe_exit(exit_code: int | None) -> str:
    if exit_code is None:
        return "has closed its connection"
    if exit_code < 0:
        return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exited with {exit_code}"
