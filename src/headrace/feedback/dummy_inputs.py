"""Dummy inputs for an op at any batch size and context length, so that it can run without the model's weights."""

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
from headrace.feedback.calls import OpCall, map_tensors
from headrace.feedback.gguf_matrices import contiguous_shape
from headrace.ops.batch import Batch, StatePool, StepTables
from headrace.ops.costs import WEIGHT_ARGUMENTS
from headrace.ops.gguf_matrix import GgufShape
from headrace.ops.matrix import STRIP, Matrix, MatrixShape
from headrace.ops.memory import reserve
from headrace.ops.reference import Ops
from headrace.ops.types import Decay, Norm, Router, Routing, Selection, StreamGates

PATTERN_BYTES = 1 << 20  # An arena repeats a random pattern of this length.
ARENA_ALIGNMENT = 4096


def cold_arena_bytes() -> int:
    """Returns the size of an arena that is too large for the CPU's caches to help with.

    At only three times the caches' size, reads can still be a quarter faster than memory, so it aims for 16 times.
    """
    return max(3 * last_level_cache_bytes(), min(16 * last_level_cache_bytes(), 4 << 30))


def layout_of(states: Sequence[StateSpec]) -> StateLayout:
    """Returns a block layout with only these states, and the recurrent state behind each replay buffer among them."""
    recurrent_states = [spec.state for spec in states if isinstance(spec, ReplayBuffer)]
    return StateLayout([*recurrent_states, *states])


class Arena:
    """A buffer of harmless random bytes that hands out consecutive slices, and starts again when it reaches its end.

    If it is larger than the CPU's caches, each slice is cold when it is handed out, as weights are in a real step.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._offset = 0
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        """Returns the next `size` bytes. The arena is allocated on first use, and grows if one slice needs more."""
        if len(self._bytes) < max(size, self._size):
            self._bytes = reserve(round_up(max(size, self._size), PATTERN_BYTES))
            random_bytes = torch.randint(256, (PATTERN_BYTES,), dtype=torch.uint8, generator=_seeded_generator())
            # With these bits fixed, the bytes are ordinary numbers in every format: never a NaN or a denormal.
            # That holds for GGUF's scales too. MXFP4's are so large that SwiGLU may overflow, which costs no time.
            self._bytes.view(-1, PATTERN_BYTES).copy_(random_bytes & 0x87 | 0x38)
        start = self._offset if self._offset + size <= len(self._bytes) else 0
        self._offset = start + round_up(size, ARENA_ALIGNMENT)
        return self._bytes[start : start + size]


class DummyInputs:
    """Makes calls like a given op call, but for a step with other spans, which `extents` describes.

    Every call gets the same activation tensors, so that they are in the CPU's cache as they are in a real step.
    """

    def __init__(self, call: OpCall, extents: Sequence[Extent], ops: Ops) -> None:
        self._call = call
        self._extents = extents
        self._ops = ops
        self._generator = _seeded_generator()
        self._num_rows = sum(extent.rows for extent in extents)
        self._layout = layout_of(call.states)
        self._arguments = {name: self._dummy_argument(name, value) for name, value in call.arguments.items()}
        self._matrix_shapes = {name: _resident_shape(matrix.shape) for name, matrix in call.matrices.items()}
        self._tables = StepTables(self._layout, max(extent.start + extent.rows for extent in extents))

    def make_call(self, weights: Arena, state: Arena) -> OpCall:
        """Returns the call with the next slices of the two arenas as its weight matrices and its block pool."""
        arguments = dict(self._arguments)
        for name, shape in self._matrix_shapes.items():
            arguments[name] = self._ops.place(Matrix.from_buffer(weights.take(shape.bytes), shape))
        if "batch" in arguments:
            arguments["batch"] = self._make_batch(state)
        return replace(self._call, arguments=arguments)

    def _make_batch(self, arena: Arena) -> Batch:
        layout = self._layout
        spans = []
        num_blocks = 0
        for start, rows, commits in self._extents:
            blocks = tuple(range(num_blocks, num_blocks + layout.blocks_for(start + rows)))
            slot = blocks[: layout.slot_blocks]
            pages = blocks[layout.slot_blocks :]
            spans.append(Span(start, (0,) * rows, slot, pages, unsettled=0 if commits else rows))
            num_blocks += len(blocks)
        memory = arena.take(num_blocks * layout.block_bytes).view(num_blocks, layout.block_bytes)
        return self._tables.fill(spans, StatePool(layout, memory.to(self._ops.device)))

    def _dummy_argument(self, name: str, value: Any) -> Any:
        """Returns a random argument like `value`, resized for this step. Scalars and matrices are returned as given."""
        if isinstance(value, Tensor):
            if name == "table":
                shape = (1, value.shape[1])  # Every dummy token is 0, so the embedding table needs only one row.
                return self._randn(shape).to(value.dtype)
            if name in WEIGHT_ARGUMENTS:
                return self._randn(value.shape).to(value.dtype)
            return self._randn((self._num_rows, value.shape[1])).to(value.dtype)
        if name == "table":  # This is a GGUF file's table. Its first strip is enough.
            ((segment,),) = value.shape.segments
            strip = _resident_shape(replace(value.shape, rows=STRIP, segments=((replace(segment, rows=STRIP),),)))
            return self._ops.place(Matrix.from_buffer(Arena(0).take(strip.bytes), strip))
        if name == "draws":
            _, sampling = value[0]
            return [(row, replace(sampling, seed=row)) for row in range(self._num_rows)]
        if isinstance(value, Norm | Decay | StreamGates | Router):
            return map_tensors(value, lambda tensor: self._randn(tensor.shape))
        if isinstance(value, Routing):
            return self._random_routing(experts_per_token=value.experts.shape[1])
        if isinstance(value, Selection):
            return self._random_selection(budget=value.pools.shape[1], pool_size=value.pool_size)
        return value

    def _random_routing(self, experts_per_token: int) -> Routing:
        num_experts = self._call.arguments["down"].shape.groups
        scores = torch.rand(self._num_rows, num_experts, generator=self._generator)
        experts = scores.topk(experts_per_token).indices
        return Routing(experts.int().to(self._ops.device), self._randn(experts.shape))

    def _random_selection(self, budget: int, pool_size: int) -> Selection:
        """Gives each row `budget` random groups of earlier tokens to attend to, as the sparse indexer would."""
        selected = []
        for extent in self._extents:
            for context_length in range(extent.start + 1, extent.start + extent.rows + 1):
                num_candidates = max(budget, context_length // pool_size)
                selected.append(torch.randperm(num_candidates, generator=self._generator)[:budget])
        return Selection(torch.stack(selected).sort().values.int().to(self._ops.device), pool_size)

    def _randn(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(tuple(shape), generator=self._generator).to(self._ops.device)


def _resident_shape(shape: MatrixShape) -> MatrixShape:
    """The segments of a streamed GGUF matrix lie in separate records. Here they must all lie in one buffer."""
    return contiguous_shape(shape, range(shape.groups)) if isinstance(shape, GgufShape) else shape


def _seeded_generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)
