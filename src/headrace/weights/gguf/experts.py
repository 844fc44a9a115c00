"""Lays a GGUF file's experts out as records, so that they can be streamed from the file itself.

A routed expert is three extents, because the gate, up and down projections of a layer are each one tensor. Its record
is the aligned reads that cover those, one after another. Nothing is moved after reading: each segment gets the offset
at which its rows arrive. A shared expert's record stays in memory, and has its segments with no gaps.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from headrace.ops.gguf_matrix import GgufShape, Segment
from headrace.weights.extents import Extent
from headrace.weights.gguf.layout import GgufFill, SliceCopy
from headrace.weights.stores import ExpertShapes, ExpertSizes, MatrixFill

CONVERTED = "they would have to be converted, as with --quantization none"


@dataclass(frozen=True)
class ConvertedExperts(ExpertShapes):
    """A layer's experts that do not keep the file's bytes."""

    refusal: str

    @property
    def sizes(self) -> ExpertSizes:
        return replace(super().sizes, refusal=self.refusal)


@dataclass(frozen=True)
class GgufExperts(ExpertShapes):
    """A layer's experts that keep the file's bytes. `gate_up` and `down` are their shapes when they are resident."""

    gate_up: GgufShape
    down: GgufShape
    copies: list[list[SliceCopy]]  # Each expert's gate, up and down projections.

    @property
    def sizes(self) -> ExpertSizes:
        routed_bytes = sum(map(self._resident_bytes, range(self.num_routed)))
        record_bytes = max(sum(extent.padded_size for extent in extents) for extents in self.extents)
        return ExpertSizes(self.num_routed, routed_bytes, record_bytes)

    @cached_property
    def extents(self) -> list[tuple[Extent, ...]]:
        """Where each routed expert lies. A rank that uses only some columns still reads whole rows."""
        return [tuple(map(_extent_of, copies)) for copies in self.copies[: self.num_routed]]

    @cached_property
    def as_streamed(self) -> ExpertShapes:
        routed = [self._routed_segments(expert) for expert in range(self.num_routed)]
        shared = [self._shared_segments(expert) for expert in range(self.num_routed, len(self.copies))]
        return ExpertShapes(
            replace(self.gate_up, segments=tuple((gate, up) for gate, up, _ in routed + shared)),
            replace(self.down, segments=tuple((down,) for _, _, down in routed + shared)),
            self.num_shared,
        )

    def read_shared(self, expert: int, allocate: Callable[[int], Tensor]) -> Tensor:
        """Returns the record of a shared expert."""
        record = allocate(self._resident_bytes(expert))
        shapes = self.gate_up, self.gate_up, self.down
        for shape, segment, copy in zip(shapes, self._shared_segments(expert), self.copies[expert], strict=True):
            copy.write(shape.stored_rows(record, segment).numpy())
        return record

    def _resident_bytes(self, expert: int) -> int:
        return self.gate_up.group_bytes(expert) + self.down.group_bytes(expert)

    def _resident_segments(self, expert: int) -> tuple[Segment, ...]:
        return self.gate_up.segments[expert] + self.down.segments[expert]

    def _routed_segments(self, expert: int) -> list[Segment]:
        segments = []
        start = 0
        parts = zip(self._resident_segments(expert), self.copies[expert], self.extents[expert], strict=True)
        for segment, copy, extent in parts:
            assert copy.first_byte is not None
            offset = start + extent.leading_bytes + copy.first_byte
            segments.append(Segment(segment.type, segment.rows, offset, copy.stored.tensor.row_bytes))
            start += extent.padded_size
        return segments

    def _shared_segments(self, expert: int) -> list[Segment]:
        segments = []
        offset = 0
        for segment in self._resident_segments(expert):
            segments.append(replace(segment, offset=offset))
            offset += segment.rows * segment.stride
        return segments


def lay_out_experts(gate_up: MatrixFill, down: MatrixFill, num_shared: int) -> ExpertShapes:
    """Takes the two matrices of a layer of a GGUF file."""
    if not isinstance(gate_up, GgufFill) or not isinstance(down, GgufFill):
        return ConvertedExperts(gate_up.shape, down.shape, num_shared, CONVERTED)
    copies = [
        [copy for (copy,) in gate_and_up + own_down]
        for gate_and_up, own_down in zip(gate_up.copies, down.copies, strict=True)
    ]
    for expert in copies[: len(copies) - num_shared]:
        for copy in expert:
            if not copy.is_unchanged_run:
                tensor = copy.stored.tensor
                refusal = f"a rank's share of {tensor.name} cuts through its {tensor.type.name} blocks"
                return ConvertedExperts(gate_up.shape, down.shape, num_shared, refusal)
    return GgufExperts(gate_up.shape, down.shape, num_shared, copies)


def _extent_of(copy: SliceCopy) -> Extent:
    tensor = copy.stored.tensor
    rows = copy.stored.rows
    return Extent(tensor.path, tensor.offset + int(rows[0]) * tensor.row_bytes, len(rows) * tensor.row_bytes)
