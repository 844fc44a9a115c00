"""Starts, calls and monitors the follower ranks. It runs on the driver, rank 0, whose process also has the engine."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from headrace.comm.communicator import SharedRegion
from headrace.comm.follower import HEARTBEAT_SECONDS, RankWorker, describe_failure
from headrace.comm.mesh import CHANNELS, Mesh
from headrace.comm.numa import pinned
from headrace.core.errors import HeadraceError, RankError
from headrace.core.hooks import Hooks
from headrace.core.options import Options

HANG_TIMEOUT_SECONDS = 5
MONITOR_SECONDS = HEARTBEAT_SECONDS / 2  # How often the driver looks at its followers.

Result = TypeVar("Result")


class MultiprocExecutor:
    """Runs functions on the follower ranks, each of which is a child process.

    A failure of any rank ends them all, because half-way through a step their states no longer agree.
    """

    def __init__(self, options: Options, cpus: Sequence[set[int] | None], hooks: Hooks | None = None) -> None:
        """Starts a process for each follower rank, pinned to that rank's entry of `cpus`."""
        self.processes: list[subprocess.Popen[bytes]] = []
        self._hooks = hooks or Hooks()
        self._failure_callback: Callable[[str], None] | None = None
        self._detects_hangs = False
        self._connections: list[Connection] = []
        self._kill_lock = threading.Lock()
        region_fd = SharedRegion.create(len(CHANNELS) * options.ranks)
        try:
            self._shared_region = SharedRegion(region_fd, options.ranks)
            self.mesh = Mesh(options, 0, self._shared_region)
            for rank in range(1, options.ranks):
                with pinned(cpus[rank]):
                    self._start_follower(rank, region_fd, options)
        except BaseException:
            self.close()
            raise
        finally:
            os.close(region_fd)
        threading.Thread(target=self._monitor, name="headrace-rank-monitor", daemon=True).start()

    def register_failure_callback(self, callback: Callable[[str], None]) -> None:
        """Has the monitor's thread call `callback` with the cause when the group fails. Raises if it already has."""
        self._failure_callback = callback
        self.check()

    def enable_hang_detection(self) -> None:
        """From now on, a follower whose heartbeat stops fails the group.

        This is off at first, because a rank that is loading its weights may wait a long time for a disk.
        """
        self._detects_hangs = True

    @contextlib.contextmanager
    def collective_rpc(
        self, function: Callable[..., Result], *arguments: Any, each: Sequence[Any] | None = None
    ) -> Iterator[list[Result]]:
        """Has every follower call `function(rank_worker, *arguments)` while the driver runs the `with` block.

        After the block, the yielded list holds the followers' results in rank order. If `each` is given, rank r also
        gets `each[r]` as its last argument. An exception in the block fails the whole group.
        """
        self.check()
        results: list[Result] = []
        try:
            self._send_call(function, arguments, each)
            yield results
            with self._hooks.span("ranks finish"):
                results.extend(connection.recv() for connection in self._connections)
        except BaseException as error:
            is_unexpected = isinstance(error, Exception) and not isinstance(error, HeadraceError)
            if is_unexpected:
                # The error may follow from another rank's death. The pause lets the monitor record that cause first.
                time.sleep(2 * HEARTBEAT_SECONDS)
            earlier_cause = self._shared_region.failure
            self._fail(describe_failure(0, error))
            if earlier_cause and isinstance(error, Exception):
                raise RankError(earlier_cause) from None
            if is_unexpected:
                raise RankError(self._shared_region.failure) from error
            raise
        self.check()

    def call_followers(self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        """Makes a `collective_rpc` in which the driver has no work of its own, and returns the followers' results."""
        with self.collective_rpc(function, *arguments) as results:
            return results

    def connect_gloo(self) -> None:
        """Opens every group's Gloo connections, for a back end that has no collectives of its own."""
        with tempfile.TemporaryDirectory() as folder, self.collective_rpc(_connect_gloo_on_follower, Path(folder)):
            _connect_gloo(self.mesh, Path(folder))

    def check(self) -> None:
        """Raises `RankError` if the group has failed."""
        self._shared_region.check()

    def close(self) -> None:
        """Kills the followers, without calling the failure callback."""
        self._failure_callback = None
        if self.processes:
            self._fail("the ranks have been stopped")

    def _send_call(self, function: Callable[..., Any], arguments: tuple[Any, ...], each: Sequence[Any] | None) -> None:
        if each:
            for rank, connection in enumerate(self._connections, 1):
                connection.send_bytes(pickle.dumps((function, (*arguments, each[rank]))))
        else:
            call = pickle.dumps((function, arguments))
            for connection in self._connections:
                connection.send_bytes(call)

    def _start_follower(self, rank: int, region_fd: int, options: Options) -> None:
        driver_end, follower_end = socket.socketpair()
        connection = Connection(driver_end.detach())
        self._connections.append(connection)
        inherited_fds = (follower_end.fileno(), region_fd)
        command = [sys.executable, "-P", "-m", "headrace.comm.follower"]
        command += [str(number) for number in (rank, os.getpid(), *inherited_fds)]
        environment = {
            "OMP_WAIT_POLICY": "PASSIVE",  # Torch's idle threads must not spin on the cores that the kernels use.
            **os.environ,
            "PYTHONPATH": os.pathsep.join(sys.path),  # The follower must find the same modules as this process.
        }
        # The follower inherits this mask, so these signals cannot end it before it has started to ignore them.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        try:
            with follower_end:
                process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=inherited_fds, env=environment)
                self.processes.append(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        connection.send(options)

    def _monitor(self) -> None:
        """Fails the group as soon as a follower exits or hangs.

        A hang is measured in this loop's own rounds and not by the clock, so that a group which was suspended as a
        whole does not fail when it resumes.
        """
        region = self._shared_region
        last_heartbeats = region.heartbeats.copy()
        silent_rounds = [0] * len(last_heartbeats)
        while not region.failure:
            time.sleep(MONITOR_SECONDS)
            for rank, process in enumerate(self.processes, 1):
                heartbeat = region.heartbeats[rank]
                if self._detects_hangs and heartbeat == last_heartbeats[rank]:
                    silent_rounds[rank] += 1
                else:
                    silent_rounds[rank] = 0
                last_heartbeats[rank] = heartbeat

                name = f"rank {rank} (process {process.pid})"
                exit_code = process.poll()
                if exit_code is not None:
                    region.fail(f"{name} {_describe_exit(exit_code)}")
                elif silent_rounds[rank] * MONITOR_SECONDS > HANG_TIMEOUT_SECONDS:
                    region.fail(f"{name} hangs: it has made no progress for {HANG_TIMEOUT_SECONDS} seconds")
        self._kill_followers()
        callback = self._failure_callback
        if callback:
            callback(region.failure)

    def _fail(self, cause: str) -> None:
        self._shared_region.fail(cause)
        self._kill_followers()

    def _kill_followers(self) -> None:
        with self._kill_lock:
            for process in self.processes:
                process.kill()
            for process in self.processes:
                process.wait()


def _describe_exit(exit_code: int) -> str:
    if exit_code < 0:
        return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exited with {exit_code}"


def _connect_gloo_on_follower(rank_worker: RankWorker, folder: Path) -> None:
    _connect_gloo(rank_worker.mesh, folder)


def _connect_gloo(mesh: Mesh, folder: Path) -> None:
    for group in mesh.groups.values():
        if group.link and group.size > 1:
            group.link.connect(folder)
