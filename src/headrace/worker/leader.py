"""The first rank's runner, which has the others do all that it does. To the engine, the group is one worker."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.comm.follower import Seat
from headrace.comm.team import Team
from headrace.core.errors import RankError
from headrace.core.plan import Blocks, StepPlan, StepResult
from headrace.core.state import Kind, StateLayout
from headrace.ranks import snapshots
from headrace.worker.rank import RankRunner


class Leader(RankRunner):
    def __init__(self, team: Team, whole: StateLayout, layouts: Sequence[StateLayout], *own: Any) -> None:
        """`whole` is the state's layout on one rank. `own` are the arguments of a RankRunner."""
        super().__init__(*own)
        self.team = team
        self.blocks = GroupBlocks(team, self.blocks, whole, layouts)
        self._shown: set[bytes] = set()

    def run(self, plan: StepPlan) -> StepResult:
        with self.team.meanwhile(_run, plan, self._pictures(plan)):
            return super().run(plan)

    def _pictures(self, plan: StepPlan) -> dict[bytes, NDArray[np.float32] | None] | None:
        """Only this rank has the tower. The others keep the embeddings of one step, and are sent those that are new."""
        keys = {key for span in plan.spans for _, key in span.pictures}
        if plan.drafting or keys == self._shown:
            return None
        before, self._shown = self._shown, keys
        return {key: None if key in before else self.embeddings[key].cpu().numpy() for key in keys}


class GroupBlocks:
    """A change that finds the group failed is dropped, so that requests can still be ended. The next step raises."""

    def __init__(self, team: Team, own: Blocks, whole: StateLayout, layouts: Sequence[StateLayout]) -> None:
        self._team, self._own, self._whole, self._layouts = team, own, whole, layouts

    def copy(self, source: Sequence[int], target: Sequence[int]) -> None:
        if source:
            with contextlib.suppress(RankError), self._team.meanwhile(_copy, source, target):
                self._own.copy(source, target)

    def settle(self, slot: tuple[int, ...], position: int, pending: int) -> None:
        if pending:
            with contextlib.suppress(RankError), self._team.meanwhile(_settle, slot, position, pending):
                self._own.settle(slot, position, pending)

    def read(self, kind: Kind, blocks: Sequence[int]) -> Iterator[memoryview]:
        with self._team.meanwhile(_read, kind, blocks) as others:
            own = b"".join(self._own.read(kind, blocks))
        return iter([snapshots.assemble(kind, self._whole, self._layouts, [own, *others]).data])

    def write(self, kind: Kind, blocks: Sequence[int], data: memoryview) -> None:
        shares = [snapshots.deal(kind, self._whole, layout, data) for layout in self._layouts]
        with self._team.meanwhile(_write, kind, blocks, each=shares):
            self._own.write(kind, blocks, memoryview(shares[0]))


def _run(seat: Seat, plan: StepPlan, pictures: dict[bytes, NDArray[np.float32] | None] | None) -> None:
    runner: RankRunner = seat.runner
    if pictures is not None:
        kept = runner.embeddings
        runner.embeddings = {key: kept[key] if new is None else torch.from_numpy(new) for key, new in pictures.items()}
    runner.run(plan)


def _copy(seat: Seat, source: Sequence[int], target: Sequence[int]) -> None:
    seat.runner.blocks.copy(source, target)


def _settle(seat: Seat, slot: tuple[int, ...], position: int, pending: int) -> None:
    seat.runner.blocks.settle(slot, position, pending)


def _read(seat: Seat, kind: Kind, blocks: Sequence[int]) -> bytes:
    return b"".join(seat.runner.blocks.read(kind, blocks))


def _write(seat: Seat, kind: Kind, blocks: Sequence[int], data: bytearray) -> None:
    seat.runner.blocks.write(kind, blocks, memoryview(data))
