"""What the ops share: launching, tile sizes, and their arguments' copies on the device."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import triton
from torch import Tensor
from triton.language import constexpr

from headrace.core.state import PerSequence
from headrace.ops.batch import Batch, StatePool, StepTables
from headrace.ops.reference import Ops
from headrace.ops.triton.arguments import Slotted, Step
from headrace.ops.triton.formats import INTERPRETED
from headrace.ops.triton.interpreting import interpret
from headrace.ops.triton.tables import DeviceTables, staged

# These change from step to step, and would otherwise bring a new compilation whenever 16 divides one.
kernel = triton.jit(do_not_specialize=["rows", "first_row", "items", "splits", "tiles"])

# A program takes about this many values at once. The interpreter's time goes by operations and not by their size.
VALUES, INTERPRETED_VALUES = 1 << 12, 1 << 18


def padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


def tile(on_device: int, interpreted: int, needed: int, least: int = 1) -> int:
    """On a device it does not depend on what is `needed`, since each size is compiled apart."""
    return max(least, min(interpreted, padded(needed)) if INTERPRETED else on_device)


def row_tile(rows: int, width: int) -> int:
    """For a kernel that holds `width` values of each row."""
    return tile(VALUES // padded(width), INTERPRETED_VALUES // padded(width), rows)


def column_tile(width: int) -> int:
    return min(padded(width), tile(1024, 1 << 14, width))


def longest_span(batch: Batch) -> int:
    return max(len(span.tokens) for span in batch.spans)


class Launcher(Ops):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._tables = WeakKeyDictionary[StepTables, DeviceTables]()
        self._places = WeakKeyDictionary[StatePool, dict[PerSequence, Tensor]]()

    def _launch(self, function: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if INTERPRETED:
            interpret(function, grid, arguments, constants)
            return
        with torch.get_device_module(self.device).device(self.device):
            function[grid](*arguments, **constants)

    def _new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _sent(self, values: Tensor) -> Tensor:
        return staged(values, self.device).to(self.device, non_blocking=True)

    def _device_tables(self, batch: Batch) -> DeviceTables:
        if batch.tables not in self._tables:
            self._tables[batch.tables] = DeviceTables(batch.tables, self.device)
        (tables := self._tables[batch.tables]).send(batch)
        return tables

    def _step(self, batch: Batch) -> Step:
        layout, (tokens, span_of, spans, blocks) = batch.pool.layout, self._device_tables(batch).arrays
        sizes = layout.block_bytes, constexpr(layout.slot_blocks), constexpr(layout.checkpoint_blocks)
        return Step(tokens, span_of, spans, blocks, batch.pool.memory, *sizes)

    def _slotted(self, spec: PerSequence, batch: Batch) -> Slotted:
        if spec not in (places := self._places.setdefault(batch.pool, {})):
            places[spec] = self._sent(batch.pool.places[spec])
        return Slotted.of(spec, places[spec])
