"""What the Triton ops share: launching kernels, choosing tile sizes, and copying arguments to the device."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import triton
from torch import Tensor
from triton.language import constexpr

from headrace.core.state import PerSequence
from headrace.ops.batch import Batch, StatePool, StepTables
from headrace.ops.reference import Ops
from headrace.ops.triton.arguments import SlotState, StepArguments
from headrace.ops.triton.formats import INTERPRETED
from headrace.ops.triton.interpreting import interpret
from headrace.ops.triton.tables import DeviceTables, pinned

# These arguments change from step to step. Triton would otherwise compile a kernel again whenever 16 divides one.
kernel = triton.jit(do_not_specialize=["rows", "first_row", "items", "splits", "tiles"])

# A program holds about this many values at once. The interpreter's time depends on the number of operations and hardly
# on their size, so its tiles are larger.
VALUES_PER_PROGRAM = 1 << 12
INTERPRETED_VALUES_PER_PROGRAM = 1 << 18


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def tile_size(on_device: int, interpreted: int, needed: int, minimum: int = 1) -> int:
    """Returns a tile size for a GPU or for the interpreter, whichever is in use.

    Only the interpreter's shrinks to what is `needed`, because on a GPU each size would be another compilation.
    """
    size = min(interpreted, next_power_of_two(needed)) if INTERPRETED else on_device
    return max(minimum, size)


def row_tile(rows: int, width: int) -> int:
    """Returns the number of rows in a tile, for a kernel that holds `width` values of each row."""
    return tile_size(
        VALUES_PER_PROGRAM // next_power_of_two(width), INTERPRETED_VALUES_PER_PROGRAM // next_power_of_two(width), rows
    )


def column_tile(width: int) -> int:
    return min(next_power_of_two(width), tile_size(1024, 1 << 14, width))


def longest_span(batch: Batch) -> int:
    return max(len(span.tokens) for span in batch.spans)


class KernelLauncher(Ops):
    """The base class of the Triton ops. It launches kernels and keeps the device's copies of a step's tables."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._waits_for_device = False  # Once an op has had to wait, no forward pass is captured as a graph.
        self._tables = WeakKeyDictionary[StepTables, DeviceTables]()
        self._part_locations = WeakKeyDictionary[StatePool, dict[PerSequence, Tensor]]()

    def _launch(self, function: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if INTERPRETED:
            interpret(function, grid, arguments, constants)
            return
        with torch.get_device_module(self.device).device(self.device):
            function[grid](*arguments, **constants)

    def _new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _to_device(self, values: Tensor) -> Tensor:
        return pinned(values, self.device).to(self.device, non_blocking=True)

    def _device_tables(self, batch: Batch) -> DeviceTables:
        if batch.tables not in self._tables:
            self._tables[batch.tables] = DeviceTables(batch.tables, self.device)
        tables = self._tables[batch.tables]
        tables.send(batch)
        return tables

    def _step(self, batch: Batch) -> StepArguments:
        layout = batch.pool.layout
        tokens, span_of, spans, block_tables = self._device_tables(batch).arrays
        return StepArguments(
            tokens=tokens,
            span_of=span_of,
            spans=spans,
            block_tables=block_tables,
            memory=batch.pool.memory,
            block_bytes=layout.block_bytes,
            SLOT_BLOCKS=constexpr(layout.slot_blocks),
            SNAPSHOT_BLOCKS=constexpr(layout.snapshot_blocks),
        )

    def _slot_state(self, spec: PerSequence, batch: Batch) -> SlotState:
        locations = self._part_locations.setdefault(batch.pool, {})
        if spec not in locations:
            locations[spec] = self._to_device(batch.pool.places[spec])
        return SlotState.of(spec, locations[spec])
