"""The main loop of every worker process: a follower rank, a pipeline stage, or a worker of a disaggregated service.

It runs the functions that its parent sends it, one at a time, and exits when its parent does. `worker_process.py` is
the parent's side. Calls are pickled, and travel only over the socket pair between the two.
"""

import logging
import math
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn, TypeVar

import msgspec

from headrace.comm.channel import Channel, Payload, WireMessage
from headrace.core.errors import EngineError, HeadraceError
from headrace.core.imports import gc_paused_for_imports

log = logging.getLogger("headrace.worker")

PARENT_POLL_SECONDS = 0.2

Stored = TypeVar("Stored")


class Call(WireMessage, frozen=True):
    """The payload is a pickled function and its arguments."""

    call_id: int
    in_background: bool  # If set, it runs on a thread of its own, and does not wait for the main thread.


class Return(WireMessage, frozen=True):
    """The payload is the pickled result, or with `has_failed` a pickled `HeadraceError`."""

    call_id: int
    has_failed: bool


class WorkerContext:
    """The first argument of every function that is called in a worker process.

    One call stores what later calls need, such as the model runner or a profiler, and they find it by its class.
    """

    def __init__(self) -> None:
        self._objects: dict[type, object] = {}
        self._tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._is_idle = True
        self._cpu_time = 0
        if hasattr(time, "pthread_getcpuclockid"):
            self._clock = time.pthread_getcpuclockid(threading.get_ident())
        else:
            self._clock = time.CLOCK_MONOTONIC

    def store(self, value: object) -> None:
        """Keeps an object for later calls, in place of any earlier one of the same class."""
        self._objects[type(value)] = value

    def get(self, cls: type[Stored]) -> Stored:
        """Returns the stored instance of this class or of a subclass."""
        for value in list(self._objects.values()):
            if isinstance(value, cls):
                return value
        raise LookupError(f"this process has no {cls.__name__}")

    def get_or_create(self, cls: type[Stored]) -> Stored:
        """Returns the stored instance of this class, first storing `cls()` if there is none."""
        if cls not in self._objects:
            self.store(cls())
        return self.get(cls)

    def pop(self, cls: type[Stored]) -> Stored:
        """Returns what `get` would, and stops keeping it."""
        value = self.get(cls)
        del self._objects[type(value)]
        return value

    def submit(self, task: Callable[[], object]) -> None:
        """Queues work for the main thread. Any thread may call this. A task that raises ends the process."""
        self._tasks.put(task)

    def run_tasks(self) -> NoReturn:
        while True:
            task = self._tasks.get()
            self._is_idle = False
            task()
            del task
            self._is_idle = True

    def is_making_progress(self) -> bool:
        """Whether the main thread waits for work, or has used the CPU since the last call. Heartbeats stop if not."""
        previous = self._cpu_time
        self._cpu_time = time.clock_gettime_ns(self._clock)
        return self._is_idle or self._cpu_time > previous


class _CallHandler:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context

    def on_message(self, link: Channel, message: Call, payload: Payload) -> None:
        task = partial(self._run, link, message.call_id, payload)
        if message.in_background:
            threading.Thread(target=task, name="headrace-call", daemon=True).start()
        else:
            self._context.submit(task)

    def on_disconnect(self, link: Channel) -> None:
        os._exit(0)

    def _run(self, link: Channel, call_id: int, payload: Payload) -> None:
        try:
            function, arguments = _unpickle_call(payload)
            link.send(Return(call_id, has_failed=False), pickle.dumps(function(self._context, *arguments)))
        except HeadraceError as error:
            link.send(Return(call_id, has_failed=True), pickle.dumps(error))
        except Exception as error:
            log.exception("A call failed")
            link.send(Return(call_id, has_failed=True), pickle.dumps(EngineError(repr(error))))


def _unpickle_call(payload: Payload) -> Any:
    """Unpickling a function imports its module, so one of a worker's first calls imports torch."""
    if "torch" in sys.modules:
        return pickle.loads(payload)
    with gc_paused_for_imports():
        return pickle.loads(payload)


def _exit_with_parent(parent_pid: int) -> NoReturn:
    """The socket pair does not always tell, because a process that the parent has forked may keep its end open."""
    while os.getppid() == parent_pid:
        time.sleep(PARENT_POLL_SECONDS)
    os._exit(1)


def main() -> None:
    # A terminal or a process supervisor signals every process at once. Workers ignore those signals, because the server
    # needs them in order to finish its running requests.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    name = sys.argv[1]
    log_level, parent_pid, socket_fd = map(int, sys.argv[2:])
    logging.basicConfig(format=f"{name}: %(message)s", level=logging.WARNING)
    logging.getLogger("headrace").setLevel(log_level)
    threading.Thread(target=_exit_with_parent, args=[parent_pid], name="headrace-parent", daemon=True).start()

    context = WorkerContext()
    connection = socket.socket(fileno=socket_fd)
    connection.set_inheritable(False)
    Channel(
        connection,
        secret=b"",
        decoder=msgspec.msgpack.Decoder(Call),
        handler=_CallHandler(context),
        name="parent",
        is_client=True,
        max_missed_heartbeats=math.inf,
        is_alive=context.is_making_progress,
    ).start()
    try:
        context.run_tasks()
    except Exception as error:
        log.error("Stopping: %s", error, exc_info=not isinstance(error, HeadraceError))
        os._exit(1)


if __name__ == "__main__":
    main()
