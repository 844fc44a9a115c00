"""The engine's executor for a pipeline. It keeps one batch in flight for each stage, and replaces stages that fail.

A stage's state cannot be rebuilt by itself, because the activations that it was computed from are not kept. So after
any failure all state counts as lost, and the engine computes its requests again. That gives the same tokens.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from itertools import count
from typing import Protocol

from torch import Tensor

from headrace.comm.channel import Address
from headrace.core.errors import HeadraceError, LoadError, StateLostError
from headrace.core.hooks import Hooks
from headrace.core.load import ExpertCacheStats
from headrace.core.plan import ExecutorStatus, StepPlan, StepResult
from headrace.core.state import BlockKind
from headrace.pipeline.connection import PipelineConnection, StageLayouts

log = logging.getLogger(__name__)

RECOVERY_TIMEOUT_SECONDS = 600  # After this long, no new attempt is begun. It is enough for a machine to reboot.
MAX_BACKOFF_SECONDS = 30


class UnlikeStageError(LoadError):
    """A stage would compute other bits than the rest."""


class Stages(Protocol):
    """The stages' processes, each of which has loaded its layers and listens at its address."""

    secret: bytes

    @property
    def addresses(self) -> list[Address]: ...

    def replace_dead(self) -> None:
        """Starts another process for each that no longer answers, and waits until those have loaded."""

    def close(self) -> None: ...


class PipelineExecutor:
    """An `Executor`, and its own `BlockStorage`. The engine's thread calls it, and a thread of its own recovers."""

    def __init__(self, stages: Stages, layouts: StageLayouts, embeddings: Mapping[bytes, Tensor], hooks: Hooks) -> None:
        """`embeddings` is the encoder cache. It raises `LoadError` if the stages cannot be reached."""
        self.max_concurrent_batches = len(layouts.stages)
        self.storage = self
        self.hooks = hooks
        # The service sets these three. They are called on other threads than the engine's.
        self.poll_cancelled: Callable[[StepPlan], list[int]] = lambda plan: []
        self.wake_engine: Callable[[], None] = lambda: None
        self.on_fatal_error: Callable[[str], None] = lambda cause: None

        self._stages = stages
        self._layouts = layouts
        self._embeddings = embeddings
        self._call_ids = count(1)
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._expert_totals = ExpertCacheStats()
        self._expert_stats = [ExpertCacheStats() for _ in layouts.stages]  # What each stage last reported.
        self._has_reported_loss = False
        self._next_connection: PipelineConnection | None = None  # The engine takes this over in `poll`.
        try:
            self._connection = self._connect()
        except StateLostError as error:
            raise LoadError(f"the stages have loaded, but cannot all reach each other's ports: {error}") from error

    @property
    def is_restarting(self) -> bool:
        return self._connection.failure is not None

    def poll(self) -> ExecutorStatus:
        if not self._connection.failure:
            return "ready"
        if not self._has_reported_loss:
            self._has_reported_loss = True
            threading.Thread(target=self._recover, name="headrace-recovery", daemon=True).start()
            return "state lost"
        if self._next_connection is None:
            return "restarting"
        self._connection = self._next_connection
        self._next_connection = None
        self._has_reported_loss = False
        return self.poll()

    def submit(self, plan: StepPlan) -> Future[StepResult]:
        return self._connection.submit(plan)

    def submit_read(self, kind: BlockKind, blocks: Sequence[int]) -> Future[Iterable[memoryview]]:
        future = self._connection.submit_read(kind, blocks)
        future.add_done_callback(lambda _: self.wake_engine())
        return future

    def copy(self, source: Sequence[int], target: Sequence[int]) -> None:
        self._connection.copy(source, target)

    def settle(self, slot: tuple[int, ...], position: int, pending: int) -> None:
        self._connection.settle(slot, position, pending)

    def read(self, kind: BlockKind, blocks: Sequence[int]) -> Iterable[memoryview]:
        return self._connection.read(kind, blocks)

    def write(self, kind: BlockKind, blocks: Sequence[int], data: memoryview) -> None:
        self._connection.write(kind, blocks, data)

    def expert_stats(self) -> ExpertCacheStats:
        """The sum over all stages, including those that have been replaced."""
        return self._expert_totals

    def close(self) -> None:
        self._closed.set()
        for connection in (self._connection, self._next_connection):
            if connection:
                connection.close("the pipeline has been stopped")
        self._stages.close()

    def on_progress(self, stage: int, expert_stats: ExpertCacheStats, plan: StepPlan | None) -> list[int]:
        with self._lock:
            previous = self._expert_stats[stage]
            is_new_process = expert_stats.queries < previous.queries
            self._expert_totals += expert_stats if is_new_process else expert_stats - previous
            self._expert_stats[stage] = expert_stats
        return self.poll_cancelled(plan) if plan else []

    def on_lost(self) -> None:
        self.wake_engine()

    def _connect(self) -> PipelineConnection:
        stages = self._stages
        connection = PipelineConnection(
            stages.addresses, stages.secret, self._layouts, self._embeddings, self._call_ids, self
        )
        connection.open()
        return connection

    def _recover(self) -> None:
        if self._closed.is_set():
            return
        log.warning("Restarting the pipeline, because %s. Requests will go on afterwards", self._connection.failure)
        deadline = time.monotonic() + RECOVERY_TIMEOUT_SECONDS
        for attempt in count():
            try:
                self._stages.replace_dead()
                self._next_connection = self._connect()
                log.info("The pipeline runs again")
                self.wake_engine()
                return
            except Exception as error:
                if self._closed.is_set():
                    return
                if isinstance(error, UnlikeStageError) or time.monotonic() > deadline:
                    self.on_fatal_error(f"the pipeline cannot be restarted: {error}")
                    return
                log.warning("The pipeline has yet to restart: %s", error, exc_info=not isinstance(error, HeadraceError))
            if self._closed.wait(min(2**attempt - 1, MAX_BACKOFF_SECONDS)):
                return
