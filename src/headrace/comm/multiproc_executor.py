"""Runs functions on the follower ranks. It lives on the driver, rank 0."""

import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from headrace.comm.communicator import SharedRegion
from headrace.comm.mesh import CHANNELS, Mesh
from headrace.comm.numa import pinned
from headrace.comm.worker_main import WorkerContext
from headrace.comm.worker_process import WorkerProcess
from headrace.core.errors import HeadraceError, RankError
from headrace.core.hooks import Hooks
from headrace.core.options import Options

HANG_TIMEOUT_SECONDS = 5
# An error may follow from another rank's death. A pause of this length lets that cause be recorded first.
FIRST_CAUSE_SECONDS = 0.3

Result = TypeVar("Result")


class MultiprocExecutor:
    """Each follower rank is a worker process, in which calls find the rank's `Options` and `Mesh`.

    A failure of any rank ends them all, because half-way through a step their states no longer agree.
    """

    def __init__(self, options: Options, cpus: Sequence[set[int] | None], hooks: Hooks | None = None) -> None:
        """Starts a process for each follower rank, pinned to that rank's entry of `cpus`."""
        self.processes: list[WorkerProcess] = []
        self._hooks = hooks or Hooks()
        self._failure_callback: Callable[[str], None] | None = None
        region_fd = SharedRegion.create(len(CHANNELS) * options.ranks)
        try:
            self._shared_region = SharedRegion(region_fd, options.ranks)
            self.mesh = Mesh(options, 0, self._shared_region)
            for rank in range(1, options.ranks):
                with pinned(cpus[rank]):
                    process = WorkerProcess(
                        f"rank {rank}", inherited_fds=[region_fd], log_level=logging.WARNING, on_death=self._fail
                    )
                self.processes.append(process)
                self._call(rank, _join_group, options, rank, region_fd)
        except BaseException:
            self.close()
            raise
        finally:
            os.close(region_fd)

    def register_failure_callback(self, callback: Callable[[str], None]) -> None:
        """Has `callback` called with the cause, on any thread, when the group fails. Raises if it already has."""
        self._failure_callback = callback
        self.check()

    def enable_hang_detection(self) -> None:
        for process in self.processes:
            process.detect_hangs(HANG_TIMEOUT_SECONDS)

    @contextlib.contextmanager
    def collective_rpc(
        self, function: Callable[..., Result], *arguments: Any, each: Sequence[Any] | None = None
    ) -> Iterator[list[Result]]:
        """Has every follower call `function(worker_context, *arguments)` while the driver runs the `with` block.

        After the block, the yielded list holds the followers' results in rank order. If `each` is given, rank r also
        gets `each[r]` as its last argument. An exception in the block fails the whole group.
        """
        self.check()
        results: list[Result] = []
        try:
            ranks = range(1, self.mesh.size)
            calls = [self._call(rank, function, *arguments, *([each[rank]] if each else [])) for rank in ranks]
            yield results
            with self._hooks.span("ranks finish"):
                for rank, call in zip(ranks, calls, strict=True):
                    self._fail_if_failed(rank, call)
                    self.check()
                    results.append(call.result())
        except BaseException as error:
            is_unexpected = isinstance(error, Exception) and not isinstance(error, HeadraceError)
            if is_unexpected:
                time.sleep(FIRST_CAUSE_SECONDS)
            earlier_cause = self._shared_region.failure
            self._fail(_describe_failure(0, error))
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

    def _call(self, rank: int, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """An error fails the group at once, since the other ranks may be waiting for this one inside a collective."""
        call = self.processes[rank - 1].call(function, *arguments)
        call.add_done_callback(partial(self._fail_if_failed, rank))
        return call

    def _fail_if_failed(self, rank: int, call: Future[Any]) -> None:
        error = call.exception()
        if error and not self._shared_region.failure:
            time.sleep(FIRST_CAUSE_SECONDS)
            self._fail(_describe_failure(rank, error))

    def _fail(self, cause: str) -> None:
        self._shared_region.fail(cause)
        for process in self.processes:
            process.kill()
        callback = self._failure_callback
        if callback:
            callback(self._shared_region.failure or cause)


def _describe_failure(rank: int, error: BaseException) -> str:
    """Returns the cause that requests are told when this error ends the group of ranks."""
    detail = str(error) if isinstance(error, HeadraceError) else repr(error)
    return f"rank {rank} failed: {detail}"


def _join_group(worker: WorkerContext, options: Options, rank: int, region_fd: int) -> None:
    worker.store(options)
    worker.store(Mesh(options, rank, SharedRegion(region_fd, options.ranks)))


def _connect_gloo_on_follower(worker: WorkerContext, folder: Path) -> None:
    _connect_gloo(worker.get(Mesh), folder)


def _connect_gloo(mesh: Mesh, folder: Path) -> None:
    for group in mesh.groups.values():
        if group.link and group.size > 1:
            group.link.connect(folder)
