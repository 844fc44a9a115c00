"""Lays a GGUF file's experts out, to be resident or to be streamed from the file itself.

The file stacks a layer's routed experts in one tensor for each projection. So the first expert stands for all of them,
which keeps start-up quick with thousands, and a streamed expert is three extents. Its record is the aligned reads that
cover those, one after another. Nothing is moved after reading: each segment gets the offset at which its rows arrive.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from headrace.ops.gguf_matrix import GgufShape, Segment
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.extents import Extent, max_padded_size
from headrace.weights.gguf.layout import GgufFill, SliceCopy
from headrace.weights.stores import ExpertShapes, ExpertSizes, MatrixFill

GATE_UP = slice(0, 2)  # These pick a matrix's segments from an expert's gate, up and down projections.
DOWN = slice(2, 3)


@dataclass(frozen=True)
class Projection:
    """The gate, up or down projection of a shared expert, or that of the first routed expert."""

    copy: SliceCopy
    segment: Segment  # As it is when resident. Its offset has no meaning.
    row_step: int = 0  # How many of the tensor's rows lie between one routed expert and the next.

    @property
    def size(self) -> int:
        return self.segment.rows * self.segment.stride

    def extent(self, expert: int) -> Extent:
        """A rank that uses only some of the columns still reads whole rows."""
        stored = self.copy.stored
        row_bytes = stored.tensor.row_bytes
        first_row = int(stored.rows[0]) + expert * self.row_step
        return Extent(stored.tensor.path, stored.tensor.offset + first_row * row_bytes, len(stored.rows) * row_bytes)

    def write(self, expert: int, out: Tensor) -> None:
        """Fills the first `size` bytes."""
        stored = replace(self.copy.stored, rows=self.copy.stored.rows + expert * self.row_step)
        replace(self.copy, stored=stored).write(out[: self.size].view(self.segment.rows, -1).numpy())


@dataclass(frozen=True)
class ConvertedExperts(ExpertShapes):
    """A layer's experts that do not keep the file's bytes."""

    @property
    def sizes(self) -> ExpertSizes:
        return replace(super().sizes, refusal="they would have to be converted, as --quantization none does")


@dataclass(frozen=True)
class GgufExperts(ExpertShapes):
    """A layer's experts that keep the file's bytes. `gate_up` and `down` are their shapes when they are resident."""

    gate_up: GgufShape
    down: GgufShape
    projections: list[list[Projection]]  # Each expert's. All the routed experts have the same ones.

    @staticmethod
    def from_sample(gate_up: GgufFill, down: GgufFill, num_routed: int) -> "GgufExperts":
        """The groups of these matrices are the first routed expert, the last one, and then the shared experts."""
        sample = []
        for group in range(gate_up.shape.groups):
            runs = gate_up.copies[group] + down.copies[group]
            segments = gate_up.shape.segments[group] + down.shape.segments[group]
            sample.append([Projection(copy, segment) for (copy,), segment in zip(runs, segments, strict=True)])
        first, last, *shared = sample
        routed = [_stacked(*pair, num_routed) for pair in zip(first, last, strict=True)]
        projections = [routed] * num_routed + shared
        return GgufExperts(
            _resident_shape(gate_up.shape, [each[GATE_UP] for each in projections]),
            _resident_shape(down.shape, [each[DOWN] for each in projections]),
            len(shared),
            projections,
        )

    @property
    def sizes(self) -> ExpertSizes:
        routed = self.projections[0]
        refusal = None
        for projection in routed:
            tensor = projection.copy.stored.tensor
            if not projection.copy.is_unchanged_run:
                refusal = f"a rank's share of {tensor.name} cuts through its {tensor.type.name} blocks"
        routed_bytes = self.num_routed * sum(projection.size for projection in routed)
        record_bytes = sum(max_padded_size(projection.extent(0).size) for projection in routed)
        return self._sizes(routed_bytes, record_bytes, refusal)

    @property
    def fills(self) -> tuple[MatrixFill, MatrixFill]:
        """These read all the experts into memory."""
        return self._fill(self.gate_up, GATE_UP), self._fill(self.down, DOWN)

    @cached_property
    def extents(self) -> list[tuple[Extent, ...]]:
        """Where each routed expert lies."""
        return [tuple(each.extent(expert) for each in self.projections[0]) for expert in range(self.num_routed)]

    @property
    def as_streamed(self) -> ExpertShapes:
        first_bytes = [projection.copy.first_byte or 0 for projection in self.projections[0]]
        segments = [_segments_as_read(self.projections[0], first_bytes, extents) for extents in self.extents]
        segments += [_segments_without_gaps(shared, 0) for shared in self.projections[self.num_routed :]]
        return ExpertShapes(
            replace(self.gate_up, segments=tuple(each[GATE_UP] for each in segments)),
            replace(self.down, segments=tuple(each[DOWN] for each in segments)),
            self.num_shared,
        )

    def read_shared(self, allocate: Callable[[int], Tensor]) -> list[Tensor]:
        """Returns the records of the shared experts, which stay in memory while the others are streamed."""
        records = []
        for shared in self.projections[self.num_routed :]:
            records.append(allocate(sum(projection.size for projection in shared)))
            for projection, segment in zip(shared, _segments_without_gaps(shared, 0), strict=True):
                projection.write(0, records[-1][segment.offset :])
        return records

    def _fill(self, shape: GgufShape, part: slice) -> MatrixFill:
        def write(blob: Tensor, _: Checkpoint) -> None:
            for expert, projections in enumerate(self.projections):
                for projection, segment in zip(projections[part], shape.segments[expert], strict=True):
                    projection.write(expert, blob[segment.offset :])

        return MatrixFill(shape, write)


def _stacked(first: Projection, last: Projection, num_routed: int) -> Projection:
    stored = first.copy.stored
    row_step = stored.tensor.rows // num_routed
    is_stacked = np.array_equal(last.copy.stored.rows, stored.rows + (num_routed - 1) * row_step)
    assert is_stacked and last.copy.stored.tensor == stored.tensor, f"{stored.tensor.name} is not a stack of experts"
    return replace(first, row_step=row_step)


def _resident_shape(sample: GgufShape, groups: Sequence[Sequence[Projection]]) -> GgufShape:
    segments = []
    offset = 0
    for projections in groups:
        segments.append(_segments_without_gaps(projections, offset))
        offset = segments[-1][-1].offset + projections[-1].size
    return replace(sample, groups=len(groups), segments=tuple(segments))


def _segments_without_gaps(projections: Sequence[Projection], offset: int) -> tuple[Segment, ...]:
    segments = []
    for projection in projections:
        segment = projection.segment
        segments.append(Segment(segment.type, segment.rows, offset, segment.stride))
        offset += projection.size
    return tuple(segments)


def _segments_as_read(
    projections: Sequence[Projection], first_bytes: Sequence[int], extents: Sequence[Extent]
) -> tuple[Segment, ...]:
    segments = []
    start = 0
    for projection, first_byte, extent in zip(projections, first_bytes, extents, strict=True):
        segment = projection.segment
        offset = start + extent.leading_bytes + first_byte
        segments.append(Segment(segment.type, segment.rows, offset, stride=extent.size // segment.rows))
        start += extent.padded_size
    return tuple(segments)
