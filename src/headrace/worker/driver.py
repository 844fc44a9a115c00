"""The first rank's runner, which has the others do all that it does. To the engine, the group is one worker."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.comm.follower import RankWorker
from headrace.comm.multiproc_executor import MultiprocExecutor
from headrace.core.errors import RankError
from headrace.core.plan import BlockStorage, StepPlan, StepResult
from headrace.core.state import BlockKind, StateLayout
from headrace.ranks import state_shards
from headrace.worker.rank import ParallelModelRunner


class DriverModelRunner(ParallelModelRunner):
    def __init__(
        self, rank_executor: MultiprocExecutor, whole: StateLayout, layouts: Sequence[StateLayout], *own: Any
    ) -> None:
        """`whole` is the state's layout on one rank. `own` are the arguments of a RankRunner."""
        super().__init__(*own)
        self.rank_executor = rank_executor
        self.blocks = DistributedBlockStorage(rank_executor, self.blocks, whole, layouts)
        self._shown: set[bytes] = set()

    def run(self, plan: StepPlan) -> StepResult:
        with self.rank_executor.collective_rpc(_run, plan, self._images(plan)):
            return super().run(plan)

    def _images(self, plan: StepPlan) -> dict[bytes, NDArray[np.float32] | None] | None:
        """Only this rank has the tower. The others keep the embeddings of one step, and are sent those that are new."""
        keys = {key for span in plan.spans for _, key in span.images}
        if plan.drafting or keys == self._shown:
            return None
        before, self._shown = self._shown, keys
        return {key: None if key in before else self.embeddings[key].cpu().numpy() for key in keys}


class DistributedBlockStorage:
    """A change that finds the group failed is dropped, so that requests can still be ended. The next step raises."""

    def __init__(
        self, rank_executor: MultiprocExecutor, own: BlockStorage, whole: StateLayout, layouts: Sequence[StateLayout]
    ) -> None:
        self._team, self._own, self._whole, self._layouts = rank_executor, own, whole, layouts

    def copy(self, source: Sequence[int], target: Sequence[int]) -> None:
        if source:
            with contextlib.suppress(RankError), self._team.collective_rpc(_copy, source, target):
                self._own.copy(source, target)

    def settle(self, slot: tuple[int, ...], position: int, pending: int) -> None:
        if pending:
            with contextlib.suppress(RankError), self._team.collective_rpc(_settle, slot, position, pending):
                self._own.settle(slot, position, pending)

    def read(self, kind: BlockKind, blocks: Sequence[int]) -> Iterator[memoryview]:
        with self._team.collective_rpc(_read, kind, blocks) as others:
            own = b"".join(self._own.read(kind, blocks))
        return iter([state_shards.merge_shards(kind, self._whole, self._layouts, [own, *others]).data])

    def write(self, kind: BlockKind, blocks: Sequence[int], data: memoryview) -> None:
        shares = [state_shards.extract_shard(kind, self._whole, layout, data) for layout in self._layouts]
        with self._team.collective_rpc(_write, kind, blocks, each=shares):
            self._own.write(kind, blocks, memoryview(shares[0]))


def _run(rank_worker: RankWorker, plan: StepPlan, images: dict[bytes, NDArray[np.float32] | None] | None) -> None:
    runner = rank_worker.get(ParallelModelRunner)
    if images is not None:
        kept = runner.embeddings
        runner.embeddings = {key: kept[key] if new is None else torch.from_numpy(new) for key, new in images.items()}
    runner.run(plan)


def _copy(rank_worker: RankWorker, source: Sequence[int], target: Sequence[int]) -> None:
    rank_worker.get(ParallelModelRunner).blocks.copy(source, target)


def _settle(rank_worker: RankWorker, slot: tuple[int, ...], position: int, pending: int) -> None:
    rank_worker.get(ParallelModelRunner).blocks.settle(slot, position, pending)


def _read(rank_worker: RankWorker, kind: BlockKind, blocks: Sequence[int]) -> bytes:
    return b"".join(rank_worker.get(ParallelModelRunner).blocks.read(kind, blocks))


def _write(rank_worker: RankWorker, kind: BlockKind, blocks: Sequence[int], data: bytearray) -> None:
    rank_worker.get(ParallelModelRunner).blocks.write(kind, blocks, memoryview(data))
