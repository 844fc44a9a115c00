"""Made-up arguments for an op, of any step's size, so that it can run without the model's weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headrace.core.costs import Extent
from headrace.core.plan import Span
from headrace.core.sizes import round_up
from headrace.core.state import ReplayBuffer, StateLayout, StateSpec
from headrace.core.system import last_level_cache_bytes
from headrace.feedback.calls import OpCall, with_tensors
from headrace.ops.batch import Batch, StatePool, StepTables
from headrace.ops.costs import WEIGHT_ARGUMENTS
from headrace.ops.matrix import Matrix
from headrace.ops.memory import reserve
from headrace.ops.reference import Ops
from headrace.ops.types import Decay, Norm, Router, Routing, Selection, StreamGates

PATTERN_BYTES = 1 << 20


def cold_arena_bytes() -> int:
    """Of an arena that no cache helps with. At only three times their size, reads can still be a quarter faster."""
    return max(3 * last_level_cache_bytes(), min(16 * last_level_cache_bytes(), 4 << 30))


def layout_of(states: Sequence[StateSpec]) -> StateLayout:
    """For these states alone."""
    return StateLayout([*(spec.state for spec in states if isinstance(spec, ReplayBuffer)), *states])


class Arena:
    """Hands out its bytes in turn. If it is larger than the CPU's caches, each piece is cold when its turn comes."""

    def __init__(self, size: int) -> None:
        self._size, self._used = size, 0
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if len(self._bytes) < max(size, self._size):
            self._bytes = reserve(round_up(max(size, self._size), PATTERN_BYTES))
            # Read in any number format, such bytes are values near 1 of either sign: no NaN and no denormal.
            pattern = torch.randint(256, (PATTERN_BYTES,), dtype=torch.uint8, generator=_seeded()) & 0x87 | 0x38
            self._bytes.view(-1, PATTERN_BYTES).copy_(pattern)
        start = self._used if self._used + size <= len(self._bytes) else 0
        self._used = start + round_up(size, 4096)
        return self._bytes[start : start + size]


class DummyInputs:
    """One call at one size. Its activations are always the same tensors, as warm as they are in a real step."""

    def __init__(self, call: OpCall, extents: Sequence[Extent], ops: Ops) -> None:
        self._call, self._extents, self._ops, self._random = call, extents, ops, _seeded()
        self._rows, self._layout = sum(extent.rows for extent in extents), layout_of(call.states)
        self._warm = {name: self._like(name, value) for name, value in call.arguments.items()}
        self._tables = StepTables(self._layout, max(start + rows for start, rows, _ in extents))

    def make_call(self, weights: Arena, state: Arena) -> OpCall:
        """The call, with the arenas' next bytes for its matrices and its state."""
        arguments = dict(self._warm)
        for name, matrix in self._call.matrices.items():
            arguments[name] = self._ops.place(Matrix.from_buffer(weights.take(matrix.shape.bytes), matrix.shape))
        if "batch" in arguments:
            arguments["batch"] = self._batch(state)
        return replace(self._call, arguments=arguments)

    def _batch(self, arena: Arena) -> Batch:
        spans, used, slot = [], 0, self._layout.slot_blocks
        for start, rows, settles in self._extents:
            own = tuple(range(used, used + self._layout.blocks_for(start + rows)))
            spans.append(Span(start, (0,) * rows, own[:slot], own[slot:], unsettled=0 if settles else rows))
            used += len(own)
        memory = arena.take(used * self._layout.block_bytes).view(used, self._layout.block_bytes)
        return self._tables.fill(spans, StatePool(self._layout, memory.to(self._ops.device)))

    def _like(self, name: str, value: Any) -> Any:
        device = self._ops.device
        if isinstance(value, Tensor):
            shape = value.shape if name in WEIGHT_ARGUMENTS else (self._rows, value.shape[1])
            return self._normal((1, shape[1]) if name == "table" else shape).to(value.dtype)
        if name == "draws":
            return [(row, replace(value[0][1], seed=row)) for row in range(self._rows)]
        if isinstance(value, Norm | Decay | StreamGates | Router):
            return with_tensors(value, lambda tensor: self._normal(tensor.shape))
        if isinstance(value, Routing):
            count, chosen = self._call.arguments["down"].shape.groups, value.experts.shape[1]
            experts = torch.rand(self._rows, count, generator=self._random).topk(chosen).indices
            return Routing(experts.int().to(device), self._normal(experts.shape))
        if isinstance(value, Selection):
            budget, size = value.pools.shape[1], value.pool_size
            ends = (end for start, rows, _ in self._extents for end in range(start + 1, start + rows + 1))
            pools = [torch.randperm(max(budget, end // size), generator=self._random)[:budget] for end in ends]
            return Selection(torch.stack(pools).sort().values.int().to(device), size)
        return value

    def _normal(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(tuple(shape), generator=self._random).to(self._ops.device)


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)
