"""The driver rank's model runner, which has the follower ranks repeat all that it does.

To the engine, the whole group of ranks looks like a single model runner.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.comm.multiproc_executor import MultiprocExecutor
from headrace.comm.worker_main import WorkerContext
from headrace.core.errors import RankError
from headrace.core.load import ExpertCacheStats
from headrace.core.plan import BlockStorage, StepPlan, StepResult
from headrace.core.state import BlockKind, StateLayout
from headrace.ranks import state_shards
from headrace.worker.block_table_diffs import EncodedPlan, PlanDecoder, PlanEncoder
from headrace.worker.rank import ParallelModelRunner
from headrace.worker.step_embeddings import EmbeddingSender, StepEmbeddings


class DriverModelRunner(ParallelModelRunner):
    """Sends each plan to the followers, and runs rank 0's shard of the model at the same time."""

    def __init__(
        self,
        rank_executor: MultiprocExecutor,
        full_layout: StateLayout,
        rank_layouts: Sequence[StateLayout],
        *runner_arguments: Any,
    ) -> None:
        """`full_layout` is the state's layout if a single rank held all of it, and `rank_layouts` has each rank's own.

        The other arguments are those of `ParallelModelRunner`.
        """
        super().__init__(*runner_arguments)
        self.rank_executor = rank_executor
        self.blocks = DistributedBlockStorage(rank_executor, self.blocks, full_layout, rank_layouts)
        self._plan_encoder = PlanEncoder()
        self._embedding_sender = EmbeddingSender(self.embeddings)
        self._followers_expert_stats = ExpertCacheStats()

    def expert_stats(self) -> ExpertCacheStats:
        """Adds up all ranks' counts. Their waits overlap, so the time is the mean."""
        total = super().expert_stats() + self._followers_expert_stats
        return replace(total, wait_seconds=total.wait_seconds / self.mesh.size)

    def run_shard(self, plan: StepPlan) -> StepResult:
        embeddings = self._embedding_sender.changes_for(plan)
        encoded_plan = self._plan_encoder.encode(plan)
        with self.rank_executor.collective_rpc(_run_on_follower, encoded_plan, embeddings) as reports:
            results = super().run_shard(plan)
        if self.expert_cache:
            self._followers_expert_stats = sum((stats for stats, _ in reports), ExpertCacheStats())
            for _, errors in reports:
                for index, error in errors.items():
                    results[index].error = results[index].error or error
        return results

    def write_stage_input(self, residual: NDArray[np.float32]) -> None:
        with self.rank_executor.collective_rpc(_write_stage_input_on_follower, residual):
            super().write_stage_input(residual)


class DistributedBlockStorage:
    """A `BlockStorage` that acts on the block pool of every rank.

    Once the group has failed, `copy` and `settle` do nothing, so that the scheduler can still free its requests. The
    next step then raises the failure.
    """

    def __init__(
        self,
        rank_executor: MultiprocExecutor,
        local: BlockStorage,
        full_layout: StateLayout,
        rank_layouts: Sequence[StateLayout],
    ) -> None:
        self._executor = rank_executor
        self._local = local
        self._full_layout = full_layout
        self._rank_layouts = rank_layouts

    def copy(self, source: Sequence[int], target: Sequence[int]) -> None:
        if source:
            with contextlib.suppress(RankError), self._executor.collective_rpc(_copy_on_follower, source, target):
                self._local.copy(source, target)

    def settle(self, slot: tuple[int, ...], position: int, pending: int) -> None:
        if pending:
            with (
                contextlib.suppress(RankError),
                self._executor.collective_rpc(_settle_on_follower, slot, position, pending),
            ):
                self._local.settle(slot, position, pending)

    def read(self, kind: BlockKind, blocks: Sequence[int]) -> Iterator[memoryview]:
        """Gathers the ranks' shards, and returns the bytes that a single rank would have."""
        with self._executor.collective_rpc(_read_on_follower, kind, blocks) as follower_shards:
            local_shard = b"".join(self._local.read(kind, blocks))
        shards = [local_shard, *follower_shards]
        merged = state_shards.merge_shards(kind, self._full_layout, self._rank_layouts, shards)
        return iter([merged.data])

    def write(self, kind: BlockKind, blocks: Sequence[int], data: memoryview) -> None:
        """Splits bytes in the form that `read` returns, and writes each rank's shard."""
        shards = [state_shards.extract_shard(kind, self._full_layout, layout, data) for layout in self._rank_layouts]
        with self._executor.collective_rpc(_write_on_follower, kind, blocks, each=shards):
            self._local.write(kind, blocks, memoryview(shards[0]))


def _run_on_follower(worker: WorkerContext, encoded_plan: EncodedPlan, embeddings: StepEmbeddings | None) -> Any:
    """If experts are streamed, it returns the cache's statistics, and the error of each span that dropped out."""
    runner = worker.get(ParallelModelRunner)
    if embeddings is not None:
        runner.set_embeddings(embeddings)
    results = runner.run_shard(worker.get_or_create(PlanDecoder).decode(encoded_plan))
    if runner.expert_cache is None:
        return None
    return runner.expert_stats(), {index: result.error for index, result in enumerate(results) if result.error}


def _write_stage_input_on_follower(worker: WorkerContext, residual: NDArray[np.float32]) -> None:
    worker.get(ParallelModelRunner).write_stage_input(residual)


def _copy_on_follower(worker: WorkerContext, source: Sequence[int], target: Sequence[int]) -> None:
    worker.get(ParallelModelRunner).blocks.copy(source, target)


def _settle_on_follower(worker: WorkerContext, slot: tuple[int, ...], position: int, pending: int) -> None:
    worker.get(ParallelModelRunner).blocks.settle(slot, position, pending)


def _read_on_follower(worker: WorkerContext, kind: BlockKind, blocks: Sequence[int]) -> bytes:
    return b"".join(worker.get(ParallelModelRunner).blocks.read(kind, blocks))


def _write_on_follower(worker: WorkerContext, kind: BlockKind, blocks: Sequence[int], data: bytearray) -> None:
    worker.get(ParallelModelRunner).blocks.write(kind, blocks, memoryview(data))
