"""Converts a serialised page or state snapshot between the whole model's form and each rank's or stage's shard of it.

The disk cache and transfers between workers use the whole form, which is what a single rank would hold.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.core.state import BlockKind, PerToken, StateLayout

Bytes = NDArray[np.uint8]


def merge_shards(
    kind: BlockKind,
    full_layout: StateLayout,
    rank_layouts: Sequence[StateLayout],
    shards: Sequence[bytes | bytearray | memoryview],
) -> Bytes:
    """Joins every rank's shard into the whole form. Where several ranks hold the same state, the lowest rank's wins."""
    merged = np.empty(full_layout.serialized_bytes(kind), np.uint8)
    for rank_layout, shard in reversed(list(zip(rank_layouts, shards, strict=True))):
        data = np.frombuffer(shard, np.uint8)
        offset = 0
        for view in _shard_views(kind, full_layout, rank_layout, merged):
            view[...] = data[offset : offset + view.size].reshape(view.shape)
            offset += view.size
    return merged


def extract_shard(kind: BlockKind, full_layout: StateLayout, rank_layout: StateLayout, data: memoryview) -> bytearray:
    """Returns the shard of `data`, which is in the whole form, that a rank with `rank_layout` holds."""
    views = _shard_views(kind, full_layout, rank_layout, np.frombuffer(data, np.uint8))
    return bytearray().join(view.tobytes() for view in views)


def _shard_views(kind: BlockKind, full_layout: StateLayout, rank_layout: StateLayout, data: Bytes) -> Iterator[Bytes]:
    """Yields views of the parts of `data` that one rank holds, in the order in which that rank serialises them."""
    rank_specs = {spec.name: spec for spec in rank_layout.stored[kind]}
    offset = 0
    for spec in full_layout.stored[kind]:
        size = spec.parts * spec.part_bytes
        state = data[offset : offset + size]
        offset += size
        shard = rank_specs.get(spec.name)
        if isinstance(shard, PerToken):
            parts = state.reshape(spec.parts, spec.entries, -1)  # [parts, entries, bytes of an entry]
            yield parts[shard.first_part : shard.first_part + shard.parts, shard.stripe :: shard.stripes]
        elif shard:
            sections = state.reshape(shard.sections, spec.parts // shard.sections, -1)  # [sections, parts, bytes]
            yield sections[:, shard.first_part : shard.first_part + shard.parts // shard.sections]
