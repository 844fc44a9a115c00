"""The process of a follower rank, which is every rank but the driver (rank 0).

A follower runs the functions that its driver sends it, one at a time, and exits when the driver does.
"""

import logging
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import NoReturn, TypeVar

from headrace.comm.communicator import SharedRegion
from headrace.comm.mesh import Mesh
from headrace.core.errors import HeadraceError
from headrace.core.options import Options

HEARTBEAT_SECONDS = 0.2

Stored = TypeVar("Stored")


class RankWorker:
    """The first argument of every function that the driver calls on a follower rank.

    One call stores what later calls need, such as the model runner or a profiler, and they find it by its class.
    """

    def __init__(self, options: Options, mesh: Mesh) -> None:
        self.options = options
        self.mesh = mesh
        self._objects: dict[type, object] = {}

    def store(self, value: object) -> None:
        """Keeps an object for later calls, in place of any earlier one of the same class."""
        self._objects[type(value)] = value

    def get(self, cls: type[Stored]) -> Stored:
        """Returns the stored instance of this class or of a subclass."""
        for value in self._objects.values():
            if isinstance(value, cls):
                return value
        raise LookupError(f"rank {self.mesh.rank} has no {cls.__name__}")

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


class _Heartbeat:
    """Advances this rank's heartbeat counter while the main thread either waits for a call or uses the CPU.

    The counter of a rank that is stopped, or blocked inside a call, stands still, which is how the driver notices.
    The same thread ends the process once the driver has gone.
    """

    def __init__(self, shared_region: SharedRegion, rank: int, driver_pid: int) -> None:
        self.is_idle = True
        self._shared_region = shared_region
        self._rank = rank
        self._driver_pid = driver_pid
        if hasattr(time, "pthread_getcpuclockid"):
            self._clock = time.pthread_getcpuclockid(threading.get_ident())
        else:
            self._clock = time.CLOCK_MONOTONIC
        threading.Thread(target=self._run, name="headrace-heartbeat", daemon=True).start()

    def _run(self) -> None:
        previous_cpu_time = 0
        while os.getppid() == self._driver_pid:
            cpu_time = time.clock_gettime_ns(self._clock)
            if self.is_idle or cpu_time > previous_cpu_time:
                self._shared_region.heartbeats[self._rank] += 1
            previous_cpu_time = cpu_time
            time.sleep(HEARTBEAT_SECONDS)
        os._exit(1)


def describe_failure(rank: int, error: BaseException) -> str:
    """Returns the cause that requests are told when this error ends the group of ranks."""
    detail = str(error) if isinstance(error, HeadraceError) else repr(error)
    return f"rank {rank} failed: {detail}"


def worker_busy_loop(rank: int, driver_pid: int, connection: Connection, region_fd: int) -> NoReturn:
    """Serves the driver's calls, each a function and its arguments, from a socket pair that the driver made."""
    options: Options = connection.recv()
    shared_region = SharedRegion(region_fd, options.ranks)
    rank_worker = RankWorker(options, Mesh(options, rank, shared_region))
    heartbeat = _Heartbeat(shared_region, rank, driver_pid)
    while True:
        function, arguments = connection.recv()
        heartbeat.is_idle = False
        try:
            result = function(rank_worker, *arguments)
        except Exception as error:
            if not isinstance(error, HeadraceError) and not shared_region.failure:
                logging.getLogger(__name__).exception("Rank %d failed", rank)
            # If another rank's death caused this error, the pause lets the driver record that cause first.
            time.sleep(2 * HEARTBEAT_SECONDS)
            shared_region.fail(describe_failure(rank, error))
            os._exit(1)
        heartbeat.is_idle = True
        connection.send(result)


def main() -> None:
    # A terminal or a process supervisor signals every process at once. Followers ignore those signals, because the
    # driver needs them in order to finish its running requests.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    rank, driver_pid, connection_fd, region_fd = map(int, sys.argv[1:])
    try:
        worker_busy_loop(rank, driver_pid, Connection(connection_fd), region_fd)
    except (EOFError, OSError):
        os._exit(0)


if __name__ == "__main__":
    main()
