"""The leader's side of a group of ranks. The leader is rank 0, and runs in the process that has the engine."""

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
from headrace.comm.follower import HEARTBEAT_SECONDS, RankWorker
from headrace.comm.mesh import CHANNELS, Mesh
from headrace.comm.numa import pinned
from headrace.core.errors import HeadraceError, RankError
from headrace.core.options import Options

HANG_TIMEOUT_SECONDS = 5

Answer = TypeVar("Answer")


class MultiprocExecutor:
    """Any failure of any rank ends them all: half-way through a step, their states no longer agree."""

    def __init__(self, options: Options, cpus: Sequence[set[int] | None]) -> None:
        """Starts a process for each rank but the first, on that rank's `cpus`."""
        self.processes: list[subprocess.Popen[bytes]] = []
        self.on_failure: Callable[[str], None] = lambda cause: None
        self.minds_heartbeats = False  # not while ranks load, when they may wait long for a disk
        self._connections: list[Connection] = []
        self._closing = threading.Lock()
        memory = SharedRegion.create(len(CHANNELS) * options.ranks)
        try:
            self._board = SharedRegion(memory, options.ranks)
            self.mesh = Mesh(options, 0, self._board)
            for rank in range(1, options.ranks):
                with pinned(cpus[rank]):
                    self._start(rank, memory, options)
        except BaseException:
            self.close()
            raise
        finally:
            os.close(memory)
        threading.Thread(target=self._watch, name="headrace-watch", daemon=True).start()

    @contextlib.contextmanager
    def collective_rpc(
        self, work: Callable[..., Answer], *arguments: Any, each: Sequence[Any] | None = None
    ) -> Iterator[list[Answer]]:
        """Every other rank calls `work(seat, *arguments)` while this one runs the block. Their answers are in the
        list afterwards. With `each`, a rank's own item of that is one more argument."""
        self.check()
        answers: list[Answer] = []
        try:
            order = pickle.dumps((work, arguments))
            for rank, connection in enumerate(self._connections, 1):
                connection.send_bytes(pickle.dumps((work, (*arguments, each[rank]))) if each else order)
            yield answers
            answers += self.receive_results()
        except BaseException as error:
            if isinstance(error, Exception) and not isinstance(error, HeadraceError):
                time.sleep(2 * HEARTBEAT_SECONDS)  # it may follow from another rank's death, which the watch will name
            cause = self._board.failure
            self._fail(f"rank 0 failed: {error if isinstance(error, HeadraceError) else repr(error)}")
            if not isinstance(error, Exception) or (isinstance(error, HeadraceError) and not cause):
                raise
            raise RankError(self._board.failure) from None if cause else error
        self.check()

    def call_followers(self, work: Callable[..., Answer], *arguments: Any) -> list[Answer]:
        """The other ranks' answers."""
        with self.collective_rpc(work, *arguments) as answers:
            return answers

    def receive_results(self) -> list[Any]:
        return [connection.recv() for connection in self._connections]

    def connect_gloo(self) -> None:
        """Opens the links that a back end without collectives of its own needs."""
        with tempfile.TemporaryDirectory() as folder, self.collective_rpc(_connect, Path(folder)):
            _connect(RankWorker(Options(), self.mesh), Path(folder))

    def check(self) -> None:
        self._board.check()

    def close(self) -> None:
        self.on_failure = lambda cause: None
        if self.processes:
            self._fail("the ranks have been stopped")

    def _start(self, rank: int, memory: int, options: Options) -> None:
        ours, theirs = socket.socketpair()
        self._connections.append(connection := Connection(ours.detach()))
        numbers = rank, os.getpid(), theirs.fileno(), memory
        # It finds the modules that this process does. Torch's idle threads must not spin on the kernels' cores.
        environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        # Until it has chosen to ignore them, these signals are held back.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        try:
            with theirs:
                command = [sys.executable, "-P", "-m", "headrace.comm.follower", *map(str, numbers)]
                self.processes.append(
                    subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=numbers[2:], env=environment)
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        connection.send(options)

    def _watch(self) -> None:
        """Silence is counted in its own naps, so a group that is suspended as a whole does not fail on waking."""
        beats, silent = self._board.heartbeats.copy(), [0] * len(self._board.heartbeats)
        while not self._board.failure:
            time.sleep(HEARTBEAT_SECONDS / 2)
            for rank, process in enumerate(self.processes, 1):
                before, beats[rank] = beats[rank], self._board.heartbeats[rank]
                silent[rank] = silent[rank] + 1 if self.minds_heartbeats and beats[rank] == before else 0
                who = f"rank {rank} (process {process.pid})"
                if (code := process.poll()) is not None:
                    how = (
                        f"was ended by signal {-code} ({signal.strsignal(-code)})"
                        if code < 0
                        else f"exited with {code}"
                    )
                    self._board.fail(f"{who} {how}")
                elif silent[rank] * HEARTBEAT_SECONDS / 2 > HANG_TIMEOUT_SECONDS:
                    self._board.fail(f"{who} hangs: it has made no progress for {HANG_TIMEOUT_SECONDS} seconds")
        self._fail("")
        self.on_failure(self._board.failure)

    def _fail(self, cause: str) -> None:
        self._board.fail(cause)
        with self._closing:
            for process in self.processes:
                process.kill()
            for process in self.processes:
                process.wait()


def _connect(rank_worker: RankWorker, folder: Path) -> None:
    for group in rank_worker.mesh.groups.values():
        if group.link and group.size > 1:
            group.link.connect(folder)
